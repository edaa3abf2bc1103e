//! `--cache-test`, on our server and on made-up ones whose waste is known.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::support::bench::bench;
use crate::support::dialogue::count;
use crate::support::server::assert_contains;

const EVENTS: [&str; 7] = [
    "tool_result",
    "next_turn_preserved",
    "next_turn_interleaved",
    "tools_changed",
    "edit",
    "side_request",
    "sub_agent",
];
const STANDARD_FIELDS: [&str; 7] =
    ["model", "messages", "tools", "max_tokens", "temperature", "stream", "stream_options"];

/// A server whose tokens are words, and which has no modes: it always shows all reasoning.
#[derive(Default)]
struct PlainServer {
    /// How many of the last prompts it remembers.
    slots: usize,
    refuses_extensions: bool,
    hides_cache: bool,
    drops_tools: bool,
    /// It forgets all when this file appears.
    restart_file: PathBuf,
}

impl PlainServer {
    fn start(self) -> String {
        let server = tiny_http::Server::http("127.0.0.1:0").unwrap();
        let url = format!("http://{}", server.server_addr());
        std::thread::spawn(move || {
            let mut prompts = Vec::new();
            for mut request in server.incoming_requests() {
                let body: Value = serde_json::from_reader(request.as_reader()).unwrap_or_default();
                let (status, text) = self.answer(&body, &mut prompts);
                request.respond(tiny_http::Response::from_string(text).with_status_code(status)).unwrap();
            }
        });
        url
    }

    fn answer(&self, body: &Value, prompts: &mut Vec<Vec<String>>) -> (u16, String) {
        let Some(fields) = body.as_object() else { return (200, "{}".into()) };
        if self.refuses_extensions && fields.keys().any(|key| !STANDARD_FIELDS.contains(&key.as_str())) {
            return (400, "unknown field".into());
        }
        if std::fs::remove_file(&self.restart_file).is_ok() {
            prompts.clear();
        }
        let keys = if self.drops_tools { &["messages"][..] } else { &["tools", "messages"] };
        let parts = keys.iter().filter_map(|&key| body[key].as_array()).flatten();
        let text: String = parts.map(|part| format!("{part} ")).collect();
        let prompt: Vec<String> = text.split_whitespace().map(Into::into).collect();
        let shared = |old: &Vec<String>| old.iter().zip(&prompt).take_while(|(old, new)| old == new).count();
        let cached = prompts.iter().rev().take(self.slots).map(shared).max().unwrap_or(0);
        let mut usage = json!({"prompt_tokens": prompt.len(), "completion_tokens": 1});
        if !self.hides_cache {
            usage["prompt_tokens_details"] = json!({"cached_tokens": cached});
        }
        prompts.push(prompt);
        (200, format!("data: {}\n\n", json!({"choices": [{"delta": {"content": "Yes."}}], "usage": usage})))
    }
}

fn test_server(server: PlainServer, flags: &[&str]) -> Value {
    bench(None, &[&["--url", &server.start(), "--cache-test", "--pause", "0"], flags].concat())
}

/// The events with needless tokens.
fn wasteful(results: &Value) -> Vec<&str> {
    let events = results["events"].as_object().unwrap().iter();
    events.filter(|(_, cost)| count(&cost["needless_tokens"]) > 0).map(|(name, _)| name.as_str()).collect()
}

#[test]
fn a_server_without_extensions_is_charged_only_for_what_it_lost() {
    for refuses_extensions in [false, true] {
        let results =
            test_server(PlainServer { slots: 1000, refuses_extensions, ..PlainServer::default() }, &[]);
        assert!(
            results["events"].as_object().unwrap().keys().eq(EVENTS) && results["cache_test_version"] == 1
        );
        assert_eq!(wasteful(&results), ["tools_changed"]);
        let verb = if refuses_extensions { "refuses" } else { "ignores" };
        assert_contains(&results["notes"].to_string(), &[&format!("{verb} `clear_thinking`")]);
        // A call with 100 words of reasoning and 4 of arguments, two of which touch, and a result of 300.
        assert_eq!(results["events"]["tool_result"]["computed_tokens"], 403);
    }

    let one_slot = test_server(PlainServer { slots: 1, ..PlainServer::default() }, &[]);
    assert_eq!(wasteful(&one_slot), ["tools_changed", "side_request", "sub_agent"]);
    // All but an answer of 20 words, and a question of 40.
    let side_request = &one_slot["events"]["side_request"];
    assert_eq!(count(&side_request["needless_tokens"]), count(&side_request["prompt_tokens"]) - 60);
}

#[test]
fn a_server_that_hides_its_cache_or_drops_the_tools_gets_no_credit() {
    let results =
        test_server(PlainServer { hides_cache: true, drops_tools: true, ..PlainServer::default() }, &[]);
    let edit = &results["events"]["edit"];
    assert!(edit["needless_tokens"].is_null() && edit["first_token_seconds"].is_f64());
    assert_contains(&results["notes"].to_string(), &["reports no cached tokens", "leaves the tools out"]);
}

#[cfg(unix)]
#[test]
fn a_restart_has_a_row_if_its_command_is_given() {
    let folder = tempfile::tempdir().unwrap();
    let restart_file = folder.path().join("restart");
    let command = format!("touch '{}'", restart_file.display());
    let server = PlainServer { slots: 1000, restart_file, ..PlainServer::default() };
    assert_eq!(
        wasteful(&test_server(server, &["--restart-command", &command])),
        ["tools_changed", "restart"]
    );
}

#[test]
fn our_own_cache_loses_a_cleared_turn_only_without_prewarm_and_a_tool_list_only_without_appending() {
    let cold = bench(None, &["--cache-test", "--no-prewarm", "--pause", "0"]);
    assert_eq!(wasteful(&cold), ["next_turn_interleaved", "tools_changed"]);
    assert_eq!(cold["notes"], json!([]));

    let appending = bench(None, &["--cache-test", "--no-prewarm", "--pause", "0", "--append-changes"]);
    let needless = |results: &Value| count(&results["events"]["tools_changed"]["needless_tokens"]);
    assert!(needless(&appending) * 5 < needless(&cold), "{} of {}", needless(&appending), needless(&cold));
}
