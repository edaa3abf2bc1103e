//! One module for each command, with its `Args` and its `run`. No command uses another.

pub mod bench;
pub mod chat;
pub mod completions;
pub mod doctor;
pub mod launch;
pub mod list;
pub mod pull;
pub mod rm;
pub mod serve;
