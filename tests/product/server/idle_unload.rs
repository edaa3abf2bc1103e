//! `--idle-unload`: the model leaves memory, and its conversations stay.

use serde_json::json;
use tempfile::TempDir;

use crate::support::dialogue::{CHAT, Dialogue, PICK, RECALL, ask, cached, computed, message, recalled};
use crate::support::files::{HYBRID_DENSE, checkpoint, path_str};
use crate::support::protocols::RESPONSES;
use crate::support::server::{Server, assert_contains, failure, ruminate, shut_down, wait_for};

fn serve(cache: &TempDir, flags: &[&str]) -> Server {
    Server::start(&[&["--idle-unload", "0.2", "--cache-dir", path_str(cache.path())], flags].concat())
}

/// Polling the server must not count as work.
fn wait_until_unloaded(server: &Server) {
    wait_for("the unload", || {
        assert_eq!(server.get_json("/health")["status"], "ok");
        server.get_json("/v1/models")["data"][0]["is_loaded"] == false
    });
    assert_eq!(server.metric("model_loaded"), 0);
}

#[test]
fn the_next_turn_computes_no_more_than_on_a_server_that_stayed_loaded() {
    let hybrid = checkpoint(HYBRID_DENSE);
    for flags in
        [&[][..], &["--model", path_str(&hybrid), "--chat-template", "glm-4.7", "--max-tokens", "30"]]
    {
        for clear_thinking in [false, true] {
            let cache = TempDir::new().unwrap();
            let (unloading, steady) = (serve(&cache, flags), Server::start(flags));
            let mut ours = Dialogue::new(json!({"clear_thinking": clear_thinking, "temperature": 0}));
            let mut theirs = ours.clone();
            for text in [PICK, RECALL, "Say tiger."] {
                wait_until_unloaded(&unloading);
                steady.wait_until_idle();
                let (reply, expected) = (ours.say(&unloading, text), theirs.say(&steady, text));
                assert_eq!(message(&reply), message(&expected));
                assert_eq!(computed(&reply), computed(&expected), "{flags:?} {clear_thinking} {text}");
            }
            assert_eq!(unloading.metric("model_loads_total"), 4);
            assert_eq!(unloading.metric("generated_tokens_total"), steady.metric("generated_tokens_total"));
        }
    }
}

#[test]
fn a_reply_that_outlasts_the_idle_time_keeps_its_model() {
    let cache = TempDir::new().unwrap();
    let server = serve(&cache, &[]);
    wait_until_unloaded(&server);
    let reply = server.post(CHAT, ask("Say tiger.", json!({"ignore_eos": true, "max_tokens": 3000})));
    assert_eq!(reply["usage"]["completion_tokens"], 3000);
    assert_eq!(server.metric("model_loads_total"), 2);
}

#[test]
fn an_unloaded_server_keeps_its_folder_and_its_responses_and_can_forget() {
    let cache = TempDir::new().unwrap();
    let server = serve(&cache, &[]);
    let first = server.post(RESPONSES, json!({"input": PICK}));
    wait_for("the unload", || server.log().contains("unloaded demo") && server.metric("model_loaded") == 0);
    let mut second = ruminate(&["serve", "--port", "0", "--cache-dir", path_str(cache.path())]);
    assert_contains(&failure(&mut second), &["another"]);
    server.post(RESPONSES, json!({"input": RECALL, "previous_response_id": first["id"]}));

    wait_until_unloaded(&server);
    assert_eq!(server.agent.delete(format!("{}/cache", server.url)).call().unwrap().status(), 200);
    wait_until_unloaded(&server);
    assert_eq!(cached(&server.post(CHAT, ask(PICK, json!({})))), 0);
}

#[cfg(target_os = "linux")]
#[test]
fn without_a_cache_folder_conversations_last_as_long_as_the_server() {
    let home = TempDir::new().unwrap();
    let serve = || {
        Server::spawn(
            ruminate(&["serve", "--port", "0", "--idle-unload", "0.2"]).env("XDG_CACHE_HOME", home.path()),
        )
    };
    let folders = || home.path().join("ruminate/temporary").read_dir().unwrap().count();
    let server = serve();
    let mut dialogue = Dialogue::new(json!({"clear_thinking": false}));
    let picked = dialogue.say(&server, PICK);
    wait_until_unloaded(&server);

    let killed = serve();
    assert_eq!(folders(), 2);
    drop(killed);
    shut_down(serve());
    assert_eq!(folders(), 1);

    let reply = dialogue.say(&server, RECALL);
    assert_eq!(message(&reply)["content"], recalled(&picked));
    assert!(cached(&reply) > computed(&reply));
    shut_down(server);
    assert_eq!(folders(), 0);
}
