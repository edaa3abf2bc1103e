//! `serve --record`, and playing what it wrote.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::bench::{bench, counts};
use crate::support::dialogue::{CHAT, Dialogue, PICK, RECALL, ask, cached, computed, tool, user};
use crate::support::files::{path_str, write_files};
use crate::support::protocols::{MESSAGES, RESPONSES, request};
use crate::support::server::{Server, assert_contains, failure, ruminate, wait_for};

/// The texts of the files, the shortest first.
fn recordings(folder: &Path) -> Vec<String> {
    let files = folder.read_dir().unwrap().map(|entry| fs::read_to_string(entry.unwrap().path()).unwrap());
    let mut texts: Vec<String> = files.collect();
    texts.sort_by_key(String::len);
    texts
}

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn a_recording_is_private_and_plays_with_the_counts_that_the_server_had() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("new/recordings");
    let server = Server::start(&["--record", path_str(&folder)]);
    let mut dialogue = Dialogue::new(json!({"tools": [tool("add")], "clear_thinking": false}));
    let mut replies = vec![dialogue.say(&server, "Add 2 and 3.")];
    dialogue.run_tools("5");
    replies.push(dialogue.send(&server));
    replies.push(dialogue.say(&server, "Say tiger."));

    let [recording] = &recordings(&folder)[..] else { panic!("one conversation is one file") };
    assert_eq!(lines(recording)[0], json!({"version": 1, "tools": [tool("add")]}));
    assert_eq!(lines(recording)[1..], dialogue.messages()[..]);
    let played = counts(&bench(Some(recording), &["--counts-only"]), "preserved");
    assert_eq!(played, [replies.iter().map(computed).sum(), replies.iter().map(cached).sum(), 0]);

    #[cfg(unix)]
    {
        use std::os::unix::fs::PermissionsExt;
        let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
        assert_eq!(mode(&folder), 0o700);
        assert_eq!(mode(&folder.read_dir().unwrap().next().unwrap().unwrap().path()), 0o600);
    }
}

#[test]
fn dropped_reasoning_is_kept_and_an_edit_or_another_key_gets_a_file_of_its_own() {
    let folder = tempfile::tempdir().unwrap();
    let server =
        Server::start(&["--record", path_str(folder.path()), "--api-key", "one", "--api-key", "two"]);
    let send =
        |key, messages: &[Value]| assert_eq!(server.post_as(key, CHAT, json!({"messages": messages})).0, 200);
    let history = [user(PICK), json!({"role": "assistant", "content": "I have picked one."}), user(RECALL)];
    send("one", &history[..1]);
    send("two", &history);
    assert_eq!(recordings(folder.path()).len(), 2);
    send("one", &history);
    assert_contains(&recordings(folder.path())[1], &["The secret is", RECALL]);

    let before = recordings(folder.path());
    send("one", &[&history[..2], &[user("Say tiger.")]].concat());
    let after = recordings(folder.path());
    assert!(before.len() == 2 && after.len() == 3 && before.iter().all(|text| after.contains(text)));
}

#[test]
fn every_protocol_is_recorded_streamed_or_whole() {
    for path in [MESSAGES, RESPONSES] {
        let folder = tempfile::tempdir().unwrap();
        let server = Server::start(&["--record", path_str(folder.path())]);
        let greeting = json!({"role": "assistant", "content": "Hello."});
        server.post(path, request(path, json!([greeting, user("Say tiger.")]), json!({})));
        let answer = lines(&recordings(folder.path())[0])[3]["content"].take();
        let history = json!([greeting, user("Say tiger."), {"role": "assistant", "content": answer}, user("Say apple.")]);
        server.stream(path, request(path, history, json!({}))).for_each(drop);
        let [recording] = &recordings(folder.path())[..] else { panic!("{path} split a conversation") };
        assert_eq!(bench(Some(recording), &["--counts-only"])["policies"]["preserved"]["requests"], 2);
    }
}

#[test]
fn a_folder_that_cannot_be_written_is_refused_at_start_and_later_costs_no_reply() {
    let (parent, file) = write_files(&[("file".into(), "{\"version\": 2, \"tools\": []}".into())]);
    assert_contains(
        &failure(&mut ruminate(&["serve", "--port", "0", "--record", path_str(&file)])),
        &["`--record`"],
    );
    assert_contains(&failure(&mut ruminate(&["bench", "--trace", path_str(&file)])), &["a later ruminate"]);

    let folder = parent.path().join("recordings");
    let server = Server::start(&["--record", path_str(&folder)]);
    fs::remove_dir(&folder).unwrap();
    fs::rename(&file, &folder).unwrap();
    server.post(CHAT, ask("Say tiger.", json!({})));
    wait_for("the warning", || server.log().contains("cannot record"));
}
