//! OpenAI's Chat Completions and Completions, and the tokeniser routes that vLLM and llama.cpp add to them.

pub mod chat;
pub mod completions;
mod envelope;
pub mod message;
pub mod tokenize;
