//! What clients see while a model loads. A download that is held halfway keeps it loading.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::Ordering::SeqCst;

use serde_json::{Value, json};

use super::mock_hub::{Fault, MockHub, files_of};
use crate::support::dialogue::{CHAT, message, user};
use crate::support::files::{CheckpointCopy, demo_folder};
use crate::support::protocols::{MESSAGES, PROTOCOLS, RESPONSES, request};
use crate::support::server::{Server, assert_contains, ruminate, shut_down, wait_for};

const SLOW: &str = "acme/slow";

fn held_hub() -> MockHub {
    let hub = MockHub::with(files_of(&CheckpointCopy::of(&demo_folder())));
    hub.fail_with([Fault::Held]);
    hub
}

/// Starts a command, and returns once its standard error has said these words.
fn run_until(command: &mut Command, words: &str) -> Child {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
    assert!(lines.any(|line| line.contains(words)), "it ended before it said {words:?}");
    std::thread::spawn(move || lines.count());
    child
}

fn output(child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

fn is_halfway(progress: &Value) -> bool {
    let bytes = |key: &str| progress[key].as_u64().unwrap_or(0);
    (bytes("total_bytes") / 3..bytes("total_bytes")).contains(&bytes("done_bytes"))
}

#[test]
fn the_first_load_shows_its_progress_in_the_503_and_to_the_commands_that_wait() {
    let hub = held_hub();
    let server = Server::spawn_loading(&mut hub.command(&["serve", SLOW]));
    wait_for("progress", || is_halfway(&server.get_json("/health")["error"]["progress"]));
    let (status, refusal) = server.try_post(CHAT, json!({"messages": [user("Hi")]}));
    assert_eq!(status, 503);
    assert_contains(refusal["error"]["message"].as_str().unwrap(), &["downloading", "% of "]);

    let chat = run_until(&mut ruminate(&["chat", "--url", &server.url, "Say tiger."]), "downloading");
    let launch =
        run_until(&mut ruminate(&["launch", "codex", "--url", &server.url, "--print"]), "downloading");
    hub.state.is_released.store(true, SeqCst);
    assert_eq!(output(chat), "You said tiger.\n");
    assert_contains(&output(launch), &["model_context_window="]);
    assert!(!server.log().contains("/health"), "polling is not logged");
}

#[test]
fn a_stream_that_waits_for_its_model_gets_keep_alives_and_then_its_reply_or_its_error() {
    let hub = held_hub();
    let server = Server::spawn(&mut hub.command(&["serve", "demo", SLOW, "--keep-alive", "0.05"]));
    let begin = |path: &str, text: &str| {
        let body = request(path, json!([user(text)]), json!({"model": SLOW, "stream": true}));
        let response = server.send(path, body);
        assert_eq!(response.status(), 200);
        let mut lines = BufReader::new(response.into_body().into_reader()).lines().map(Result::unwrap);
        let keep_alive = if path == MESSAGES { "event: ping" } else { ":" };
        assert!(lines.by_ref().filter(|line| line == keep_alive).nth(2).is_some(), "{path}");
        lines
    };
    let good = PROTOCOLS.map(|path| begin(path, "Say tiger."));
    let too_long = PROTOCOLS.map(|path| begin(path, &"a ".repeat(500_000)));
    wait_for("progress", || is_halfway(&server.get_json("/status")["loading"]["progress"]));
    assert_eq!(server.get_json("/health")["status"], "ok");
    let arguments = ["chat", "--url", &server.url, "--model", "slow", "Say glass."];
    let chat = run_until(&mut ruminate(&arguments), "the server is loading acme/slow: downloading");

    hub.state.is_released.store(true, SeqCst);
    for ((path, good), too_long) in PROTOCOLS.into_iter().zip(good).zip(too_long) {
        let (end, failure) = match path {
            MESSAGES => ("message_stop", "event: error"),
            RESPONSES => ("response.completed", "response.failed"),
            _ => ("[DONE]", r#"{"error":"#),
        };
        assert_contains(&good.collect::<String>(), &[SLOW, "tiger", end]);
        assert_contains(&too_long.collect::<String>(), &[failure, "too long"]);
    }
    assert_eq!(output(chat), "You said glass.\n");
    assert_eq!(
        message(&server.post(CHAT, json!({"messages": [user("Say tiger.")]})))["content"],
        "You said tiger."
    );
    assert_eq!(server.metric("model_loads_total"), 2);
}

#[test]
fn a_signal_ends_a_server_that_is_loading_for_a_request() {
    let hub = held_hub();
    let server = Server::spawn(&mut hub.command(&[
        "serve",
        "demo",
        SLOW,
        "--keep-alive",
        "0.05",
        "--shutdown-grace",
        "0",
    ]));
    let events = server.stream(CHAT, json!({"model": SLOW, "messages": [user("Hi")]}));
    wait_for("progress", || is_halfway(&server.get_json("/status")["loading"]["progress"]));
    shut_down(server);
    assert!(events.take(1).any(|event| event["error"].is_object()));
    hub.state.is_released.store(true, SeqCst);
}
