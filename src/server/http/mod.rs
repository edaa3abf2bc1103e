//! The way in: connections, the table of routes, uploads, and the routes that report on the server.

mod connections;
mod routes;
mod status;
mod upload;

pub use connections::serve;
pub use routes::router;
