//! The HTTP server, whatever the protocol: access, connections, limits and logs.

mod access;
mod connections;
mod limits;
mod logs;
mod page;
mod tenants;
