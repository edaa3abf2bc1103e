//! A miss is explained, and dropped reasoning can be restored.

use serde_json::{Value, json};

use crate::support::dialogue::{Dialogue, PICK, RECALL, message, recalled, tool, user};
use crate::support::server::{Server, wait_for};

fn miss(reply: &Value) -> Option<(u64, &str)> {
    let miss = &reply["cache_miss"];
    Some((miss["message_index"].as_u64()?, miss["cause"].as_str()?))
}

#[test]
fn each_cause_is_named_with_its_message() {
    type Change = fn(&mut Value);
    let cases: [(Change, _); 8] = [
        (|_| {}, None),
        (|body| body["messages"] = json!([body["messages"][0]]), None),
        (|body| body["clear_thinking"] = true.into(), Some((2, "reasoning_cleared"))),
        (|body| body["messages"][4]["reasoning_content"] = Value::Null, Some((4, "reasoning_dropped"))),
        (
            |body| body["messages"][0]["content"] = "Answer in plain words.".into(),
            Some((0, "message_changed")),
        ),
        (|body| body["messages"][3]["content"] = "Say lemon.".into(), Some((3, "message_changed"))),
        (|body| body["messages"][4]["content"] = "No.".into(), Some((4, "message_changed"))),
        (|body| body["tools"] = json!([tool("add")]), Some((0, "tools_changed"))),
    ];
    for (change, expected) in cases {
        let server = Server::start(&[]);
        let mut dialogue = Dialogue::new(json!({"clear_thinking": false, "max_tokens": 80}));
        dialogue.messages().push(json!({"role": "system", "content": "Be brief."}));
        dialogue.say(&server, PICK);
        dialogue.say(&server, "Say tiger.");
        change(&mut dialogue.0);
        assert_eq!(miss(&dialogue.say(&server, RECALL)), expected);
        if let Some((_, cause)) = expected {
            wait_for("the log line", || server.log().contains(cause));
        }
        server.wait_until_idle();
        assert_eq!(miss(&dialogue.say(&server, "Say apple.")), None, "a miss is reported once");
    }
}

#[test]
fn another_effort_is_blamed_only_where_the_format_states_it_first() {
    for (format, effort, expected) in [
        ("glm-5.2", "high", Some((0, "effort_changed"))),
        ("glm-5.2", "none", Some((0, "effort_changed"))),
        ("glm-5.2", "xhigh", None),
        ("glm-4.7", "high", None),
    ] {
        let server = Server::start(&["--chat-template", format]);
        let mut dialogue = Dialogue::new(json!({"clear_thinking": false, "max_tokens": 20}));
        dialogue.say(&server, "Say tiger.");
        dialogue.0["reasoning_effort"] = effort.into();
        assert_eq!(miss(&dialogue.say(&server, "Say lemon.")), expected, "{format}, {effort}");
    }
}

#[test]
fn a_temporary_message_that_goes_is_named() {
    let server = Server::start(&["--no-prewarm"]);
    let mut dialogue = Dialogue::new(json!({"clear_thinking": false, "max_tokens": 20}));
    let once = json!({"role": "system", "content": "Once.", "clear_at": "next_user_message"});
    dialogue.messages().extend([user("Say tiger."), once]);
    dialogue.send(&server);
    assert_eq!(miss(&dialogue.say(&server, "Say lemon.")), Some((1, "message_changed")));
}

/// An agent has its history summarised with other tools, and goes on with the first ones.
#[test]
fn other_tools_are_not_blamed_for_what_the_cache_had() {
    let server = Server::start(&[]);
    let mut dialogue =
        Dialogue::new(json!({"clear_thinking": false, "tools": [tool("add")], "max_tokens": 30}));
    dialogue.say(&server, "Say tiger.");
    let mut summary = dialogue.clone();
    summary.0["tools"] = json!([tool("get_time")]);
    assert_eq!(miss(&summary.say(&server, "Say lemon.")), Some((0, "tools_changed")));
    summary.0["tools"] = dialogue.0["tools"].take();
    summary.messages()[0]["content"] = "A summary.".into();
    assert_eq!(miss(&summary.say(&server, "Say apple.")), Some((0, "message_changed")));
}

#[test]
fn clearing_is_a_miss_only_without_prewarm() {
    for (flags, expected) in [(&[][..], None), (&["--no-prewarm"], Some((1, "reasoning_cleared")))] {
        let server = Server::start(flags);
        let mut dialogue = Dialogue::new(json!({}));
        dialogue.say(&server, PICK);
        server.wait_until_idle();
        assert_eq!(miss(&dialogue.say(&server, RECALL)), expected);
    }
}

#[test]
fn eviction_is_explained() {
    let server = Server::start(&["--cache-tokens", "256"]);
    let mut dialogue = Dialogue::new(json!({"clear_thinking": false}));
    dialogue.say(&server, PICK);
    server.post("/v1/completions", json!({"prompt": vec![7; 250], "max_tokens": 1}));
    assert_eq!(miss(&dialogue.say(&server, RECALL)), Some((0, "evicted")));
}

#[test]
fn reasoning_is_restored_only_where_one_reply_fits() {
    let server = Server::start(&["--restore-reasoning"]);
    let start = Dialogue::new(json!({"clear_thinking": false}));
    let mut dialogue = start.clone();
    let picked = dialogue.say(&server, PICK);
    dialogue.messages()[1]["reasoning_content"] = Value::Null;
    let reply = dialogue.clone().say(&server, RECALL);
    assert_eq!(message(&reply)["content"], recalled(&picked));
    assert_eq!(miss(&reply), None);

    let mut other = start;
    other.0["temperature"] = 1.into();
    other.0["seed"] = 5.into();
    assert_ne!(recalled(&other.say(&server, PICK)), recalled(&picked));
    let reply = dialogue.say(&server, RECALL);
    assert_eq!(message(&reply)["content"], "I do not remember.");
    assert_eq!(miss(&reply), Some((1, "reasoning_dropped")));
}
