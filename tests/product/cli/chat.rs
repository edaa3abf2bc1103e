//! `ruminate chat`: for one answer, on piped input, and on a running server.

use std::fs::{self, File};
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::support::files::{read_json, write_files};
use crate::support::server::{Server, assert_contains, failure, ruminate, stdout_of, wait_for};

/// Standard output and standard error.
fn run(command: &mut Command, input: &str) -> (String, String) {
    let (_folder, file) = write_files(&[("input".into(), input.into())]);
    let output = command.stdin(File::open(file).unwrap()).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{stderr}");
    (String::from_utf8(output.stdout).unwrap(), stderr)
}

#[test]
fn one_question_has_only_its_answer_on_standard_output() {
    let server = Server::start(&[]);
    for (words, input) in [
        (&["demo", "Say tiger."][..], "This is not read."),
        (&["Say tiger."], ""),
        (&["--model", "demo", "Say tiger."], ""),
        (&["demo", "--stdin"], "\u{feff}\r\nSay tiger.\r\n\r\n"),
        (&["--url", &server.url, "Say tiger."], ""),
    ] {
        let (answer, aside) = run(ruminate(&["chat"]).args(words), input);
        assert_eq!(answer, "You said tiger.\n", "{words:?}");
        assert_contains(&aside, &["<think>", "[interleaved: 0 cached"]);
    }
    assert_contains(&failure(&mut ruminate(&["chat", "--stdin"])), &["empty"]);
}

#[test]
fn each_cut_off_reaches_the_sampler() {
    let server = Server::start(&[]);
    for target in [["--model", "demo"], ["--url", &server.url]] {
        // At this temperature the reply is noise, unless only the likeliest token is left.
        let question = ["chat", "Say tiger.", "--temperature", "100", "--max-tokens", "40"];
        for cut_off in [["--top-k", "1"], ["--top-p", "0.000001"], ["--min-p", "1"]] {
            let (answer, _) = run(ruminate(&question).args(target).args(cut_off), "");
            assert_eq!(answer, "You said tiger.\n", "{target:?} {cut_off:?}");
        }
    }
}

#[test]
fn piped_lines_are_one_message_after_the_question() {
    let server = Server::start(&["--log-prompts"]);
    run(
        &mut ruminate(&["chat", "--url", &server.url, "--stdin", "--max-tokens", "1", "Read"]),
        "a\r\n/quit\r\n",
    );
    wait_for("the prompt", || server.log().contains(r"<|user|>Read\n\na\n/quit<|assistant|>"));
}

#[test]
fn a_chat_on_a_server_sends_its_reasoning_and_its_mode() {
    let server = Server::start(&["--api-key", "sesame"]);
    let script =
        "Pick a secret number.\nWhat was the secret?\n/mode interleaved\nWhat was the secret?\n/help\n/nope";
    let flags = ["chat", "--url", &server.url, "--thinking-mode", "preserved"];
    let (shown, _) = run(ruminate(&flags).args(["--api-key", "sesame"]), script);
    assert_contains(
        &shown,
        &["</think>\nIt was ", "[preserved: ", "[interleaved: ", "/think on|off ", "/nope is no command"],
    );
    assert_contains(&failure(&mut ruminate(&flags)), &["--api-key"]);

    let url = server.url.clone();
    drop(server);
    assert_contains(
        &failure(&mut ruminate(&["chat", "--url", &url])),
        &["no server answers", "ruminate serve"],
    );
}

#[test]
fn chat_works_on_piped_input() {
    let script = "\u{feff}/MODE preserved\r\nPick a secret number.\r\n\r\nWhat was the secret?\n/clear\nWhat was the secret?\n/think off\nSay tiger.";
    let (_folder, file) = write_files(&[("input".into(), script.into())]);
    let output = stdout_of(ruminate(&["chat"]).stdin(File::open(file).unwrap()));
    assert_contains(
        &output,
        &[
            "</think>\nIt was ",
            "</think>\nI do not remember.",
            "[thinking: off]\nYou said tiger.",
            "[preserved: 0 cached, 10 computed",
        ],
    );
}

/// The prompts of a scripted chat on a server, and what the chat showed.
fn prompts_of(script: &str, replies: usize) -> (Vec<String>, String) {
    let server = Server::start(&["--log-prompts", "--max-tokens", "30"]);
    let (shown, _) = run(&mut ruminate(&["chat", "--url", &server.url]), script);
    wait_for("the prompts", || server.log().matches("completions\" status=").count() == replies);
    (server.log().lines().filter_map(|line| Some(line.split_once("TRACE ")?.1.to_owned())).collect(), shown)
}

#[test]
fn commands_never_reach_the_model_but_quoted_lines_do() {
    let script = "/system Be brief.\n/system\n/sytem x\n/clear all\n\"\"\"\n/quit\n\n  b\n\"\"\"\n/System OFF\n/clear\n/etc/hosts is empty";
    let (prompts, shown) = prompts_of(script, 2);
    assert_eq!(prompts.len(), 2);
    assert_contains(&prompts[0], &[r"<|system|>Be brief.<|user|>/quit\n\n  b<|assistant|>"]);
    assert_contains(&prompts[1], &["<sop><|user|>/etc/hosts is empty<|assistant|>"]);
    assert_contains(&shown, &["[system: Be brief.]", "/sytem is no command", "write /clear alone"]);
}

#[test]
fn retry_answers_the_last_message_again_under_the_settings_of_now() {
    let (prompts, shown) =
        prompts_of("Pick a secret number.\nWhat was the secret?\n/mode preserved\n/retry", 3);
    assert_contains(&shown, &["I do not remember.", "It was "]);
    assert_eq!(prompts[2].matches("What was the secret?").count(), 1);
}

#[test]
fn a_saved_chat_goes_on_with_its_reasoning_and_its_mode() {
    let folder = TempDir::new().unwrap();
    let chat = |flags: &[&str], script| run(ruminate(&["chat"]).args(flags).current_dir(&folder), script).0;
    let first = chat(&[], "/mode preserved\nPick a secret number.\n/save my chat.json");
    let secret = first.split_once("The secret is").unwrap().1.lines().next().unwrap();
    let recalled = format!("It was{secret}");
    assert_contains(
        &chat(&["--resume", "my chat.json"], "What was the secret?\n/save"),
        &["after turn 1", &recalled],
    );
    assert_contains(&chat(&[], "/load 'my chat.json'"), &["after turn 2", &recalled]);
    assert_eq!(read_json(&folder.path().join("my chat.json"))["version"], 1);
}

#[test]
fn save_replaces_no_other_file_and_resume_names_what_is_wrong() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("file");
    let chats =
        |version, chats| json!({"format": "ruminate-chats", "version": version, "chats": chats}).to_string();
    for (contents, words) in [
        ("notes".into(), "no saved chat"),
        (chats(2, json!([])), "upgrade"),
        (chats(1, json!([{}, {}])), "one chat"),
        (chats(1, json!([{"messages": [{"role": "ghost", "content": ""}]}])), "role"),
    ] {
        fs::write(&file, &contents).unwrap();
        assert_contains(&failure(ruminate(&["chat", "--resume"]).arg(&file)), &[words]);
        let (_input, script) = write_files(&[("input".into(), "/save file".into())]);
        let refusal = failure(ruminate(&["chat"]).current_dir(&folder).stdin(File::open(script).unwrap()));
        assert_contains(&refusal, &["exists"]);
        assert_eq!(fs::read_to_string(&file).unwrap(), contents);
    }
}

#[test]
fn a_chat_starts_with_no_log_and_says_that_the_demo_is_a_toy() {
    let (_, aside) = run(&mut ruminate(&["chat"]), "Say tiger.");
    assert!(aside.contains("a toy") && !aside.contains("INFO"), "{aside}");
}
