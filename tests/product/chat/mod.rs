//! Chat formats: from messages to a prompt, and from a model's output to reasoning, an answer and calls.

mod grammars;
mod parser;
mod reasoning;
mod replies;
mod schema_validation;
mod templates;
