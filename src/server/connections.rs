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

use super::app::App;
use super::error::ApiError;
use super::journal;
use super::routes::router;

/// Connections past the limit that are being told so. Any more wait in the kernel's backlog.
const MAX_REFUSALS: usize = 32;
const REFUSAL_TIME: Duration = Duration::from_secs(2);
/// Accepting fails while descriptors are out.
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
    let refusal = refusal.layer(middleware::from_fn(journal::record));
    let places = Arc::new(Semaphore::new(limits.max_connections));
    let refusals = Arc::new(Semaphore::new(MAX_REFUSALS));
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        if let Ok(place) = places.clone().try_acquire_owned() {
            let connection = converse(socket, routes.clone(), limits.io_timeout, stopping.subscribe());
            tokio::spawn(holding(place, connection));
        } else {
            let place = refusals.clone().acquire_owned().await;
            let connection = converse(socket, refusal.clone(), REFUSAL_TIME, stopping.subscribe());
            tokio::spawn(holding(place, timeout(REFUSAL_TIME, connection)));
        }
    }
}

async fn holding(_place: impl Sized, work: impl Future) {
    work.await;
}

/// A connection's errors are its client's, and are not logged.
async fn converse(socket: TcpStream, routes: Router, patience: Duration, mut stopping: watch::Receiver<()>) {
    socket.set_nodelay(true).ok();
    // A client is rightly silent while it waits for a reply, so reads have deadlines of their own: the head's
    // here, and the body's where it is received.
    let mut socket = TimeoutStream::new(socket);
    socket.set_write_timeout(Some(patience));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(patience)
        .serve_connection(TokioIo::new(Box::pin(socket)), TowerToHyperService::new(routes));
    let mut connection = pin!(connection);
    tokio::select! {
        _ = connection.as_mut() => return,
        _ = stopping.changed() => connection.as_mut().graceful_shutdown(),
    }
    connection.await.ok();
}
