//! Bad requests get a clear refusal, and sloppy ones an answer.

use serde_json::{Value, json};

use crate::support::dialogue::{CHAT, ask, count, message, tool, user};
use crate::support::protocols::{COMPLETIONS, PROTOCOLS, RESPONSES, after_tool, greeting, merged, request};
use crate::support::server::{Server, assert_contains};

#[track_caller]
fn assert_refused(server: &Server, path: &str, body: impl ToString, status: u16, words: &[&str]) {
    let (actual, reply) = server.try_post(path, body);
    assert_eq!(actual, status, "{reply}");
    assert_contains(&reply["error"].to_string(), words);
}

#[test]
fn a_wrong_field_is_named() {
    let server = Server::start(&[]);
    for (fields, word) in [
        (json!({"clear_thinking": "no"}), "clear_thinking"),
        (json!({"clear_thinking": true, "thinking": {"clear_thinking": false}}), "disagrees"),
        (json!({"enable_thinking": true, "thinking": {"type": "disabled"}}), "disagrees"),
        (json!({"temperature": -1}), "temperature"),
        (json!({"top_p": 1e99}), "top_p"),
        (json!({"max_tokens": -5}), "max_tokens"),
        (json!({"n": 0}), "`n`"),
        (json!({"logit_bias": {"704": 1}}), "logit_bias"),
        (json!({"logprobs": true, "top_logprobs": 9999}), "top_logprobs"),
        (json!({"stop": [1]}), "stop[0]"),
        (json!({"tools": [{"type": "function", "function": {}}]}), "tools[0].function.name"),
        (json!({"tool_choice": "required"}), "tool_choice"),
        (json!({"continue_final_message": true}), "continue_final_message"),
        (
            json!({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "integer", "minimum": 5, "maximum": 1}}}}),
            "minimum",
        ),
    ] {
        assert_refused(&server, CHAT, ask("Hi", fields), 400, &[word, "invalid_request_error"]);
    }
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    assert_refused(&server, CHAT, json!({"messages": image}), 400, &["messages[0].content[0]", "image_url"]);
    assert_refused(&server, CHAT, json!({"messages": []}), 400, &["messages"]);
    assert_refused(&server, CHAT, "{", 400, &["not valid JSON"]);
    assert_refused(&server, "/v1/completions", json!({"prompt": [704]}), 400, &["704"]);
    assert_refused(&server, "/v1/completions", json!({"prompt": ""}), 400, &["empty"]);
    assert_refused(
        &server,
        "/v1/responses",
        json!({"input": "Hi", "previous_response_id": "r"}),
        400,
        &["previous_response_id"],
    );
    assert_refused(&server, "/v1/nothing", "{}", 404, &["no route"]);
    let (status, reply) = server.try_post("/v1/messages", json!({"messages": [{"role": "robot"}]}));
    assert_eq!(status, 400);
    assert_eq!(reply["type"], "error");
    assert_eq!(reply["error"]["type"], "invalid_request_error");
}

#[test]
fn no_value_in_any_field_causes_a_server_error() {
    fn places(value: &Value, at: String, all: &mut Vec<String>) {
        for (key, inner) in value.as_object().into_iter().flatten() {
            places(inner, format!("{at}/{key}"), all);
        }
        for (index, inner) in value.as_array().into_iter().flatten().enumerate() {
            places(inner, format!("{at}/{index}"), all);
        }
        all.push(at);
    }
    let server = Server::start(&["--ctx", "300"]);
    let call = json!({"id": "c", "function": {"name": "add", "arguments": "{}"}});
    let reply = json!({"role": "assistant", "content": [{"type": "text", "text": "a"}], "reasoning_content": "r", "tool_calls": [call]});
    let request = json!({
        "messages": [user("Hi"), reply, {"role": "tool", "content": "5"}], "input": [user("Hi"), {"type": "function_call", "name": "f"}], "prompt": [1],
        "tools": [tool("add")], "tool_choice": "required", "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "string"}}},
        "max_tokens": 2, "n": 1, "seed": 1, "top_k": 1, "temperature": 1, "stop": ["x"], "logprobs": true, "thinking": {"type": "enabled", "budget_tokens": 0},
        "chat_template_kwargs": {"dialect": 1, "reasoning_effort": "low"}, "logit_bias": {"1": 1},
    });
    let mut all = Vec::new();
    places(&request, String::new(), &mut all);
    for (place, junk) in all.iter().flat_map(|place| {
        [
            json!(null),
            json!(""),
            json!("\n\"/"),
            json!(1e30),
            json!(-1),
            json!([]),
            json!([[]]),
            json!({}),
            json!(false),
        ]
        .map(|junk| (place, junk))
    }) {
        let mut request = request.clone();
        *request.pointer_mut(place).unwrap() = junk.clone();
        for path in [CHAT, "/v1/messages", "/v1/responses", "/v1/completions"] {
            let (status, reply) = server.try_post(path, &request);
            assert!(status == 200 || status == 400, "{junk} at {place} on {path}: {reply}");
        }
    }
}

#[test]
fn each_limit_names_its_flag() {
    let server = Server::start(&[
        "--max-request-size",
        "100KB",
        "--max-messages",
        "3",
        "--max-tools",
        "1",
        "--max-stops",
        "1",
        "--max-choices",
        "2",
        "--ctx",
        "64",
    ]);
    assert_refused(&server, CHAT, ask(&"a".repeat(5_000_000), json!({})), 413, &["--max-request-size"]);
    assert_refused(&server, CHAT, json!({"messages": vec![user("a"); 4]}), 400, &["--max-messages"]);
    assert_refused(
        &server,
        CHAT,
        ask("a", json!({"tools": [tool("add"), tool("add")]})),
        400,
        &["--max-tools"],
    );
    assert_refused(&server, CHAT, ask("a", json!({"stop": ["a", "b"]})), 400, &["--max-stops"]);
    assert_refused(&server, CHAT, ask("a", json!({"n": 3})), 400, &["--max-choices"]);
    for depth in [110, 40_000] {
        assert_refused(
            &server,
            CHAT,
            format!(r#"{{"a": {}{}}}"#, "[".repeat(depth), "]".repeat(depth)),
            400,
            &["--max-json-depth"],
        );
    }
    let wording =
        "This model's maximum context length is 64 tokens; prompt is too long: 90 tokens > 64 maximum";
    assert_refused(
        &server,
        "/v1/completions",
        json!({"prompt": vec![1; 90], "stream": true}),
        400,
        &["context_length_exceeded", wording],
    );
    for path in PROTOCOLS {
        let body = request(path, json!([user(&"stone ".repeat(99))]), json!({"stream": true}));
        assert_refused(
            &server,
            path,
            body,
            400,
            &["maximum context length is 64 tokens; prompt is too long"],
        );
    }
}

#[test]
fn a_full_queue_gets_429_and_then_drains() {
    let server = Server::start(&["--max-running", "1", "--max-queue", "1"]);
    let open = [0, 1].map(|_| {
        server.stream("/v1/completions", json!({"prompt": [1], "max_tokens": 30_000, "ignore_eos": true}))
    });
    let refused = server.send(CHAT, ask("Hi", json!({})));
    assert_eq!(refused.status(), 429);
    assert!(refused.headers().contains_key("retry-after"));
    // Trying again would never help.
    assert_refused(&server, CHAT, ask("Hi", json!({"n": 3})), 400, &["`n`", "--max-queue"]);
    drop(open);
    server.wait_until_idle();
    server.post(CHAT, ask("Hi", json!({})));
}

#[test]
fn sloppy_requests_are_answered() {
    let server = Server::start(&["--ctx", "200"]);
    let reply = server.post(
        CHAT,
        ask("Hi", json!({"max_tokens": 1e12, "ignore_eos": true, "who": "knows", "tools": null, "model": 5})),
    );
    assert_eq!(count(&reply["usage"]["total_tokens"]), 200);
    assert_eq!(reply["choices"][0]["finish_reason"], "length");
    assert_eq!(
        message(&server.post(CHAT, format!("\u{feff}{}\r\n", ask("Say tiger.", json!({})))))["content"],
        "You said tiger."
    );
    let broken = json!({"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "add", "arguments": "{\"a\": 2, "}}]});
    let request =
        json!({"messages": [user("Hi"), broken, {"role": "tool", "content": "error"}], "max_tokens": 1});
    server.post(CHAT, &request);
    assert_contains(
        server.post("/tokenize", request)["prompt"].as_str().unwrap(),
        &["</think><tool_call>add", "{\"a\": 2, "],
    );
}

#[test]
fn products_are_limited_as_well_as_their_factors() {
    let server =
        Server::start(&["--max-json-values", "4000", "--max-logprobs", "1000", "--max-request-size", "50KB"]);
    let wide = json!({"a": vec![json!({"b": 0}); 370]});
    for path in PROTOCOLS {
        server.post(path, greeting(path, json!({"metadata": wide})));
        for fields in [
            json!({"metadata": vec![json!({"b": 0}); 1400]}),
            json!({"metadata": vec![0; 401]}),
            json!({"tools": [{"name": "f", "parameters": wide}]}),
            json!({"chat_template_kwargs": wide}),
            json!({"guided_json": wide.to_string()}),
        ] {
            assert_refused(&server, path, greeting(path, fields), 400, &["--max-json-values"]);
        }
    }
    let mut history = after_tool(RESPONSES, "Done".into());
    history[1]["arguments"] = wide.to_string().into();
    assert_refused(&server, RESPONSES, json!({"input": history}), 400, &["--max-json-values"]);

    let scored = json!({"top_logprobs": 9, "n": 10, "max_tokens": 10});
    server.post(CHAT, ask("Hi", scored.clone()));
    assert_refused(&server, CHAT, ask("Hi", merged(scored, json!({"n": 11}))), 400, &["--max-logprobs"]);
    let echoed = json!({"prompt": vec![5; 100], "echo": true, "logprobs": 9, "max_tokens": 1});
    assert_refused(&server, COMPLETIONS, echoed, 400, &["--max-logprobs"]);

    let long = server.post(RESPONSES, json!({"input": "Hi", "max_output_tokens": 60, "ignore_eos": true}));
    let references = vec![json!({"id": long["output"][0]["id"]}); 900];
    assert_refused(&server, RESPONSES, json!({"input": references}), 400, &["--max-request-size"]);
}

#[cfg(target_os = "linux")]
mod memory {
    use super::*;

    fn peak_bytes(server: &Server) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
    }

    /// How far one request raises the server's peak, in multiples of its bytes in and out.
    fn multiple(path: &str, body: String, status: u16) -> usize {
        let server = Server::start(&[]);
        server.post(CHAT, ask("Hi", json!({})));
        let before = peak_bytes(&server);
        let mut response = server.send(path, &body);
        assert_eq!(response.status(), status);
        let reply = response.body_mut().with_config().read_to_vec().unwrap();
        (peak_bytes(&server) - before) / (body.len() + reply.len())
    }

    #[test]
    fn log_probabilities_take_a_few_times_their_size() {
        let body = ask("Hi", json!({"top_logprobs": 20, "n": 8, "max_tokens": 200, "ignore_eos": true}));
        let multiple = multiple(CHAT, body.to_string(), 200);
        assert!(multiple < 8, "{multiple}");
    }

    #[test]
    fn wide_json_is_refused_before_it_is_a_tree() {
        let body = format!(r#"{{"messages": [{}0]}}"#, "0,".repeat(12_000_000));
        let multiple = multiple(CHAT, body, 400);
        assert!(multiple < 8, "{multiple}");
    }

    #[test]
    fn long_lists_take_a_few_times_their_size() {
        let list = |item: &str| format!("[{}]", vec![item; 990_000].join(","));
        for (path, body) in [
            (COMPLETIONS, format!(r#"{{"prompt": {}}}"#, list("1"))),
            (COMPLETIONS, format!(r#"{{"prompt": [{}]}}"#, list("1"))),
            (CHAT, format!(r#"{{"messages": [], "metadata": {}}}"#, list("1"))),
            (CHAT, format!(r#"{{"messages": {}}}"#, list("{}"))),
        ] {
            let multiple = multiple(path, body, 400);
            assert!(multiple < 10, "{multiple}");
        }
    }

    #[test]
    fn a_long_prefill_keeps_no_matrix_of_scores() {
        let server = Server::start(&[]);
        server.post(COMPLETIONS, json!({"prompt": vec![5; 4000], "max_tokens": 1}));
        // With the demo's four heads, that matrix would take 256 MB.
        assert!(peak_bytes(&server) < 150 << 20);
    }
}
