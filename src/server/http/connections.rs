//! Accepts connections, up to a number, and gives each read and write a deadline.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{StatusCode, Uri, header};
use axum::{Router, middleware};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutStream;

use super::routes::router;
use crate::server::app::App;
use crate::server::error::ApiError;
use crate::server::observe::request_log;

/// How many connections past the limit may be getting their 503 at once. Any more wait in the kernel's backlog.
const MAX_REFUSALS: usize = 32;
const REFUSAL_TIME: Duration = Duration::from_secs(2);
/// The wait after accepting fails, as it does while the process has no free descriptor.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Serves until `stop` is ready, and then until the open replies have ended.
pub async fn serve(listener: TcpListener, app: Arc<App>, stop: impl Future<Output = ()>) {
    // Each connection holds a receiver.
    let stopping = watch::Sender::new(());
    tokio::select! {
        () = accept(listener, app, &stopping) => {}
        () = stop => {}
    }
    stopping.send_replace(());
    stopping.closed().await;
}

async fn accept(listener: TcpListener, app: Arc<App>, stopping: &watch::Sender<()>) {
    let limits = app.settings.limits;
    let routes = router(app);
    let refusal = Router::new().fallback(|uri: Uri| async move {
        let message = "too many connections are open; try again shortly, or raise `--max-connections`";
        let error = ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "too_many_connections", message);
        ([(header::CONNECTION, "close")], error.respond(uri.path()))
    });
    let refusal = refusal.layer(middleware::from_fn(request_log::log_request));
    let permits = Arc::new(Semaphore::new(limits.max_connections));
    let refusals = Arc::new(Semaphore::new(MAX_REFUSALS));
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        if let Ok(permit) = permits.clone().try_acquire_owned() {
            let connection =
                serve_connection(socket, routes.clone(), limits.io_timeout, stopping.subscribe());
            tokio::spawn(with_permit(permit, connection));
        } else {
            let permit = refusals.clone().acquire_owned().await;
            let connection = serve_connection(socket, refusal.clone(), REFUSAL_TIME, stopping.subscribe());
            tokio::spawn(with_permit(permit, timeout(REFUSAL_TIME, connection)));
        }
    }
}

async fn with_permit(_permit: impl Sized, work: impl Future) {
    work.await;
}

/// A connection's errors are its client's, and are not logged.
async fn serve_connection(
    socket: TcpStream,
    routes: Router,
    io_timeout: Duration,
    mut stopping: watch::Receiver<()>,
) {
    socket.set_nodelay(true).ok();
    // A client is rightly silent while it waits for a reply, so reads have deadlines of their own: the head's
    // here, and the body's where it is received.
    let mut socket = TimeoutStream::new(socket);
    socket.set_write_timeout(Some(io_timeout));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(io_timeout)
        .serve_connection(TokioIo::new(Box::pin(socket)), TowerToHyperService::new(routes));
    let mut connection = pin!(connection);
    tokio::select! {
        _ = connection.as_mut() => return,
        _ = stopping.changed() => connection.as_mut().graceful_shutdown(),
    }
    connection.await.ok();
}
