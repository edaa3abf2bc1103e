//! Drafts as a user meets them: the flags, the counts, each source, and the files that a draft layer comes in.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::dialogue::{CHAT, ask, computed, count, message, tool, user};
use crate::support::files::{
    CheckpointCopy, FLASH, Gguf, checkpoint, gguf_and_draft_layer, path_str, read_json, write_files,
};
use crate::support::reference::assert_serves;
use crate::support::server::{Server, assert_contains, failure, ruminate, shut_down};

const DEMO: &str = "demo-mtp";

/// A reply's accepted and drafted tokens.
fn counts(reply: &Value) -> (usize, usize) {
    let read = |key| reply["timings"].get(key).map_or(0, count);
    (read("draft_n_accepted"), read("draft_n"))
}

fn expected_counts(chat: &Value, length: &str) -> (usize, usize) {
    (count(&chat["counts"][length]["accepted"]), count(&chat["counts"][length]["drafted"]))
}

fn chats() -> Vec<Value> {
    read_json(&checkpoint(DEMO).join("expected.json"))["chats"].as_array().unwrap().clone()
}

/// A chat's request, with a salt of its own so that it shares no page with the others.
fn body(chat: &Value) -> Value {
    let salt = chat["messages"].to_string();
    json!({"messages": chat["messages"], "tools": chat["tools"], "temperature": 0, "cache_salt": salt})
}

fn with_layer(model: &str, length: &str, flags: &[&str]) -> Server {
    let own = ["--model", model, "--dtype", "f32", "--draft", "mtp", "--draft-tokens", length];
    Server::start(&[&own, flags].concat())
}

#[test]
fn the_layer_is_accepted_as_often_as_the_reference_is() {
    for (file, length) in [("", "1"), ("model.gguf", "2"), ("", "3")] {
        let server = with_layer(path_str(&checkpoint(DEMO).join(file)), length, &["--prefill-chunk", "50"]);
        // All at once, so that chains of several replies share passes.
        std::thread::scope(|scope| {
            for chat in chats() {
                let server = &server;
                scope.spawn(move || {
                    let reply = server.post(CHAT, body(&chat));
                    assert_eq!(counts(&reply), expected_counts(&chat, length), "{}", chat["messages"]);
                });
            }
        });
        let totals = &read_json(&checkpoint(DEMO).join("expected.json"))["acceptance"][length];
        assert_eq!(server.metric("draft_tokens_total"), count(&totals["drafted"]));
        assert_eq!(server.metric("accepted_draft_tokens_total"), count(&totals["accepted"]));
    }
}

#[test]
fn the_layer_keeps_its_rows_in_memory_and_on_disk() {
    let model = checkpoint(DEMO);
    let folder = TempDir::new().unwrap();
    for is_restart in [false, true] {
        let server = with_layer(path_str(&model), "3", &["--cache-dir", path_str(folder.path())]);
        for chat in &chats()[6..] {
            for is_cached in [is_restart, true] {
                let reply = server.post(CHAT, body(chat));
                assert_eq!(computed(&reply) == 1, is_cached);
                assert_eq!(counts(&reply), expected_counts(chat, "3"));
            }
        }
        shut_down(server);
    }
}

fn sharded() -> CheckpointCopy {
    let shard = |name: &str| if name.contains(".layers.3.") { "mtp.safetensors" } else { "rest.safetensors" };
    CheckpointCopy::of(&checkpoint(DEMO)).sharded(shard)
}

#[test]
fn the_layer_may_have_a_file_of_its_own_and_pages_serve_with_it_and_without() {
    let [model, layer] = gguf_and_draft_layer();
    let (_folder, gguf) = write_files(&[model, layer, ("mtp-other.gguf".into(), b"no model".to_vec())]);
    let sharded = sharded();
    let chats = chats();
    for model in [path_str(&gguf), path_str(sharded.folder())] {
        let folder = TempDir::new().unwrap();
        let disk = ["--cache-dir", path_str(folder.path())];
        let without =
            || Server::start(&[&["--model", model, "--dtype", "f32", "--draft", "off"], &disk[..]].concat());

        let server = without();
        let plain = server.post(CHAT, body(&chats[6]));
        shut_down(server);

        let server = with_layer(model, "1", &disk);
        let reply = server.post(CHAT, body(&chats[6]));
        assert_eq!((computed(&reply), &reply["usage"]["total_tokens"]), (1, &plain["usage"]["total_tokens"]));
        assert!(counts(&reply).0 > 0);
        let drafted = server.post(CHAT, body(&chats[7]));
        assert_eq!(counts(&drafted), expected_counts(&chats[7], "1"));
        shut_down(server);

        let reply = without().post(CHAT, body(&chats[7]));
        assert_eq!((computed(&reply), counts(&reply)), (1, (0, 0)));
        assert_eq!(message(&reply)["reasoning_content"], message(&drafted)["reasoning_content"]);
    }
}

/// These layers are random, so nearly every draft is rejected.
#[test]
fn every_glm_with_a_layer_drafts_and_still_matches_transformers() {
    let both = ["GLM-4.5-Air", "GLM-4.7", FLASH, "GLM-5.2"].map(|name| [(name, ""), (name, "model.gguf")]);
    for (name, file) in both.into_iter().flatten().chain([("GLM-4.7-FP8", ""), ("GLM-5-FP8", "")]) {
        let server = with_layer(path_str(&checkpoint(name).join(file)), "2", &[]);
        assert_serves(&server, name);
        assert!(server.metric("draft_tokens_total") > 20, "{name} {file}");
    }
}

#[test]
fn a_grammar_drafts_the_text_that_it_forces() {
    let server = Server::start(&["--draft", "ngram", "--draft-tokens", "8"]);
    // No part of this is in the prompt, so lookup has nothing to copy.
    let fields = json!({"temperature": 0, "enable_thinking": false, "guided_choice": ["I do not remember."]});
    let reply = server.post(CHAT, ask("What was the secret?", fields));
    assert_eq!(message(&reply)["content"], "I do not remember.");
    assert!(counts(&reply).0 >= 3, "{reply}");

    let call = |choice| {
        let fields = json!({"temperature": 0, "tools": [tool("add")], "tool_choice": choice});
        counts(&server.post(CHAT, ask("Add 2 and 3.", fields))).0
    };
    // Of the two arguments' tags and keys, `<arg_key>`, the key, `</arg_key>` and `<arg_value>` are forced.
    assert!(call("required") >= 6, "{} against {}", call("required"), call("auto"));
}

#[test]
fn lookup_copies_from_reasoning_that_the_mode_masks() {
    let server = Server::start(&["--draft", "ngram", "--draft-tokens", "4"]);
    let first = server.post(CHAT, ask("Who are you?", json!({"temperature": 0})));
    let after = |reasoning: &Value| {
        let earlier = json!({"role": "assistant", "content": "Hello!", "reasoning_content": reasoning});
        let messages = [user("Hi"), earlier, user("Who are you?")];
        server.post(CHAT, json!({"messages": messages, "temperature": 0, "clear_thinking": true}))
    };
    let blind = after(&json!("Hm."));
    let seeing = after(&message(&first)["content"]);
    assert_eq!(seeing["usage"]["prompt_tokens"], blind["usage"]["prompt_tokens"]);
    assert_eq!(message(&seeing), message(&blind));
    assert!(counts(&seeing).0 >= counts(&blind).0 + 3, "{seeing} {blind}");
}

#[test]
fn wrong_flags_and_files_are_refused_with_the_fix_and_auto_goes_on_without() {
    let refusal = |flags: &[&str]| failure(ruminate(&["serve", "--port", "0"]).args(flags));
    assert_contains(&refusal(&["--draft", "mtp"]), &["no draft (MTP) layer", "--draft auto", "mtp-*.gguf"]);
    assert_contains(&refusal(&["--draft-tokens", "33"]), &["--draft-tokens 33", "32"]);

    let [model, _] = gguf_and_draft_layer();
    let foreign = Gguf::of("GLM-4.7").bytes();
    for (layer, cause) in [(b"no model".to_vec(), "GGUF"), (foreign, "glm4moe")] {
        let (_folder, gguf) = write_files(&[model.clone(), ("mtp-demo.gguf".into(), layer)]);
        assert_contains(&refusal(&[path_str(&gguf), "--draft", "mtp"]), &["mtp-demo.gguf", cause]);
        assert_contains(
            &Server::start(&[path_str(&gguf)]).log(),
            &["the draft layer is left out", "mtp-demo.gguf"],
        );
    }
}

#[test]
fn the_benchmark_holds_acceptance_where_it_is_told_to() {
    let model = checkpoint(DEMO);
    let flags =
        ["bench", path_str(&model), "--draft", "mtp", "--draft-tokens", "1", "--draft-acceptance", "0.5"];
    let output = ruminate(&flags).output().unwrap();
    // 256 tokens follow the first. Four steps with drafts give six, and four without give four.
    assert_contains(&String::from_utf8_lossy(&output.stdout), &["52 of 103 accepted", "median ratio"]);
    assert_contains(&failure(&mut ruminate(&["bench", "--draft-acceptance", "0.5"])), &["draft (MTP) layer"]);
}
