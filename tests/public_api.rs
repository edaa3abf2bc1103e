//! Compiles the server as an outside crate would, so that it can use nothing but what the library exports.

use ruminate::*;

#[allow(dead_code, unused_imports)]
#[path = "../src/server/mod.rs"]
mod server;
