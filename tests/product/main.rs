//! The product as its users meet it: the binary over HTTP and on the command line, and the public library.

mod bench;
mod cache;
mod chat;
mod cli;
mod engine;
mod hub;
mod images;
mod models;
mod protocols;
mod released;
mod server;
mod support;
