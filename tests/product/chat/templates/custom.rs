//! A model's own template, or a file given to `--chat-template`.

use serde_json::json;

use super::{prompt, reasoned_reply, second_turn, serve_with};
use crate::support::dialogue::{CHAT, Dialogue, ask, cached, count, message, tool};
use crate::support::files::{CheckpointCopy, FLASH, checkpoint, path_str, write_files};
use crate::support::model_output::{call, calls, closed_reasoning, function, parsed_reply};
use crate::support::scripted_model::{FUNCTION_FORMAT, serve_script};
use crate::support::server::{Server, assert_contains, failure, ruminate};

const SHOW_MESSAGES: &str = "{% for m in messages %}{{ m.content }}{% endfor %}";
const QWEN3: &str = include_str!("../../../../src/chat/template/builtin/qwen3.jinja");
const QWEN3_5: &str = include_str!("../../../../src/chat/template/builtin/qwen3_5.jinja");

/// A template like GLM-Z1's: think tags in plain text, and no way to show old reasoning.
const FOREIGN: &str = "\u{feff}[gMASK]{% for m in messages %}\r\n<|{{ m.role }}|>{{ greeting }}\r\n\
    {% generation %}{{ m.content.split('</think>')[-1] | trim }}{% endgeneration %}{% endfor %}\
    {% if add_generation_prompt %}<|assistant|>\n<think>{% endif %}";

#[test]
fn a_models_own_template_is_used_and_both_modes_still_work() {
    let server = serve_with(FOREIGN, &[]);
    assert_contains(&server.log(), &["used as it is"]);
    assert_eq!(
        prompt(&server, &ask("Q", json!({"chat_template_kwargs": {"greeting": "!"}}))),
        "[gMASK]<|user|>!\nQ<|assistant|>\n<think>"
    );
    assert_contains(
        &prompt(&server, &second_turn(reasoned_reply(), json!({"clear_thinking": false}))),
        &["<|assistant|>\n<think>\nr</think>\nA<|user|>"],
    );
    assert_contains(
        &prompt(&server, &second_turn(reasoned_reply(), json!({}))),
        &["<|assistant|>\nA<|user|>"],
    );
    let mut dialogue = Dialogue::new(json!({"clear_thinking": false, "max_tokens": 30}));
    let first = dialogue.say(&server, "Say tiger.");
    assert!(cached(&dialogue.say(&server, "Hi")) >= count(&first["usage"]["total_tokens"]) - 1);
    assert_eq!(server.try_post(CHAT, ask("Q", json!({"tools": [tool("add")]}))).1["error"]["param"], "tools");
}

#[test]
fn a_checkpoints_template_that_agrees_with_a_built_in_one_is_replaced_by_it() {
    let model = CheckpointCopy::of(&checkpoint(FLASH));
    std::fs::write(model.file("chat_template.jinja"), QWEN3).unwrap();
    assert_contains(&Server::start(&["--model", path_str(model.folder())]).log(), &["chat format: qwen3"]);
}

#[test]
fn the_releases_that_share_qwen3_5s_architecture_are_told_apart_by_their_templates() {
    for (dialect, logged) in [
        ("{'python_words': true}", "qwen3.5, Interleaved"),
        ("{'python_words': true, 'thinks_on_request': true}", "qwen3.5-small, Interleaved"),
        ("{}", "qwen3.6, Interleaved"),
        ("{'efforts': true, 'preserves_by_default': true}", "qwen3.8, Preserved"),
    ] {
        let model = CheckpointCopy::of(&checkpoint(FLASH));
        let source = format!("{{% set dialect = {dialect} %}}{QWEN3_5}");
        std::fs::write(model.file("chat_template.jinja"), source).unwrap();
        let server = Server::start(&["--model", path_str(model.folder())]);
        assert_contains(&server.log(), &[&format!("chat format: {logged}")]);
    }
}

#[test]
fn a_template_that_only_resembles_a_small_qwen3_5s_is_found_to_have_its_dialect() {
    let source =
        format!("{{% set dialect = {{'python_words': true, 'thinks_on_request': true}} %}}Mine{QWEN3_5}");
    let (_folder, file) = write_files(&[("own.jinja".into(), source.into())]);
    let script = closed_reasoning(FUNCTION_FORMAT)
        + &call(FUNCTION_FORMAT, "note", &[("maybe", "None")])
        + "<|im_end|>";
    let tools = [function("note", json!({"properties": {"maybe": {"type": ["string", "null"]}}}))];
    let parsed = parsed_reply(
        &serve_script(&script, path_str(&file)),
        json!({"tools": tools, "reasoning_effort": "high"}),
    );
    assert_eq!((&*parsed.reasoning, parsed.calls), ("hm", calls(&[("note", json!({"maybe": null}))])));
}

#[test]
fn a_template_is_told_only_levels_of_effort_that_it_knows() {
    let refusing = "{% set level = reasoning_effort | default('xhigh') %}\
        {{ level if level in ['low', 'medium', 'xhigh'] else raise_exception('No such level') }}";
    let lenient = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}";
    for (source, levels) in
        [(refusing, ["low", "medium", "xhigh", "xhigh"]), (lenient, ["low", "high", "high", "max"])]
    {
        let server = serve_with(&[source, SHOW_MESSAGES].concat(), &[]);
        for (effort, level) in ["low", "medium", "high", "max"].into_iter().zip(levels) {
            assert_eq!(prompt(&server, &ask("Q", json!({"reasoning_effort": effort}))), format!("{level}Q"));
        }
    }
}

#[test]
fn a_template_runs_with_bounded_fuel() {
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    let (folder, always) = write_files(&[
        ("always.jinja".into(), endless.into()),
        ("sometimes.jinja".into(), format!("{SHOW_MESSAGES}{{% if spin %}}{endless}{{% endif %}}").into()),
    ]);
    assert_contains(
        &failure(&mut ruminate(&["chat", "--chat-template", path_str(&always)])),
        &["always.jinja", "fuel"],
    );
    let server = Server::start(&["--chat-template", path_str(&folder.path().join("sometimes.jinja"))]);
    assert_eq!(server.try_post(CHAT, ask("Q", json!({"chat_template_kwargs": {"spin": true}}))).0, 400);
}

#[test]
fn a_template_that_shows_no_messages_is_refused_at_start() {
    for source in ["", "\n", "Hello"] {
        let (_folder, file) = write_files(&[("empty.jinja".into(), source.into())]);
        let error = failure(&mut ruminate(&["chat", "--chat-template", path_str(&file)]));
        assert_contains(&error, &["empty.jinja", "does not show the messages", "--chat-template"]);
    }
}

#[test]
fn an_edited_file_is_used_though_the_probes_cannot_see_the_edit() {
    let server = serve_with(&["{{ 'Edited' if messages | length == 3 and loud }}", QWEN3].concat(), &[]);
    let body = second_turn(reasoned_reply(), json!({"chat_template_kwargs": {"loud": true}}));
    assert!(prompt(&server, &body).starts_with("Edited<|im_start|>"));
}

#[test]
fn a_common_end_token_ends_a_reply() {
    let model = CheckpointCopy::of(&checkpoint(FLASH));
    let model = model.edit_json("config.json", |config| config["eos_token_id"] = 1.into());
    std::fs::write(model.file("generation_config.json"), "{}").unwrap();
    let server = serve_with(SHOW_MESSAGES, &["--model", path_str(model.folder())]);
    let end = server.post("/tokenize", json!({"prompt": "<|endoftext|>"}))["tokens"][0].to_string();
    let reply = server.post(CHAT, ask("Q", json!({"logit_bias": {end: 100}, "max_tokens": 3})));
    assert_eq!(reply["choices"][0]["finish_reason"], "stop");
    assert_eq!(message(&reply)["content"].as_str().unwrap_or_default(), "");
}

/// The expected texts were recorded from transformers.
#[test]
fn expressions_render_as_in_transformers() {
    let recorded: serde_json::Value =
        serde_json::from_str(include_str!("../../../expressions.json")).unwrap();
    let cases = recorded["rendered"].as_object().unwrap();
    let branches =
        cases.keys().enumerate().map(|(index, source)| format!("{{% elif case == {index} %}}{source}"));
    let source =
        format!("{SHOW_MESSAGES}{{% if case is undefined %}}{}{{% endif %}}", String::from_iter(branches));
    let server = serve_with(&source, &[]);
    for (index, (source, expected)) in cases.iter().enumerate() {
        let variables = json!({"case": index, "value": recorded["value"]});
        assert_eq!(
            prompt(&server, &ask("Q", json!({"chat_template_kwargs": variables}))).strip_prefix('Q'),
            expected.as_str(),
            "{source}"
        );
    }
}
