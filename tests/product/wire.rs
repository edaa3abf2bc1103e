//! One conversation in the words of each chat protocol, and raw sockets for what no client would send.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::dialogue::{CHAT, user};
use crate::server::Server;

pub const MESSAGES: &str = "/v1/messages";
pub const RESPONSES: &str = "/v1/responses";
pub const COMPLETIONS: &str = "/v1/completions";
pub const PROTOCOLS: [&str; 3] = [CHAT, MESSAGES, RESPONSES];

pub fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// A request with this history, and these other fields.
pub fn request(path: &str, history: Value, fields: Value) -> Value {
    let key = if path == RESPONSES { "input" } else { "messages" };
    with(json!({key: history}), fields)
}

pub fn greeting(path: &str, fields: Value) -> Value {
    request(path, json!([user("Hi")]), with(json!({"max_tokens": 1}), fields))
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

/// What the model is given for a request, from a server with `--log-prompts`. It is escaped as in the log.
#[track_caller]
pub fn prompt(server: &Server, path: &str, body: impl ToString) -> String {
    let prompts = || -> Vec<String> {
        server.log().lines().filter_map(|line| Some(line.split_once("TRACE ")?.1.to_owned())).collect()
    };
    let before = prompts().len();
    server.post(path, body);
    crate::server::wait_for("the prompt in the log", || prompts().len() > before);
    prompts().remove(before)
}

pub fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

pub fn of_type<'a>(events: &'a [Value], kind: &str) -> Vec<&'a Value> {
    events.iter().filter(|event| event["type"] == kind).collect()
}

/// The fields that a reply says were not obeyed.
pub fn warned(reply: &Value) -> Vec<&str> {
    reply["warnings"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|warning| warning["param"].as_str().unwrap())
        .collect()
}

/// Sends these bytes on a connection of their own, and leaves it open.
pub fn connect(url: &str, bytes: &str) -> TcpStream {
    let mut socket = TcpStream::connect(url.strip_prefix("http://").unwrap()).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    socket.write_all(bytes.as_bytes()).unwrap();
    socket
}

pub fn post_unread(server: &Server, path: &str, body: &Value) -> TcpStream {
    let body = body.to_string();
    connect(&server.url, &format!("POST {path} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()))
}

/// All that comes until the server hangs up.
pub fn rest_of(mut socket: TcpStream) -> String {
    let mut text = String::new();
    socket.read_to_string(&mut text).unwrap();
    text
}

pub fn raw_get(url: &str, path: &str, header: &str) -> String {
    rest_of(connect(url, &format!("GET {path} HTTP/1.1\r\n{header}\r\nConnection: close\r\n\r\n")))
}
