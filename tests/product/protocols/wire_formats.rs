//! The wire formats, where the real clients in `tests/clients` do not look.

use serde_json::{Value, json};

use crate::support::dialogue::{CHAT, PICK, ask, count, message, tool, user};
use crate::support::protocols::{COMPLETIONS, PROTOCOLS, greeting, joined};
use crate::support::server::{Server, assert_contains};

fn arguments(reply: &Value) -> Vec<Value> {
    let calls = message(reply)["tool_calls"].as_array().cloned().unwrap_or_default();
    calls
        .iter()
        .map(|call| serde_json::from_str(call["function"]["arguments"].as_str().unwrap()).unwrap())
        .collect()
}

#[test]
fn a_stream_is_the_whole_reply_in_pieces_with_its_report_last() {
    let server = Server::start(&[]);
    for has_usage_chunk in [false, true] {
        let mut chunks: Vec<Value> = server
            .stream(CHAT, ask("Привет!", json!({"stream_options": {"include_usage": has_usage_chunk}})))
            .collect();
        assert_eq!(chunks.pop().unwrap(), "[DONE]");
        assert_eq!(joined(&chunks, "/choices/0/delta/reasoning_content"), "Надо поздороваться 🤔\n");
        assert_eq!(joined(&chunks, "/choices/0/delta/content"), "Привет, 世界 🌍!");
        assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "stop");
        assert_eq!(joined(&chunks, "/choices/0/delta/role"), "assistant");
        let last = chunks.last().unwrap();
        assert_eq!(last["choices"] == json!([]), has_usage_chunk);
        assert_eq!(last["thinking"], json!({"enabled": true, "mode": "interleaved"}));
        assert_eq!(
            count(&last["timings"]["cache_n"]) + count(&last["timings"]["prompt_n"]),
            count(&last["usage"]["prompt_tokens"])
        );
    }
}

#[test]
fn calls_have_their_schemas_types() {
    let server = Server::start(&[]);
    for (question, name, expected) in [
        ("Add 2 and 3.", "add", json!([{"a": 2, "b": 3}])),
        ("Save true to a.txt.", "write_file", json!([{"path": "a.txt", "content": "true"}])),
        ("What time is it?", "get_time", json!([{}])),
        ("What is the weather in Oslo and Lima?", "get_weather", json!([{"city": "Oslo"}, {"city": "Lima"}])),
    ] {
        let reply = server.post(CHAT, ask(question, json!({"tools": [tool(name)]})));
        assert_eq!(json!(arguments(&reply)), expected);
        assert_eq!(reply["choices"][0]["finish_reason"], "tool_calls");
    }
}

#[test]
fn a_call_that_is_cut_off_is_left_out_unless_its_pieces_were_asked_for() {
    let server = Server::start(&[]);
    let mut request = ask("Add 2 and 3.", json!({"tools": [tool("add")]}));
    request["max_tokens"] = (count(&server.post(CHAT, &request)["usage"]["completion_tokens"]) - 3).into();
    let reply = server.post(CHAT, &request);
    assert!(arguments(&reply).is_empty());
    assert_eq!(reply["choices"][0]["finish_reason"], "length");
    for (tool_stream, sent) in [(Value::Null, ""), (json!(true), r#"{"a":2,"b":"#)] {
        request["tool_stream"] = tool_stream;
        let chunks: Vec<Value> = server.stream(CHAT, request.clone()).collect();
        assert_eq!(joined(&chunks, "/choices/0/delta/tool_calls/0/function/arguments"), sent);
        assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "length");
    }
}

#[test]
fn tool_choice_is_enforced_in_every_syntax() {
    let server = Server::start(&[]);
    let weather = |mut fields: Value| {
        fields["tools"] = json!([tool("get_weather")]);
        arguments(&server.post(CHAT, ask("What is the weather in Oslo and Lima?", fields)))
    };
    assert_eq!(weather(json!({"parallel_tool_calls": false})), [json!({"city": "Oslo"})]);
    assert_eq!(weather(json!({"tool_choice": "required"})).len(), 2);
    assert!(weather(json!({"tool_choice": "none", "max_tokens": 60})).is_empty());

    let properties = json!({"unit": {"enum": ["cm", "in"]}, "exact": {"type": "boolean"}, "n": {"type": "integer", "minimum": 1, "maximum": 9}});
    let measure = json!({"type": "function", "function": {"name": "measure", "parameters": {"type": "object", "properties": properties, "required": ["unit", "n"]}}});
    for format in ["glm-4.7", "glm-4.5", "qwen3", "minimax-m2"] {
        let server = Server::start(&["--chat-template", format]);
        for seed in 0..6 {
            let choice = if seed % 2 == 0 {
                json!("required")
            } else {
                json!({"type": "function", "function": {"name": "measure"}})
            };
            let tools = if seed % 2 == 0 { json!([measure]) } else { json!([tool("add"), measure]) };
            let fields = json!({"tools": tools, "tool_choice": choice, "parallel_tool_calls": seed % 2 == 1, "temperature": 1, "seed": seed, "thinking_budget": 20});
            let reply = server.post(CHAT, ask("Say tiger.", fields));
            let [call] = &arguments(&reply)[..] else { panic!("{format}: {reply}") };
            assert!(
                (call["unit"] == "cm" || call["unit"] == "in") && (1..10).contains(&count(&call["n"])),
                "{format}: {reply}"
            );
            assert_eq!(message(&reply)["content"], Value::Null);
            assert_eq!(reply["choices"][0]["finish_reason"], "tool_calls");
        }
        let free_text = server.post(CHAT, ask("Hi", json!({"tools": [tool("write_file")], "tool_choice": "required", "thinking_budget": 0, "max_tokens": 150})));
        assert!(
            !arguments(&free_text).is_empty() || free_text["choices"][0]["finish_reason"] == "length",
            "{format}: {free_text}"
        );
    }
}

#[test]
fn a_budget_closes_the_reasoning_and_stop_strings_bind_the_answer_only() {
    let server = Server::start(&[]);
    for budget in [0, 3] {
        let reply = server.post(CHAT, ask(PICK, json!({"thinking_budget": budget, "max_tokens": 40})));
        assert_eq!(count(&reply["usage"]["completion_tokens_details"]["reasoning_tokens"]), budget);
        assert_ne!(message(&reply)["content"], "");
    }
    let reply = server.post(CHAT, ask("Say tiger.", json!({"stop": ["never", " tiger"]})));
    assert_eq!(
        message(&reply),
        &json!({"role": "assistant", "content": "You said", "reasoning_content": "I should say tiger.\n"})
    );
    let reply = server
        .post("/v1/messages", ask("Say tiger.", json!({"stop_sequences": [" tiger"], "max_tokens": 99})));
    assert_eq!(reply["stop_reason"], "stop_sequence");
    assert_eq!(reply["stop_sequence"], " tiger");
}

#[test]
fn a_final_assistant_message_can_be_continued() {
    let server = Server::start(&[]);
    for (start, reasoning, content) in [
        (
            json!({"role": "assistant", "content": "<think>I should say tiger.</think>"}),
            Value::Null,
            "You said tiger.",
        ),
        (
            json!({"role": "assistant", "reasoning_content": "I should say tiger.", "content": "You said"}),
            Value::Null,
            " tiger.",
        ),
        (
            json!({"role": "assistant", "content": "<think>I should say"}),
            json!(" tiger.\n"),
            "You said tiger.",
        ),
    ] {
        let reply = server.post(CHAT, json!({"messages": [user("Say tiger."), start], "continue_final_message": true, "add_generation_prompt": false}));
        assert_eq!(message(&reply)["reasoning_content"], reasoning);
        assert_eq!(message(&reply)["content"], content);
    }
    let reply = server.post(
        "/v1/messages",
        json!({"messages": [user("Say tiger."), {"role": "assistant", "content": "You said"}]}),
    );
    assert_eq!(reply["content"], json!([{"type": "text", "text": " tiger."}]));
}

#[test]
fn logprobs_cover_every_token_and_the_counting_routes_agree() {
    let server = Server::start(&[]);
    let request = ask("Say tiger.", json!({"logprobs": true, "top_logprobs": 2}));
    let reply = server.post(CHAT, &request);
    let tokens = reply["choices"][0]["logprobs"]["content"].as_array().unwrap();
    assert_eq!(joined(tokens, "/token"), "I should say tiger.\n</think>You said tiger.<|user|>");
    assert!(tokens.iter().all(|token| token["top_logprobs"][0]["logprob"] == token["logprob"]
        && token["top_logprobs"][1].is_object()));
    let tokenized = server.post("/tokenize", &request);
    assert_eq!(tokenized["count"], reply["usage"]["prompt_tokens"]);
    assert_eq!(
        tokenized["count"],
        server.post("/v1/messages/count_tokens?beta=true", &request)["input_tokens"]
    );
    assert_eq!(tokenized["tokens"], server.post("/v1/chat/completions/render", &request)["token_ids"]);
}

#[test]
fn responses_takes_what_codex_sends() {
    let server = Server::start(&[]);
    let text = |role, text| json!({"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]});
    let mut add = tool("add")["function"].clone();
    add["type"] = "function".into();
    add["strict"] = false.into();
    let tools = json!([add, {"type": "web_search"}, {"type": "namespace", "name": "n", "tools": []}]);
    let mut request = json!({"input": [text("developer", "Be brief."), text("user", "Add 2 and 3.")], "tools": tools, "store": false, "include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}});
    let events: Vec<Value> = server.stream("/v1/responses", request.clone()).collect();
    assert!(events.iter().enumerate().all(|(index, event)| event["sequence_number"] == index));
    let last = events.last().unwrap();
    let done = events.iter().filter(|event| event["type"] == "response.output_item.done");
    let mut items: Vec<Value> = done.map(|event| event["item"].clone()).collect();
    assert_eq!(last["type"], "response.completed");
    assert_eq!(last["response"]["output"], json!(items));
    items[0]["content"] = Value::Null;
    items.push(json!({"type": "function_call_output", "call_id": items[1]["call_id"], "output": "5"}));
    request["input"].as_array_mut().unwrap().extend(items);
    let reply = server.post("/v1/responses", request);
    assert_eq!(reply["output"][1]["content"][0]["text"], "The sum is 5.");
    assert_eq!(
        count(&reply["usage"]["input_tokens_details"]["cached_tokens"]),
        count(&last["response"]["usage"]["total_tokens"]) - 1
    );
    assert_contains(&reply["warnings"].to_string(), &["tools[1]", "web_search"]);
}

#[test]
fn the_model_is_listed_and_found_under_any_name() {
    let server = Server::start(&[]);
    let lengths = [r#""max_model_len":32768"#, r#""max_input_tokens":32768"#];
    assert_contains(
        &server.get("/v1/models"),
        &[&lengths[..], &[r#""id":"demo""#, r#""has_more":false"#]].concat(),
    );
    assert_contains(&server.get("/v1/models/zai-org/glm"), &[&lengths[..], &[r#""id":"demo""#]].concat());
    for path in PROTOCOLS {
        assert_eq!(server.post(path, greeting(path, json!({"model": "other"})))["model"], "demo");
    }
}

#[test]
fn a_remote_tokeniser_has_what_it_needs() {
    let server = Server::start(&[]);
    let tokens = |text: &Value| server.post("/tokenize", json!({"prompt": text}))["tokens"].take();
    let info: Value = serde_json::from_str(&server.get("/tokenizer_info")).unwrap();
    assert_eq!(info["eos_token"], "<|endoftext|>");
    assert_eq!(tokens(&info["eos_token"]).as_array().unwrap().len(), 1);
    let text = json!("<|user|>Привет, 世界 🌍");
    assert_eq!(server.post("/detokenize", json!({"tokens": tokens(&text)}))["prompt"], text);
    assert_eq!(server.try_post("/detokenize", json!({"tokens": [704]})).0, 400);
}

#[test]
fn a_batch_of_prompts_is_answered_in_order_and_each_is_counted_once() {
    let server = Server::start(&[]);
    let body = json!({"prompt": ["Say", [5, 6, 7]], "n": 2, "echo": true, "logprobs": 1, "max_tokens": 2, "ignore_eos": true});
    let reply = server.post(COMPLETIONS, &body);
    let said = server.post("/tokenize", json!({"prompt": "Say"}));
    assert_eq!(count(&reply["usage"]["prompt_tokens"]), count(&said["count"]) + 3);
    assert_eq!(reply["usage"]["completion_tokens"], 8);
    let first = &said["tokens"][0];
    for (index, token) in [first, first, &json!(5), &json!(5)].into_iter().enumerate() {
        let logprobs = &reply["choices"][index]["logprobs"];
        assert_eq!(logprobs["token_ids"][0], *token);
        assert!(logprobs["token_logprobs"][0].is_null() && logprobs["token_logprobs"][1].is_number());
    }
    let chunks: Vec<Value> =
        server.stream(COMPLETIONS, body).filter(|chunk| chunk["choices"][0]["index"] == 3).collect();
    assert_eq!(reply["choices"][3]["text"], joined(&chunks, "/choices/0/text"));
}

#[test]
fn each_reply_is_timed_in_the_histograms() {
    let server = Server::start(&[]);
    let reply = server.post(CHAT, ask("Say tiger.", json!({})));
    server.post(CHAT, ask("Hi", json!({"n": 2, "max_tokens": 1})));
    assert_eq!(server.metric("queue_time_seconds_count"), 3);
    assert_eq!(server.metric("time_to_first_token_seconds_count"), 3);
    assert_eq!(server.metric(r#"time_per_output_token_seconds_bucket{le="+Inf"}"#), 1);
    let page = server.get("/metrics");
    let sum = page.lines().find_map(|line| line.strip_prefix("ruminate_time_per_output_token_seconds_sum "));
    let gaps = count(&reply["timings"]["predicted_n"]) - 1;
    let milliseconds = sum.unwrap().parse::<f64>().unwrap() * 1e3 * gaps as f64;
    assert!((milliseconds - reply["timings"]["predicted_ms"].as_f64().unwrap()).abs() < 0.01);
}
