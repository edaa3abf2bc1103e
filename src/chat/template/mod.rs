//! Chat templates: the built-in formats, the probes that match a model's own template to one of them, and a
//! Jinja that renders as transformers does. A new chat format goes in `format`.

mod detect;
pub mod escape;
mod format;
mod jinja;
mod probes;
mod python;

pub use detect::Template;
pub use format::{ChatDialect, ChatFormat};
pub use python::{is_space, spaced_json};
