//! `ruminate launch`, with shell scripts in the agents' places.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::server::{Server, assert_names, failure, ruminate};

/// Shows what it was given, a line each.
const ECHO: &str = r#"printf '%s\n' "$@"; /usr/bin/env"#;

/// A home folder that is also the whole path, with this script as the agent.
fn home(agent: &str, script: &str) -> TempDir {
    let home = TempDir::new().unwrap();
    let program = home.path().join(agent);
    fs::write(&program, format!("#!/bin/sh\n{script}\n")).unwrap();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    home
}

fn within(home: &TempDir, mut command: Command) -> Command {
    command.env("PATH", home.path()).env("HOME", home.path()).env_remove("XDG_STATE_HOME");
    command
}

fn stdout(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn each_agent_gets_the_servers_context_and_preserved_thinking_and_no_file_changes() {
    let server = Server::start(&["--ctx", "20000", "--model-name", "org/{file:it's}", "--api-key", "sesame"]);
    for (agent, lines) in [
        (
            "codex",
            &["model_context_window=20000", r#"x-thinking-mode="preserved""#, "RUMINATE_API_KEY=sesame"][..],
        ),
        (
            "claude",
            &["CLAUDE_CODE_MAX_CONTEXT_TOKENS=20000", "ANTHROPIC_AUTH_TOKEN=sesame", "_OUTPUT_TOKENS=5000"],
        ),
        ("opencode", &[r#""context":20000"#, r#""x-thinking-mode":"preserved""#, "RUMINATE_API_KEY=sesame"]),
    ] {
        let home = home(agent, ECHO);
        let flags = ["launch", agent, "--url", &server.url, "--api-key", "sesame"];
        let given = stdout(within(&home, ruminate(&[&flags[..], &["--", "run", "a b"]].concat())));
        assert_names(&given, &[lines, &[&server.url, "-file:it-s-", "run\na b\n"]].concat());
        assert_eq!(home.path().read_dir().unwrap().count(), 1);

        let printed = stdout(ruminate(&[&flags[..], &["--print"]].concat()));
        assert!(!printed.contains("sesame"));
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &printed]).env("RUMINATE_API_KEY", "sesame");
        assert_names(&stdout(within(&home, shell)), lines);
    }
}

#[test]
fn without_a_url_a_server_runs_for_as_long_as_the_agent() {
    let binary = env!("CARGO_BIN_EXE_ruminate");
    let script = format!("kill -INT $PPID; '{binary}' chat --url $ANTHROPIC_BASE_URL 'Say tiger.'; exit 7");
    let home = home("claude", &script);
    let output = within(&home, ruminate(&["launch", "claude", "demo"])).output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(7), &b"You said tiger.\n"[..]));
    let stderr = String::from_utf8(output.stderr).unwrap();
    let log = stderr.lines().find_map(|line| line.split_once("its log goes on in ")).unwrap().1;
    assert_names(&fs::read_to_string(log).unwrap(), &["GET /v1/models"]);
    assert!(!stderr.contains("GET /v1/models"));
}

#[test]
fn opencode_may_use_no_other_provider() {
    let home = home("opencode", r#"printf %s "$OPENCODE_CONFIG_CONTENT""#);
    let config: Value =
        serde_json::from_str(&stdout(within(&home, ruminate(&["launch", "opencode"])))).unwrap();
    assert_eq!(config["enabled_providers"], serde_json::json!(["ruminate"]));
    assert_eq!(config["model"], "ruminate/demo");
}

#[test]
fn a_missing_agent_is_named_before_a_model_loads() {
    let mut command = within(&home("other", ""), ruminate(&["launch", "codex", "/no/such/model"]));
    assert_names(&failure(&mut command), &["`codex` is not on the path", "@openai/codex"]);
}
