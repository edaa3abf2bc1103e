//! `ruminate bench`.

mod cache_test;
mod counts;
mod publishing;
mod recording;
mod sessions;
#[cfg(unix)]
mod tasks;
