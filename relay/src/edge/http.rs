//! `/health`, `/ready` and `/stats`.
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
        "/stats" => (StatusCode::OK, "application/json", format!("{}\n", monitor.stats())),
        _ => {
            (StatusCode::NOT_FOUND, TEXT, "the routes are /health, /ready and /stats\n".to_owned())
        }
    };
    Response::builder()
        .status(status)
        .header(CONTENT_TYPE, kind)
        .header(X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(ALLOW, "GET, HEAD")
        .body(body)
}
