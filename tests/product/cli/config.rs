//! The server's own settings, from flags, the environment and `--config`.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::dialogue::{CHAT, PICK, ask, count, message};
use crate::support::files::{path_str, write_files};
use crate::support::protocols::{COMPLETIONS, PROTOCOLS, greeting};
use crate::support::server::{Server, assert_contains, failure, ruminate};

fn config(toml: &str) -> (TempDir, String) {
    let (folder, file) = write_files(&[("ruminate.toml".into(), toml.into())]);
    (folder, path_str(&file).to_owned())
}

fn status(server: &Server) -> Value {
    serde_json::from_str(&server.get("/status")).unwrap()
}

#[test]
fn a_flag_beats_the_environment_which_beats_the_file() {
    let (_folder, file) =
        config("port = 0\nctx = 100\nmodel-name = 'filed'\nthinking-mode = 'preserved'\nturns = 3");
    let seen = |variables: &[(&str, &str)], flags: &[&str]| {
        let mut command = ruminate(&["serve", "--config", &file]);
        let status = status(&Server::spawn(command.envs(variables.iter().copied()).args(flags)));
        json!([status["context_length"], status["model"], status["mode"]])
    };
    let variables = [("RUMINATE_CTX", "200"), ("RUMINATE_CLEAR_THINKING", "true")];
    assert_eq!(seen(&[], &[]), json!([100, "filed", "preserved"]));
    assert_eq!(seen(&variables, &[]), json!([200, "filed", "interleaved"]));
    assert_eq!(
        seen(&variables, &["--ctx", "300", "--thinking-mode", "Preserved"]),
        json!([300, "filed", "preserved"])
    );
    let preserved = [("RUMINATE_THINKING_MODE", "preserved")];
    assert_eq!(seen(&preserved, &["--clear-thinking", "true"]), json!([100, "filed", "interleaved"]));
}

#[test]
fn the_model_may_stand_alone_and_is_named_once() {
    let server =
        Server::spawn(ruminate(&["serve", "demo", "--port", "0"]).env("RUMINATE_MODEL", "/no/such/model"));
    assert_eq!(status(&server)["model"], "demo");
    assert_contains(&failure(&mut ruminate(&["serve", "demo", "--model", "other"])), &["named twice"]);
    let contrary = ["chat", "--thinking-mode", "preserved", "--clear-thinking", "true"];
    assert_contains(&failure(&mut ruminate(&contrary)), &["disagree"]);
}

#[test]
fn a_file_is_read_as_editors_save_it() {
    let toml = "\u{feff}# Mine\r\n\r\nMODEL_NAME = \"glm\"\r\nno_prewarm = true\r\nno-replay = false\r\n\
                cpu-moe = true\r\ncors-origin = ['http://a.example', 'http://b.example']\r\ntemperature = 0.5\r\n";
    let (_folder, file) = config(toml);
    let server = Server::spawn(ruminate(&["serve", "--port", "0"]).env("RUMINATE_CONFIG", file));
    let request = server.agent.get(format!("{}/v1/models", server.url)).header("origin", "http://b.example");
    let models: Value = request.call().unwrap().body_mut().read_json().unwrap();
    assert_eq!(models["data"][0]["id"], "glm");
    assert_eq!(server.post(CHAT, ask(PICK, json!({"max_tokens": 30})))["model"], "glm");
    server.wait_until_idle();
    assert_eq!(server.metric(r#"prefill_tokens_total{kind="prewarm"}"#), 0);
}

#[test]
fn a_mistake_in_the_file_is_named_with_its_place() {
    for (toml, words) in [
        ("prot = 1", &["`prot` is no setting"][..]),
        ("[server]\nport = 1", &["[server]", "top of the file"]),
        ("ctx = 9\napi-key = hunter2", &["line 2"]),
        (r#"cache-dir = "C:\models\kv""#, &["line 1", "backslash", "single quotes"]),
        (r#"cache-dir = "C:\temp\new""#, &["`cache-dir`", "backslash", "single quotes"]),
        (r#"chat-template = "mine\t.jinja""#, &["`chat-template`", "backslash"]),
        ("cache-disk = 20", &["`cache-disk`", "20GB"]),
        ("no-replay = 'yes'", &["`no-replay`", "true or false"]),
        ("cache-dir = 'a'\ncache_dir = 'b'", &["set twice"]),
        ("temperature = -1", &["`temperature`", "from 0"]),
    ] {
        let (_folder, file) = config(toml);
        let error = failure(&mut ruminate(&["serve", "/no/such/model", "--port", "0", "--config", &file]));
        assert_contains(&error, &[words, &["ruminate.toml"]].concat());
        assert!(!error.contains("hunter2"));
    }
    assert_contains(&failure(&mut ruminate(&["chat", "--config", "/no/such.toml"])), &["/no/such.toml"]);
}

#[test]
fn the_example_file_is_a_valid_one() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/ruminate.toml");
    let cache = TempDir::new().unwrap();
    let server =
        Server::start(&["demo", "--config", example, "--ctx", "99", "--cache-dir", path_str(cache.path())]);
    assert_eq!(status(&server)["mode"], "preserved");
}

#[test]
fn the_servers_defaults_hold_for_requests_that_name_none() {
    let server = Server::start(&["--max-tokens", "20", "--thinking-budget", "2", "--temperature", "100"]);
    let usage = |fields| server.post(CHAT, ask(PICK, fields))["usage"].clone();
    let generated = |fields| count(&usage(fields)["completion_tokens"]);
    assert_eq!(generated(json!({"ignore_eos": true})), 20);
    assert_eq!(generated(json!({"ignore_eos": true, "max_tokens": 25})), 25);
    let completion = server.post(COMPLETIONS, json!({"prompt": "Hi", "ignore_eos": true}));
    assert_eq!(completion["usage"]["completion_tokens"], 20);

    let reasoned = |fields| count(&usage(fields)["completion_tokens_details"]["reasoning_tokens"]);
    assert_eq!(reasoned(json!({"temperature": 0})), 2);
    assert_eq!(reasoned(json!({"temperature": 0, "thinking_budget": 3})), 3);

    let answer = |fields| message(&server.post(CHAT, ask("Say tiger.", fields)))["content"].clone();
    assert_eq!(answer(json!({"enable_thinking": false, "temperature": 0})), "You said tiger.");
    assert_ne!(answer(json!({"enable_thinking": false, "seed": 1})), "You said tiger.");
}

#[test]
fn a_header_sets_the_mode_of_a_body_that_names_none() {
    let server = Server::start(&[]);
    for path in PROTOCOLS {
        let reply = |header, fields| -> Value {
            let request =
                server.agent.post(format!("{}{path}", server.url)).header("X-Thinking-Mode", header);
            request.send_json(greeting(path, fields)).unwrap().body_mut().read_json().unwrap()
        };
        assert_eq!(reply("Preserved", json!({}))["thinking"]["mode"], "preserved");
        assert_eq!(reply("preserved", json!({"clear_thinking": true}))["thinking"]["mode"], "interleaved");
        assert_contains(
            &reply("kept", json!({}))["error"].to_string(),
            &["x-thinking-mode", "preserved or interleaved"],
        );
    }
}
