//! A model that is to think does, its turn does not end in the reasoning, and the tags stay out of its answer.

use serde_json::{Value, json};

use crate::support::dialogue::{CHAT, Dialogue, ask, cached, count, message, user};
use crate::support::files::{path_str, write_files};
use crate::support::model_output::{FORMATS, open_reasoning, parsed_reply};
use crate::support::protocols::{COMPLETIONS, PROTOCOLS, greeting, joined, request};
use crate::support::scripted_model::{serve_script, stop_marker};
use crate::support::server::{Server, assert_contains, wait_for};

fn written(server: &Server, mut body: Value) -> String {
    body["logprobs"] = true.into();
    joined(server.post(CHAT, body)["choices"][0]["logprobs"]["content"].as_array().unwrap(), "/token")
}

/// The publishers' templates show what stands before the tag.
#[test]
fn the_reasoning_is_opened_for_a_model_that_would_skip_it() {
    for (format, opening) in [("smollm3", "<think>"), ("qwen3", "<think>"), ("glm-4.5", "\n<think>")] {
        let server = serve_script("hm</think>Done.", format);
        let parsed = parsed_reply(&server, json!({}));
        assert_eq!((&*parsed.reasoning, &*parsed.content), ("hm", "Done."), "{format}");
        assert!(written(&server, ask("Hi", json!({}))).starts_with(opening), "{format}");
        assert!(!written(&server, ask("Hi", json!({"enable_thinking": false}))).contains("<think>"));

        let mut dialogue = Dialogue::new(json!({"clear_thinking": false}));
        let first = dialogue.say(&server, "Hi");
        dialogue.0["max_tokens"] = 1.into();
        assert!(cached(&dialogue.say(&server, "More")) >= count(&first["usage"]["total_tokens"]) - 1);
    }
}

/// Qwen3's Instruct models have such a template, and never think.
#[test]
fn without_a_switch_in_the_template_the_reasoning_is_opened_only_once_the_model_has_thought() {
    let source = "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}{% endfor %}\
                  {{ '<|assistant|>' if add_generation_prompt }}";
    let (_folder, file) = write_files(&[("own.jinja".into(), source.into())]);
    let server = serve_script("hm</think>Done.", path_str(&file));
    assert!(!written(&server, ask("Hi", json!({}))).contains("<think>"));
    let history =
        json!([user("Hi"), {"role": "assistant", "content": "A", "reasoning_content": "r"}, user("So?")]);
    assert!(written(&server, json!({"messages": history})).starts_with("<think>"));
}

#[test]
fn a_turn_that_ends_in_the_reasoning_goes_on_to_its_answer() {
    for format in FORMATS {
        let script = open_reasoning(format, &format!("one, two{}</think>Three.", stop_marker(format)));
        let server = serve_script(&script, format);
        let parsed = parsed_reply(&server, json!({"max_tokens": 30}));
        assert_eq!((parsed.reasoning.trim(), &*parsed.content), ("one, two", "Three."), "{format}");
        for path in PROTOCOLS {
            let reply = server.post(path, request(path, json!([user("Hi")]), json!({"max_tokens": 30})));
            assert_contains(&reply.to_string(), &["Three."]);
        }
    }
}

#[test]
fn reasoning_that_leads_to_nothing_is_reported() {
    let server = serve_script("hm</think>", "glm-4.7");
    assert_contains(&server.post(CHAT, ask("Hi", json!({})))["thinking"]["note"].to_string(), &["no answer"]);
    wait_for("the log line", || server.log().contains("no answer"));
}

#[test]
fn a_think_tag_reaches_the_answer_only_where_it_is_quoted() {
    for (script, thinks, reasoning, content) in [
        ("hm</think>Draft. </think>Final.", true, "hm", "Draft. Final."),
        ("hm</think>\n</think>\nFinal.", true, "hm", "Final."),
        ("<think>hm</think>Final.", true, "hm", "Final."),
        ("<think>hm</think>Final.", false, "hm", "Final."),
        ("</think>Final.", false, "", "Final."),
        ("So <think>well </think>yes.", false, "", "So well yes."),
        ("Cut `</think>` and \"<think>\".", false, "", "Cut `</think>` and \"<think>\"."),
        ("```\n<think>\n```", false, "", "```\n<think>\n```"),
    ] {
        let parsed = parsed_reply(&serve_script(script, "glm-4.7"), json!({"enable_thinking": thinks}));
        assert_eq!((&*parsed.reasoning, &*parsed.content), (reasoning, content), "{script}");
    }
    let script = "Use <think> tags.";
    assert_eq!(message(&serve_script(script, "chatml").post(CHAT, ask("Hi", json!({}))))["content"], script);
    let raw = serve_script(script, "glm-4.7").post(COMPLETIONS, json!({"prompt": "Hi"}));
    assert_eq!(raw["choices"][0]["text"], script);
}

#[test]
fn an_effort_of_none_beats_zais_enabled_type_but_no_other_switch() {
    let server = Server::start(&[]);
    for path in PROTOCOLS {
        let fields = json!({"thinking": {"type": "enabled"}, "reasoning_effort": "none"});
        assert_eq!(server.post(path, greeting(path, fields))["thinking"]["enabled"], false);
        let fields = json!({"enable_thinking": true, "reasoning_effort": "none"});
        assert_eq!(server.try_post(path, greeting(path, fields)).0, 400);
    }
}
