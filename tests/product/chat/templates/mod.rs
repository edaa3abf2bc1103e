//! From messages to a prompt.

mod built_in;
mod changes;
mod custom;
mod dropped_content;

use serde_json::{Value, json};

use crate::support::dialogue::user;
use crate::support::files::{path_str, write_files};
use crate::support::server::Server;

fn prompt(server: &Server, body: &Value) -> String {
    server.post("/tokenize", body)["prompt"].as_str().unwrap().to_owned()
}

fn second_turn(reply: Value, mut fields: Value) -> Value {
    fields["messages"] = json!([user("Q"), reply, user("U")]);
    fields
}

fn reasoned_reply() -> Value {
    json!({"role": "assistant", "content": "A", "reasoning_content": "r"})
}

fn serve_with(source: &str, flags: &[&str]) -> Server {
    let (_folder, file) = write_files(&[("own.jinja".into(), source.into())]);
    Server::start(&[&["--chat-template", path_str(&file)], flags].concat())
}
