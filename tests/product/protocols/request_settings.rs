//! A setting is obeyed, refused or reported, in whichever spelling it comes.

use serde_json::{Value, json};

use crate::support::dialogue::{CHAT, PICK, ask, count, message, user};
use crate::support::protocols::{
    COMPLETIONS, MESSAGES, PROTOCOLS, RESPONSES, greeting, joined, merged, of_type, request, warning_params,
};
use crate::support::server::{Server, assert_contains};

fn keeping(keep: Value) -> Value {
    json!({"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}})
}

#[test]
fn each_protocols_own_flag_beats_the_servers_mode() {
    let preserving = [
        keeping("all".into()),
        keeping(json!({"type": "all"})),
        json!({"reasoning": {"context": "all_turns"}}),
    ];
    let clearing = [
        keeping(json!({"type": "thinking_turns", "value": 1})),
        keeping(Value::Null),
        json!({"reasoning": {"context": "current_turn"}}),
    ];
    for (default, spellings, mode) in [("true", preserving, "preserved"), ("false", clearing, "interleaved")]
    {
        let server = Server::start(&["--clear-thinking", default]);
        for path in PROTOCOLS {
            for fields in &spellings {
                let reply = server.post(path, greeting(path, fields.clone()));
                assert_eq!(reply["thinking"]["mode"], mode, "{fields}");
                assert!(warning_params(&reply).is_empty(), "{reply}");
                let contrary = merged(fields.clone(), json!({"clear_thinking": default == "true"}));
                assert_eq!(server.try_post(path, greeting(path, contrary)).0, 400);
            }
        }
    }
}

#[test]
fn every_off_switch_turns_thinking_off() {
    let server = Server::start(&[]);
    for path in PROTOCOLS {
        for fields in [
            json!({"chat_template_kwargs": {"thinking": false}}),
            json!({"chat_template_kwargs": {"reasoning_effort": "none"}}),
            json!({"reasoning": {"enabled": false}}),
            json!({"think": false}),
            json!({"thinking": false}),
        ] {
            assert_eq!(
                server.post(path, greeting(path, fields.clone()))["thinking"]["enabled"],
                false,
                "{fields}"
            );
        }
    }
    let reply = server.post(CHAT, ask(PICK, json!({"reasoning": {"max_tokens": 2}, "max_tokens": 9})));
    assert_eq!(reply["usage"]["completion_tokens_details"]["reasoning_tokens"], 2);
}

#[test]
fn a_models_name_may_end_in_the_mode() {
    let server = Server::start(&["--thinking-mode", "preserved"]);
    for path in PROTOCOLS {
        let send = |model: &str, fields| {
            server.try_post(path, greeting(path, merged(json!({"model": model}), fields)))
        };
        for (model, mode) in
            [("org/glm:Q4_K:Interleaved", "interleaved"), ("interleaved", "preserved"), ("a:b", "preserved")]
        {
            let (_, reply) = send(model, json!({}));
            assert!(reply["thinking"]["mode"] == mode && reply["model"] == "demo", "{reply}");
        }
        assert_eq!(send("glm:preserved", json!({"clear_thinking": true})).0, 400);
        assert_eq!(send("glm:preserved", json!({"clear_thinking": false})).0, 200);
        // This is what Claude Code sends with every request.
        let (_, reply) = send("glm:interleaved", keeping("all".into()));
        assert_eq!(reply["thinking"]["mode"], "interleaved");
        assert_eq!(warning_params(&reply), ["context_management.edits[0].keep"]);
    }
}

#[test]
fn an_effort_takes_the_formats_nearest_level_wherever_it_stands() {
    let server = Server::start(&["--chat-template", "glm-5.2"]);
    for fields in [
        json!({"reasoning_effort": "low"}),
        json!({"chat_template_kwargs": {"reasoning_effort": "low"}}),
        json!({"think": "low"}),
    ] {
        assert_contains(
            &server.post("/tokenize", ask("Hi", fields))["prompt"].to_string(),
            &["Effort: High"],
        );
    }
}

#[test]
fn what_has_no_effect_is_reported_streamed_or_whole() {
    let server = Server::start(&[]);
    let fields = json!({"mirostat": 2, "reasoning": {"exclude": true}, "user": "me", "metadata": {"a": 1}, "stop": null});
    for path in PROTOCOLS {
        let body = greeting(path, fields.clone());
        assert_eq!(warning_params(&server.post(path, &body)), ["mirostat", "reasoning.exclude"]);
        let events: Vec<Value> = server.stream(path, body).collect();
        assert_contains(&json!(events).to_string(), &["`mirostat` has no effect"]);
    }
    let clears_tools = json!({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}});
    for (path, fields, param) in [
        (MESSAGES, clears_tools, "context_management.edits[0]"),
        (
            MESSAGES,
            keeping(json!({"type": "thinking_turns", "value": 3})),
            "context_management.edits[0].keep",
        ),
        (MESSAGES, json!({"n": 2}), "n"),
        (CHAT, json!({"messages": [{"role": "user", "name": "Ada", "content": "Hi"}]}), "messages[0].name"),
        (CHAT, json!({"json_schema": {"type": "string", "format": "colour"}}), "schema"),
        (RESPONSES, json!({"truncation": "auto"}), "truncation"),
        (CHAT, json!({"reasoning_effort": "low", "reasoning": {"effort": "max"}}), "reasoning.effort"),
    ] {
        assert_eq!(warning_params(&server.post(path, greeting(path, fields))), [param]);
    }
}

#[test]
fn other_servers_constraints_bind_the_answer() {
    let server = Server::start(&[]);
    let schema = json!({"const": "yes"});
    for (fields, answer) in [
        (json!({"guided_choice": ["yes"]}), "yes"),
        (json!({"guided_regex": "x{3}"}), "xxx"),
        (json!({"guided_json": schema.to_string()}), r#""yes""#),
        (json!({"json_schema": schema}), r#""yes""#),
        (json!({"structured_outputs": {"choice": ["yes"]}}), "yes"),
        (json!({"structured_outputs": {"json": schema}}), r#""yes""#),
        (json!({"grammar": r#"start: "a" "b""#}), "ab"),
    ] {
        let reply = server.post(CHAT, ask("Say tiger.", merged(json!({"max_tokens": 99}), fields)));
        assert_eq!(message(&reply)["content"].as_str().unwrap().trim(), answer);
    }
    for (path, fields, word) in [
        (CHAT, json!({"grammar": r#"root ::= "a""#}), "GBNF"),
        (CHAT, json!({"guided_regex": "a", "guided_choice": ["a"]}), "cannot be combined"),
        (COMPLETIONS, json!({"prompt": [1], "guided_regex": "a"}), "guided_regex"),
    ] {
        let (status, refusal) = server.try_post(path, greeting(path, fields));
        assert_eq!(status, 400);
        assert_contains(&refusal.to_string(), &[word]);
    }
}

#[test]
fn responses_scores_the_tokens_of_its_text() {
    let server = Server::start(&[]);
    let body = request(RESPONSES, json!([user("Say tiger.")]), json!({"top_logprobs": 2}));
    let reply = server.post(RESPONSES, &body);
    let tokens = reply["output"][1]["content"][0]["logprobs"].as_array().unwrap();
    assert_eq!(joined(tokens, "/token"), "You said tiger.");
    assert!(tokens.iter().all(|token| token["top_logprobs"].as_array().unwrap().len() == 2));
    let events: Vec<Value> = server.stream(RESPONSES, body).collect();
    let deltas = of_type(&events, "response.output_text.delta");
    let streamed: Vec<Value> =
        deltas.iter().flat_map(|delta| delta["logprobs"].as_array().unwrap().clone()).collect();
    assert_eq!(joined(&streamed, "/token"), "You said tiger.");
}

#[test]
fn anthropics_stop_reason_tells_a_full_context_from_the_limit() {
    let server = Server::start(&["--ctx", "40"]);
    for (limit, reason) in [(3, "max_tokens"), (999, "model_context_window_exceeded")] {
        let reply =
            server.post(MESSAGES, greeting(MESSAGES, json!({"max_tokens": limit, "ignore_eos": true})));
        assert_eq!(reply["stop_reason"], reason);
        assert!(count(&reply["usage"]["output_tokens"]) <= limit);
    }
}
