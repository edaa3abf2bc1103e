//! The way in: connections, the table of routes, uploads, and the routes that report on the server or clear it.

mod connections;
mod forget;
mod routes;
mod status;
mod upload;

pub use connections::serve;
pub use routes::router;
