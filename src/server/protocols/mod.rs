//! One folder for each wire protocol.
//!
//! A new one supplies a function from a body to a `RouteAction`, a `Protocol` that writes the reply's events, and a
//! line in `http/routes.rs`.

pub mod anthropic;
pub mod openai;
pub mod responses;
