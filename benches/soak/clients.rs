//! What the soak's clients ask the demo model, and what it must answer.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::dialogue::{CHAT, Dialogue, PICK, RECALL, ask, message, recalled, tool};
use crate::server::Server;

const WORDS: [&str; 4] = ["tiger", "apple", "river", "stone"];

/// Has the model pick a secret of its own. Returns the dialogue, and what recalling must give.
pub fn pick_secret(server: &Server, fields: Value) -> (Dialogue, String) {
    let mut dialogue = Dialogue::new(fields);
    // Over all secrets, transformers gives a digit at least 0.75 of the best token's probability, and a token
    // that is off the script at most 0.31.
    dialogue.0["temperature"] = 1.into();
    dialogue.0["min_p"] = 0.5.into();
    let picked = dialogue.say(server, PICK);
    dialogue.0["temperature"] = 0.into();
    (dialogue, recalled(&picked))
}

/// One exchange of a random kind, on any protocol and in either mode.
pub fn converse(server: &Server, rng: &mut Rng) {
    let word = WORDS[rng.usize(..WORDS.len())];
    let say = format!("Say {word}.");
    let said = format!("You said {word}.");
    let clears = rng.bool();
    let mut fields = json!({"clear_thinking": clears, "cache_salt": rng.u8(..40).to_string()});
    match rng.u8(..8) {
        0 | 1 => {
            let (mut dialogue, secret) = pick_secret(server, fields);
            let expected = if clears { "I do not remember." } else { &secret };
            assert_eq!(message(&dialogue.say(server, RECALL))["content"], expected);
        }
        2 => add_with_tool(server, rng, fields),
        3 => assert_eq!(server.post("/v1/messages", ask(&say, fields))["content"][1]["text"], said),
        4 => {
            fields["input"] = say.into();
            let last = server.stream("/v1/responses", fields).last().unwrap();
            assert_eq!(last["response"]["output"][1]["content"][0]["text"], said);
        }
        5 => {
            fields["n"] = 2.into();
            fields["response_format"] = json!({"type": "json_schema", "schema": {"const": word}});
            let reply = server.post(CHAT, ask(&say, fields));
            assert_eq!(reply["choices"][1]["message"]["content"], json!(word).to_string());
        }
        6 => force_preemption(server, rng, 1),
        _ => {
            fields["ignore_eos"] = true.into();
            fields["max_tokens"] = 400.into();
            let stream = server.stream(CHAT, ask(&say.repeat(rng.usize(1..60)), fields));
            for chunk in stream.take(rng.usize(..40)) {
                assert!(chunk["error"].is_null(), "{chunk}");
            }
        }
    }
}

fn add_with_tool(server: &Server, rng: &mut Rng, mut fields: Value) {
    fields["tools"] = json!([tool("add")]);
    let mut dialogue = Dialogue::new(fields);
    let a = rng.u8(..10);
    let b = rng.u8(..10);
    let asked = dialogue.say(server, &format!("Add {a} and {b}."));
    let arguments = &message(&asked)["tool_calls"][0]["function"]["arguments"];
    assert_eq!(*arguments, json!({"a": a, "b": b}).to_string());
    dialogue.run_tools(&(a + b).to_string());
    assert_eq!(message(&dialogue.send(server))["content"], format!("The sum is {}.", a + b));
}

/// Replies that grow by several pages, so that some are pre-empted. Asked again, they must have the same bits.
pub fn force_preemption(server: &Server, rng: &mut Rng, replies: usize) {
    let prompts: Vec<Vec<u32>> = (0..replies).map(|_| (0..60).map(|_| rng.u32(..600)).collect()).collect();
    let body =
        json!({"prompt": prompts, "max_tokens": 140, "temperature": 0, "ignore_eos": true, "logprobs": 0});
    let first = server.post("/v1/completions", &body);
    assert_eq!(first["choices"], server.post("/v1/completions", &body)["choices"]);
}

/// Many short replies that all differ, each of which the ledger must remember.
pub fn fill_ledger(server: &Server, rng: &mut Rng, letters: &Value) {
    let fields = json!({
        "n": 128, "max_tokens": 2, "temperature": 100, "logit_bias": letters, "top_k": 52, "top_p": 1,
        "enable_thinking": false, "clear_thinking": false, "cache_salt": rng.u64(..).to_string(),
    });
    let reply = server.post(CHAT, ask("Hi", fields));
    let choices = reply["choices"].as_array().unwrap();
    assert_eq!(choices.len(), 128);
    for choice in choices {
        let content = choice["message"]["content"].as_str().unwrap();
        assert!(content.len() == 2 && content.bytes().all(|byte| byte.is_ascii_alphabetic()), "{choice}");
    }
}

/// A `logit_bias` that allows single letters only.
pub fn letters(server: &Server) -> Value {
    let id = |letter: char| server.post("/tokenize", json!({"prompt": letter}))["tokens"][0].to_string();
    ('a'..='z').chain('A'..='Z').map(|letter| (id(letter), 100)).collect()
}

/// A new text for the tokeniser's cache. Its tokens must spell it.
pub fn fill_tokenizer_cache(server: &Server, rng: &mut Rng) {
    let text: String = (0..20_000).map(|_| if rng.u8(..8) == 0 { ' ' } else { rng.alphanumeric() }).collect();
    let tokens = &server.post("/tokenize", json!({"prompt": text}))["tokens"];
    assert!(server.post("/detokenize", json!({"tokens": tokens}))["prompt"] == text);
}
