//! A model with recurrent state computes only its new tokens too, and answers as it would with no cache.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::agent_loop::tokens_in;
use crate::support::bench::{SMALL_SESSION, bench, counts};
use crate::support::dialogue::{CHAT, Dialogue, cached, computed, count, tool, user};
use crate::support::files::{checkpoint, path_str};
use crate::support::server::{Server, assert_contains, failure, ruminate};

const QWEN: &str = "Qwen3.5-35B-A3B";
const AFTER_QWEN_QUESTION: &str = "<|im_end|>\n<|im_start|>assistant\n<think>\n";
/// Each model, with what its format puts after a user's text.
const MODELS: [(&str, &str); 3] = [
    ("Qwen3.5-27B", AFTER_QWEN_QUESTION),
    (QWEN, AFTER_QWEN_QUESTION),
    ("GLM-5.3-Flash", "<|assistant|><think>"),
];

fn serve(model: &str, flags: &[&str]) -> Server {
    Server::start(&[&["--model", path_str(&checkpoint(model)), "--device", "cpu"], flags].concat())
}

fn dialogue(clear: bool) -> Dialogue {
    let mut dialogue = Dialogue::new(json!({
        "tools": [tool("add")], "clear_thinking": clear, "cache_salt": clear.to_string(),
        "logprobs": true, "top_logprobs": 1,
        "max_tokens": 24, "thinking_budget": 10, "ignore_eos": true, "temperature": 1, "seed": 5,
    }));
    dialogue.messages().push(json!({"role": "system", "content": "Answer in plain words."}));
    dialogue
}

/// The tokens of a request and its reply that have been computed: all but the last.
fn known_after(reply: &Value) -> usize {
    count(&reply["usage"]["total_tokens"]) - 1
}

/// The reply's prompt may have been computed from the start of the user's last text.
#[track_caller]
fn assert_computes_only(server: &Server, reply: &Value, text: &str) {
    assert!(computed(reply) <= tokens_in(server, text) + 1, "{text:?}: {}", reply["usage"]);
    assert_eq!(reply["cache_miss"], Value::Null);
}

/// The best first token of the dialogue's last reply must have the very log-probability that a cold pass gives it.
#[track_caller]
fn assert_is_as_uncached(server: &Server, dialogue: &Dialogue, reply: &Value) {
    let mut request = dialogue.clone();
    request.messages().pop();
    let tokens = &server.post("/tokenize", &request.0)["tokens"];
    let salt = fastrand::u64(..).to_string();
    let body =
        json!({"prompt": tokens, "max_tokens": 1, "logprobs": 1, "temperature": 0, "cache_salt": salt});
    let cold = server.post("/v1/completions", body);
    assert_eq!(cached(&cold), 0);
    let best = &reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"][0]["logprob"];
    assert_eq!(best.as_f64().unwrap(), cold["choices"][0]["logprobs"]["token_logprobs"][0].as_f64().unwrap());
}

#[test]
fn turns_and_tool_results_resume_at_the_end_of_the_reply_or_the_prewarm() {
    for (model, after) in MODELS {
        let server = serve(model, &[]);
        for clear in [false, true] {
            let mut dialogue = dialogue(clear);
            let mut reply = dialogue.say(&server, "Add 2 and 3.");
            for _ in 0..3 {
                dialogue.messages().push(json!({"role": "tool", "tool_call_id": "a", "content": "5"}));
                let known = known_after(&reply);
                reply = dialogue.send(&server);
                assert_eq!(cached(&reply), known, "{model}");
                assert_is_as_uncached(&server, &dialogue, &reply);

                server.wait_until_idle();
                let known = known_after(&reply);
                reply = dialogue.say(&server, "Say tiger.");
                if clear {
                    assert_computes_only(&server, &reply, &format!("Say tiger.{after}"));
                } else {
                    assert_eq!(cached(&reply), known, "{model}");
                }
                assert_is_as_uncached(&server, &dialogue, &reply);
            }
        }
    }
}

#[test]
fn a_repeat_an_edit_and_a_new_conversation_resume_where_they_depart() {
    for (model, after) in MODELS {
        let server = serve(model, &[]);
        for clear in [false, true] {
            let mut first = dialogue(clear);
            first.say(&server, "Add 2 and 3.");
            let mut edited = first.clone();
            let mut again = first.clone();
            let original = first.say(&server, "Say tiger.");

            let reply = again.say(&server, "Say tiger.");
            assert_eq!(computed(&reply), 1, "{model}");
            assert_eq!(reply["choices"][0]["logprobs"], original["choices"][0]["logprobs"]);

            let reply = edited.say(&server, "Say lemon.");
            assert_computes_only(&server, &reply, &format!("Say lemon.{after}"));
            assert_is_as_uncached(&server, &edited, &reply);

            let mut other = dialogue(clear);
            let reply = other.say(&server, "What time is it?");
            assert_computes_only(&server, &reply, &format!("What time is it?{after}"));
            assert_is_as_uncached(&server, &other, &reply);
        }
    }
}

#[test]
fn a_sub_agent_resumes_within_the_system_prompt_that_it_partly_shares() {
    let server = serve("GLM-5.3-Flash", &[]);
    let shared = "Answer in plain words. ".repeat(200);
    let talk = |own: &str, turns| {
        let mut dialogue = dialogue(true);
        dialogue.messages()[0]["content"] = [&shared, &own.repeat(150)[..]].concat().into();
        (0..turns).map(|_| dialogue.say(&server, "Say tiger.")).last().unwrap()
    };
    talk("You lead. ", 3);
    assert!(tokens_in(&server, &shared) > 1024);
    assert!(cached(&talk("You search. ", 1)) >= 1024);
}

#[test]
fn a_conversation_goes_on_after_kill_9() {
    let folders = MODELS.map(|_| TempDir::new().unwrap());
    let start = |index: usize| serve(MODELS[index].0, &["--cache-dir", path_str(folders[index].path())]);
    let servers = [0, 1, 2].map(start);
    let begun = servers.each_ref().map(|server| {
        [false, true].map(|clear| {
            let mut dialogue = dialogue(clear);
            let known = known_after(&dialogue.say(server, "Add 2 and 3."));
            (dialogue, known)
        })
    });
    // The disk's writer gets time to catch up before the kill.
    std::thread::sleep(std::time::Duration::from_secs(2));
    drop(servers);
    for (index, [(mut preserved, known), (mut interleaved, _)]) in begun.into_iter().enumerate() {
        let server = start(index);
        let reply = preserved.say(&server, "Say tiger.");
        assert_eq!(cached(&reply), known);
        assert_is_as_uncached(&server, &preserved, &reply);
        let reply = interleaved.say(&server, "Say tiger.");
        assert_computes_only(&server, &reply, &format!("Say tiger.{}", MODELS[index].1));
    }
}

#[test]
fn choices_and_drafts_leave_the_state_right() {
    for (model, _) in MODELS {
        let mut request = dialogue(false);
        request.messages().push(user("Say tiger."));
        request.0["n"] = 3.into();
        let choices = |flags| {
            let server = serve(model, flags);
            let reply = server.post(CHAT, &request.0);
            let prompt_tokens = count(&reply["usage"]["prompt_tokens"]);
            assert_eq!(server.metric(r#"prefill_tokens_total{kind="request"}"#), prompt_tokens + 2);
            let logprobs = [0, 1, 2].map(|choice| reply["choices"][choice]["logprobs"].clone());
            (logprobs, server.metric("draft_tokens_total"))
        };
        let (plain, _) = choices(&["--draft", "off"]);
        let (drafted, draft_tokens) = choices(&["--draft", "mtp", "--draft-tokens", "3"]);
        assert!(draft_tokens > 50);
        assert_eq!(drafted, plain, "{model}");
    }
}

#[test]
fn a_miss_says_when_a_snapshot_was_lacking() {
    let server = serve(QWEN, &["--cache-snapshots", "4"]);
    let mut first = dialogue(false);
    first.say(&server, "Add 2 and 3.");
    for token in 0..4 {
        server.post("/v1/completions", json!({"prompt": vec![token; 2000], "max_tokens": 2}));
    }
    let reply = first.say(&server, "Say tiger.");
    assert_eq!(reply["cache_miss"]["cause"], "no_snapshot");
    assert_contains(reply["cache_miss"]["detail"].as_str().unwrap(), &["--cache-snapshots"]);
    assert_is_as_uncached(&server, &first, &reply);

    let refusal = failure(&mut ruminate(&["serve", "--cache-snapshots", "3"]));
    assert_contains(&refusal, &["--cache-snapshots 3", "4 to 4096"]);
}

#[test]
fn bench_over_http_counts_what_the_engine_itself_would_compute() {
    let model = checkpoint(QWEN);
    let server = serve(QWEN, &[]);
    let local = bench(None, &[&SMALL_SESSION[..], &["--model", path_str(&model)]].concat());
    let remote = bench(None, &[&SMALL_SESSION[..], &["--url", &server.url, "--pause", "1"]].concat());
    for policy in ["preserved", "interleaved"] {
        let [local, remote] = [&local, &remote].map(|results| counts(results, policy)[0]);
        assert!((local * 3 / 4..=local).contains(&remote), "{policy}: {remote} for {local}");
    }
}
