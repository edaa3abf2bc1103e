//! An agent that picks its thinking mode for each task: `cargo run --release --example agent`.
//!
//! A task that builds on earlier thought preserves it. One that stands alone runs on the shorter, cleared history.

use ruminate::ThinkingMode::{Interleaved, Preserved};
use ruminate::{ChatRequest, Finish, Message, Options, Runtime, Tool};
use serde_json::{Value, json};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runtime = Runtime::load("demo", &Options::default())?;
    let properties = json!({"a": {"type": "integer"}, "b": {"type": "integer"}});
    let add = Tool::new(
        "add",
        "Add two integers",
        json!({"type": "object", "properties": properties, "required": ["a", "b"]}),
    );
    let mut request = ChatRequest::default().with_tools([add]);

    for (task, needs_notes) in
        [("Pick a secret number.", false), ("Add 2 and 3.", false), ("What was the secret?", true)]
    {
        request.mode = Some(if needs_notes { Preserved } else { Interleaved });
        request.messages.push(Message::user(task));
        loop {
            let reply = runtime.chat(request.clone())?.wait()?;
            request.messages.push(reply.message.clone());
            for call in &reply.message.tool_calls {
                let arguments: Value = serde_json::from_str(&call.arguments)?;
                let sum: i64 = ["a", "b"].iter().filter_map(|key| arguments[key].as_i64()).sum();
                request.messages.push(Message::tool_result(&call.id, sum.to_string()));
            }
            if reply.finish != Finish::ToolCalls {
                let mode = reply.thinking.mode;
                let cached = reply.usage.cached_tokens;
                let computed = reply.usage.computed_tokens();
                println!(
                    "{task} -> {} ({mode:?}: {cached} cached, {computed} computed)",
                    reply.message.content
                );
                break;
            }
        }
    }
    Ok(())
}
