//! The way in: connections, the table of routes, a request's way to its adapter, and the routes that have no adapter.

mod connections;
mod dispatch;
mod forget;
mod markdown;
mod routes;
mod status;
mod upload;

pub use connections::serve;
pub use routes::router;
