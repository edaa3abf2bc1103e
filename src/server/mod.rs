//! The HTTP server: one thin adapter for each wire protocol, onto the library's requests and events.
//!
//! `http` receives a body and picks an adapter in `protocols`. Once `models` has the request's model in memory, the
//! adapter reads the body, with the shared parts in `request`, into a `RouteAction`. Starting that gives events, which
//! `reply` has the adapter's `Protocol` write as a stream or as one body.
//!
//! Invariant: this module uses only what the library exports. `tests/public_api.rs` compiles it from outside.

// From outside, the library's structs can only be built by assigning to their fields.
#![allow(clippy::field_reassign_with_default)]

mod app;
mod blocking;
mod error;
mod http;
mod json;
pub(crate) mod models;
mod observe;
mod page;
mod private_files;
pub(crate) mod protocols;
pub(crate) mod recording;
mod reply;
pub(crate) mod request;
pub(crate) mod settings;
mod store;

pub use app::App;
pub use http::{router, serve};
pub use models::{Catalog, ModelLease, Models};
pub use observe::watcher::{ChatWatcher, ReplyWatcher};
pub use recording::Recorder;
pub use settings::ServerSettings;
