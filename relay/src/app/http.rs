//! `/health`, `/ready`, `/stats` and `/metrics`.
//!
//! They are served by the pipeline's own thread, so `/health` answers only while that thread runs.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::ready;
use std::time::Duration;

use futures_util::future::{AbortHandle, abortable};
use futures_util::stream::{FuturesUnordered, StreamExt};
use hyper::header::{ALLOW, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use super::cli::Cli;
use super::monitor::Monitor;
use crate::core::{Error, Result};

/// One more connection closes the oldest, so that idle clients cannot keep a probe waiting.
const MAX_CONNECTIONS: usize = 256;
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// A connection carries one request, and has this long for it.
const CONNECTION_DEADLINE: Duration = Duration::from_secs(5);
const MAX_STATS_BYTES: u64 = 8 << 20;
const TEXT: &str = "text/plain; charset=utf-8";

pub(super) async fn serve(listener: TcpListener, monitor: &Monitor<'_>) -> Infallible {
    let (mut connections, mut newest) = (FuturesUnordered::new(), VecDeque::<AbortHandle>::new());
    loop {
        tokio::select! {
            Some(_) = connections.next() => {}
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => {
                    if newest.len() == MAX_CONNECTIONS {
                        newest.pop_front().inspect(AbortHandle::abort);
                    }
                    let (connection, handle) = abortable(serve_connection(stream, monitor));
                    connections.push(connection);
                    newest.push_back(handle);
                }
                // Out of descriptors, most likely, which takes time to pass.
                Err(_) => sleep(Duration::from_millis(100)).await,
            },
        }
    }
}

async fn serve_connection(stream: TcpStream, monitor: &Monitor<'_>) {
    let service = service_fn(|request| ready(answer(&request, monitor)));
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    // A client that fails or dawdles is its own problem.
    timeout(CONNECTION_DEADLINE, connection).await.ok();
}

fn answer<B>(request: &Request<B>, monitor: &Monitor<'_>) -> hyper::http::Result<Response<String>> {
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

/// The body of a running relay's answer, if it is 200.
pub(super) async fn ask(cli: &Cli, path: &str) -> Result<String> {
    let host = match cli.http_host.as_str() {
        "0.0.0.0" => "127.0.0.1",
        "::" => "::1",
        host => host,
    };
    let ask = async {
        let (mut stream, mut reply) =
            (TcpStream::connect((host, cli.http_port)).await.ok()?, String::new());
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.ok()?;
        stream.take(MAX_STATS_BYTES).read_to_string(&mut reply).await.ok()?;
        let (head, body) = reply.split_once("\r\n\r\n")?;
        (head.get(8..12)? == " 200").then(|| body.to_owned())
    };
    timeout(CONNECTION_DEADLINE, ask).await.ok().flatten().ok_or_else(|| {
        Error::retry(format!("no healthy relay answers at {host}:{}", cli.http_port))
            .remedy("check HTTP_HOST and HTTP_PORT")
    })
}
