//! The HTTP server, whatever the protocol: access, connections, limits and logs.

mod access;
mod connections;
mod idle_unload;
mod limits;
mod logs;
mod page;
mod several_models;
mod tenants;
