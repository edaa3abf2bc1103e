//! The engine under load, cancellations and faults. Who waits for whom is told by counts, never by time.

use candle_core::Tensor;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::agent_loop::tokens_in;
use crate::support::dialogue::{CHAT, Dialogue, PICK, RECALL, ask, cached, computed, count, message};
use crate::support::files::{CheckpointCopy, FLASH, checkpoint, path_str};
use crate::support::protocols::COMPLETIONS;
use crate::support::server::{Server, terminate, wait_for};

const HELD: &str = r#"kv_pages{state="held"}"#;

fn endless() -> Value {
    json!({"prompt": [1, 2, 3], "max_tokens": 30_000, "ignore_eos": true, "logit_bias": {"40": 100}})
}

fn running(server: &Server) -> usize {
    server.metric("requests_running")
}

/// Asks the demo model something that it knows.
fn short_chat(server: &Server) {
    let reply = server.post(CHAT, ask("Say glass.", json!({"temperature": 0})));
    assert_eq!(message(&reply)["content"], "You said glass.");
}

#[test]
fn a_short_chat_does_not_wait_for_a_long_one_that_starts_alike() {
    let server = Server::start(&[]);
    let long = |first_word: &str, words| {
        let question = format!("{first_word}{}", " stone".repeat(words));
        server.stream(CHAT, ask(&question, json!({"max_tokens": 1})))
    };
    let _older = long("One", 7000);
    let _alike = long("Say", 7500);
    short_chat(&server);
    assert_eq!(server.metric(r#"requests_total{outcome="finished"}"#), 1);
}

#[test]
fn one_request_with_a_large_n_leaves_room_for_others() {
    let server = Server::start(&[]);
    let mut many = endless();
    many["n"] = 128.into();
    many["max_tokens"] = 5000.into();
    let _many = server.stream(COMPLETIONS, many);
    wait_for("all slots to be taken", || running(&server) == 32);
    short_chat(&server);
    assert_eq!(server.metric(r#"requests_total{outcome="finished"}"#), 1);
}

#[test]
fn a_prompt_that_does_not_fit_yet_holds_up_nobody() {
    let server = Server::start(&["--cache-tokens", "32768"]);
    let _holder = server.stream(COMPLETIONS, endless());
    let _large = server.stream(COMPLETIONS, json!({"prompt": vec![9; 32_760], "max_tokens": 1}));
    wait_for("one to wait", || running(&server) == 1 && server.metric("requests_waiting") == 1);
    short_chat(&server);
    assert_eq!(server.metric(r#"requests_total{outcome="finished"}"#), 1);
}

#[test]
fn a_turn_is_prewarmed_while_another_reply_runs() {
    let server = Server::start(&[]);
    let _other = server.stream(COMPLETIONS, endless());
    let mut dialogue = Dialogue::new(json!({"clear_thinking": true}));
    dialogue.say(&server, PICK);
    wait_for("the pre-warm", || server.metric("prewarms_pending") == 0);
    assert_eq!(running(&server), 1);
    let new = tokens_in(&server, &format!("<|user|>{RECALL}<|assistant|><think>"));
    assert!(computed(&dialogue.say(&server, RECALL)) <= new);
}

#[test]
fn hanging_up_cancels_and_keeps_what_was_computed() {
    let server = Server::start(&[]);
    server.stream(COMPLETIONS, endless()).take(70).for_each(drop);
    wait_for("the cancellation", || server.metric(r#"requests_total{outcome="cancelled"}"#) == 1);
    assert_eq!(server.metric(HELD), 0);
    let prompt = [vec![1, 2, 3], vec![40; 68]].concat();
    assert_eq!(cached(&server.post(COMPLETIONS, json!({"prompt": prompt, "max_tokens": 1}))), 70);

    let request = server.agent.post(format!("{}{COMPLETIONS}", server.url));
    let request = request.config().timeout_global(Some(std::time::Duration::from_millis(500)));
    assert!(request.build().send_json(endless()).is_err());
    wait_for("the whole reply's cancellation", || {
        server.metric(r#"requests_total{outcome="cancelled"}"#) == 2
    });
}

#[test]
fn neither_a_long_prefill_nor_a_stalled_reader_holds_up_others() {
    let server = Server::start(&[]);
    let _unread = server.stream(COMPLETIONS, endless());
    let _long = server.stream(COMPLETIONS, json!({"prompt": vec![9; 32_000]}));
    let short = server.post(COMPLETIONS, json!({"prompt": [5, 6], "max_tokens": 8, "ignore_eos": true}));
    assert_eq!(count(&short["usage"]["completion_tokens"]), 8);
    assert!(server.metric(r#"prefill_tokens_total{kind="request"}"#) < 32_000);
}

#[test]
fn a_nan_fails_its_own_request_only_and_is_not_cached() {
    let model = CheckpointCopy::of(&checkpoint(FLASH)).edit_tensors(|tensors| {
        let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
        let row = Tensor::full(f32::NAN, (1, 64), table.device()).unwrap().to_dtype(table.dtype()).unwrap();
        *table = table.slice_assign(&[13..14, 0..64], &row).unwrap();
    });
    for flags in [["--dtype", "f32"], ["--dtype", "auto"], ["--quantize", "q8_0"]] {
        let server = Server::start(
            &[&["--model", path_str(model.folder()), "--cache-tokens", "1024"], &flags[..]].concat(),
        );
        let healthy =
            json!({"prompt": [1, 2], "max_tokens": 900, "ignore_eos": true, "logit_bias": {"13": -100}});
        let beside = server.stream(COMPLETIONS, healthy.clone());
        let (status, reply) =
            server.try_post(COMPLETIONS, json!({"prompt": ([vec![1, 2, 13], vec![4; 50]].concat())}));
        assert!(
            status == 500 && reply["error"]["message"].as_str().unwrap().contains("NaN"),
            "{flags:?}: {reply}"
        );
        assert!(beside.into_iter().any(|chunk| chunk["choices"][0]["finish_reason"] == "length"));
        server.post(COMPLETIONS, healthy);
        assert_eq!(server.metric(HELD), 0);
        assert_eq!(server.get("/health"), r#"{"status":"ok"}"#);
    }
}

#[test]
fn sigterm_ends_open_streams_cleanly_and_flushes_the_disk() {
    let folder = TempDir::new().unwrap();
    let flags = ["--cache-dir", path_str(folder.path()), "--shutdown-grace", "0"];
    let mut server = Server::start(&flags);
    let mut stream = server.stream(COMPLETIONS, endless()).skip(10).peekable();
    stream.peek();
    terminate(&mut server);
    let chunks: Vec<Value> = stream.collect();
    assert_eq!(chunks[chunks.len() - 2]["error"]["code"], "engine_stopped");
    assert_eq!(chunks[chunks.len() - 1], "[DONE]");
    assert!(server.process.wait().unwrap().success());
    let again = json!({"prompt": [1, 2, 3, 40, 40, 40], "max_tokens": 1});
    assert_eq!(cached(&Server::start(&flags).post(COMPLETIONS, again)), 5);
}

#[cfg(target_os = "linux")]
#[test]
fn an_idle_server_uses_no_cpu() {
    let server = Server::start(&[]);
    server.post(COMPLETIONS, json!({"prompt": [1]}));
    let ticks = || {
        std::thread::sleep(std::time::Duration::from_secs(1));
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", server.process.id())).unwrap();
        stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>()
    };
    let before = ticks();
    assert!(ticks() - before <= 1);
}
