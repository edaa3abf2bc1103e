//! Plays an agent's turns on the demo model, and checks that each computes only its new tokens.

use serde_json::{Value, json};

use super::dialogue::{Dialogue, computed, count, tool, user};
use super::server::Server;

pub fn tokens_in(server: &Server, text: &str) -> usize {
    count(&server.post("/tokenize", json!({"prompt": text}))["count"])
}

pub fn agent_dialogue(clear: bool) -> Dialogue {
    Dialogue::new(json!({"tools": [tool("write_file")], "clear_thinking": clear, "max_tokens": 60}))
}

/// One user turn with its tool loop. Each request may compute its new messages and one token more.
#[track_caller]
pub fn play_turn(server: &Server, dialogue: &mut Dialogue, turn: usize) -> usize {
    let question = format!("Save {} to a.txt.", ["tiger", "true", "7"][turn % 3]);
    let mut new = format!("<|user|>{question}");
    let is_first = dialogue.messages().is_empty();
    dialogue.messages().push(user(&question));
    for step in 0..3 {
        let reply = dialogue.send(server);
        if !(is_first && step == 0) {
            let most = tokens_in(server, &format!("{new}<|assistant|><think>")) + 1;
            assert!(
                computed(&reply) <= most && reply["cache_miss"].is_null(),
                "turn {turn}, step {step}, at most {most}: {reply}"
            );
        }
        reformat(dialogue.messages().last_mut().unwrap());
        let calls = if step < 2 { dialogue.run_tools("ok") } else { 0 };
        if calls == 0 {
            return step;
        }
        new = format!("<|observation|>{}", "<tool_response>ok</tool_response>".repeat(calls));
    }
    0
}

/// Changes all of a reply that a client may change without meaning to.
fn reformat(reply: &mut Value) {
    let fields = reply.as_object_mut().unwrap();
    if let Some(reasoning) = fields.remove("reasoning_content") {
        fields.insert("reasoning".into(), reasoning.as_str().unwrap().trim().into());
    }
    for call in fields.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        let mut arguments: Value =
            serde_json::from_str(call["function"]["arguments"].as_str().unwrap()).unwrap();
        arguments.sort_all_objects();
        call["function"]["arguments"] = format!("{arguments:#}").into();
        call["id"] = "renamed".into();
    }
}
