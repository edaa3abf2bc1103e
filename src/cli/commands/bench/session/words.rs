//! Made-up text of a given length, which is the same in every run.

use serde_json::json;

use crate::{Message, Tool, ToolCall};

/// Words that are one token each for a real model.
const VOCABULARY: &str = "the a to and of in is it file read test line code run next then check value list name \
    time will need tool say add new old first last error path data call";

pub struct Words {
    vocabulary: Vec<&'static str>,
    rng: fastrand::Rng,
    calls: usize,
}

impl Default for Words {
    fn default() -> Self {
        Self {
            vocabulary: VOCABULARY.split_whitespace().collect(),
            rng: fastrand::Rng::with_seed(0),
            calls: 0,
        }
    }
}

impl Words {
    /// So many words tell how many tokens a word takes.
    pub const SAMPLE: usize = 200;

    pub fn take(&mut self, count: usize) -> String {
        let Self { vocabulary, rng, .. } = self;
        (0..count).map(|_| vocabulary[rng.usize(..vocabulary.len())]).collect::<Vec<_>>().join(" ")
    }

    pub fn answer(&mut self, reasoning: usize, content: usize) -> Message {
        Message { reasoning: Some(self.take(reasoning)), ..Message::assistant(self.take(content)) }
    }

    /// A reply that calls a tool of [`tool`]'s form, and the result.
    pub fn tool_step(&mut self, tool: &str, reasoning: usize, query: usize, result: usize) -> [Message; 2] {
        self.calls += 1;
        let arguments = json!({"query": self.take(query)}).to_string();
        // Mistral's templates take only ids of nine letters and digits.
        let call = ToolCall::new(format!("call{:05}", self.calls), tool, arguments);
        let result = Message::tool_result(&call.id, self.take(result));
        let reasoning = Some(self.take(reasoning));
        [Message { reasoning, tool_calls: vec![call], ..Message::assistant("") }, result]
    }
}

/// A tool that takes one text.
pub fn tool(name: &str, description: &str) -> Tool {
    let parameters =
        json!({"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]});
    Tool::new(name, description, parameters)
}
