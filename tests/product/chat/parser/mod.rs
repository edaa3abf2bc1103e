//! The output parser, through the public API.

mod cases;
mod damaged_calls;
mod properties;
