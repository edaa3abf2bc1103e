//! Anthropic's and OpenAI's forms for a change in the middle of a conversation, as their SDKs type them.

use serde_json::{Value, json};

use crate::support::dialogue::{CHAT, count, message, tool, user};
use crate::support::model_output::{FORMATS, call, closed_reasoning, function};
use crate::support::protocols::{MESSAGES, RESPONSES, logged_prompt, merged, request, warning_params};
use crate::support::scripted_model::serve_script;
use crate::support::server::{Server, assert_contains};

fn block(kind: &str, tool: Value) -> Value {
    json!({"role": "system", "content": [{"type": kind, "tool": tool}]})
}

fn removal(name: &str) -> Value {
    block("tool_removal", json!({"type": "tool_reference", "name": name}))
}

fn update(tools: Value) -> Value {
    json!({"type": "configuration_update", "tools": tools})
}

fn flat(name: &str) -> Value {
    json!({"type": "function", "name": name, "parameters": {"type": "object"}})
}

fn reference(name: &str) -> Value {
    json!({"type": "function", "name": name})
}

/// Those of the names that `tool_choice` may name after these changes.
fn callable<'a>(
    server: &Server,
    path: &str,
    tools: &Value,
    changes: &[Value],
    names: &[&'a str],
) -> Vec<&'a str> {
    let history: Value = [&[user("Hi")], changes].concat().into();
    let may_name = |name: &&str| {
        let fields = json!({"tools": tools, "tool_choice": reference(name), "max_tokens": 1});
        let (status, reply) = server.try_post(path, request(path, history.clone(), fields));
        assert!(
            status == 200 || reply["error"]["message"].as_str().unwrap().contains("tool_choice"),
            "{reply}"
        );
        status == 200
    };
    names.iter().copied().filter(may_name).collect()
}

#[test]
fn each_of_openais_updates_decides_what_can_be_called() {
    let server = Server::start(&[]);
    let space = json!({"type": "namespace", "name": "n", "description": "", "tools": [flat("x"), flat("y")]});
    let tools = json!([flat("a"), {"type": "custom", "name": "b"}, space, {"type": "shell"}]);
    let whole_space = json!({"type": "namespace", "name": "n"});
    let found = json!({"type": "tool_search_output", "call_id": "s", "tools": [flat("c")]});
    let clear = update(json!({"replace": []}));
    let cases: [(&[Value], &[&str]); 8] = [
        (
            &[json!({"type": "additional_tools", "role": "developer", "tools": [flat("c")]})],
            &["a", "b", "c", "n__x", "n__y", "shell"],
        ),
        (
            &[update(json!({"add": [{"definition": flat("c")}], "remove": [reference("a"), whole_space]}))],
            &["b", "c", "shell"],
        ),
        (
            &[update(json!({"remove": [
                {"type": "custom", "name": "b"},
                {"type": "function", "name": "x", "namespace": "n"},
                {"type": "shell"},
            ]}))],
            &["a", "n__y"],
        ),
        (
            &[update(json!({"replace": [{"reference": reference("a")}, {"definition": flat("c")}]}))],
            &["a", "c"],
        ),
        (std::slice::from_ref(&clear), &[]),
        (&[clear.clone(), update(json!({"add": [{"reference": whole_space}]}))], &["n__x", "n__y"]),
        (&[clear.clone(), found.clone()], &["c"]),
        (&[found, clear.clone()], &[]),
    ];
    for (changes, expected) in cases {
        let names = ["a", "b", "c", "n__x", "n__y", "shell"];
        assert_eq!(callable(&server, RESPONSES, &tools, changes, &names), expected, "{changes:?}");
    }
}

#[test]
fn each_of_anthropics_blocks_decides_what_can_be_called() {
    let server = Server::start(&[]);
    let defined =
        |name: &str| json!({"name": name, "description": format!("Does {name}"), "input_schema": {}});
    let tools = json!([defined("a"), merged(defined("b"), json!({"defer_loading": true}))]);
    let inline = block("tool_addition", json!({"type": "tool_definition", "definition": defined("c")}));
    let named = |name: &str| block("tool_addition", json!({"type": "tool_reference", "name": name}));
    let compaction =
        json!({"type": "compaction", "content": "So far", "tool_changes": removal("a")["content"]});
    let cases: [(&[Value], &[&str]); 5] = [
        (&[inline.clone(), removal("a")], &["b", "c"]),
        (&[inline.clone(), removal("c")], &["a", "b"]),
        (&[inline, removal("c"), named("c")], &["a", "b", "c"]),
        (&[json!({"role": "assistant", "content": [compaction]}), user("Go on")], &["b"]),
        (&[merged(removal("b"), json!({"role": "user"}))], &["a"]),
    ];
    for (changes, expected) in cases {
        assert_eq!(callable(&server, MESSAGES, &tools, changes, &["a", "b", "c"]), expected, "{changes:?}");
    }
    let server = Server::start(&["--log-prompts"]);
    let body = json!({"messages": [user("Hi"), named("b")], "tools": tools, "max_tokens": 1});
    let prompt = logged_prompt(&server, MESSAGES, &body);
    assert!(prompt.find("Does b") > prompt.find("<|user|>Hi"), "{prompt}");
    let counted = server.post("/v1/messages/count_tokens", &body)["input_tokens"].clone();
    let timings = server.post(MESSAGES, &body)["timings"].clone();
    assert_eq!(count(&counted), count(&timings["cache_n"]) + count(&timings["prompt_n"]));
}

#[test]
fn a_call_to_an_added_tool_is_delivered_and_one_to_a_removed_tool_is_text() {
    let ls = function("ls", json!({"type": "object", "properties": {"path": {"type": "string"}}}));
    let addition = block("tool_addition", json!({"type": "tool_definition", "definition": ls}));
    for format in FORMATS {
        let written = call(format, "ls", &[("path", "a")]);
        let server = serve_script(&(closed_reasoning(format) + &written), format);
        let added = server.post(CHAT, json!({"messages": [user("Hi"), addition]}));
        assert_eq!(message(&added)["tool_calls"][0]["function"]["name"], "ls", "{format}");

        for history in [[user("Hi"), removal("ls")], [removal("ls"), user("Hi")]] {
            let removed = server.post(CHAT, json!({"messages": history, "tools": [ls, tool("add")]}));
            assert!(message(&removed)["tool_calls"].is_null(), "{format}: {removed}");
            assert_eq!(message(&removed)["content"], written.replace('¦', ""), "{format}");
            assert_contains(&removed["warnings"].to_string(), &["`ls`", "removed"]);
        }
    }
}

#[test]
fn a_change_in_a_tool_loop_keeps_the_cache_and_its_place_in_stored_responses() {
    let server = Server::start(&[]);
    let settings = json!({"tools": [tool("get_weather")], "clear_thinking": true, "max_output_tokens": 80});
    let first = merged(json!({"input": "What is the weather in Oslo?"}), settings.clone());
    let asked = server.post(RESPONSES, first);
    let call_id = &asked["output"][1]["call_id"];
    let input = json!([
        {"type": "function_call_output", "call_id": call_id, "output": "snowy"},
        {"type": "additional_tools", "role": "developer", "tools": [flat("later")]},
        update(json!({"remove": [reference("get_weather")]})),
    ]);
    let second = merged(json!({"previous_response_id": asked["id"], "input": input}), settings.clone());
    let answered = server.post(RESPONSES, second);
    assert_eq!(count(&answered["timings"]["cache_n"]), count(&asked["usage"]["total_tokens"]) - 1);
    assert!(answered["cache_miss"].is_null(), "{answered}");

    let next =
        json!({"previous_response_id": answered["id"], "input": "Say tiger.", "clear_thinking": false});
    let third = merged(settings, next);
    let went_on = server.post(RESPONSES, merged(third.clone(), json!({"tool_choice": reference("later")})));
    assert!(count(&went_on["timings"]["cache_n"]) >= count(&answered["usage"]["total_tokens"]) - 1);
    let removed = merged(third, json!({"tool_choice": reference("get_weather")}));
    assert_eq!(server.try_post(RESPONSES, removed).0, 400);
}

#[test]
fn the_last_update_of_the_format_holds() {
    let server = Server::start(&[]);
    let schema = |word: &str| json!({"type": "json_schema", "name": "word", "schema": {"const": word}});
    let answer = |formats: &[Value]| {
        let update = |format| json!({"type": "configuration_update", "text": {"format": format}});
        let input = [formats.iter().map(update).collect(), vec![user("Say tiger.")]].concat();
        let reply = server.post(RESPONSES, json!({"input": input, "text": {"format": schema("first")}}));
        reply["output"][1]["content"][0]["text"].clone()
    };
    assert_eq!(answer(&[schema("second"), schema("third")]), "\"third\"");
    assert_eq!(answer(&[schema("second"), json!({"type": "text"})]), "You said tiger.");
}

#[test]
fn a_change_that_cannot_be_obeyed_is_refused_or_reported() {
    let server = Server::start(&["--max-tools", "2"]);
    let send = |path, change: Value| {
        server.try_post(path, request(path, json!([user("Hi"), change]), json!({"max_tokens": 1})))
    };
    let three = json!({"type": "additional_tools", "tools": [flat("a"), flat("b"), flat("c")]});
    for (path, change, words) in [
        (MESSAGES, json!({"role": "system", "content": "A", "clear_at": "soon"}), "messages[1].clear_at"),
        (MESSAGES, json!({"role": "user", "content": "A", "clear_at": "next_user_message"}), "role system"),
        (MESSAGES, block("tool_addition", json!({"type": "tool_definition"})), "tool.definition"),
        (MESSAGES, block("tool_removal", Value::Null), "tool.type"),
        (RESPONSES, update(json!({"replace": [], "add": []})), "input[1].tools.replace"),
        (RESPONSES, json!({"type": "configuration_update", "reasoning": {"effort": "all"}}), "must be none"),
        (RESPONSES, three, "--max-tools"),
    ] {
        let (status, reply) = send(path, change);
        assert_eq!(status, 400, "{reply}");
        assert_contains(reply["error"]["message"].as_str().unwrap(), &[words]);
    }
    let toolset = json!({"type": "mcp_toolset_reference", "server_name": "s"});
    let persistent = json!({"experimental": {"persistent": {"deadline": "24h"}}});
    for (path, change, param) in [
        (MESSAGES, block("tool_addition", toolset), "messages[1].content[0].tool"),
        (MESSAGES, removal("unknown"), "messages[1].content[0].tool"),
        (RESPONSES, update(json!({"remove": [{"type": "web_search"}]})), "input[1].tools.remove[0]"),
        (RESPONSES, json!({"type": "configuration_update", "reasoning": persistent}), "input[1].reasoning"),
    ] {
        assert_eq!(warning_params(&send(path, change).1), [param]);
    }
}
