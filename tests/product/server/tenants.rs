//! Each API key is a tenant: two of them share nothing.

use serde_json::{Value, json};

use crate::support::dialogue::{CHAT, PICK, RECALL, ask, cached, message, recalled, user};
use crate::support::files::{path_str, write_files};
use crate::support::protocols::{COMPLETIONS, MESSAGES, RESPONSES};
use crate::support::server::{Server, assert_contains, ruminate, shut_down, wait_for};
use crate::support::sockets::connect;

const KEYS: [&str; 4] = ["--api-key", "first", "--api-key", "second"];

fn get_as(server: &Server, key: &str, path: &str) -> (u16, Value) {
    let mut response =
        server.agent.get(format!("{}{path}", server.url)).header("x-api-key", key).call().unwrap();
    (response.status().as_u16(), response.body_mut().read_json().unwrap())
}

#[test]
fn no_page_of_one_key_serves_another_on_any_route_or_after_a_restart() {
    let folder = tempfile::TempDir::new().unwrap();
    let start = || Server::start(&[&KEYS[..], &["--cache-dir", path_str(folder.path())]].concat());
    let bodies = |word: &str| {
        [
            (CHAT, ask(word, json!({"max_tokens": 1, "cache_salt": "chat"}))),
            (MESSAGES, ask(word, json!({"max_tokens": 1, "cache_salt": "messages"}))),
            (RESPONSES, json!({"input": word, "max_output_tokens": 1})),
            (COMPLETIONS, json!({"prompt": word, "max_tokens": 1})),
        ]
    };
    let is_cached =
        |server: &Server, key, path, body| server.post_as(key, path, body).1["timings"]["cache_n"] != 0;
    let server = start();
    for (path, body) in bodies("My PIN is 4719") {
        assert!(!is_cached(&server, "first", path, body.clone()));
        assert!(is_cached(&server, "first", path, body));
    }
    shut_down(server);
    let server = start();
    for (path, body) in bodies("My PIN is 4719") {
        assert!(is_cached(&server, "first", path, body.clone()), "{path}");
        assert!(!is_cached(&server, "second", path, body), "{path}");
    }
}

#[test]
fn replay_restored_reasoning_and_misses_stay_with_their_key() {
    let server = Server::start(&[&KEYS[..], &["--restore-reasoning", "--clear-thinking", "false"]].concat());
    let (_, picked) = server.post_as("first", CHAT, ask(PICK, json!({})));
    let bare = json!({"role": "assistant", "content": message(&picked)["content"]});
    let next = json!({"messages": [user(PICK), bare, user(RECALL)]});
    let (_, stranger) = server.post_as("second", CHAT, &next);
    assert_eq!(message(&stranger)["content"], "I do not remember.");
    assert!(cached(&stranger) == 0 && stranger["cache_miss"].is_null(), "{stranger}");
    assert_eq!(message(&server.post_as("first", CHAT, &next).1)["content"], recalled(&picked));
}

#[test]
fn stored_responses_and_open_requests_are_seen_by_their_key_only() {
    let (_folder, config) = write_files(&[("r.toml".into(), r#"api-key = ["first", "second"]"#.into())]);
    let server = Server::start(&["--config", path_str(&config)]);
    let (_, stored) = server.post_as("first", RESPONSES, json!({"input": PICK}));
    let path = format!("{RESPONSES}/{}", stored["id"].as_str().unwrap());
    let by_id = json!({"input": RECALL, "previous_response_id": stored["id"]});
    let by_reference = json!({"input": [{"id": stored["output"][1]["id"]}, user(RECALL)]});
    for (key, statuses) in [("second", [404, 400, 404]), ("first", [200; 3])] {
        let post = |body| server.post_as(key, RESPONSES, body).0;
        assert_eq!([get_as(&server, key, &path).0, post(&by_id), post(&by_reference)], statuses);
    }

    let body = ask("Hi", json!({"ignore_eos": true, "stream": true})).to_string();
    let head = format!("POST {CHAT} HTTP/1.1\r\nx-api-key: first\r\nContent-Length: {}", body.len());
    let _open = connect(&server.url, &format!("{head}\r\n\r\n{body}"));
    wait_for("the open request", || get_as(&server, "first", "/status").1["requests"] != json!([]));
    assert_eq!(get_as(&server, "second", "/status").1["requests"], json!([]));
}

#[test]
fn a_key_that_no_client_could_send_is_refused_without_being_quoted() {
    for (key, named) in [
        ("ses\u{200b}ame", "U+200B"),
        ("\u{feff}sesame", "U+FEFF"),
        ("sesame\n2", "U+000A"),
        ("sesamé", "U+00E9"),
    ] {
        for command in ["serve", "chat"] {
            let output =
                ruminate(&[command, "--model", "/no/such/model", "--api-key", key]).output().unwrap();
            let error = String::from_utf8_lossy(&output.stderr);
            assert_contains(&error, &["--api-key", named]);
            assert!(!output.status.success() && !error.contains("ses"), "{error}");
        }
    }
}
