//! Sessions that are played, on the benchmark's own engine and on other servers.

use std::fs;

use serde_json::{Value, json};

use crate::support::bench::{SMALL_SESSION, bench, counts};
use crate::support::dialogue::{Dialogue, cached, computed, count, tool};
use crate::support::files::{CheckpointCopy, FLASH, checkpoint, path_str, write_files};
use crate::support::server::{Server, assert_contains, failure, ruminate, stdout_of};

#[test]
fn bench_counts_what_the_server_reports_for_the_same_session() {
    for (policy, clear, flags) in [
        ("preserved", false, &[][..]),
        ("interleaved", true, &[]),
        ("interleaved_cold", true, &["--no-prewarm"]),
    ] {
        let server = Server::start(flags);
        let mut dialogue = Dialogue::new(json!({"tools": [tool("add")], "clear_thinking": clear}));
        let mut replies = Vec::new();
        for question in ["Add 2 and 3.", "Say tiger.", "Add 4 and 1."] {
            replies.push(dialogue.say(&server, question));
            if dialogue.run_tools("5") > 0 {
                replies.push(dialogue.send(&server));
            }
            server.wait_until_idle();
        }
        let reported = [
            replies.iter().map(computed).sum(),
            replies.iter().map(cached).sum(),
            server.metric(r#"prefill_tokens_total{kind="prewarm"}"#),
        ];
        let results = bench(Some(&dialogue.0.to_string()), &["--decode-tokens", "3"]);
        assert_eq!(counts(&results, policy), reported, "{policy}");
        if clear {
            assert_eq!(counts(&results, "no_cache")[1..], [0, 0]);
        }
    }
}

#[test]
fn bench_shows_the_trade_on_any_model() {
    let model = CheckpointCopy::of(&checkpoint(FLASH));
    let named = model.file("a<b>&c.gguf");
    let chart = model.file("chart.svg");
    fs::rename(model.file("model.gguf"), &named).unwrap();
    let results = bench(
        None,
        &[&SMALL_SESSION[..], &["--model", path_str(&named), "--repeat", "2", "--svg", path_str(&chart)]]
            .concat(),
    );
    let [preserved, interleaved, cold, none] =
        ["preserved", "interleaved", "interleaved_cold", "no_cache"].map(|policy| counts(&results, policy));
    assert!(
        preserved[2] == 0
            && interleaved[2] > 0
            && interleaved[0].max(preserved[0]) < cold[0]
            && cold[0] < none[0]
    );
    let context = |policy: &str| count(&results["policies"][policy]["turns"][2]["context_tokens"]);
    assert!(context("preserved") > context("interleaved") && results["version"] == 1);
    assert_contains(&fs::read_to_string(chart).unwrap(), &["<svg", "a&lt;b&gt;&amp;c.gguf"]);

    let short = (context("preserved") - 10).to_string();
    assert_contains(
        &stdout_of(ruminate(&["bench", "--ctx", &short]).args(SMALL_SESSION)),
        &["The context was full in turn 3 of 3 when preserved."],
    );
}

#[test]
fn bench_measures_another_server_and_notices_an_ignored_flag() {
    let server = Server::start(&[]);
    let results = bench(None, &[&SMALL_SESSION[..], &["--url", &server.url]].concat());
    assert!(
        counts(&results, "preserved")[1] > 0
            && results["conclusion"].as_str().unwrap().contains("preserved took")
    );
    let forgetful = "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ '<arg_key>' if m.tool_calls }}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}";
    let (_folder, template) = write_files(&[("t.jinja".into(), forgetful.into())]);
    let server = Server::start(&["--chat-template", path_str(&template)]);
    assert_contains(
        &stdout_of(ruminate(&["bench", "--url", &format!("{}/v1/", server.url)]).args(SMALL_SESSION)),
        &["ignores `clear_thinking`"],
    );
}

#[test]
fn bench_measures_a_server_that_answers_as_llama_cpp_does() {
    let server = tiny_http::Server::http("127.0.0.1:0").unwrap();
    let url = format!("http://{}", server.server_addr());
    std::thread::spawn(move || {
        for mut request in server.incoming_requests() {
            let body: Value = serde_json::from_reader(request.as_reader()).unwrap_or_default();
            let status = if body["ignore_eos"] == true && body["tools"].is_array() { 400 } else { 200 };
            let last =
                json!({"usage": {"prompt_tokens": 10, "completion_tokens": 1}, "timings": {"cache_n": 3}});
            let reply = tiny_http::Response::from_string(format!("data: {last}\n\ndata: [DONE]\n\n"));
            request.respond(reply.with_status_code(status)).unwrap();
        }
    });
    let results = bench(None, &["--url", &url, "--turns", "2", "--tool-calls", "1"]);
    assert_eq!(counts(&results, "preserved")[..2], [4 * 7, 4 * 3]);
}

#[test]
fn a_trace_may_be_saved_in_any_way_and_a_bad_one_names_its_line() {
    let lines = [
        r#"{"role": "user", "content": "Hi"}"#,
        r#"{"role": "assistant", "reasoning_content": "r", "tool_calls": [{"tool_call_id": "c", "name": "f", "arguments": "{}"}]}"#,
        r#"{"role": "tool", "content": [{"output": "one"}, {"output": "two"}]}"#,
        r#"{"role": "assistant", "content": "Done"}"#,
    ];
    let plain = counts(&bench(Some(&lines.join("\n")), &[]), "preserved");
    for trace in [
        format!("\u{feff}{}\r\n\r\n", lines.join("\r\n\r\n")),
        format!("[{}]", lines.join(",\n")),
        format!("\u{feff}{{\"messages\": [{}]}}", lines.join(",\r\n")),
    ] {
        assert_eq!(counts(&bench(Some(&trace), &[]), "preserved"), plain);
    }
    for bad in [
        format!("{}\n\n{{\"role\": \"user\"\n{}", lines[0], lines[3]),
        format!("[\n{},\n{{\"role\": \"robot\"}}]", lines[0]),
    ] {
        let (_folder, file) = write_files(&[("bad.jsonl".into(), bad.into())]);
        assert_contains(
            &failure(&mut ruminate(&["bench", "--trace", path_str(&file)])),
            &["bad.jsonl", "line 3"],
        );
    }
}
