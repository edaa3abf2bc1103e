//! `--append-changes`: a conversation keeps its first head, and each change stays where it first appeared.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::agent_loop::tokens_in;
use crate::support::dialogue::{CHAT, Dialogue, PICK, RECALL, cached, count, message, tool, user};
use crate::support::files::{checkpoint, path_str};
use crate::support::protocols::{MESSAGES, PROTOCOLS, merged, request};
use crate::support::server::{Server, assert_contains, ruminate, shut_down, wait_for};

fn system(text: &str) -> Value {
    json!({"role": "system", "content": text})
}

fn dialogue(system_prompt: &str) -> Dialogue {
    let mut dialogue = Dialogue::new(json!({"clear_thinking": false, "max_tokens": 40}));
    dialogue.messages().push(system(system_prompt));
    dialogue
}

/// The prompt for the next question, under this system prompt.
fn next_prompt(server: &Server, dialogue: &Dialogue, system_prompt: &str) -> String {
    let mut next = dialogue.clone();
    next.messages()[0] = system(system_prompt);
    next.messages().push(user("Next"));
    server.post("/tokenize", &next.0)["prompt"].as_str().unwrap().to_owned()
}

/// A conversation on any protocol, whose head is given anew with each question.
struct Session {
    path: &'static str,
    clear: bool,
    history: Vec<Value>,
    /// The fewest tokens that the next request must find cached.
    known_tokens: usize,
}

impl Session {
    #[track_caller]
    fn ask(&mut self, server: &Server, system_prompt: &str, tools: &[&str]) -> Value {
        self.history.push(user("Say tiger."));
        let history = [&[system(system_prompt)], &self.history[..]].concat();
        let tools: Vec<Value> = tools.iter().map(|name| tool(name)).collect();
        let fields = json!({"tools": tools, "clear_thinking": self.clear, "max_tokens": 24});
        let reply = server.post(self.path, request(self.path, history.into(), fields));
        let [found, computed, written] =
            ["cache_n", "prompt_n", "predicted_n"].map(|key| count(&reply["timings"][key]));
        assert!(
            found >= self.known_tokens && reply["cache_miss"].is_null(),
            "{}: {reply}",
            self.known_tokens
        );
        // Interleaved mode takes the `<think>` off the end of the prompt.
        self.known_tokens = found + computed + if self.clear { 0 } else { written } - 1;
        match self.path {
            CHAT => self.history.push(message(&reply).clone()),
            MESSAGES => self.history.push(json!({"role": "assistant", "content": reply["content"]})),
            _ => self.history.extend(reply["output"].as_array().unwrap().clone()),
        }
        server.wait_until_idle();
        reply["appended_changes"].clone()
    }
}

fn without_indices(mut report: Value) -> Value {
    for change in report.as_array_mut().unwrap() {
        change.as_object_mut().unwrap().remove("message_index");
    }
    report
}

#[test]
fn changes_there_and_back_cost_only_new_tokens_on_every_protocol_in_both_modes() {
    for path in PROTOCOLS {
        for clear in [false, true] {
            let server = Server::start(&["--append-changes"]);
            let mut session = Session { path, clear, history: Vec::new(), known_tokens: 0 };
            assert_eq!(session.ask(&server, "Build.", &["add"]), json!([]));
            let there = json!({"added_tools": ["get_time"], "removed_tools": ["add"], "system_prompt": true});
            let report = session.ask(&server, "Plan.", &["get_time"]);
            assert_eq!(
                report[0]["message_index"],
                session.history.iter().rposition(|item| item["role"] == "user").unwrap() + 1
            );
            assert_eq!(session.ask(&server, "Plan.", &["get_time"]), report);
            let back = json!({"added_tools": ["add"]});
            session.ask(&server, "Plan.", &["add", "get_time"]);
            let reordered = session.ask(&server, "Plan.", &["get_time", "add"]);
            assert_eq!(without_indices(reordered), json!([there, back]));
            session.ask(&server, "Build.", &["add"]);
            session.ask(&server, "Build.", &[]);
        }
    }
}

#[test]
fn a_change_in_a_tool_loop_follows_the_results_and_clears_no_reasoning() {
    let server = Server::start(&["--append-changes"]);
    let mut dialogue =
        Dialogue::new(json!({"tools": [tool("get_weather")], "clear_thinking": true, "max_tokens": 60}));
    let asked = dialogue.say(&server, "What is the weather in Oslo?");
    assert_eq!(dialogue.run_tools("snowy"), 1);
    dialogue.0["tools"] = json!([tool("get_weather"), tool("add")]);
    let answered = dialogue.send(&server);
    assert_eq!(cached(&answered), count(&asked["usage"]["total_tokens"]) - 1);
    assert_eq!(answered["appended_changes"], json!([{"message_index": 3, "added_tools": ["add"]}]));
}

#[test]
fn a_hybrid_resumes_from_its_prewarm_although_a_change_comes_first() {
    let model = checkpoint("Qwen3.5-35B-A3B");
    let server =
        Server::start(&["--append-changes", "--model", path_str(&model), "--chat-template", "glm-4.7"]);
    let mut dialogue = Dialogue::new(json!({"clear_thinking": true, "thinking_budget": 2, "regex": "a{40}"}));
    dialogue.say(&server, "Hi");
    server.wait_until_idle();
    dialogue.0["tools"] = json!([tool("add")]);
    let cleared = format!("[gMASK]<sop><|user|>Hi<|assistant|></think>{}", "a".repeat(40));
    assert_eq!(cached(&dialogue.say(&server, "More")), tokens_in(&server, &cleared));
}

#[test]
fn changes_keep_their_places_after_kill_9() {
    let folder = TempDir::new().unwrap();
    let mut session = Session { path: CHAT, clear: false, history: Vec::new(), known_tokens: 0 };
    for (changes, (system_prompt, tool)) in
        [("Build.", "add"), ("Plan.", "get_time"), ("Build.", "add")].into_iter().enumerate()
    {
        let server = Server::start(&["--append-changes", "--cache-dir", path_str(folder.path())]);
        assert_eq!(session.ask(&server, system_prompt, &[tool]).as_array().unwrap().len(), changes);
        // The disk's writer gets time to catch up before the kill.
        std::thread::sleep(std::time::Duration::from_secs(2));
    }
}

#[test]
fn a_conversation_in_use_writes_its_lost_records_again() {
    let folder = TempDir::new().unwrap();
    let flags = ["--append-changes", "--cache-dir", path_str(folder.path())];
    let mut server = Server::start(&flags);
    let mut dialogue = dialogue("Build.");
    dialogue.say(&server, "Say tiger.");
    dialogue.messages()[0] = system("Plan.");
    dialogue.say(&server, "Say lemon.");
    let ledger = folder.path().join("v1/ledger");
    // Each reply has three entries. The others are two heads and a revision.
    wait_for("the ledger", || {
        ledger.read_dir().unwrap().flatten().filter(|file| file.path().extension().is_none()).count() == 9
    });
    std::fs::remove_dir_all(&ledger).unwrap();
    dialogue.say(&server, "Say apple.");
    let before = next_prompt(&server, &dialogue, "Plan.");
    shut_down(server);
    server = Server::start(&flags);
    assert_eq!(next_prompt(&server, &dialogue, "Plan."), before);
    assert!(before.starts_with("[gMASK]<sop><|system|>Build.<|user|>"), "{before}");
}

#[test]
fn a_request_beats_the_server_which_is_off_by_default() {
    let mut by_variable = ruminate(&["serve", "--port", "0"]);
    by_variable.env("RUMINATE_APPEND_CHANGES", "1");
    for (server, default) in [(Server::start(&[]), false), (Server::spawn(&mut by_variable), true)] {
        for asked in [None, Some(true), Some(false)] {
            let mut dialogue = dialogue("Build.");
            dialogue.0 =
                merged(dialogue.0, json!({"append_changes": asked, "cache_salt": format!("{asked:?}")}));
            let reply = dialogue.say(&server, "Say tiger.");
            let appends = asked.unwrap_or(default);
            assert_eq!(reply["appended_changes"].is_array(), appends);
            assert_eq!(next_prompt(&server, &dialogue, "Plan.").contains("Build."), appends);
        }
    }
}

#[test]
fn only_the_changed_part_of_a_long_system_prompt_is_appended() {
    let server = Server::start(&["--append-changes"]);
    let rules: String = (0..40).map(|number| format!("Follow rule {number}.\n")).collect();
    let mut dialogue = dialogue(&format!("Date: Monday\n{rules}"));
    dialogue.say(&server, "Say tiger.");
    let prompt = next_prompt(&server, &dialogue, &format!("Date: Tuesday\n{rules}"));
    assert_eq!(
        prompt.rsplit_once("<|system|>").unwrap().1,
        "This part of the system prompt no longer applies:\nDate: Monday\n\n\
         This is now part of the system prompt:\nDate: Tuesday<|user|>Next<|assistant|><think>"
    );
}

#[test]
fn a_reminder_that_the_client_takes_back_stays_where_it_was() {
    let server = Server::start(&["--append-changes"]);
    let mut dialogue = dialogue("Be brief.");
    let first = dialogue.say(&server, "Say tiger.\n\n<system-reminder>Only read.</system-reminder>\n");
    dialogue.messages()[1] = user("Say tiger.");
    let second = dialogue.clone().say(&server, "Say lemon.");
    assert!(count(&second["timings"]["cache_n"]) >= count(&first["usage"]["total_tokens"]) - 1);
    assert_eq!(second["appended_changes"], json!([{"message_index": 1, "kept_reminder": true}]));

    dialogue.messages()[1] = user("Say");
    assert!(!next_prompt(&server, &dialogue, "Be brief.").contains("Only read."), "an edit is obeyed");
}

#[test]
fn conversations_that_read_alike_are_not_confused() {
    let server = Server::start(&["--append-changes"]);
    // A grammar gives every conversation the same reply.
    let start = |system_prompt: &str, fields: Value| {
        let mut dialogue = dialogue(system_prompt);
        dialogue.0 = merged(merged(dialogue.0, json!({"enable_thinking": false, "regex": "Yes"})), fields);
        dialogue.say(&server, "Hi");
        dialogue
    };
    let shows_secret =
        |dialogue: &Dialogue, now: &str| next_prompt(&server, dialogue, now).contains("Secret");
    let first = start("Secret.", json!({}));
    assert!(shows_secret(&first, "Other."));

    let mut salted = first.clone();
    salted.0["cache_salt"] = "other".into();
    assert!(!shows_secret(&salted, "Other."));

    let mut foreign = first.clone();
    foreign.messages().extend([user("More"), json!({"role": "assistant", "content": "Not ours"})]);
    assert!(!shows_secret(&foreign, "Other."));

    let mut reasoned = first.clone();
    reasoned.messages()[2]["reasoning_content"] = "Not ours".into();
    assert!(!shows_secret(&reasoned, "Other."));

    let mut plain = start("Plain.", json!({"append_changes": false}));
    plain.0["append_changes"] = true.into();
    assert!(!shows_secret(&plain, "Plain."));

    let twin = start("Twin.", json!({}));
    assert!(!shows_secret(&twin, "Twin."));
    assert!(next_prompt(&server, &twin, "Other.").starts_with("[gMASK]<sop><|system|>Other.<|user|>"));
}

#[test]
fn reasoning_is_restored_although_the_system_prompt_differs() {
    let server = Server::start(&["--append-changes", "--restore-reasoning"]);
    let mut dialogue = dialogue("Be brief.");
    let picked = dialogue.say(&server, PICK);
    dialogue.messages()[2]["reasoning_content"] = Value::Null;
    dialogue.messages().push(user(RECALL));
    let reasoning = message(&picked)["reasoning_content"].as_str().unwrap();
    assert_contains(&next_prompt(&server, &dialogue, "Be kind."), &[reasoning, "Be kind."]);
}

#[test]
fn a_switch_that_works_only_in_the_head_is_not_appended() {
    let server = Server::start(&["--append-changes", "--chat-template", "smollm3"]);
    let mut dialogue = dialogue("Be brief.");
    dialogue.say(&server, "Say tiger.");
    assert_contains(&next_prompt(&server, &dialogue, "Be brief. /no_think"), &["Reasoning Mode: /no_think"]);
}
