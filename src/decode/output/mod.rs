//! From sampled tokens to text and events: detokenising, stop strings, and the finished message.

mod message_builder;
mod stop_strings;
mod token_parser;
mod utf8;

pub use message_builder::MessageBuilder;
pub use stop_strings::StopStrings;
pub use token_parser::{TokenParser, cut_before};
