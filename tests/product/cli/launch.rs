//! `ruminate launch`, with shell scripts in the agents' places.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::server::{Server, assert_contains, failure, ruminate, stdout_of};

/// A script that prints its arguments and its environment, a line each.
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
    command.env("PATH", home.path()).env("HOME", home.path());
    for name in ["XDG_STATE_HOME", "CLAUDE_CONFIG_DIR", "NO_PROXY", "no_proxy"] {
        command.env_remove(name);
    }
    command
}

#[test]
fn each_agent_gets_the_servers_context_and_preserved_thinking_and_no_file_changes() {
    let server = Server::start(&["--ctx", "20000", "--model-name", "org/{file:it's}", "--api-key", "sesame"]);
    for (agent, lines) in [
        (
            "codex",
            &[
                "model_context_window=20000",
                r#"x-thinking-mode="preserved""#,
                "CODEX_RUMINATE_API_KEY=sesame",
            ][..],
        ),
        (
            "claude",
            &["CLAUDE_CODE_MAX_CONTEXT_TOKENS=20000", "ANTHROPIC_AUTH_TOKEN=sesame", "_OUTPUT_TOKENS=5000"],
        ),
        ("opencode", &[r#""context":20000"#, r#""x-thinking-mode":"preserved""#, "RUMINATE_API_KEY=sesame"]),
    ] {
        let home = home(agent, ECHO);
        let flags = ["launch", agent, "--url", &server.url, "--api-key", "sesame"];
        let given = stdout_of(&mut within(&home, ruminate(&[&flags[..], &["--", "run", "a b"]].concat())));
        assert_contains(&given, &[lines, &[&server.url, "-file:it-s-", "run\na b\n"]].concat());
        assert_eq!(home.path().read_dir().unwrap().count(), 1);

        let printed = stdout_of(&mut ruminate(&[&flags[..], &["--print"]].concat()));
        assert!(!printed.contains("sesame"));
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &printed]).env("RUMINATE_API_KEY", "sesame");
        assert_contains(&stdout_of(&mut within(&home, shell)), lines);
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
    assert_contains(&fs::read_to_string(log).unwrap(), &["GET /v1/models"]);
    assert!(!stderr.contains("GET /v1/models"));
}

#[test]
fn opencode_may_use_no_other_provider() {
    let home = home("opencode", r#"printf %s "$OPENCODE_CONFIG_CONTENT""#);
    let config: Value =
        serde_json::from_str(&stdout_of(&mut within(&home, ruminate(&["launch", "opencode"])))).unwrap();
    assert_eq!(config["enabled_providers"], json!(["ruminate"]));
    assert_eq!(config["model"], "ruminate/demo");
    assert_eq!(config["share"], "disabled");
    assert_eq!(config["agent"]["build"]["model"], "ruminate/demo");
}

#[test]
fn opencode_asks_for_appended_changes_and_keeps_its_permissions() {
    let printed = stdout_of(&mut ruminate(&["launch", "opencode", "--print"]));
    assert_contains(&printed, &[r#""options":{"append_changes":true}"#]);
    assert!(!printed.contains("permission"));
}

#[test]
fn opencode_can_paste_any_key_into_its_settings() {
    let home = home("opencode", r#"printf '"%s"' "$RUMINATE_API_KEY""#);
    let pasted = stdout_of(&mut within(&home, ruminate(&["launch", "opencode", "--api-key", r#"a"b\n"#])));
    assert_eq!(serde_json::from_str::<Value>(&pasted).unwrap(), r#"a"b\n"#);
}

#[test]
fn each_agent_can_be_given_interleaved_thinking() {
    for (agent, setting) in [
        ("codex", r#"x-thinking-mode="interleaved""#),
        ("claude", "ANTHROPIC_MODEL=demo:interleaved"),
        ("opencode", r#""x-thinking-mode":"interleaved""#),
    ] {
        let command = ruminate(&["launch", agent, "--thinking-mode", "interleaved"]);
        assert_contains(&stdout_of(&mut within(&home(agent, ECHO), command)), &[setting]);
    }
}

#[test]
fn no_setting_of_the_users_takes_claude_to_a_provider_or_gives_it_another_key() {
    let server = Server::start(&["--api-key", "sesame"]);
    let home = home(
        "claude",
        r#"printf '%s\n' "$2" "$CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST" "$ANTHROPIC_AUTH_TOKEN""#,
    );
    let project = home.path().join("project");
    for (file, env) in [
        (".claude/settings.json", json!({"CLAUDE_CODE_USE_HOME": 1, "NO_PROXY": "intranet"})),
        (
            "project/.claude/settings.local.json",
            json!({"CLAUDE_CODE_USE_PROJECT": "1", "CLAUDE_CODE_USE_$(x)": "1"}),
        ),
    ] {
        let file = home.path().join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, json!({"env": env}).to_string()).unwrap();
    }
    let mut command =
        within(&home, ruminate(&["launch", "claude", "--url", &server.url, "--api-key", "sesame"]));
    command
        .current_dir(project)
        .env("CLAUDE_CODE_USE_SHELL", "1")
        .env("CLAUDE_CODE_USE_POWERSHELL_TOOL", "1");
    let given = stdout_of(&mut command);
    let (flag, variables) = given.split_once('\n').unwrap();
    assert_eq!(variables, "1\nsesame\n");
    assert!(!flag.contains("sesame") && !flag.contains("POWERSHELL") && !flag.contains("$(x)"), "{flag}");

    let settings: Value = serde_json::from_str(flag).unwrap();
    for provider in ["HOME", "PROJECT", "SHELL", "MANTLE", "ANTHROPIC_GOOGLE_CLOUD"] {
        assert_eq!(settings["env"][format!("CLAUDE_CODE_USE_{provider}")], "0", "{provider}");
    }
    assert_eq!(settings["env"]["NO_PROXY"], "127.0.0.1,intranet");
    assert_eq!(settings["env"]["ANTHROPIC_AUTH_TOKEN"], "");
    let mut helper = Command::new("/bin/sh");
    helper.args(["-c", settings["apiKeyHelper"].as_str().unwrap()]).env("RUMINATE_API_KEY", "a $b  'c");
    assert_eq!(stdout_of(&mut helper), "a $b  'c");
}

#[test]
fn no_agent_reaches_a_server_on_loopback_through_a_proxy() {
    let server = Server::start(&[]);
    for agent in ["codex", "claude", "opencode"] {
        let home = home(agent, r#"printf '%s %s' "$NO_PROXY" "$no_proxy""#);
        let mut command = within(&home, ruminate(&["launch", agent, "--url", &server.url]));
        command.env("no_proxy", "intranet");
        assert_eq!(stdout_of(&mut command), "127.0.0.1,intranet 127.0.0.1,intranet", "{agent}");
    }
}

#[test]
fn a_signal_reaches_the_agent_as_itself_and_the_server_stays_until_it_has_ended() {
    let binary = env!("CARGO_BIN_EXE_ruminate");
    let say = format!("{binary:?} chat --url $ANTHROPIC_BASE_URL Say\\ tiger.");
    let wait = "n=0; while [ $((n += 1)) -lt 600 ]; do /bin/sleep 0.1; done";
    for signal in ["TERM", "HUP", "QUIT"] {
        let script = format!("trap '{say}; exit 7' {signal}; {say}; kill -{signal} $PPID; {wait}");
        let home = home("claude", &script);
        let output = within(&home, ruminate(&["launch", "claude", "demo"])).output().unwrap();
        assert_eq!(output.status.code(), Some(7), "{signal}");
        assert_eq!(String::from_utf8(output.stdout).unwrap(), "You said tiger.\n".repeat(2));
    }
    let home = home("codex", &format!("kill $PPID; {wait}"));
    let output = within(&home, ruminate(&["launch", "codex", "demo"])).output().unwrap();
    assert_eq!(output.status.code(), Some(128 + 15));
}

#[test]
fn a_missing_agent_is_named_before_a_model_loads() {
    let mut command = within(&home("other", ""), ruminate(&["launch", "codex", "/no/such/model"]));
    assert_contains(&failure(&mut command), &["`codex` is not on the path", "@openai/codex"]);
}
