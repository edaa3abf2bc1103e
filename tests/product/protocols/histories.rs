//! Nothing that a client keeps in its history makes later requests fail.

use serde_json::{Value, json};

use crate::support::dialogue::{CHAT, user};
use crate::support::protocols::{MESSAGES, PROTOCOLS, RESPONSES, after_tool, logged_prompt, request};
use crate::support::server::{Server, assert_contains};

const NOTE: &str = "[image left out: this model reads text only]";

fn image(path: &str) -> Value {
    match path {
        CHAT => json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}),
        MESSAGES => {
            json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}})
        }
        _ => json!({"type": "input_image", "image_url": "data:image/png;base64,AA=="}),
    }
}

fn short(path: &str, history: Value) -> Value {
    request(path, history, json!({"max_tokens": 1}))
}

#[test]
fn an_image_is_refused_only_where_the_user_has_just_attached_it() {
    let server = Server::start(&["--log-prompts"]);
    for path in PROTOCOLS {
        let attached = json!({"role": "user", "content": [{"type": "text", "text": "See"}, image(path)]});
        let reminder = json!({"role": "system", "content": "It is late."});
        for history in [json!([attached]), json!([attached, reminder])] {
            let (status, refusal) = server.try_post(path, short(path, history));
            assert_eq!(status, 400);
            if path == MESSAGES {
                // Claude Code matches on the whole of it.
                assert_eq!(refusal["error"]["message"], "ruminate does not support image input.");
            } else {
                assert_contains(&refusal.to_string(), &["[0].content[1]", "image", "leave it out"]);
            }
        }
        let mut relayed = after_tool(path, "Done".into());
        relayed.as_array_mut().unwrap().push(attached.clone());
        for history in
            [json!([attached, user("Never mind.")]), after_tool(path, json!([image(path)])), relayed]
        {
            assert_contains(&logged_prompt(&server, path, short(path, history)), &[NOTE]);
        }
    }
}

#[test]
fn half_an_emoji_becomes_a_replacement_character() {
    let server = Server::start(&["--log-prompts"]);
    for path in PROTOCOLS {
        let body = short(path, after_tool(path, "cut HIGH, LOW and HIGHLOW".into())).to_string();
        let body = body.replace("HIGH", r"\ud83d").replace("LOW", r"\ude00");
        assert_contains(&logged_prompt(&server, path, body), &["cut \u{fffd}, \u{fffd} and 😀"]);
    }
    let mut history = after_tool(CHAT, "Done".into());
    history[1]["tool_calls"][0]["function"]["arguments"] = r#"{"at": "a\ud83d"}"#.into();
    assert_contains(
        &logged_prompt(&server, CHAT, short(CHAT, history)),
        &["<arg_key>at</arg_key><arg_value>a\u{fffd}<"],
    );
}

#[test]
fn a_body_that_is_not_utf8_is_refused() {
    let server = Server::start(&[]);
    for path in PROTOCOLS {
        let text = short(path, json!([user("Un café")])).to_string();
        let latin_1: Vec<u8> = text.chars().map(|letter| letter as u8).collect();
        let utf_16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for body in [latin_1, utf_16] {
            let mut response = server.agent.post(format!("{}{path}", server.url)).send(body).unwrap();
            assert_eq!(response.status(), 400);
            assert_contains(&response.body_mut().read_to_string().unwrap(), &["not UTF-8"]);
        }
    }
}

#[test]
fn blocks_of_text_reach_the_model_and_others_leave_a_note() {
    let server = Server::start(&["--log-prompts"]);
    let text = |text| json!([{"type": "text", "text": text}]);
    let readable = json!([
        {"type": "document", "title": "Memo", "source": {"type": "text", "media_type": "text/plain", "data": "Plain"}},
        {"type": "document", "source": {"type": "content", "content": text("Chunked")}},
        {"type": "search_result", "title": "Hit", "source": "wiki/7", "content": text("Found")},
    ]);
    for history in [json!([{"role": "user", "content": readable}]), after_tool(MESSAGES, readable)] {
        let shown = logged_prompt(&server, MESSAGES, short(MESSAGES, history));
        assert_contains(&shown, &["Memo", "Plain", "Chunked", "Hit", "wiki/7", "Found"]);
    }
    let pdf = json!({"role": "user", "content": [{"type": "document", "source": {"type": "base64", "data": "AA=="}}]});
    let (status, refusal) = server.try_post(MESSAGES, short(MESSAGES, json!([pdf])));
    assert_eq!(status, 400);
    assert_contains(&refusal.to_string(), &["messages[0].content[0]", "does not support PDF input"]);
    let searched =
        json!({"role": "assistant", "content": [{"type": "server_tool_use", "name": "web_search"}]});
    let history = json!([user("Hi"), searched, user("So?")]);
    assert_contains(
        &logged_prompt(&server, MESSAGES, short(MESSAGES, history)),
        &["[server_tool_use left out"],
    );
    for path in PROTOCOLS {
        let history = after_tool(path, json!({"degrees": 21}));
        assert_contains(&logged_prompt(&server, path, short(path, history)), &["degrees", "21"]);
    }
    let history = json!([user("Hi"), {"type": "web_search_call", "id": "w"}]);
    assert_eq!(server.post(RESPONSES, short(RESPONSES, history))["warnings"][0]["param"], "input[1]");
    let compacted = json!([{"type": "compaction", "encrypted_content": "gAAA"}, user("Go on")]);
    assert_eq!(server.try_post(RESPONSES, short(RESPONSES, compacted)).0, 400);
}

#[test]
fn the_model_learns_that_a_tool_failed() {
    let server = Server::start(&["--log-prompts"]);
    let mut history = after_tool(MESSAGES, "No such file".into());
    assert!(!logged_prompt(&server, MESSAGES, short(MESSAGES, history.clone())).contains("failed"));
    history[2]["content"][0]["is_error"] = true.into();
    assert_contains(&logged_prompt(&server, MESSAGES, short(MESSAGES, history)), &[r"failed]\nNo such file"]);
}
