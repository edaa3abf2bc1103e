//! `ruminate chat`: for one answer, on piped input, and on a running server.

use std::fs::File;
use std::process::Command;

use crate::support::files::write_files;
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
