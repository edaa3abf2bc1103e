//! What a model says, as a client of the server gets it: streamed and whole, in every chat format.

use serde_json::{Value, json};

use crate::support::dialogue::{CHAT, Dialogue, ask, cached, count, message};
use crate::support::model_output::{
    FORMATS, ParsedReply, call, calls, closed_reasoning, function, open_reasoning, parsed_reply,
};
use crate::support::scripted_model::{FUNCTION_FORMAT, serve_script};
use crate::support::server::{Server, wait_for};

fn toolset() -> Value {
    let string = json!({"type": "string"});
    let maybe = json!({"anyOf": [string, {"type": "null"}]});
    json!([
        function("ls", json!({"properties": {"path": string}})),
        function("ping", json!({})),
        function("write", json!({"properties": {"path": string, "text": string}})),
        function("note", json!({"properties": {"text": string, "maybe": maybe}})),
    ])
}

#[track_caller]
fn reply_with_tools(script: &str, format: &str) -> ParsedReply {
    parsed_reply(&serve_script(script, format), json!({"tools": toolset()}))
}

#[test]
fn calls_are_read_in_every_format() {
    for format in FORMATS {
        let write = call(format, "write", &[("path", "a"), ("text", "b")]);
        let script = closed_reasoning(format) + &write + &call(format, "ls", &[("path", "a")]);
        let calls = calls(&[("write", json!({"path": "a", "text": "b"})), ("ls", json!({"path": "a"}))]);
        assert_eq!(
            reply_with_tools(&script, format),
            ParsedReply { reasoning: "hm".into(), content: String::new(), calls }
        );
    }
}

#[test]
fn a_string_stays_a_string_whatever_it_looks_like() {
    let values =
        [r#"{"a": 1}"#, "[1]", "\"hi\"", "007", "true", "12", r#"x = "</arg_value>"; y = "</tool_call>""#];
    for value in values {
        let script =
            closed_reasoning("glm-4.7") + &call("glm-4.7", "note", &[("text", value), ("maybe", value)]);
        let expected = calls(&[("note", json!({"text": value, "maybe": value}))]);
        assert_eq!(reply_with_tools(&script, "glm-4.7").calls, expected);
    }
}

/// Qwen3.5's template shows a null as `None`, and Qwen3.6's as `null`.
#[test]
fn pythons_words_are_read_beside_a_string_only_where_the_model_was_taught_them() {
    for (format, maybe) in [("qwen3.5", json!(null)), ("qwen3.6", json!("None"))] {
        let script = closed_reasoning(format) + &call(format, "note", &[("text", "None"), ("maybe", "None")]);
        let expected = calls(&[("note", json!({"text": "None", "maybe": maybe}))]);
        assert_eq!(reply_with_tools(&script, format).calls, expected);
    }
}

#[test]
fn mistakes_with_one_reading_are_repaired() {
    let listed = ("ls", json!({"path": "a"}));
    let xml = "<parameter>\n  <x/>\n</parameter>";
    for (format, script, expected) in [
        (
            "glm-4.7",
            "<tool_call>ping</arg_value></tool_call>\
             <tool_call>ls<arg_key>path</arg_key>a</arg_value></tool_call>\
             <tool_call>lspath</arg_key><arg_value>a</arg_value></tool_call>\
             <tool_call>ls path</arg_key><arg_value>a</arg_value></tool_call>\
             <tool_call>write<arg_key>path</arg_key><arg_value>a<arg_key>text</arg_key><arg_value>b</arg_value></tool_call>\
             <tool_call>ls<arg_key>path</arg_key><arg_value>a</arg_value>"
                .to_owned(),
            vec![
                ("ping", json!({})),
                listed.clone(),
                listed.clone(),
                listed.clone(),
                ("write", json!({"path": "a", "text": "b"})),
                listed.clone(),
            ],
        ),
        (
            "qwen3",
            call("qwen3", "note", &[("text", "one\ntwo")]) + &call("qwen3", "ls", &[("path", "a")]).replace("}}", "}"),
            vec![("note", json!({"text": "one\ntwo"})), listed.clone()],
        ),
        ("minimax-m2", call("minimax-m2", "note", &[("text", xml)]), vec![("note", json!({"text": xml}))]),
        (FUNCTION_FORMAT, call(FUNCTION_FORMAT, "ls", &[("path", "a")]).replace("<tool_call>", ""), vec![listed.clone()]),
    ] {
        let parsed = reply_with_tools(&(closed_reasoning(format) + &script), format);
        assert_eq!((parsed.content.as_str(), parsed.calls), ("", calls(&expected)), "{format}");
    }
}

/// A call in which the model ends its turn halfway through a value.
fn unfinished(format: &str) -> String {
    let whole = call(format, "write", &[("path", "a"), ("text", "first half|")]);
    whole.split('|').next().unwrap().to_owned()
}

#[test]
fn a_broken_call_comes_back_as_text_with_a_log_line() {
    for format in FORMATS {
        let server = serve_script(&(closed_reasoning(format) + &unfinished(format)), format);
        let parsed = parsed_reply(&server, json!({"tools": toolset()}));
        assert_eq!((parsed.content, parsed.calls), (unfinished(format).replace('¦', ""), vec![]));
        wait_for("the log line", || server.log().contains("came back as text: 1"));
    }
}

#[test]
fn a_call_that_the_limit_cuts_off_at_any_token_is_no_call() {
    let server = serve_script(
        "hm</think><tool_call>wri¦te<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>",
        "glm-4.7",
    );
    // The first token is a cue, and the thirteenth closes the call.
    for limit in 4..13 {
        let parsed = parsed_reply(&server, json!({"tools": toolset(), "max_tokens": limit}));
        assert!(parsed.calls.is_empty() && parsed.content.starts_with("<tool_call>"), "{parsed:?}");
    }
    assert_eq!(parsed_reply(&server, json!({"tools": toolset(), "max_tokens": 13})).calls.len(), 1);
}

#[test]
fn a_call_in_the_reasoning_runs_only_if_the_turn_ends_with_it() {
    for format in FORMATS {
        let written = call(format, "write", &[("path", "a")]);
        let quoted = reply_with_tools(
            &open_reasoning(format, &format!("I could {written} but no.</think>Shall I?")),
            format,
        );
        let reasoning = format!("I could {} but no.", written.replace('¦', ""));
        assert_eq!(quoted, ParsedReply { reasoning, content: "Shall I?".into(), calls: vec![] });
        let meant = reply_with_tools(&open_reasoning(format, &format!("need it{written}")), format);
        assert_eq!(meant.calls, calls(&[("write", json!({"path": "a"}))]));
    }
}

#[test]
fn markup_that_is_spelled_or_quoted_is_text() {
    let ping = "<tool_call>ping</tool_call>";
    for (script, reasoning, content, calls) in [
        (format!("strip </th¦ink> first</think>{ping}"), "strip </think> first", "", 1),
        (format!("strip `</think>` first</think>{ping}"), "strip `</think>` first", "", 1),
        ("use <tool_call> tags</think>Done.".into(), "use <tool_call> tags", "Done.", 0),
        ("</think><tool¦_call>ping</tool¦_call>".into(), "", ping, 0),
        ("</think>Say `<tool_call>rm</tool_call>`.".into(), "", "Say `<tool_call>rm</tool_call>`.", 0),
        (
            "</think><read_file><path>a</path></read_file>".into(),
            "",
            "<read_file><path>a</path></read_file>",
            0,
        ),
    ] {
        let parsed = reply_with_tools(&script, "glm-4.7");
        assert_eq!((&*parsed.reasoning, &*parsed.content, parsed.calls.len()), (reasoning, content, calls));
    }
}

#[test]
fn reasoning_streams_token_by_token() {
    let server = serve_script("a¦b</think>c", "glm-4.7");
    let chunks = server.stream(CHAT, ask("Hi", json!({"tools": toolset()})));
    let deltas: Vec<Value> =
        chunks.skip(1).take(3).map(|chunk| chunk["choices"][0]["delta"].clone()).collect();
    assert_eq!(
        deltas,
        [json!({"reasoning_content": "a"}), json!({"reasoning_content": "b"}), json!({"content": "c"})]
    );
}

#[test]
fn the_next_request_finds_a_repaired_or_broken_call_in_the_cache() {
    for format in FORMATS {
        let whole = call(format, "ls", &[("path", "a")]);
        let unclosed = whole[..whole.rfind("</").unwrap()].to_owned();
        for (script, calls) in [(unclosed, 1), (unfinished(format), 0)] {
            let server = serve_script(&(closed_reasoning(format) + &script), format);
            let mut dialogue = Dialogue::new(json!({"tools": toolset(), "clear_thinking": false}));
            let first = dialogue.say(&server, "Hi");
            assert_eq!(dialogue.run_tools("ok"), calls, "{format}: {first}");
            dialogue.0["max_tokens"] = 1.into();
            let second = if calls == 0 { dialogue.say(&server, "Again") } else { dialogue.send(&server) };
            // All but the stop token, which was never computed.
            assert_eq!(cached(&second), count(&first["usage"]["total_tokens"]) - 1, "{format}: {second}");
        }
    }
}

#[test]
fn a_client_that_keeps_a_broken_call_from_the_stream_hits_the_cache_too() {
    let script = unfinished("glm-4.7");
    let server = serve_script(&format!("hm</think>{script}"), "glm-4.7");
    let mut dialogue = Dialogue::new(json!({"tools": toolset()}));
    let first = dialogue.say(&server, "Hi");
    let function = json!({"name": "write", "arguments": r#"{"path":"a","text":"first half"#});
    dialogue.messages()[1]["tool_calls"] = json!([{"id": "c", "type": "function", "function": function}]);
    dialogue.run_tools("not valid JSON");
    dialogue.0["max_tokens"] = 1.into();
    assert_eq!(cached(&dialogue.send(&server)), count(&first["usage"]["total_tokens"]) - 1);
}

#[test]
fn the_start_of_the_next_turn_ends_a_reply() {
    for format in ["qwen3", "qwen3.5", FUNCTION_FORMAT] {
        let server =
            serve_script(&format!("{}Done.<|im_start|>user¦More?", closed_reasoning(format)), format);
        let reply = server.post(CHAT, ask("Q", json!({"temperature": 0})));
        assert_eq!(message(&reply)["content"], "Done.", "{format}");
    }
}

/// The publishers' templates show what stands before the tag.
#[test]
fn a_budget_ends_the_reasoning_as_the_model_would() {
    for (format, has_newline) in
        [("glm-4.7", false), ("qwen3", true), ("qwen3.5", true), ("minimax-m2", true)]
    {
        let server = serve_script(&open_reasoning(format, "one¦two¦three¦four¦five</think>Done."), format);
        let fields = json!({"temperature": 0, "thinking_budget": 4, "max_tokens": 8, "logprobs": true});
        let reply = server.post(CHAT, ask("Q", fields));
        let tokens = reply["choices"][0]["logprobs"]["content"].as_array().unwrap();
        let written: String = tokens.iter().map(|token| token["token"].as_str().unwrap()).collect();
        let (reasoning, _) = written.split_once("</think>").unwrap();
        assert!(reasoning.contains("one") && !reasoning.contains("five"), "{format}: {written}");
        assert_eq!(reasoning.ends_with('\n'), has_newline, "{format}: {written}");
    }
}

#[test]
fn reasoning_that_loops_is_closed_unless_the_request_sets_its_length() {
    let server = Server::start(&[]);
    let letter = server.post("/tokenize", json!({"prompt": "z"}))["tokens"][0].to_string();
    let looping = |mut fields: Value| {
        fields["logit_bias"] = json!({&letter: 100});
        fields["max_tokens"] = 1200.into();
        server.post(CHAT, ask("Hi", fields))
    };

    let reply = looping(json!({}));
    // The fourth copy of the first 32 tokens ends at the 35th.
    assert_eq!(message(&reply)["reasoning_content"], "z".repeat(34 + 1024));
    assert!(message(&reply)["content"].as_str().unwrap().starts_with("zz"));
    assert!(reply["thinking"]["note"].as_str().unwrap().contains("repeated itself"));

    for fields in [json!({"thinking_budget": 5000}), json!({"ignore_eos": true})] {
        let reply = looping(fields);
        assert_eq!(message(&reply)["reasoning_content"], "z".repeat(1200));
        assert_eq!(reply["thinking"]["note"], Value::Null);
    }
}
