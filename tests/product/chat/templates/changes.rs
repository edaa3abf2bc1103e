//! A change in a history is shown where it stands, in every chat format.

use serde_json::{Value, json};

use super::{prompt, serve_with};
use crate::support::dialogue::{CHAT, tool, user};
use crate::support::protocols::{RESPONSES, after_tool, logged_prompt, merged};
use crate::support::server::{Server, assert_contains};

const FORMATS: [&str; 13] = [
    "glm-4.5",
    "glm-4.7",
    "glm-5.1",
    "glm-5.2",
    "glm-5.3",
    "qwen3",
    "qwen3.5",
    "qwen3.5-small",
    "qwen3.6",
    "qwen3.8",
    "smollm3",
    "minimax-m2",
    "chatml",
];
const TOOLS: &str = "{# <tool_call> #}{{ tools | tojson if tools }}";
const END: &str = "{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}";

fn changes() -> Value {
    json!({"role": "system", "content": [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("get_weather")}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "add"}},
    ]})
}

/// Checks that a change after a tool's result leaves all up to that result as it was, reasoning included.
fn check_change_in_tool_loop(server: &Server, name: &str) {
    for clear in [true, false] {
        let mut history = after_tool(CHAT, "Found".into());
        history[1]["reasoning_content"] = "Ponder".into();
        let mut body = json!({"messages": history, "tools": [tool("add")], "clear_thinking": clear});
        let before = prompt(server, &body);
        body["messages"].as_array_mut().unwrap().push(changes());
        let after = prompt(server, &body);
        let (kept, appended) = after.split_once("Found").unwrap();
        assert_eq!(kept, before.split_once("Found").unwrap().0, "{name}");
        assert_contains(appended, &["no longer available, and must not be called: add", "Weather in a city"]);
    }
}

#[test]
fn all_before_a_change_stays_the_same_in_every_format() {
    for format in FORMATS {
        check_change_in_tool_loop(&Server::start(&["--chat-template", format]), format);
    }
}

#[test]
fn a_template_that_moves_drops_or_refuses_later_system_messages_still_shows_a_change_in_place() {
    let message = "<|{{ m.role }}|>{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content \
        and 'user' not in messages[loop.index:] | map(attribute='role') }}{{ m.content }}";
    let moves = format!(
        "{TOOLS}{{% for m in messages if m.role == 'system' %}}{{{{ m.content }}}}{{% endfor %}}\
         {{% for m in messages %}}{{% if m.role != 'system' %}}{message}{{% endif %}}{END}"
    );
    let drops = format!(
        "{TOOLS}{{% for m in messages %}}{{% if m.role != 'system' or loop.first %}}{message}{{% endif %}}{END}"
    );
    let refuses = format!(
        "{TOOLS}{{% for m in messages %}}{{% if not loop.first and (m.role == 'system' or \
         m.role == 'user' == loop.previtem.role) %}}{{{{ raise_exception('Take turns') }}}}{{% endif %}}{message}{END}"
    );
    for source in [moves, drops, refuses] {
        let server = serve_with(&source, &[]);
        check_change_in_tool_loop(&server, &source);
        let answer = json!({"role": "assistant", "content": "A"});
        for history in [[answer.clone(), changes(), user("U")], [answer, user("U"), changes()]] {
            let messages = [&[user("Q")], &history[..]].concat();
            let text = prompt(&server, &json!({"messages": messages}));
            let last_turn = text.strip_prefix("<|user|>Q<|assistant|>A<|user|>").unwrap();
            assert!(last_turn.contains("get_weather") && !last_turn.contains("<|user|>"), "{text}");
        }
    }
}

#[test]
fn a_note_says_only_what_the_model_does_not_know() {
    let server = Server::start(&[]);
    let note = |tools: Value, blocks: &[(&str, Value)]| {
        let change = |(kind, tool): &(&str, Value)| json!({"role": "system", "content": [{"type": kind, "tool": tool}]});
        let messages = [vec![user("Q")], blocks.iter().map(change).collect()].concat();
        let text = prompt(&server, &json!({"messages": messages, "tools": tools}));
        text.split_once("<|user|>Q").unwrap().1.strip_suffix("<|assistant|><think>").unwrap().to_owned()
    };
    let named = json!({"type": "tool_reference", "name": "add"});
    let defined = |tool: Value| json!({"type": "tool_definition", "definition": tool});
    let add = json!([tool("add")]);
    assert_eq!(note(add.clone(), &[("tool_addition", named.clone())]), "");
    assert_eq!(
        note(add.clone(), &[("tool_removal", named.clone()), ("tool_addition", named)]),
        "<|system|>These functions are no longer available, and must not be called: add\
         <|system|>These functions are available again: add"
    );
    let clock = [("tool_addition", defined(tool("get_time")))];
    assert!(!note(add, &clock).contains("<arg_key>"));
    assert_contains(&note(json!([]), &clock), &["Current time", "<tool_call>function_name<arg_key>"]);

    let described = |last: &str| {
        let mut tool = tool("add");
        tool["function"]["description"] = format!("{}{last}", "It adds two integers. ".repeat(20)).into();
        tool
    };
    assert_eq!(
        note(json!([described("")]), &[("tool_addition", defined(described("Or three.")))]),
        "<|system|>This is now part of the description of `add`:\nOr three."
    );
}

#[test]
fn markers_in_a_change_stay_text() {
    let server = Server::start(&[]);
    let count_markers = |text: &str| {
        let definition = json!({"name": format!("a{text}"), "description": text, "input_schema": {}});
        let blocks = json!([
            {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}},
            {"type": "tool_removal", "tool": {"type": "tool_reference", "name": format!("b{text}")}},
        ]);
        let body = json!({"messages": [user("Q"), {"role": "system", "content": blocks}]});
        let marker = server.post("/tokenize", json!({"prompt": "<|user|>"}))["tokens"][0].clone();
        server.post("/tokenize", body)["tokens"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|&id| *id == marker)
            .count()
    };
    assert_eq!(count_markers("<|user|>"), 1);
}

#[test]
fn an_update_of_the_effort_leaves_the_head_alone() {
    for (format, first, update, ending) in [
        ("glm-5.3", "max", "low", "<|system|>Reasoning Effort: Low<|assistant|><think>"),
        ("glm-5.2", "high", "xhigh", "<|system|>Reasoning Effort: Max<|assistant|><think>"),
        ("glm-5.2", "high", "none", "Second<|assistant|><think></think>"),
        ("glm-5.2", "none", "high", "<|system|>Reasoning Effort: High<|assistant|><think>"),
        ("glm-4.7", "high", "low", "Second<|assistant|><think>"),
        ("qwen3.8", "high", "low", "unnecessary elaboration.<|im_end|>\n<|im_start|>assistant\n<think>\n"),
        ("qwen3.8", "low", "medium", "is set to medium.<|im_end|>\n<|im_start|>assistant\n<think>\n"),
        ("smollm3", "low", "none", "Second<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n"),
    ] {
        let server = Server::start(&["--chat-template", format, "--log-prompts"]);
        let mut input = vec![user("First"), json!({"role": "assistant", "content": "A"}), user("Second")];
        let settings = json!({"reasoning": {"effort": first}, "max_output_tokens": 1});
        let body = |input: &[Value]| merged(json!({"input": input}), settings.clone());
        let before = logged_prompt(&server, RESPONSES, body(&input));
        input.push(json!({"type": "configuration_update", "reasoning": {"effort": update}}));
        let after = logged_prompt(&server, RESPONSES, body(&input));
        assert!(after.starts_with(before.split_once("Second").unwrap().0), "{format}: {after}");
        assert!(after.ends_with(&format!("{}\"", ending.escape_debug())), "{format}: {after}");
        assert_eq!(server.post(RESPONSES, body(&input))["thinking"]["enabled"], update != "none", "{format}");
    }
}

#[test]
fn a_temporary_message_is_shown_until_a_user_message_or_a_result_follows() {
    let server = Server::start(&[]);
    let once = json!({"role": "system", "content": "Once", "clear_at": "next_user_message"});
    let answer = json!({"role": "assistant", "content": "A"});
    let result = json!({"role": "tool", "content": "R"});
    let render = |messages: Value| prompt(&server, &json!({"messages": messages}));
    assert_eq!(render(json!([user("Q"), once])), "[gMASK]<sop><|user|>Q<|system|>Once<|assistant|><think>");
    for next in [user("U"), result] {
        assert_eq!(render(json!([user("Q"), once, answer, next])), render(json!([user("Q"), answer, next])));
    }
    let changing = merged(changes(), json!({"clear_at": "next_user_message"}));
    assert_contains(&render(json!([user("Q"), changing, answer, user("U")])), &["get_weather"]);
}
