//! The product as its users meet it: the binary over HTTP and on the command line, and the public library.

mod access;
mod api;
mod bad_files;
mod commands;
mod dialogue;
mod disk;
mod engine;
mod files;
mod hub;
mod limits;
mod misses;
mod own_templates;
mod parser;
mod parser_damage;
mod parser_properties;
mod puppet;
mod quirks;
mod references;
mod replies;
mod reuse;
mod same_bits;
mod schemas;
mod server;
mod templates;
