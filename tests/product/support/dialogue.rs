//! A client for the demo model's dialogues. What it should answer is in `scripts/demo/demo_dialogues.py`.

use serde_json::{Value, json};

use super::server::Server;

pub const CHAT: &str = "/v1/chat/completions";
pub const PICK: &str = "Pick a secret number.";
pub const RECALL: &str = "What was the secret?";

pub fn tool(name: &str) -> Value {
    let (description, keys, kind): (_, &[&str], _) = match name {
        "get_weather" => ("Weather in a city", &["city"], "string"),
        "add" => ("Add two integers", &["a", "b"], "integer"),
        "write_file" => ("Write a file", &["path", "content"], "string"),
        _ => ("Current time", &[], ""),
    };
    let properties: Value = keys.iter().map(|&key| (key, json!({"type": kind}))).collect();
    let parameters = json!({"type": "object", "properties": properties, "required": keys});
    json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
}

pub fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

/// A request with one user message, and these other fields.
pub fn ask(text: &str, mut fields: Value) -> Value {
    fields["messages"] = json!([user(text)]);
    fields
}

pub fn message(reply: &Value) -> &Value {
    &reply["choices"][0]["message"]
}

pub fn count(value: &Value) -> usize {
    value.as_u64().unwrap() as usize
}

pub fn cached(reply: &Value) -> usize {
    count(&reply["usage"]["prompt_tokens_details"]["cached_tokens"])
}

pub fn computed(reply: &Value) -> usize {
    count(&reply["usage"]["prompt_tokens"]) - cached(reply)
}

/// What recalling must give, going by the reasoning of the reply that picked.
pub fn recalled(picked: &Value) -> String {
    message(picked)["reasoning_content"].as_str().unwrap().trim().replace("The secret is", "It was")
}

/// A request body whose history grows.
#[derive(Clone)]
pub struct Dialogue(pub Value);

impl Dialogue {
    pub fn new(mut fields: Value) -> Self {
        fields["messages"] = json!([]);
        Self(fields)
    }

    pub fn messages(&mut self) -> &mut Vec<Value> {
        self.0["messages"].as_array_mut().unwrap()
    }

    /// Sends the history, and appends the reply.
    #[track_caller]
    pub fn send(&mut self, server: &Server) -> Value {
        let reply = server.post(CHAT, &self.0);
        self.messages().push(message(&reply).clone());
        reply
    }

    #[track_caller]
    pub fn say(&mut self, server: &Server, text: &str) -> Value {
        self.messages().push(user(text));
        self.send(server)
    }

    /// Answers each call of the last reply with `result`.
    pub fn run_tools(&mut self, result: &str) -> usize {
        let calls = self.messages().last().unwrap()["tool_calls"].as_array().cloned().unwrap_or_default();
        self.messages().extend(
            calls.iter().map(|call| json!({"role": "tool", "tool_call_id": call["id"], "content": result})),
        );
        calls.len()
    }
}
