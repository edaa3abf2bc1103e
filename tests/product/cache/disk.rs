//! The disk cache: restarts, eviction, and all that can go wrong with files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use ruminate::{KvDtype, Options, Runtime, Sampling};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::agent_loop::{agent_dialogue, play_turn};
use crate::support::dialogue::{
    CHAT, Dialogue, PICK, RECALL, cached, computed, count, message, recalled, user,
};
use crate::support::files::{FLASH, checkpoint, path_str};
use crate::support::server::{Server, assert_contains, failure, ruminate, shut_down, wait_for};

fn serve(folder: &TempDir, flags: &[&str]) -> Server {
    Server::start(&[&["--cache-dir", path_str(folder.path())], flags].concat())
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let folders = ["v1/pages", "v1/ledger"].map(|name| folder.join(name).read_dir().unwrap());
    folders.into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

fn complete(server: &Server, token: u32, len: usize) -> Value {
    let prompt = vec![token; len];
    let body =
        json!({"prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": true, "logprobs": 0});
    server.post("/v1/completions", body)
}

#[test]
fn a_session_goes_on_after_kill_9_with_only_its_new_messages() {
    let folder = TempDir::new().unwrap();
    let mut dialogue = agent_dialogue(false);
    for turns in [0..2, 2..30, 30..50] {
        let server = serve(&folder, &[]);
        for turn in turns {
            play_turn(&server, &mut dialogue, turn);
        }
        // The disk's writer gets time to catch up before the kill.
        std::thread::sleep(std::time::Duration::from_secs(2));
    }
}

#[test]
fn evicted_pages_come_back_from_disk_bit_for_bit() {
    let folder = TempDir::new().unwrap();
    let server = serve(&folder, &["--cache-tokens", "512"]);
    complete(&server, 7, 300);
    let warm = complete(&server, 7, 300);
    wait_for("five pages", || {
        files(folder.path()).iter().filter(|file| file.extension().is_none()).count() == 5
    });
    complete(&server, 8, 500);
    let restored = complete(&server, 7, 300);
    assert_eq!(computed(&restored), 1);
    assert_eq!(server.metric("disk_tokens_total"), 299);
    assert_eq!(restored["choices"], warm["choices"]);
}

#[test]
fn other_weights_settings_or_salts_miss_and_leave_the_files_usable() {
    let folder = TempDir::new().unwrap();
    let other = checkpoint(FLASH);
    for (flags, expected) in [
        (&[][..], 0),
        (&["--model", path_str(&other)], 0),
        (&["--dtype", "f32"], 0),
        (&["--quantize", "q8_0"], 0),
        (&[], 199),
    ] {
        let server = serve(&folder, flags);
        assert_eq!(cached(&complete(&server, 7, 200)), expected, "{flags:?}");
        let salted =
            json!({"prompt": vec![7; 200], "max_tokens": 1, "cache_salt": format!("{flags:?}{expected}")});
        assert_eq!(cached(&server.post("/v1/completions", salted)), 0);
        shut_down(server);
    }
}

#[test]
fn a_reply_is_not_replayed_into_another_chat_format() {
    let folder = TempDir::new().unwrap();
    let mut dialogue = Dialogue::new(json!({"clear_thinking": false}));
    let server = serve(&folder, &[]);
    dialogue.say(&server, PICK);
    shut_down(server);
    let flags = ["--chat-template", "glm-4.5"];
    assert_eq!(
        serve(&folder, &flags).post("/tokenize", &dialogue.0),
        Server::start(&flags).post("/tokenize", &dialogue.0)
    );
}

#[test]
fn damaged_files_are_a_plain_miss() {
    let damages: [fn(&mut Vec<u8>); 4] = [
        Vec::clear,
        |bytes| bytes.truncate(bytes.len() - 9),
        |bytes| bytes[8] = 9,
        |bytes| *bytes.iter_mut().rev().nth(40).unwrap() ^= 1,
    ];
    for damage in damages {
        let folder = TempDir::new().unwrap();
        let mut dialogue = Dialogue::new(json!({"clear_thinking": false}));
        let server = serve(&folder, &[]);
        let picked = dialogue.say(&server, PICK);
        shut_down(server);
        assert_eq!(files(folder.path()).len(), 3);
        for file in files(folder.path()) {
            let mut bytes = fs::read(&file).unwrap();
            damage(&mut bytes);
            fs::write(file, bytes).unwrap();
        }
        let reply = dialogue.say(&serve(&folder, &[]), RECALL);
        assert_eq!(cached(&reply), 0);
        assert_eq!(message(&reply)["content"], recalled(&picked));
    }
}

#[test]
fn the_folder_stays_within_its_size_and_private_and_keeps_a_usable_prefix() {
    use std::os::unix::fs::PermissionsExt;
    let folder = TempDir::new().unwrap();
    let flags = ["--cache-disk", "2MB"];
    let server = serve(&folder, &flags);
    for token in 1..4 {
        complete(&server, token, 4000);
    }
    shut_down(server);
    let metadata: Vec<_> = files(folder.path()).iter().map(|file| file.metadata().unwrap()).collect();
    assert!(metadata.iter().map(fs::Metadata::len).sum::<u64>() <= 2_000_000);
    let home = folder.path().join("v1").metadata().unwrap();
    for entry in metadata.iter().chain([&home]) {
        assert_eq!(entry.permissions().mode() & 0o077, 0);
    }
    let reply = complete(&serve(&folder, &flags), 3, 4000);
    assert!((64..count(&reply["usage"]["prompt_tokens"]) - 1).contains(&cached(&reply)));
}

#[test]
fn a_folder_that_cannot_be_written_fails_no_request() {
    let folder = TempDir::new().unwrap();
    let server = serve(&folder, &[]);
    let home = folder.path().join("v1");
    fs::remove_dir_all(&home).unwrap();
    fs::write(&home, "in the way").unwrap();
    complete(&server, 7, 200);
    wait_for("the warning", || server.log().contains("cannot write to the cache folder"));
    assert_eq!(computed(&complete(&server, 7, 200)), 1);
}

#[test]
fn pages_and_replies_that_were_removed_from_outside_are_written_again() {
    let folder = TempDir::new().unwrap();
    let mut dialogue = agent_dialogue(false);
    let server = serve(&folder, &[]);
    play_turn(&server, &mut dialogue, 0);
    shut_down(server);

    let server = serve(&folder, &[]);
    dialogue.messages().push(user("Say tiger."));
    server.post(CHAT, &dialogue.0);
    for file in files(folder.path()) {
        // The server may have just replaced it.
        _ = fs::remove_file(file);
    }
    dialogue.send(&server);
    shut_down(server);
    play_turn(&serve(&folder, &[]), &mut dialogue, 1);
}

#[cfg(target_os = "linux")]
#[test]
fn running_out_of_descriptors_deletes_no_pages() {
    let folder = TempDir::new().unwrap();
    let server = serve(&folder, &[]);
    complete(&server, 7, 1000);
    shut_down(server);

    let server = serve(&folder, &[]);
    let limit_descriptors = |soft: usize| {
        let flags = [format!("--pid={}", server.process.id()), format!("--nofile={soft}:")];
        assert!(Command::new("prlimit").args(flags).status().unwrap().success());
    };
    // The client keeps this connection, so the next request needs no descriptor.
    server.get("/health");
    limit_descriptors(3);
    assert_eq!(cached(&complete(&server, 7, 1000)), 0);
    wait_for("the warning", || server.log().contains("cannot write to the cache folder"));
    shut_down(server);
    assert_eq!(computed(&complete(&serve(&folder, &[]), 7, 1000)), 1);
}

#[test]
fn a_second_server_is_told_that_the_folder_is_taken() {
    let folder = TempDir::new().unwrap();
    let _first = serve(&folder, &[]);
    assert_contains(
        &failure(&mut ruminate(&["chat", "--cache-dir", path_str(folder.path())])),
        &["another ruminate", "--cache-dir"],
    );
}

#[test]
fn pages_from_rounded_activations_do_not_serve_an_exact_run() {
    let folder = TempDir::new().unwrap();
    let mut options = Options::default();
    options.kv_dtype = KvDtype::F32;
    options.cache_dir = Some(folder.path().into());
    for (full_precision, expected) in [(false, 0), (true, 0), (true, 199), (false, 199)] {
        options.full_precision = full_precision;
        let runtime = Runtime::load("demo", &options).unwrap();
        let mut sampling = Sampling::default();
        sampling.max_tokens = Some(1);
        runtime.complete(&[7; 200], &sampling).unwrap().for_each(drop);
        runtime.wait_until_idle();
        assert_eq!(runtime.stats().disk_tokens, expected, "full precision: {full_precision}");
    }
}

#[test]
fn only_a_start_that_succeeds_trims_the_folder() {
    let folder = TempDir::new().unwrap();
    let server = serve(&folder, &[]);
    complete(&server, 7, 3000);
    shut_down(server);
    let before = files(folder.path()).len();
    let small = ["--cache-dir", path_str(folder.path()), "--cache-disk", "1MB"];
    for mistake in [["--model", "/no/such.gguf"], ["--chat-template", "no-such"], ["--ctx", "99999999"]] {
        failure(ruminate(&["serve", "--port", "0"]).args(small).args(mistake));
        assert_eq!(files(folder.path()).len(), before, "{mistake:?}");
    }
    let _server = Server::start(&small);
    assert!(files(folder.path()).iter().map(|file| file.metadata().unwrap().len()).sum::<u64>() <= 1_000_000);
}

#[test]
fn a_folder_that_was_removed_belongs_to_whoever_comes_first() {
    let folder = TempDir::new().unwrap();
    let home = folder.path().join("v1");
    let first = serve(&folder, &[]);
    fs::remove_dir_all(&home).unwrap();
    let second = serve(&folder, &[]);
    complete(&first, 7, 200);
    wait_for("the warning", || first.log().contains("another ruminate is using"));
    assert!(files(folder.path()).is_empty());

    complete(&second, 8, 200);
    shut_down(second);
    let left = files(folder.path()).len();
    complete(&first, 9, 200);
    wait_for("a page", || files(folder.path()).len() > left);
    assert_contains(
        &failure(&mut ruminate(&["chat", "--cache-dir", path_str(folder.path())])),
        &["another ruminate"],
    );
    assert_eq!(cached(&complete(&first, 8, 200)), 199, "what the other left is counted, and used");
}
