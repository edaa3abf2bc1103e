//! `--task`, with shell scripts as the clients.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::support::bench::bench;
use crate::support::dialogue::count;
use crate::support::server::{assert_contains, failure, ruminate, wait_for};

/// Has the demo pick a secret, and sets `picked` to its message. `say` takes more fields, and the messages.
const PICK: &str = r#"
say() { curl -s "$OPENAI_BASE_URL/chat/completions" -d "{$1 \"messages\": [$2]}" | sed 's/.*"message":\({[^}]*}\).*/\1/'; }
pick='{"role": "user", "content": "Pick a secret number."}'
recall='{"role": "user", "content": "What was the secret?"}'
picked=$(say "" "$pick")
"#;
/// This client even asks for the wrong mode.
const RECALL: &str =
    r#"say '"temperature": 0, "clear_thinking": true,' "$pick, $picked, $recall" | grep 'It was'"#;

fn run(script: &str, flags: &[&str]) -> Value {
    bench(None, &[&["--task", &format!("{PICK}{script}")], flags].concat())
}

fn conclusion(results: &Value) -> &str {
    results["conclusion"].as_str().unwrap()
}

#[test]
fn a_task_that_needs_the_secret_passes_only_when_preserved() {
    let results = run(RECALL, &["--temperature", "0"]);
    let [preserved, interleaved] = ["preserved", "interleaved"].map(|mode| &results["tasks"][mode]);
    assert_eq!(
        [&preserved["runs"], &preserved["passes"], &interleaved["runs"], &interleaved["passes"]],
        [6, 6, 6, 0]
    );
    assert!(preserved["requests"] == 12 && count(&preserved["reasoning_tokens"]) > 12);
    assert_eq!(results["better_mode"], "preserved");
    assert_contains(conclusion(&results), &["Preserved is better", "in preserved mode only"]);
    assert_contains(&results["notes"].to_string(), &["same replies"]);

    let few = run(RECALL, &["--temperature", "0", "--repeat", "2"]);
    assert!(few["better_mode"].is_null());
    assert_contains(conclusion(&few), &["in preserved mode only", "may be chance"]);
}

#[test]
fn modes_that_gave_the_same_prompts_are_not_compared_and_the_cause_is_named() {
    let dropping =
        format!("picked='{{\"role\": \"assistant\", \"content\": \"I have picked one.\"}}'\n{RECALL}");
    // Only the mode decides whether this passes, and yet that is not the model's doing.
    let by_mode = r#"[ "$RUMINATE_TASK_MODE" = preserved ]"#;
    for (results, cause) in [
        (run(&dropping, &["--temperature", "0"]), "If the client drops it"),
        (run(by_mode, &[]), "a second turn"),
        (bench(None, &["--task", by_mode]), "no chat request"),
    ] {
        assert!(results["better_mode"].is_null());
        assert_contains(conclusion(&results), &["never gave different prompts", cause]);
    }
    assert_eq!(run(&dropping, &["--temperature", "0", "--restore-reasoning"])["better_mode"], "preserved");
}

#[test]
fn a_pair_shares_its_seed_and_no_run_shares_a_cache() {
    let folder = tempfile::tempdir().unwrap();
    let script =
        format!(r#"echo "$picked" > '{}'/$RUMINATE_TASK_SEED-$RUMINATE_TASK_MODE"#, folder.path().display());
    let results = run(&script, &["--temperature", "1", "--repeat", "4", "--first-seed", "7"]);
    let picked = |seed, mode| fs::read_to_string(folder.path().join(format!("{seed}-{mode}"))).unwrap();
    assert!((7..11).all(|seed| picked(seed, "preserved") == picked(seed, "interleaved")));
    assert!((8..11).any(|seed| picked(seed, "preserved") != picked(7, "preserved")));
    let runs = results["task_runs"].as_array().unwrap();
    assert!(runs.iter().all(|run| run["computed_tokens"] == runs[0]["computed_tokens"]));
}

#[test]
fn calls_are_counted_on_anthropics_protocol_too_and_each_task_is_run() {
    let tool = r#"{"name": "get_time", "description": "Current time", "input_schema": {"type": "object", "properties": {}, "required": []}}"#;
    let body = format!(
        r#"{{"max_tokens": 99, "temperature": 0, "tools": [{tool}], "messages": [{{"role": "user", "content": "What time is it?"}}]}}"#
    );
    let task = format!(r#"curl -s "$ANTHROPIC_BASE_URL/v1/messages" -d '{body}' | grep tool_use"#);
    let results =
        bench(None, &["--task", &task, "--task", "exit 3", "--repeat", "2", "--policies", "interleaved"]);
    let mode = &results["tasks"]["interleaved"];
    assert_eq!([&mode["runs"], &mode["passes"], &mode["tool_calls"]], [4, 2, 2]);
    assert!(results["tasks"]["preserved"].is_null());
}

#[test]
fn a_command_that_hangs_is_ended_with_its_children_and_has_failed() {
    let folder = tempfile::tempdir().unwrap();
    let pids = folder.path().join("pids");
    let task = format!("trap '' TERM INT; sleep 999 & echo $! >> '{}'; yes", pids.display());
    let results = bench(None, &["--task", &task, "--task-timeout", "1", "--repeat", "1"]);
    assert!(results["tasks"]["preserved"]["timeouts"] == 1 && results["tasks"]["interleaved"]["passes"] == 0);
    for pid in fs::read_to_string(pids).unwrap().lines() {
        wait_for("the child's end", || {
            let state = Command::new("ps").args(["-o", "stat=", "-p", pid]).output().unwrap().stdout;
            state.trim_ascii().first().is_none_or(|&letter| letter == b'Z')
        });
    }
    let missing = failure(&mut ruminate(&["bench", "--task", "no-such-program"]));
    assert_contains(&missing, &["task 1 cannot be run", "no-such-program"]);
}
