//! Every tool that a client runs reaches the model, and its call comes back in the client's shape, whole or not at all.

use serde_json::{Value, json};

use crate::support::dialogue::{CHAT, ask, cached, count, message, tool, user};
use crate::support::protocols::{
    MESSAGES, PROTOCOLS, RESPONSES, after_tool, greeting, joined, logged_prompt, merged, of_type, request,
    warning_params,
};
use crate::support::scripted_model::{ScriptedServer, serve_script_with};
use crate::support::server::{Server, assert_contains, wait_for};

fn argument(key: &str, value: &str) -> String {
    format!("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>")
}

fn calling(name: &str, arguments: &str) -> ScriptedServer {
    serve_script_with(
        &format!("hm</think><tool_call>{name}{arguments}</tool_call>"),
        "glm-4.7",
        &["--log-prompts"],
    )
}

fn hello(path: &str, fields: Value) -> Value {
    request(path, json!([user("Hi")]), merged(json!({"temperature": 0}), fields))
}

fn write_file(path: &str) -> Value {
    let function = tool("write_file")["function"].take();
    match path {
        CHAT => tool("write_file"),
        MESSAGES => json!({"name": "write_file", "input_schema": function["parameters"]}),
        _ => merged(json!({"type": "function"}), function),
    }
}

#[test]
fn responses_calls_have_their_tools_shape_and_are_replayed() {
    let lookup =
        json!({"type": "function", "name": "look", "parameters": {"properties": {"at": {"type": "string"}}}});
    let lark = json!({"type": "grammar", "syntax": "lark", "definition": "start: PATCH"});
    let search = json!({"type": "tool_search", "execution": "client", "description": "Finds kit"});
    for (declared, name, arguments, shown, expected) in [
        (
            json!({"type": "namespace", "name": "mcp__kit", "description": "A kit", "tools": [lookup]}),
            "mcp__kit__look",
            argument("at", "7"),
            "A kit",
            json!({"type": "function_call", "namespace": "mcp__kit", "name": "look", "arguments": r#"{"at":"7"}"#}),
        ),
        (
            json!({"type": "custom", "name": "patch", "format": lark}),
            "patch",
            argument("input", "{\"a\"}\n+b"),
            "start: PATCH",
            json!({"type": "custom_tool_call", "name": "patch", "input": "{\"a\"}\n+b"}),
        ),
        (
            json!({"type": "local_shell"}),
            "local_shell",
            argument("command", r#"["ls"]"#),
            "working_directory",
            json!({"type": "local_shell_call", "action": {"type": "exec", "env": {}, "command": ["ls"]}}),
        ),
        (
            json!({"type": "shell"}),
            "shell",
            argument("commands", r#"["ls"]"#),
            "commands",
            json!({"type": "shell_call", "action": {"commands": ["ls"]}}),
        ),
        (
            json!({"type": "apply_patch"}),
            "apply_patch",
            argument("type", "delete_file") + &argument("path", "a"),
            "update_file",
            json!({"type": "apply_patch_call", "operation": {"type": "delete_file", "path": "a"}}),
        ),
        (
            search,
            "tool_search",
            argument("query", "kit"),
            "Finds kit",
            json!({"type": "tool_search_call", "execution": "client", "arguments": {"query": "kit"}}),
        ),
    ] {
        let server = calling(name, &arguments);
        let mut body = hello(RESPONSES, json!({"tools": [declared]}));
        assert_contains(&logged_prompt(&server, RESPONSES, &body), &[name, shown]);
        let reply = server.post(RESPONSES, &body);
        let events: Vec<Value> = server.stream(RESPONSES, body.clone()).collect();
        let streamed = &of_type(&events, "response.output_item.done")[1]["item"];
        assert_eq!(of_type(&events, "response.output_item.added")[1]["item"]["id"], streamed["id"]);
        for item in [&reply["output"][1], streamed] {
            assert_eq!(merged(item.clone(), expected.clone()), *item);
            assert_eq!(item["status"], "completed");
        }

        let kind = format!("{}_output", expected["type"].as_str().unwrap()).replace("search_call", "search");
        let result = json!({"type": kind, "call_id": reply["output"][1]["call_id"], "output": "Done"});
        body["input"] = json!([user("Hi"), reply["output"][0], reply["output"][1], result]);
        let next = server.post(RESPONSES, merged(body, json!({"max_output_tokens": 1})));
        let reused = count(&next["usage"]["input_tokens_details"]["cached_tokens"]);
        assert!(reused >= count(&reply["usage"]["total_tokens"]) - 1, "{name}: {next}");
    }
}

#[test]
fn chat_answers_the_older_functions_and_custom_tools_in_kind() {
    let server = calling("patch", &argument("input", "+a"));
    let parameters = json!({"properties": {"input": {"type": "string"}}});
    let legacy = json!({"functions": [{"name": "patch", "parameters": parameters}], "function_call": "auto"});
    let custom = json!({"tools": [{"type": "custom", "custom": {"name": "patch"}}]});
    for (fields, place, expected, reason) in [
        (legacy, "/function_call/arguments", r#"{"input":"+a"}"#, "function_call"),
        (custom, "/tool_calls/0/custom/input", "+a", "tool_calls"),
    ] {
        let mut body = hello(CHAT, fields);
        let reply = server.post(CHAT, &body);
        assert_eq!(message(&reply).pointer(place).unwrap(), expected);
        assert_eq!(reply["choices"][0]["finish_reason"], reason);
        let chunks: Vec<Value> = server.stream(CHAT, body.clone()).collect();
        assert_eq!(joined(&chunks, &format!("/choices/0/delta{place}")), expected);
        assert_eq!(joined(&chunks, "/choices/0/finish_reason"), reason);

        body["messages"] = json!([user("Hi"), message(&reply), {"role": "function", "content": "Done"}]);
        let next = server.post(CHAT, merged(body, json!({"max_tokens": 1})));
        assert!(cached(&next) >= count(&reply["usage"]["total_tokens"]) - 1);
    }
}

#[test]
fn anthropics_own_tools_are_described_and_hosted_ones_reported() {
    let server = calling("bash", &argument("command", "true"));
    let tools = json!([
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
        {"type": "memory_20250818", "name": "memory"},
        {"type": "web_search_20250305", "name": "web_search"},
    ]);
    let body = hello(MESSAGES, json!({"tools": tools}));
    assert_contains(&logged_prompt(&server, MESSAGES, &body), &["restart", "view_range", "/memories"]);
    let reply = server.post(MESSAGES, body);
    assert_eq!(reply["content"][1]["input"], json!({"command": "true"}));
    assert_eq!(warning_params(&reply), ["tools[3]"]);
}

#[test]
fn a_tool_that_a_search_finds_can_be_called_and_keeps_the_cache() {
    let server = calling("write_file", &argument("path", "7"));
    let search = json!({"name": "look", "input_schema": {}});
    let found = merged(write_file(MESSAGES), json!({"defer_loading": true}));
    let mut history = after_tool(RESPONSES, Value::Null);
    history[2] = json!({"type": "tool_search_output", "call_id": "c", "tools": [write_file(RESPONSES)]});
    for (path, history, tools, call) in [
        (
            MESSAGES,
            after_tool(MESSAGES, json!([{"type": "tool_reference", "tool_name": "write_file"}])),
            json!([search, found]),
            ("/content/1/input", json!({"path": "7"})),
        ),
        (RESPONSES, history, json!([search]), ("/output/1/arguments", json!(r#"{"path":"7"}"#))),
    ] {
        let before = logged_prompt(&server, path, greeting(path, json!({"tools": [search]})));
        let body = request(path, history, json!({"tools": tools, "temperature": 0}));
        let after = logged_prompt(&server, path, &body);
        let added = after.strip_prefix(before.split("<|assistant|>").next().unwrap()).unwrap();
        assert_contains(added, &["write_file", "required"]);
        assert_eq!(*server.post(path, body).pointer(call.0).unwrap(), call.1);
    }
}

#[test]
fn a_choice_names_tools_in_the_clients_terms() {
    let server = Server::start(&[]);
    let member =
        |name| json!({"type": "function", "name": name, "parameters": {"type": "object", "properties": {}}});
    let kit = json!({"type": "namespace", "name": "kit", "tools": [member("ping")]});
    let only = |tool| json!({"type": "allowed_tools", "mode": "required", "tools": [tool]});
    for choice in [member("ping"), only(member("ping")), only(json!({"type": "namespace", "name": "kit"}))] {
        let fields = json!({"tools": [member("get_time"), kit], "tool_choice": choice, "thinking_budget": 0});
        let reply =
            server.post(RESPONSES, hello(RESPONSES, merged(fields, json!({"parallel_tool_calls": false}))));
        assert_eq!(reply["output"][0]["namespace"], "kit", "{reply}");
        assert_eq!(reply["output"][0]["name"], "ping");
    }
    let allowed = json!({"mode": "auto", "tools": [{"type": "function", "function": {"name": "get_time"}}]});
    let choice = json!({"type": "allowed_tools", "allowed_tools": allowed});
    let fields = json!({"tools": [tool("add"), tool("get_time")], "tool_choice": choice, "max_tokens": 60});
    let reply = server.post(CHAT, ask("Add 2 and 3.", fields));
    assert_ne!(message(&reply)["tool_calls"][0]["function"]["name"], "add");

    let clash = json!({"tools": [member("kit__ping"), kit]});
    assert_eq!(server.try_post(RESPONSES, greeting(RESPONSES, clash)).0, 400);
}

#[test]
fn strict_calls_are_asked_for_by_the_tool_or_by_the_server() {
    let schema = json!({"type": "object", "properties": {"to": {"enum": ["on"]}}, "required": ["to"]});
    let script = format!("hm</think><tool_call>set{}</tool_call>", argument("to", "loud"));
    for (flags, strict, is_bound) in
        [(&[][..], false, false), (&[], true, true), (&["--strict-tools"], false, true)]
    {
        let server = serve_script_with(&script, "glm-4.7", flags);
        for (path, schema_key) in
            [(CHAT, "parameters"), (MESSAGES, "input_schema"), (RESPONSES, "parameters")]
        {
            let mut declared = json!({"name": "set", schema_key: schema, "strict": strict});
            if path == CHAT {
                declared = json!({"type": "function", "function": declared});
            }
            let reply = server.post(path, hello(path, json!({"tools": [declared], "max_tokens": 20})));
            assert_eq!(reply.to_string().contains("loud"), !is_bound, "{reply}");
        }
    }
}

/// The second value's end comes too early, so what follows it fits no call.
fn breaking() -> ScriptedServer {
    let arguments = argument("path", "a") + &argument("content", "first half");
    serve_script_with(&format!("hm</think><tool_call>write_file{arguments}second half"), "glm-4.7", &[])
}

#[test]
fn a_call_in_pieces_that_breaks_is_marked_in_each_protocols_own_way() {
    let server = breaking();
    let stream = |path| -> Vec<Value> {
        server.stream(path, hello(path, json!({"tools": [write_file(path)], "tool_stream": true}))).collect()
    };
    let assert_unclosed =
        |json: String| assert!(json.starts_with('{') && json.parse::<Value>().is_err(), "{json}");

    let chunks = stream(CHAT);
    assert_unclosed(joined(&chunks, "/choices/0/delta/tool_calls/0/function/arguments"));
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "length");

    let events = stream(MESSAGES);
    assert_unclosed(joined(&events, "/delta/partial_json"));
    assert_eq!(joined(&events, "/delta/stop_reason"), "max_tokens");
    assert_eq!(of_type(&events, "content_block_start")[1]["content_block"]["type"], "tool_use");
    assert!(of_type(&events, "content_block_stop").iter().all(|stop| stop["index"] != 1));

    let events = stream(RESPONSES);
    let item = &events.last().unwrap()["response"]["output"][1];
    assert_unclosed(item["arguments"].as_str().unwrap().to_owned());
    assert_eq!(item["status"], "incomplete");
    assert!(of_type(&events, "response.function_call_arguments.done").is_empty());
    assert_eq!(server.metric("broken_calls_total"), 3);
    wait_for("the log to agree", || server.log().matches("cause=length").count() == 2);
}

#[test]
fn anthropics_clients_ask_for_pieces_by_the_tool_or_by_a_header() {
    let server = breaking();
    let beta = "other,fine-grained-tool-streaming-2025-05-14";
    for (eager, beta, has_pieces) in
        [(json!(true), "", true), (json!(null), beta, true), (json!(false), beta, false)]
    {
        let tool = merged(write_file(MESSAGES), json!({"eager_input_streaming": eager}));
        let body = hello(MESSAGES, json!({"tools": [tool], "stream": true}));
        let request = server.agent.post(format!("{}{MESSAGES}", server.url)).header("anthropic-beta", beta);
        let events = request.send_json(body).unwrap().body_mut().read_to_string().unwrap();
        assert_eq!(events.contains("input_json_delta"), has_pieces, "{events}");
    }
}

#[test]
fn a_good_call_beside_a_broken_one_is_to_be_run() {
    let good =
        format!("<tool_call>write_file{}</tool_call>", argument("path", "a") + &argument("content", "b"));
    let broken = format!("<tool_call>write_file{}", argument("path", "c"));
    let server = serve_script_with(&format!("hm</think>{good}{broken}"), "glm-4.7", &[]);
    for (path, place, reason) in
        [(CHAT, "/choices/0/finish_reason", "tool_calls"), (MESSAGES, "/stop_reason", "tool_use")]
    {
        let reply = server.post(path, hello(path, json!({"tools": [write_file(path)]})));
        assert_eq!(reply.pointer(place).unwrap(), reason);
        assert_eq!(warning_params(&reply), ["tools"]);
    }
    wait_for("the log to agree", || server.log().matches("cause=tool_calls").count() == 2);
}

#[test]
fn an_item_that_the_limit_cuts_off_is_incomplete() {
    let server = serve_script_with("hm</think>one¦two¦three", "glm-4.7", &[]);
    let reply = server.post(RESPONSES, hello(RESPONSES, json!({"max_output_tokens": 5})));
    assert_eq!(joined(reply["output"].as_array().unwrap(), "/status"), "completedincomplete");
}

#[test]
fn a_broken_call_is_only_text_by_default() {
    let assert_only_text = |reply: Value| {
        let reply = reply.to_string();
        assert!(reply.contains("second half"), "{reply}");
        assert!(
            !["tool_calls\":[", "tool_use", "function_call"].iter().any(|call| reply.contains(call)),
            "{reply}"
        );
    };
    let server = breaking();
    for path in PROTOCOLS {
        let body = hello(path, json!({"tools": [write_file(path)]}));
        assert_only_text(server.post(path, &body));
        assert_only_text(server.stream(path, body).collect());
    }
    // Free text shows no sign of having been cut, so such a call is always held.
    let custom = json!({"tools": [{"type": "custom", "name": "write_file"}], "tool_stream": true});
    assert_only_text(server.stream(RESPONSES, hello(RESPONSES, custom)).collect());
}
