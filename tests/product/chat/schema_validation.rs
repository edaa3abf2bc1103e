//! No strict call and no answer is delivered that breaks its schema, whatever the grammar can hold.

use serde_json::{Value, json};

use crate::support::dialogue::{CHAT, ask, message, tool};
use crate::support::model_output::{call, calls, closed_reasoning, function, parsed_reply};
use crate::support::protocols::{joined, warning_params};
use crate::support::scripted_model::serve_script;
use crate::support::server::assert_contains;

fn strict(parameters: Value) -> Value {
    let mut tool = function("put", parameters);
    tool["function"]["strict"] = true.into();
    tool
}

/// Schemas that no grammar enforces, each with a valid value, an invalid one, and the keyword that it breaks.
fn beyond_a_grammar() -> [(Value, &'static str, &'static str, &'static str); 6] {
    let integers = json!({"type": "integer"});
    [
        (json!({"type": "array", "uniqueItems": true}), "[1,2]", "[1,1]", "uniqueItems"),
        (json!({"type": "array", "contains": {"const": 2}}), "[1,2]", "[1,3]", "contains"),
        (json!({"type": "INTEGER", "not": {"const": 7}}), "8", "7", "not"),
        (json!({"oneOf": [integers, {"type": "integer", "minimum": 5}]}), "4", "6", "oneOf"),
        (
            json!({"type": "integer", "if": {"minimum": 5}, "then": {"multipleOf": 5}}),
            "10",
            "11",
            "multipleOf",
        ),
        (json!({"type": "object", "dependencies": {"x": ["y"]}}), r#"{"y":1}"#, r#"{"x":1}"#, "required"),
    ]
}

#[test]
fn a_strict_call_that_breaks_its_schema_is_not_a_call() {
    for (schema, good, bad, keyword) in beyond_a_grammar() {
        let tools = [strict(json!({"type": "object", "properties": {"a": schema}}))];
        for format in ["glm-4.7", "qwen3", "qwen3.5", "minimax-m2"] {
            let script = |value: &str| {
                let quoted = call(format, "put", &[("a", value)]);
                closed_reasoning(format) + &quoted.replace("\"¦", "¦").replace("¦\"", "¦")
            };
            let parsed = parsed_reply(&serve_script(&script(good), format), json!({"tools": tools}));
            assert_eq!(
                parsed.calls,
                calls(&[("put", json!({"a": good.parse::<Value>().unwrap()}))]),
                "{format}"
            );

            let server = serve_script(&script(bad), format);
            let parsed = parsed_reply(&server, json!({"tools": tools, "tool_stream": true}));
            assert!(parsed.calls.is_empty() && parsed.content.contains(bad), "{format}: {parsed:?}");
            assert_contains(
                &server.post(CHAT, ask("Hi", json!({"tools": tools})))["warnings"].to_string(),
                &[keyword],
            );
            let (status, refusal) =
                server.try_post(CHAT, ask("Hi", json!({"tools": tools, "tool_choice": "required"})));
            assert_eq!(status, 400, "{refusal}");
            assert_contains(&refusal.to_string(), &["`put`", keyword]);
        }
    }
}

#[test]
fn a_raw_string_is_held_to_its_format_and_to_a_pattern_that_looks_ahead() {
    for (schema, good, bad) in [
        (json!({"type": "string", "format": "date"}), "2026-02-28", "2026-02-30"),
        (json!({"type": "string", "pattern": r"^(?!\.)[a-z.]+$"}), "a.b", ".ab"),
    ] {
        let tools = [strict(json!({"properties": {"a": schema}}))];
        for (value, count) in [(good, 1), (bad, 0)] {
            let server = serve_script(
                &(closed_reasoning("glm-4.7") + &call("glm-4.7", "put", &[("a", value)])),
                "glm-4.7",
            );
            assert_eq!(parsed_reply(&server, json!({"tools": tools})).calls.len(), count, "{value}");
        }
    }
}

#[test]
fn one_of_two_keys_is_enforced_while_the_call_is_written() {
    let mut add = tool("add");
    add["function"]["parameters"]["required"] = json!([]);
    add["function"]["parameters"]["oneOf"] = json!([{"required": ["a"]}, {"required": ["b"]}]);
    let script = closed_reasoning("glm-4.7") + &call("glm-4.7", "add", &[("a", "2"), ("b", "3")]);
    let fields = json!({"tools": [add], "tool_choice": "required", "parallel_tool_calls": false});
    assert_eq!(
        parsed_reply(&serve_script(&script, "glm-4.7"), fields).calls,
        calls(&[("add", json!({"a": 2}))])
    );
}

#[test]
fn an_answer_that_breaks_its_schema_is_an_error_and_none_of_it_is_streamed() {
    for (schema, good, bad, keyword) in beyond_a_grammar() {
        let fields = json!({"json_schema": schema});
        assert_eq!(
            parsed_reply(&serve_script(&format!("hm</think>{good}"), "glm-4.7"), fields.clone()).content,
            good
        );

        let server = serve_script(&format!("hm</think>{bad}"), "glm-4.7");
        let (status, refusal) = server.try_post(CHAT, ask("Hi", fields.clone()));
        assert_eq!(status, 400, "{refusal}");
        assert_contains(&refusal.to_string(), &["response_format", keyword]);
        let chunks: Vec<Value> = server.stream(CHAT, ask("Hi", fields)).collect();
        assert_eq!(joined(&chunks, "/choices/0/delta/content"), "");
        assert_contains(&joined(&chunks, "/error/message"), &[keyword]);
    }
}

#[test]
fn an_answer_that_a_grammar_holds_streams_and_one_that_is_cut_says_so() {
    let server = serve_script(r#"hm</think>["<th¦ink>",¦"b"]"#, "glm-4.7");
    let list = json!({"type": "array"});
    let chunks = server.stream(CHAT, ask("Hi", json!({"json_schema": list})));
    assert!(chunks.filter(|chunk| chunk["choices"][0]["delta"]["content"].is_string()).count() > 2);
    let (status, refusal) = server.try_post(CHAT, ask("Hi", json!({"json_schema": list, "stop": ","})));
    assert_eq!((status, &refusal["error"]["param"]), (400, &json!("stop")));

    let cut = server.post(CHAT, ask("Hi", json!({"json_schema": {"uniqueItems": true}, "max_tokens": 5})));
    assert_eq!(cut["choices"][0]["finish_reason"], "length");
    assert!(
        message(&cut)["content"].as_str().unwrap().starts_with('[') && warning_params(&cut).is_empty(),
        "{cut}"
    );
}

#[test]
fn references_that_multiply_cost_the_validator_no_more_than_their_count() {
    let double = |level: usize| json!({"allOf": vec![json!({"$ref": format!("#/$defs/{}", level + 1)}); 2]});
    let mut definitions: Value = (0..60).map(|level| (level.to_string(), double(level))).collect();
    definitions["60"] = json!({"type": "array"});
    let schema = json!({"type": "array", "not": {"$ref": "#/$defs/0"}, "$defs": definitions});
    let (status, refusal) =
        serve_script("hm</think>[]", "glm-4.7").try_post(CHAT, ask("Hi", json!({"json_schema": schema})));
    assert_eq!(status, 400);
    assert_contains(&refusal.to_string(), &["`not`"]);
}
