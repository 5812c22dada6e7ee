//! Serves `/metrics` and `/healthz`, and nothing else. No client can hold more than a little for a while.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use super::board::Board;
use super::log::Log;
use super::metrics;
use crate::sync::lock;

/// One more ends the oldest, so that idle connections cannot lock a scraper out.
const MOST_CONNECTIONS: usize = 64;
const HEADER_PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_CONNECTION: Duration = Duration::from_secs(20);
const LARGEST_HEADER: usize = 16 << 10;
/// Scrapes that come closer together share one page.
const PAGE_LIFE: Duration = Duration::from_millis(250);

pub struct Site {
    board: Arc<Board>,
    log: Log,
    page: Mutex<Option<(Instant, String)>>,
}

impl Site {
    pub fn new(board: Arc<Board>, log: Log) -> Self {
        Self { board, log, page: Mutex::default() }
    }

    fn metrics(&self) -> prometheus::Result<String> {
        let mut page = lock(&self.page);
        if let Some((_, text)) = page.as_ref().filter(|(made, _)| made.elapsed() < PAGE_LIFE) {
            return Ok(text.clone());
        }
        let text = metrics::render(&self.board.figures(SystemTime::now()), self.log.lost_lines())?;
        Ok(page.insert((Instant::now(), text)).1.clone())
    }

    fn answer(&self, method: &Method, path: &str) -> Response<String> {
        let (status, text) = match path {
            "/metrics" | "/healthz" if method != Method::GET && method != Method::HEAD => {
                (StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD\n".into())
            }
            "/metrics" => match self.metrics() {
                Ok(text) => (StatusCode::OK, text),
                Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("memtrace has a bug: {error}\n")),
            },
            "/healthz" if self.board.is_healthy() => (StatusCode::OK, "ok\n".into()),
            "/healthz" => (StatusCode::SERVICE_UNAVAILABLE, "it has stopped looking for jobs\n".into()),
            _ => (StatusCode::NOT_FOUND, "only /metrics and /healthz\n".into()),
        };
        let mut response = Response::new(text);
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
        headers.insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        response
    }
}

pub async fn serve(listener: TcpListener, site: Site) -> Infallible {
    let (site, mut connections) = (Arc::new(site), VecDeque::<JoinHandle<()>>::new());
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Most likely the descriptors have run out for now.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if let Some(oldest) =
            (connections.len() >= MOST_CONNECTIONS).then(|| connections.pop_front()).flatten()
        {
            oldest.abort();
        }
        let site = site.clone();
        connections.push_back(tokio::spawn(async move {
            let service = service_fn(|request| {
                std::future::ready(Ok::<_, Infallible>(site.answer(request.method(), request.uri().path())))
            });
            let connection =
                (http1::Builder::new().timer(TokioTimer::new()).header_read_timeout(HEADER_PATIENCE))
                    .max_buf_size(LARGEST_HEADER)
                    .keep_alive(false)
                    .half_close(true)
                    .serve_connection(TokioIo::new(stream), service);
            let _ = tokio::time::timeout(LONGEST_CONNECTION, connection).await;
        }));
        // The new connection gets its turn before a flood of others can end it.
        tokio::task::yield_now().await;
    }
}
