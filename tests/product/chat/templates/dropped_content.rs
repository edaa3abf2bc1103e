//! A template that would drop part of a request: the model still sees all of it, or the request is refused.

use serde_json::{Value, json};

use super::{prompt, serve_with};
use crate::support::dialogue::{CHAT, ask, tool, user};
use crate::support::protocols::after_tool;
use crate::support::server::{Server, assert_contains};

/// ChatML that knows of calls, but shows only the messages that meet `condition`, and only their content.
fn chatml(preamble: &str, condition: &str) -> Server {
    let messages = "<|{{ m.role }}|>{{ m.content }}{% endif %}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}";
    serve_with(
        &format!("{{# <tool_call> #}}{preamble}{{% for m in messages %}}{{% if {condition} %}}{messages}"),
        &[],
    )
}

fn system(text: &str) -> Value {
    json!({"role": "system", "content": text})
}

#[test]
fn a_system_message_that_the_template_drops_or_refuses_is_shown_where_it_stands() {
    let body = json!({"messages": [system("Rules"), system("More"), user("Hi"), system("In /srv")]});
    for condition in [
        "m.role != 'system' or loop.first",
        "m.role != 'system' or loop.first or raise_exception('Only at the start')",
    ] {
        let expected = "<|system|>Rules\n\nMore<|user|>Hi<|user|>In /srv<|assistant|>";
        assert_eq!(prompt(&chatml("", condition), &body), expected);
    }
    let expected = "<|user|>Rules<|user|>More<|user|>Hi<|user|>In /srv<|assistant|>";
    assert_eq!(prompt(&chatml("", "m.role != 'system'"), &body), expected);
}

#[test]
fn calls_and_results_that_the_template_drops_are_shown_as_the_model_would_write_them() {
    let mut history = after_tool(CHAT, "Found".into());
    history[1]["tool_calls"][0]["function"]["arguments"] = r#"{"at": 1}"#.into();
    let call = "<tool_call>\n{\"name\": \"look\", \"arguments\": {\"at\":1}}\n</tool_call>";
    assert_eq!(
        prompt(&chatml("", "m.role != 'tool'"), &json!({"messages": history})),
        format!("<|user|>Hi<|assistant|>{call}<|user|>Found<|assistant|>")
    );
}

#[test]
fn tools_reach_a_template_that_reads_only_xml_tools() {
    let server = chatml("{{ xml_tools | tojson if xml_tools }}", "true");
    assert_contains(&prompt(&server, &ask("Hi", json!({"tools": [tool("add")]}))), &["Add two integers"]);
}

#[test]
fn what_the_template_drops_in_another_way_is_refused_by_name() {
    let long: Vec<Value> = (0..9).map(|number| user(&format!("Part {number}"))).collect();
    let two_tools = ask("Hi", json!({"tools": [tool("add"), tool("get_time")]}));
    for (preamble, condition, body, named) in [
        ("", "loop.revindex < 9", json!({"messages": long}), "the text of message 0"),
        ("", "'secret' not in m.content", ask("A secret", json!({})), "the text of message 0"),
        ("", "true", two_tools.clone(), "tool 0"),
        ("{{ tools[0] | tojson if tools }}", "true", two_tools, "tool 1"),
    ] {
        let server = chatml(preamble, condition);
        let (status, refusal) = server.try_post(CHAT, body);
        assert_eq!(status, 400);
        assert_contains(&refusal.to_string(), &[named, "--chat-template"]);
        server.post(CHAT, ask("Hi", json!({"max_tokens": 1})));
    }
}
