//! Starts a request's replies, and drives a `Protocol` to write their events as a stream or as one body.

pub mod action;
pub mod blocks;
pub mod early;
pub mod protocol;
pub mod writer;
