//! Makes up a session of given sizes.

use clap::value_parser;
use serde_json::json;

use super::Session;
use crate::{Message, Tool, ToolCall};

/// Words that are one token each for a real model.
const WORDS: &str = "the a to and of in is it file read test line code run next then check value list name \
    time will need tool say add new old first last error path data call";

#[derive(clap::Args)]
#[command(next_help_heading = "Generated session")]
pub struct SessionArgs {
    /// User turns
    #[arg(long, default_value_t = 6, value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    turns: u32,
    /// Tool calls in each turn, one after another
    #[arg(long, default_value_t = 2, value_name = "N", value_parser = value_parser!(u32).range(..=100))]
    tool_calls: u32,
    /// Words of reasoning before each call and answer, about a token each
    #[arg(long, default_value_t = 150, value_name = "N", value_parser = value_parser!(u32).range(..=100_000))]
    reasoning_tokens: u32,
    /// Words in each tool result, about a token each
    #[arg(long, default_value_t = 300, value_name = "N", value_parser = value_parser!(u32).range(..=100_000))]
    tool_result_tokens: u32,
}

impl SessionArgs {
    /// Equal sizes give the same session.
    pub fn generate(&self) -> Session {
        let mut rng = fastrand::Rng::with_seed(0);
        let vocabulary: Vec<_> = WORDS.split_whitespace().collect();
        let mut words = |count: u32| {
            (0..count).map(|_| vocabulary[rng.usize(..vocabulary.len())]).collect::<Vec<_>>().join(" ")
        };
        let mut messages = vec![Message::system(words(100))];
        for _ in 0..self.turns {
            messages.push(Message::user(words(20)));
            for _ in 0..self.tool_calls {
                let arguments = json!({"query": words(4)}).to_string();
                let call = ToolCall::new(format!("call_{}", messages.len()), "search", arguments);
                let result = Message::tool_result(&call.id, words(self.tool_result_tokens));
                let reasoning = Some(words(self.reasoning_tokens));
                messages.push(Message { reasoning, tool_calls: vec![call], ..Message::assistant("") });
                messages.push(result);
            }
            messages.push(Message {
                reasoning: Some(words(self.reasoning_tokens)),
                ..Message::assistant(words(40))
            });
        }
        let parameters =
            json!({"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]});
        let search = Tool::new("search", "Search the project", parameters);
        let tools = if self.tool_calls > 0 { vec![search] } else { Vec::new() };
        Session { messages, tools }
    }
}
