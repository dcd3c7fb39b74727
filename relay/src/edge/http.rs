//! `/health`, `/ready`, `/stats` and `/metrics`.
//!
//! They are served by the pipeline's own thread, so `/health` answers only while that thread runs.

use std::convert::Infallible;
use std::future::ready;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use hyper::header::{ALLOW, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use super::monitor::Monitor;

const MAX_CONNECTIONS: usize = 256;
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// A connection carries one request, and has this long for it.
const CONNECTION_DEADLINE: Duration = Duration::from_secs(5);
const TEXT: &str = "text/plain; charset=utf-8";

pub(super) async fn serve(listener: TcpListener, monitor: &Monitor) -> Infallible {
    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some(()) = connections.next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, _)) => connections.push(converse(stream, monitor)),
                // Out of descriptors, most likely, which takes time to pass.
                Err(_) => sleep(Duration::from_millis(100)).await,
            },
        }
    }
}

async fn converse(stream: TcpStream, monitor: &Monitor) {
    let service = service_fn(|request| ready(answer(&request, monitor)));
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    // A client that fails or dawdles is its own problem.
    timeout(CONNECTION_DEADLINE, connection).await.ok();
}

fn answer<B>(request: &Request<B>, monitor: &Monitor) -> hyper::http::Result<Response<String>> {
    let (status, kind, body) = match request.uri().path() {
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
            (StatusCode::METHOD_NOT_ALLOWED, TEXT, "use GET\n".to_owned())
        }
        "/health" => (StatusCode::OK, TEXT, "ok".to_owned()),
        "/ready" => match monitor.problems() {
            problems if problems.is_empty() => (StatusCode::OK, TEXT, "ready\n".to_owned()),
            problems => (
                StatusCode::SERVICE_UNAVAILABLE,
                TEXT,
                problems
                    .iter()
                    .map(|problem| problem.replace(char::is_control, " ") + "\n")
                    .collect(),
            ),
        },
        "/metrics" => {
            (StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", monitor.metrics())
        }
        "/stats" => (StatusCode::OK, "application/json", format!("{}\n", monitor.stats())),
        _ => (
            StatusCode::NOT_FOUND,
            TEXT,
            "the routes are /health, /ready, /stats and /metrics\n".to_owned(),
        ),
    };
    Response::builder()
        .status(status)
        .header(CONTENT_TYPE, kind)
        .header(X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(ALLOW, "GET, HEAD")
        .body(body)
}

/// For a container's health check, where there is no other client.
pub(super) async fn ask_health(host: &str, port: u16) -> Result<(), String> {
    let host = match host {
        "0.0.0.0" => "127.0.0.1",
        "::" => "::1",
        host => host,
    };
    let ask = async {
        let (mut stream, mut head) = (TcpStream::connect((host, port)).await?, [0; 12]);
        stream.write_all(b"GET /health HTTP/1.0\r\n\r\n").await?;
        stream.read_exact(&mut head).await.map(|_| head.ends_with(b" 200"))
    };
    match timeout(CONNECTION_DEADLINE, ask).await {
        Ok(Ok(true)) => Ok(()),
        _ => {
            Err(format!("no healthy relay answers at {host}:{port}; check HTTP_HOST and HTTP_PORT"))
        }
    }
}
