//! Grammars: strict and forced calls, constrained answers, and the schemas that are refused.

use std::sync::atomic::Ordering::Relaxed;

use ruminate::{ChatRequest, Error, Finish, Grammar, Message, Options, Reply, Runtime, Tool, ToolChoice};
use serde_json::{Value, json};

use crate::support::dialogue::{CHAT, ask, message, tool};
use crate::support::model_output::{
    FORMATS, call, calls, closed_reasoning, function, join_deltas, open_reasoning, parsed_reply,
};
use crate::support::scripted_model::{FUNCTION_FORMAT, serve_script, serve_script_with};
use crate::support::server::{Server, assert_contains};

/// GLM-4.5 is left out: its layout repeats a token, which a scripted model cannot do under a grammar.
const GRAMMAR_FORMATS: [&str; 5] = ["glm-4.7", "qwen3", "qwen3.5", "minimax-m2", FUNCTION_FORMAT];

fn object(properties: Value) -> Value {
    let required: Vec<_> = properties.as_object().unwrap().keys().cloned().collect();
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

fn strict(name: &str, properties: Value) -> Value {
    let mut tool = function(name, object(properties));
    tool["function"]["strict"] = true.into();
    tool
}

fn switch() -> Value {
    strict("set", json!({"to": {"enum": ["on", "off"]}}))
}

fn demo() -> Runtime {
    let mut options = Options::default();
    options.threads = Some(1);
    Runtime::load("demo", &options).unwrap()
}

fn request(text: &str, set: impl FnOnce(&mut ChatRequest)) -> ChatRequest {
    let mut request = ChatRequest::new([Message::user(text)]);
    request.sampling.temperature = Some(0.0);
    request.sampling.max_tokens = Some(100);
    set(&mut request);
    request
}

/// The first few tokens of a call that is forced on a tool with these parameters.
fn force(runtime: &Runtime, parameters: Value) -> ruminate::Result<Reply> {
    let request = request("Hi", |request| {
        request.tools = vec![Tool::new("other", "", json!({})), Tool::new("send", "", parameters)];
        request.tool_choice = ToolChoice::Required;
        request.enable_thinking = Some(false);
        request.sampling.max_tokens = Some(3);
    });
    runtime.chat(request)?.wait()
}

fn answer_in(runtime: &Runtime, schema: Value) -> ruminate::Result<Reply> {
    let request = request("Hi", |request| {
        request.response_schema = Some(schema);
        request.enable_thinking = Some(false);
        request.sampling.max_tokens = Some(12);
    });
    runtime.chat(request)?.wait()
}

#[track_caller]
fn refusal(outcome: ruminate::Result<Reply>) -> String {
    match outcome {
        Err(error @ Error::InvalidRequest { .. }) => error.to_string(),
        other => panic!("not refused: {other:?}"),
    }
}

#[test]
fn a_strict_tool_is_held_to_its_schema_while_reasoning_and_prose_stay_free() {
    for format in GRAMMAR_FORMATS {
        let script = closed_reasoning(format) + "Sure." + &call(format, "set", &[("to", "loud")]);
        let server = serve_script(&script, format);
        let parsed = parsed_reply(&server, json!({"tools": [switch()], "parallel_tool_calls": false}));
        assert_eq!((&*parsed.reasoning, &*parsed.content), ("hm", "Sure."));
        assert!(matches!(parsed.calls[0].1["to"].as_str(), Some("on" | "off")), "{format}: {parsed:?}");

        let loose = function("set", switch()["function"]["parameters"].clone());
        let beside = parsed_reply(&server, json!({"tools": [loose, strict("other", json!({}))]}));
        assert_eq!(beside.calls, calls(&[("set", json!({"to": "loud"}))]), "{format}");
    }
}

#[test]
fn a_grammar_lets_qwen3_5_write_pythons_words_for_the_values_that_the_schema_admits() {
    let short_or_null = json!({"type": ["string", "null"], "maxLength": 2});
    for (word, schema, expected, is_as_written) in [
        ("True", json!({"type": "boolean"}), json!(true), true),
        ("False", json!({"enum": [false, 1]}), json!(false), true),
        ("None", short_or_null, json!(null), true),
        ("False", json!({"const": true}), json!(true), false),
    ] {
        let server = serve_script(
            &(closed_reasoning("qwen3.5") + &call("qwen3.5", "set", &[("to", word)])),
            "qwen3.5",
        );
        let tools = [strict("set", json!({"to": schema}))];
        let fields = json!({"tools": tools, "parallel_tool_calls": false, "logprobs": true});
        let reply = server.post(CHAT, ask("Hi", fields));
        assert_eq!(
            join_deltas([message(&reply)]).calls,
            calls(&[("set", json!({"to": expected}))]),
            "{schema}"
        );
        let tokens = reply["choices"][0]["logprobs"]["content"].as_array().unwrap();
        assert_eq!(tokens.iter().any(|token| token["token"] == word), is_as_written, "{schema}");
    }
}

#[test]
fn a_flag_makes_every_tool_strict() {
    let script = closed_reasoning("glm-4.7") + &call("glm-4.7", "set", &[("to", "loud")]);
    let server = serve_script_with(&script, "glm-4.7", &["--strict-tools"]);
    let loose = function("set", switch()["function"]["parameters"].clone());
    let parsed = parsed_reply(&server, json!({"tools": [loose], "parallel_tool_calls": false}));
    assert!(matches!(parsed.calls[0].1["to"].as_str(), Some("on" | "off")), "{parsed:?}");
}

#[test]
fn a_strict_call_that_ends_the_reasoning_runs_only_if_it_is_valid() {
    for format in GRAMMAR_FORMATS {
        for (value, runs) in [("on", true), ("loud", false)] {
            let text = call(format, "set", &[("to", value)]);
            let server = serve_script(&open_reasoning(format, &format!("so{text}")), format);
            let parsed = parsed_reply(&server, json!({"tools": [switch()]}));
            let content = if runs { String::new() } else { text.replace('¦', "") };
            assert_eq!((parsed.calls.len(), parsed.content), (usize::from(runs), content), "{format}");
        }
    }
}

#[test]
fn a_forced_call_has_its_arguments_wherever_the_schema_declares_them() {
    let by_id = object(json!({"id": {"type": "string"}}));
    let by_slug = object(json!({"slug": {"type": "string"}}));
    for format in GRAMMAR_FORMATS {
        let server =
            serve_script(&(closed_reasoning(format) + &call(format, "get", &[("id", "1042")])), format);
        for schema in [
            by_id.clone(),
            json!({"type": "object", "oneOf": [by_slug, by_id]}),
            json!({"allOf": [{"required": ["id"]}, {"properties": by_id["properties"]}]}),
            json!({"$ref": "#/$defs/In", "$defs": {"In": by_id}}),
            json!({"type": "object", "additionalProperties": {"type": "string"}}),
        ] {
            let parsed = parsed_reply(
                &server,
                json!({"tools": [function("get", schema.clone())], "tool_choice": "required"}),
            );
            assert_eq!(parsed.calls, calls(&[("get", json!({"id": "1042"}))]), "{format}: {schema}");
        }
    }
}

#[test]
fn a_model_that_knows_nothing_of_the_syntax_still_writes_valid_calls() {
    let tool = strict(
        "put",
        json!({
            "code": {"type": "string", "pattern": "^[a-c]{2}-\\d$"},
            "name": {"type": "string", "minLength": 1, "maxLength": 3},
            "size": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
            "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        }),
    );
    for format in FORMATS {
        // Past its script, the model finds all tokens alike.
        let server = serve_script(&closed_reasoning(format), format);
        for seed in 0..4 {
            let fields = json!({
                "tools": [tool],
                "tool_choice": {"type": "function", "function": {"name": "put"}},
                "temperature": 100,
                "thinking_budget": 0,
                "max_tokens": 600,
                "seed": seed,
            });
            let reply = server.post(CHAT, ask("Hi", fields));
            let [(_, arguments)] = &join_deltas([message(&reply)]).calls[..] else {
                panic!("{format}: {reply}")
            };
            let code = arguments["code"].as_str().unwrap().as_bytes();
            let name = arguments["name"].as_str().unwrap();
            let is_valid = matches!(code, [b'a'..=b'c', b'a'..=b'c', b'-', b'0'..=b'9'])
                && (1..=3).contains(&name.chars().count())
                && (arguments["size"].is_null() || matches!(arguments["size"].as_u64(), Some(1..=9)))
                && arguments["flags"]
                    .as_array()
                    .is_some_and(|flags| flags.len() <= 2 && flags.iter().all(Value::is_boolean));
            assert!(is_valid, "{format}: {arguments}");
        }
    }
}

#[test]
fn only_allowed_tools_are_called_and_the_prompt_stays_the_same() {
    let runtime = demo();
    let tools = ["add", "get_time"].map(|name| Tool::from_definition(tool(name)));
    let reply = |text: &str, names: &[&str], required| {
        let names = names.iter().map(|name| name.to_string()).collect();
        let request = request(text, |request| request.tool_choice = ToolChoice::Allowed { names, required });
        runtime.chat(request.with_tools(tools.clone())).and_then(|stream| stream.wait())
    };
    let names =
        |reply: &Reply| reply.message.tool_calls.iter().map(|call| call.name.clone()).collect::<Vec<_>>();
    let free = reply("Add 2 and 3.", &["add"], false).unwrap();
    assert_eq!(free.message.tool_calls[0].arguments, r#"{"a":2,"b":3}"#);
    for (allowed, required) in [(&["get_time"][..], false), (&["get_time"], true), (&[], false)] {
        let held = reply("Add 2 and 3.", allowed, required).unwrap();
        assert!(names(&held).iter().all(|name| name == "get_time"), "{held:?}");
        assert!(!required || !names(&held).is_empty(), "{held:?}");
        assert_eq!(held.usage.computed_tokens(), 1);
    }
    assert_eq!(reply("Say tiger.", &["add"], false).unwrap().message.content, "You said tiger.");
    assert_contains(&refusal(reply("Hi", &["rm"], false)), &["tool_choice"]);
}

#[test]
fn an_answer_follows_a_regex_a_choice_or_a_lark_grammar() {
    let runtime = demo();
    let reply =
        |grammar| runtime.chat(request("Say tiger.", |request| request.grammar = Some(grammar)))?.wait();
    for (grammar, answers) in [
        (Grammar::Regex("(yes|no)/\\.".into()), ["yes/.", "no/."]),
        (Grammar::Choice(vec!["a \"b\"".into(), "c".into()]), ["a \"b\"", "c"]),
        (Grammar::Lark("start: \"I say \" WORD\nWORD: \"x\" | \"y\"".into()), ["I say x", "I say y"]),
    ] {
        let Reply { message, finish, .. } = reply(grammar).unwrap();
        assert!(answers.contains(&message.content.as_str()), "{message:?}");
        assert_eq!((message.reasoning.unwrap().trim(), finish), ("I should say tiger.", Finish::Stop));
    }
    for grammar in [Grammar::Regex("(".into()), Grammar::Lark("x".repeat(70_000)), Grammar::Choice(vec![])] {
        assert_contains(&refusal(reply(grammar)), &["`grammar`"]);
    }
    let rules: String = (0..4000).map(|rule| format!("r{rule}: r{}\n", rule + 1)).collect();
    let chain = Grammar::Lark(format!("start: r0\n{rules}r4000: \"x\""));
    assert_eq!(reply(chain).unwrap().message.content, "x");
}

#[test]
fn ordinary_schemas_are_served_and_what_cannot_be_checked_is_named() {
    let runtime = demo();
    let string = json!({"type": "string"});
    let list = |items: Value| json!({"type": "array", "items": items});
    let tree =
        json!({"type": "object", "properties": {"next": {"$ref": "#/properties/a", "type": "object"}}});
    for (schema, passed_over) in [
        (list(json!({"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z.]+$"})), None),
        (json!({"type": "string", "pattern": r"\bx"}), None),
        (json!({"type": "string", "pattern": "("}), Some("pattern")),
        (json!({"type": "string", "format": "colour"}), Some("format")),
        (json!({"type": "array", "items": [string], "additionalItems": false}), None),
        (json!({"type": "number", "minimum": 0, "exclusiveMinimum": true}), None),
        (json!({"type": "object", "propertyNames": string, "additionalProperties": string}), None),
        (json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX}), None),
        (json!({"type": "number", "maximum": 3.4028235e38}), None),
        (json!({"type": "array", "contains": {}}), None),
        (list(json!({"$ref": "other.json"})), Some("$ref")),
        (tree, None),
        (json!({"type": "integer", "minimum": -9007199254740991i64, "maximum": 9007199254740991i64}), None),
        (list(json!({"$ref": "#/properties/b/items"})), None),
        (json!({"type": "OBJECT", "nullable": true, "x-order": 1}), None),
    ] {
        let schema = object(json!({"a": schema, "b": list(string.clone())}));
        for (reply, place) in
            [(force(&runtime, schema.clone()), "`send`"), (answer_in(&runtime, schema.clone()), "response")]
        {
            let notes = reply.unwrap_or_else(|error| panic!("{schema}: {error}")).passed_over.join("; ");
            match passed_over {
                Some(keyword) => assert_contains(&notes, &[keyword, place]),
                None => assert_eq!(notes, "", "{schema}"),
            }
        }
    }
}

#[test]
fn a_refusal_names_the_tool_and_the_keyword() {
    let runtime = demo();
    let impossible = object(json!({"n": {"type": "integer", "minimum": 5, "maximum": 1}}));
    assert_contains(&refusal(force(&runtime, impossible.clone())), &["`send`", "minimum"]);
    assert_contains(&refusal(answer_in(&runtime, impossible)), &["response_format", "minimum"]);
    let countless = json!({"allOf": vec![json!({"anyOf": [{}, {}]}); 64]});
    assert_contains(&refusal(force(&runtime, countless)), &["`send`", "anyOf"]);
    let wide = object((0..2001).map(|key| (key.to_string(), json!({}))).collect());
    assert_contains(&refusal(force(&runtime, wide)), &["`send`", "properties", "2000"]);
    let letters = json!({"type": "string", "pattern": r"\p{L}".repeat(600)});
    assert_contains(&refusal(force(&runtime, object(json!({"a": letters})))), &["`send`", "pattern"]);
    let part = object((0..1000).map(|key| (key.to_string(), json!({}))).collect());
    assert_contains(&refusal(answer_in(&runtime, json!({"prefixItems": vec![part; 6]}))), &["too large"]);
}

#[test]
fn a_long_chain_of_references_is_refused_and_the_server_goes_on() {
    let link = |number: usize| json!({"type": "array", "items": {"$ref": format!("#/$defs/{}", number + 1)}});
    let chain = |links| {
        let mut schema = object(json!({"a": {"$ref": "#/$defs/0"}}));
        schema["$defs"] = (0..links).map(|number| (number.to_string(), link(number))).collect();
        schema
    };
    let server = Server::start(&[]);
    for fields in [
        json!({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": chain(4000)}}}),
        // A tool is part of the prompt, which must fit.
        json!({"tools": [function("deep", chain(300))], "tool_choice": "required"}),
    ] {
        let (status, reply) = server.try_post(CHAT, ask("Hi", fields));
        assert_eq!(status, 400);
        assert_contains(&reply.to_string(), &["$ref", "256"]);
    }
    assert_eq!(message(&server.post(CHAT, ask("Say glass.", json!({}))))["content"], "You said glass.");
}

#[test]
fn a_schema_that_fails_while_masking_is_the_callers_error_and_leaves_the_cache_alone() {
    let runtime = demo();
    let plain = || {
        let request = request("Hi", |request| request.enable_thinking = Some(false));
        runtime.chat(request).unwrap().wait().unwrap()
    };
    plain();
    let properties: Value = (0..700).map(|key| (format!("k{key}"), json!({"type": "string"}))).collect();
    let wide = json!({"type": "object", "properties": properties, "additionalProperties": false});
    assert_contains(&refusal(answer_in(&runtime, wide)), &["response_format", "too complex"]);
    refusal(answer_in(&runtime, json!({"$defs": {"a": {"$ref": "#/$defs/a"}}, "$ref": "#/$defs/a"})));
    assert_eq!(plain().usage.computed_tokens(), 1);
}

#[test]
fn a_cancelled_request_compiles_nothing() {
    let request = request("Hi", |request| request.response_schema = Some(json!({})));
    request.cancelled.store(true, Relaxed);
    assert_contains(&refusal(demo().chat(request).and_then(|stream| stream.wait())), &["cancelled"]);
}

#[test]
fn lists_that_every_token_walks_are_bounded() {
    let runtime = demo();
    let stops = request("Hi", |request| request.sampling.stop = vec!["x".into(); 1025]);
    assert_contains(&runtime.chat(stops).err().unwrap().to_string(), &["`stop`", "1024"]);
    let biases = request("Hi", |request| request.sampling.logit_bias = vec![(1, 0.0); 32_769]);
    assert_contains(&runtime.chat(biases).err().unwrap().to_string(), &["`logit_bias`", "32768"]);
}
