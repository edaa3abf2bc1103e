//! The commands other than `serve` and the downloads, and where flags come from.

mod chat;
mod completions;
mod config;
mod doctor;
mod launch;
