//! What is computed before it is asked for: a turn's cleared form as its tools run, and a prompt that a client names.

use serde_json::{Value, json};

use crate::support::agent_loop::tokens_in;
use crate::support::dialogue::{CHAT, Dialogue, PICK, RECALL, cached, computed, count, message, tool, user};
use crate::support::files::{checkpoint, path_str};
use crate::support::protocols::{MESSAGES, PROTOCOLS, RESPONSES, merged, request};
use crate::support::server::Server;

const PREWARMED: &str = r#"prefill_tokens_total{kind="prewarm"}"#;
const HYBRID: &str = "GLM-5.3-Flash";

fn plain_and_hybrid() -> [Server; 2] {
    [Server::start(&[]), Server::start(&["--model", path_str(&checkpoint(HYBRID)), "--device", "cpu"])]
}

#[test]
fn each_step_of_a_tool_loop_is_prewarmed_once_while_its_tools_run() {
    let hybrid = checkpoint(HYBRID);
    for flags in [
        &[][..],
        &["--chat-template", "glm-4.5"],
        &["--model", path_str(&hybrid)],
        &["--model", path_str(&checkpoint("Qwen3.5-35B-A3B"))],
    ] {
        let server = Server::start(flags);
        let mut dialogue = Dialogue::new(json!({
            "tools": [tool("get_time")], "tool_choice": "required", "parallel_tool_calls": false,
            "clear_thinking": true, "thinking_budget": 8, "max_tokens": 200, "temperature": 1, "seed": 1,
        }));
        let result = "The river is green at night. ".repeat(20);
        let result_tokens = tokens_in(&server, &result);
        dialogue.say(&server, "What time is it?");
        for step in 0..4 {
            server.wait_until_idle();
            let prewarmed = server.metric(PREWARMED);
            assert!(
                (step * result_tokens..(step + 1) * result_tokens).contains(&prewarmed),
                "{flags:?}: {prewarmed}"
            );
            assert_eq!(dialogue.run_tools(&result), 1);
            assert_eq!(dialogue.send(&server)["cache_miss"], Value::Null, "{flags:?}");
        }
        // The user breaks in before the turn is over.
        server.wait_until_idle();
        dialogue.run_tools("ok");
        let reply = dialogue.say(&server, "Stop.");
        assert!(computed(&reply) < result_tokens / 2, "{flags:?}: {}", reply["usage"]);
    }
}

#[test]
fn a_reply_that_is_cut_in_its_reasoning_is_not_prewarmed() {
    let server = Server::start(&[]);
    let reply = Dialogue::new(json!({"max_tokens": 2})).say(&server, "Say tiger.");
    assert!(message(&reply)["reasoning_content"].is_string());
    server.wait_until_idle();
    assert_eq!(server.metric(PREWARMED), 0);
}

#[test]
fn a_prompt_is_prefilled_on_request_on_every_protocol() {
    let by_option = PROTOCOLS.map(|path| (path, json!({"prompt_cache_options": {"prewarm": true}})));
    let ways = by_option.into_iter().chain([(MESSAGES, json!({"max_tokens": 0}))]);
    for server in plain_and_hybrid() {
        for (salt, (path, fields)) in ways.clone().enumerate() {
            let history = json!([user(&"Say tiger. ".repeat(30))]);
            let body =
                request(path, history.clone(), json!({"max_tokens": 5, "cache_salt": salt.to_string()}));
            let reply = server.post(path, merged(body, fields));
            assert!(reply["warnings"].is_null(), "{reply}");
            match path {
                CHAT => assert_eq!(reply["usage"]["completion_tokens"], 0),
                MESSAGES => {
                    assert_eq!([&reply["content"], &reply["stop_reason"]], [&json!([]), &json!("max_tokens")])
                }
                _ => assert_eq!([&reply["output"], &reply["status"]], [&json!([]), &json!("completed")]),
            }
            let real = request(CHAT, history, json!({"max_tokens": 1, "cache_salt": salt.to_string()}));
            assert_eq!(computed(&server.post(CHAT, real)), 1, "{path}");
        }
    }
}

#[test]
fn a_chat_that_ends_with_an_answer_is_prefilled_for_its_next_turn_in_the_other_mode() {
    for server in plain_and_hybrid() {
        let mut dialogue =
            Dialogue::new(json!({"clear_thinking": false, "max_tokens": 30, "thinking_budget": 12}));
        for _ in 0..3 {
            dialogue.say(&server, PICK);
        }
        dialogue.0["clear_thinking"] = true.into();
        let prewarm =
            server.post(CHAT, merged(dialogue.0.clone(), json!({"prompt_cache_options": {"prewarm": true}})));
        assert!(computed(&prewarm) > 0);
        assert_eq!(server.metric(PREWARMED), computed(&prewarm));
        let reply = dialogue.say(&server, RECALL);
        assert_eq!(cached(&reply), count(&prewarm["usage"]["prompt_tokens"]));
        assert_eq!(reply["cache_miss"], Value::Null);
    }
}

#[test]
fn a_stored_prewarm_adds_no_message_to_its_chain() {
    let server = Server::start(&[]);
    let prewarm = server.post(RESPONSES, json!({"input": "Hi", "prompt_cache_options": {"prewarm": true}}));
    let tokens = |body| server.post("/v1/responses/input_tokens", body)["input_tokens"].clone();
    assert_eq!(
        tokens(json!({"previous_response_id": prewarm["id"], "input": PICK})),
        tokens(json!({"input": [user("Hi"), user(PICK)]}))
    );
}

#[test]
fn a_reply_after_a_temporary_message_is_prewarmed_without_it_in_preserved_mode_too() {
    for server in plain_and_hybrid() {
        let mut dialogue =
            Dialogue::new(json!({"clear_thinking": false, "max_tokens": 60, "thinking_budget": 40}));
        let question = "Say tiger. ".repeat(40);
        dialogue.messages().push(user(&question));
        dialogue
            .messages()
            .push(json!({"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}));
        dialogue.send(&server);
        server.wait_until_idle();
        assert!(server.metric(PREWARMED) < tokens_in(&server, &question));
        let reply = dialogue.say(&server, "Hi");
        assert!(
            computed(&reply) <= tokens_in(&server, "<|user|>Hi<|assistant|><think>"),
            "{}",
            reply["usage"]
        );
    }
}
