//! `serve A B`: one model is in memory at a time.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::dialogue::{CHAT, Dialogue, PICK, RECALL, ask, cached, computed, message, recalled};
use crate::support::files::{CheckpointCopy, FLASH, checkpoint, demo_folder, path_str};
use crate::support::protocols::{COMPLETIONS, PROTOCOLS, greeting};
use crate::support::reference::assert_serves;
use crate::support::server::{Server, assert_contains, failure, ruminate, stdout_of, wait_for};
use crate::support::sockets::post_unread;

/// The demo as `toy`, and a reference checkpoint as `org/flash`.
fn serve_two(flags: &[&str]) -> Server {
    let flash = checkpoint(FLASH);
    let models = ["demo", path_str(&flash), "--model-name", "toy", "--model-name", "org/flash"];
    Server::start(&[&models, flags].concat())
}

fn complete(server: &Server, model: &str) -> Value {
    let mut reply = server
        .post(COMPLETIONS, json!({"model": model, "prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0}));
    json!([reply["model"].take(), reply["choices"][0]["text"].take()])
}

fn endless(model: &str) -> Value {
    ask("Say tiger.", json!({"model": model, "ignore_eos": true, "stream": true}))
}

#[test]
fn a_request_gets_the_model_that_it_names_and_can_load_no_other() {
    let server = serve_two(&["--dtype", "f32"]);
    let unlisted = checkpoint("GLM-4.5-Air");
    for (asked, expected) in [
        (json!(null), "toy"),
        (json!("org/flash"), "org/flash"),
        (json!("gpt-4o"), "org/flash"),
        (json!(unlisted), "org/flash"),
        (json!(" TOY:preserved"), "toy"),
        (json!("flash"), "org/flash"),
    ] {
        for path in PROTOCOLS {
            assert_eq!(
                server.post(path, greeting(path, json!({"model": asked})))["model"],
                expected,
                "{asked}"
            );
        }
    }
    assert_serves(&server, FLASH);
    assert_eq!(server.metric("model_loads_total"), 4);
    let listed = server.get_json("/v1/models");
    let states = [0, 1].map(|index| json!([listed["data"][index]["id"], listed["data"][index]["is_loaded"]]));
    assert_eq!(states, [json!(["toy", false]), json!(["org/flash", true])]);
    assert_eq!(server.get_json("/status")["version"], env!("CARGO_PKG_VERSION"));
}

#[test]
fn models_come_from_a_config_file_too_and_each_needs_its_own_name() {
    let folder = TempDir::new().unwrap();
    let config = folder.path().join("ruminate.toml");
    fs::write(
        &config,
        format!("model = ['demo', '{}']\nmodel-name = ['a', 'b']", checkpoint(FLASH).display()),
    )
    .unwrap();
    assert_eq!(complete(&Server::start(&["--config", path_str(&config)]), "b")[0], "b");
    assert_contains(
        &failure(&mut ruminate(&["serve", "demo", "demo", "--port", "0"])),
        &["two models", "--model-name"],
    );
}

#[test]
fn each_model_finds_its_conversation_in_the_shared_folder() {
    let cache = TempDir::new().unwrap();
    let server = serve_two(&["--cache-dir", path_str(cache.path())]);
    let mut dialogue = Dialogue::new(json!({"model": "toy", "clear_thinking": false}));
    let picked = dialogue.say(&server, PICK);
    let long = json!({"model": "flash", "prompt": vec![7; 200], "max_tokens": 1});
    assert_eq!(cached(&server.post(COMPLETIONS, &long)), 0);
    let reply = dialogue.say(&server, RECALL);
    assert_eq!(message(&reply)["content"], recalled(&picked));
    assert!(cached(&reply) > computed(&reply));
    assert_eq!(computed(&server.post(COMPLETIONS, &long)), 1);

    dialogue.say(&server, "Say tiger.");
    server.agent.delete(format!("{}/cache", server.url)).call().unwrap();
    assert_eq!(cached(&server.post(COMPLETIONS, &long)), 0, "what an unloaded model stored is forgotten too");
}

#[test]
fn a_switch_waits_for_running_replies_and_later_requests_wait_for_the_switch() {
    let server = serve_two(&[]);
    let mut running = server.stream(CHAT, endless("toy"));
    // Until its first step, it too counts as waiting.
    wait_for("the first reply", || server.metric("requests_running") == 1);
    thread::scope(|scope| {
        let other = scope.spawn(|| complete(&server, "flash"));
        wait_for("the first in the queue", || server.metric("requests_waiting") == 1);
        let later = scope.spawn(|| complete(&server, "toy"));
        wait_for("the second in the queue", || server.metric("requests_waiting") == 2);
        assert!(running.by_ref().take(50).all(|chunk| chunk["model"] == "toy"));
        assert_eq!(server.metric("model_loads_total"), 1);
        drop(running);
        assert_eq!(
            (&other.join().unwrap()[0], &later.join().unwrap()[0]),
            (&json!("org/flash"), &json!("toy"))
        );
    });
    assert_eq!(server.metric("model_loads_total"), 3);
}

#[test]
fn a_client_that_leaves_the_queue_causes_no_switch() {
    let server = serve_two(&[]);
    let mut running = server.stream(CHAT, endless("toy"));
    running.next();
    let waiting = post_unread(&server, CHAT, &endless("flash"));
    wait_for("the queue", || server.metric("requests_waiting") == 1);
    drop(waiting);
    assert_eq!(complete(&server, "toy")[0], "toy");
    assert_eq!(server.metric("model_loads_total"), 1);
}

#[test]
fn a_model_that_cannot_be_loaded_fails_only_its_own_requests_until_it_is_mended() {
    let broken = CheckpointCopy::of(&demo_folder());
    let weights = fs::read(broken.file("model.safetensors")).unwrap();
    fs::write(broken.file("model.safetensors"), &weights[..1000]).unwrap();
    let server = Server::start(&[path_str(broken.folder()), "demo", "--model-name", "broken"]);
    let say = |model: Value| server.try_post(CHAT, ask("Say tiger.", json!({"model": model})));
    for good in [json!("demo"), json!(null)] {
        let (status, refusal) = say(json!("broken"));
        assert_eq!((status, &refusal["error"]["code"]), (500, &json!("load_failed")));
        assert_contains(refusal["error"]["message"].as_str().unwrap(), &["broken", "model.safetensors"]);
        assert_eq!(server.get_json("/health")["status"], "ok");
        assert_eq!(message(&say(good).1)["content"], "You said tiger.");
    }
    fs::write(broken.file("model.safetensors"), weights).unwrap();
    assert_eq!(say(json!("broken")).1["model"], "broken");
}

#[test]
fn chat_and_launch_pick_a_model_of_a_running_server() {
    let server = serve_two(&[]);
    let launch = |model| ruminate(&["launch", "codex", "--url", &server.url, "--model", model, "--print"]);
    let context = Server::start(&[path_str(&checkpoint(FLASH))]).get_json("/status")["context_length"].take();
    assert_contains(&stdout_of(&mut launch("flash")), &["flash", &format!("model_context_window={context}")]);
    assert_contains(&failure(&mut launch("other")), &["toy, org/flash"]);
    assert_eq!(stdout_of(&mut ruminate(&["chat", "--url", &server.url, "Say tiger."])), "You said tiger.\n");
}

/// Resident bytes, threads and descriptors, with `toy` in memory.
#[cfg(target_os = "linux")]
fn resources(server: &Server) -> [usize; 3] {
    complete(server, "toy");
    let process = std::path::Path::new("/proc").join(server.process.id().to_string());
    let count = |folder| process.join(folder).read_dir().unwrap().count();
    let status = fs::read_to_string(process.join("status")).unwrap();
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    [resident.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10, count("task"), count("fd")]
}

#[cfg(target_os = "linux")]
#[test]
fn a_hundred_switches_under_load_lose_no_request_and_leak_nothing() {
    let cache = TempDir::new().unwrap();
    let server = serve_two(&["--cache-dir", path_str(cache.path())]);
    let expected = ["toy", "flash"].map(|model| (model, complete(&server, model)));
    let switch_under_load = |switches| {
        let goal = server.metric("model_loads_total") + switches;
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            for (model, expected) in expected.iter().cycle().take(6) {
                scope.spawn(|| {
                    while !is_over.load(Relaxed) {
                        assert_eq!(complete(&server, model), *expected);
                    }
                });
            }
            let waiting = scope
                .spawn(|| wait_for("the switches", || server.metric("model_loads_total") >= goal))
                .join();
            is_over.store(true, Relaxed);
            waiting.unwrap();
        });
        resources(&server)
    };
    let before = switch_under_load(20);
    let after = switch_under_load(100);
    println!("resident bytes, threads and descriptors: {before:?}, then {after:?}");
    // The slack is for the pools that grow on demand, and for the clients' connections.
    for (index, slack) in [10 << 20, 8, 8].into_iter().enumerate() {
        assert!(after[index] <= before[index] + slack, "{before:?}, then {after:?}");
    }
    assert_eq!(server.metric(r#"requests_total{outcome="failed"}"#), 0);
}
