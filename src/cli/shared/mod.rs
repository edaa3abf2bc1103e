//! What several commands use, apart from flags.

pub mod client;
pub mod executor;
pub mod log;
pub mod own_server;
pub mod progress;
pub mod proxies;
pub mod signals;
pub mod state_dir;
pub mod terminal;
