//! One conversation in the words of each chat protocol.

use serde_json::{Value, json};

use super::dialogue::{CHAT, user};
use super::server::{Server, wait_for};

pub const MESSAGES: &str = "/v1/messages";
pub const RESPONSES: &str = "/v1/responses";
pub const COMPLETIONS: &str = "/v1/completions";
pub const PROTOCOLS: [&str; 3] = [CHAT, MESSAGES, RESPONSES];

/// `base` with the fields of `more`, which win.
pub fn merged(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// A request with this history, and these other fields.
pub fn request(path: &str, history: Value, fields: Value) -> Value {
    let key = if path == RESPONSES { "input" } else { "messages" };
    merged(json!({key: history}), fields)
}

pub fn greeting(path: &str, fields: Value) -> Value {
    request(path, json!([user("Hi")]), merged(json!({"max_tokens": 1}), fields))
}

/// A greeting, a call and its result.
pub fn after_tool(path: &str, output: Value) -> Value {
    match path {
        CHAT => json!([
            user("Hi"),
            {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "c", "content": output},
        ]),
        MESSAGES => json!([
            user("Hi"),
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": output}]},
        ]),
        _ => json!([
            user("Hi"),
            {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": output},
        ]),
    }
}

/// What the model is given for a request, from a server with `--log-prompts`. The text is escaped as in the log.
#[track_caller]
pub fn logged_prompt(server: &Server, path: &str, body: impl ToString) -> String {
    let prompts = || -> Vec<String> {
        server.log().lines().filter_map(|line| Some(line.split_once("TRACE ")?.1.to_owned())).collect()
    };
    let before = prompts().len();
    server.post(path, body);
    wait_for("the prompt in the log", || prompts().len() > before);
    prompts().remove(before)
}

pub fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

pub fn of_type<'a>(events: &'a [Value], kind: &str) -> Vec<&'a Value> {
    events.iter().filter(|event| event["type"] == kind).collect()
}

/// The fields that a reply says were not obeyed.
pub fn warning_params(reply: &Value) -> Vec<&str> {
    reply["warnings"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|warning| warning["param"].as_str().unwrap())
        .collect()
}
