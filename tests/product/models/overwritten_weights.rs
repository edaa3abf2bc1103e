//! A model's file changes while it is served.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::time::SystemTime;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::dialogue::{CHAT, ask, cached, message};
use crate::support::files::{CheckpointCopy, demo_folder, path_str};
use crate::support::server::{Server, assert_contains, shut_down};

const WEIGHTS: &str = "model.safetensors";

fn demo() -> CheckpointCopy {
    CheckpointCopy::of(&demo_folder())
}

fn serve(model: &CheckpointCopy, flags: &[&str]) -> Server {
    Server::start(&[&["--model", path_str(model.folder())], flags].concat())
}

fn say_glass() -> Value {
    ask("Say glass.", json!({"temperature": 0}))
}

fn health(server: &Server) -> u16 {
    server.agent.get(format!("{}/health", server.url)).call().unwrap().status().as_u16()
}

#[track_caller]
fn assert_refuses(server: &Server) {
    let (status, reply) = server.try_post(CHAT, say_glass());
    assert_eq!((status, &reply["error"]["code"]), (503, &json!("model_changed")), "{reply}");
    assert_contains(reply["error"]["message"].as_str().unwrap(), &[WEIGHTS, "overwritten", "restart"]);
    assert_eq!(health(server), 503);
}

/// The same tensors, with the sign of each 16-bit half flipped.
fn retrained(weights: &[u8]) -> Vec<u8> {
    let header = 8 + u64::from_le_bytes(weights[..8].try_into().unwrap()) as usize;
    let mut other = weights.to_vec();
    for byte in other[header + 1..].iter_mut().step_by(2) {
        *byte ^= 0x80;
    }
    other
}

#[test]
fn other_weights_give_an_error_and_leave_no_page() {
    let model = demo();
    let cache = TempDir::new().unwrap();
    let flags = ["--cache-dir", path_str(cache.path())];
    let weights = fs::read(model.file(WEIGHTS)).unwrap();
    let server = serve(&model, &flags);
    fs::write(model.file(WEIGHTS), retrained(&weights)).unwrap();
    assert_eq!(health(&server), 503, "before any request");
    assert_refuses(&server);
    shut_down(server);

    fs::write(model.file(WEIGHTS), weights).unwrap();
    let reply = serve(&model, &flags).post(CHAT, say_glass());
    assert_eq!((cached(&reply), &message(&reply)["content"]), (0, &json!("You said glass.")));
}

#[test]
fn a_reply_in_progress_ends_in_an_error() {
    let changes: [fn(&File, &[u8]); 2] = [
        |file, _| file.set_len(0).unwrap(),
        |file, weights| file.write_all_at(&retrained(weights), 0).unwrap(),
    ];
    for change in changes {
        let model = demo();
        let weights = fs::read(model.file(WEIGHTS)).unwrap();
        let server = serve(&model, &[]);
        let mut events = server.stream(CHAT, ask("Say glass.", json!({"ignore_eos": true})));
        events.nth(5).unwrap();
        change(&File::options().write(true).open(model.file(WEIGHTS)).unwrap(), &weights);
        let error = events.find(|event| event.get("error").is_some()).unwrap();
        assert_eq!(error["error"]["code"], "model_changed");
        assert_refuses(&server);
        shut_down(server);
    }
}

#[test]
fn what_leaves_the_loaded_bytes_alone_stops_nothing() {
    let model = demo();
    let server = serve(&model, &[]);
    let file = model.file(WEIGHTS);
    let newer = model.file("newer");
    fs::write(&newer, retrained(&fs::read(&file).unwrap())).unwrap();
    let actions: [&dyn Fn() -> std::io::Result<()>; 5] = [
        &|| File::open(&file)?.set_modified(SystemTime::now()),
        &|| fs::set_permissions(&file, fs::Permissions::from_mode(0o400)),
        &|| fs::hard_link(&file, model.file("link")),
        &|| fs::rename(&newer, &file),
        &|| fs::remove_dir_all(model.folder()),
    ];
    for action in actions {
        action().unwrap();
        assert_eq!(message(&server.post(CHAT, say_glass()))["content"], "You said glass.");
        assert_eq!(health(&server), 200);
    }
}
