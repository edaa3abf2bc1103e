//! Writes a model's output in each chat format, and reads back what a client gets of it.

use serde_json::{Value, json};

use super::dialogue::{CHAT, ask, message};
use super::scripted_model::FUNCTION_FORMAT;
use super::server::Server;

pub const FORMATS: [&str; 6] = ["glm-4.7", "glm-4.5", "qwen3", "qwen3.5", "minimax-m2", FUNCTION_FORMAT];

pub fn function(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

/// Some reasoning, from where the format's prompt leaves off.
pub fn open_reasoning(format: &str, reasoning: &str) -> String {
    let opening = if matches!(format, "glm-4.5" | "qwen3") { "<think>" } else { "" };
    format!("{opening}{reasoning}")
}

pub fn closed_reasoning(format: &str) -> String {
    open_reasoning(format, "hm</think>")
}

/// A call with string arguments, as the format writes it.
pub fn call(format: &str, name: &str, arguments: &[(&str, &str)]) -> String {
    let argument = |&(key, value): &(&str, &str)| match format {
        "glm-4.7" => format!("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"),
        "glm-4.5" => format!("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"),
        "qwen3" => format!("\"{key}\": \"¦{value}¦\""),
        "minimax-m2" => format!("<parameter name=\"{key}\">¦{value}¦</parameter>\n"),
        _ => format!("<parameter={key}>\n¦{value}¦\n</parameter>\n"),
    };
    let list =
        arguments.iter().map(argument).collect::<Vec<_>>().join(if format == "qwen3" { ", " } else { "" });
    match format {
        "glm-4.7" => format!("<tool_call>{name}{list}</tool_call>"),
        "glm-4.5" => format!("<tool_call>{name}\n{list}</tool_call>"),
        "qwen3" => format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {{{list}}}}}\n</tool_call>"),
        "minimax-m2" => {
            format!("<minimax:tool_call>\n<invoke name=\"{name}\">\n{list}</invoke>\n</minimax:tool_call>")
        }
        _ => format!("<tool_call>\n<function={name}>\n{list}</function>\n</tool_call>"),
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct ParsedReply {
    pub reasoning: String,
    pub content: String,
    /// The name and arguments of each call that a client could run.
    pub calls: Vec<(String, Value)>,
}

/// Joins a whole reply's message, or a stream's deltas.
pub fn join_deltas<'a>(deltas: impl IntoIterator<Item = &'a Value>) -> ParsedReply {
    let mut parsed = ParsedReply::default();
    let mut calls: Vec<(String, String)> = Vec::new();
    for delta in deltas {
        parsed.reasoning += delta["reasoning_content"].as_str().unwrap_or_default();
        parsed.content += delta["content"].as_str().unwrap_or_default();
        for call in delta["tool_calls"].as_array().into_iter().flatten() {
            if let Some(name) = call["function"]["name"].as_str() {
                calls.push((name.into(), String::new()));
            }
            calls.last_mut().unwrap().1 += call["function"]["arguments"].as_str().unwrap();
        }
    }
    let whole = calls.into_iter().filter_map(|(name, json)| Some((name, serde_json::from_str(&json).ok()?)));
    ParsedReply { calls: whole.collect(), ..parsed }
}

/// The reply to a request with these fields. The stream must agree with it.
#[track_caller]
pub fn parsed_reply(server: &Server, fields: Value) -> ParsedReply {
    let request = ask("Hi", fields);
    let reply = server.post(CHAT, &request);
    let whole = join_deltas([message(&reply)]);
    let chunks: Vec<Value> = server.stream(CHAT, request).collect();
    assert_eq!(join_deltas(chunks.iter().map(|chunk| &chunk["choices"][0]["delta"])), whole);
    assert!(!whole.calls.is_empty() || reply["choices"][0]["finish_reason"] != "tool_calls");
    whole
}

pub fn calls(list: &[(&str, Value)]) -> Vec<(String, Value)> {
    list.iter().map(|(name, arguments)| (name.to_string(), arguments.clone())).collect()
}
