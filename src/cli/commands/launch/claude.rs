//! What Claude Code must be told, so that none of the user's settings sends the conversation or the key elsewhere.
//!
//! Variables in its settings files beat the environment, and `--settings` beats those files. So each is set in both.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde_json::{Map, Value, json};

use super::agent_config::{AgentConfig, Endpoint, KEY_VARIABLE, TIMEOUT_MS};
use crate::ThinkingMode;
use crate::cli::shared::proxies;
use crate::server::settings::defaults::{MODE_HEADER, mode_name};

pub const TOKEN_VARIABLE: &str = "ANTHROPIC_AUTH_TOKEN";
/// With this prefix, a variable chooses a hosted provider unless it is known not to.
const SWITCH_PREFIX: &str = "CLAUDE_CODE_USE_";
const HARMLESS_SWITCHES: [&str; 3] = ["COWORK_PLUGINS", "NATIVE_FILE_SEARCH", "POWERSHELL_TOOL"];
/// These providers are turned off even where they are not set, as a printed command may run elsewhere.
const PROVIDERS: [&str; 7] =
    ["ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD", "BEDROCK", "FOUNDRY", "GATEWAY", "MANTLE", "VERTEX"];

pub fn config(endpoint: &Endpoint) -> AgentConfig {
    let mut model = endpoint.short_model();
    // Claude Code's requests ask for preserved mode, and only the model's name overrules that.
    if endpoint.mode != ThinkingMode::Preserved {
        model = format!("{model}:{}", mode_name(endpoint.mode));
    }
    let mut config = AgentConfig::with_variables([
        // Claude Code then takes no provider, address or key from any settings, whatever their names.
        ("CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST", "1".into()),
        ("ANTHROPIC_BASE_URL", endpoint.root.clone()),
        ("ANTHROPIC_UNIX_SOCKET", String::new()),
        ("ANTHROPIC_API_KEY", String::new()),
        ("ANTHROPIC_CUSTOM_HEADERS", format!("{MODE_HEADER}: {}", mode_name(endpoint.mode))),
        ("ANTHROPIC_MODEL", model.clone()),
        ("ANTHROPIC_DEFAULT_HAIKU_MODEL", model.clone()),
        ("CLAUDE_CODE_SUBAGENT_MODEL", model),
        ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", endpoint.context_tokens.to_string()),
        ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", endpoint.reply_tokens().to_string()),
        ("API_TIMEOUT_MS", TIMEOUT_MS.to_string()),
        ("CLAUDE_STREAM_IDLE_TIMEOUT_MS", TIMEOUT_MS.to_string()),
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1".into()),
    ]);
    let inherited = inherited_variables();
    config.variables.extend(provider_switches(&inherited).into_iter().map(|name| (name, "0".into())));
    config.variables.extend(proxies::bypass(&endpoint.root, &inherited));

    let mut env: Map<String, Value> =
        config.variables.iter().map(|(name, value)| (name.clone(), json!(value))).collect();
    // A flag shows in the process list. So the flag only cancels the user's token, and has a command fetch ours.
    env.insert(TOKEN_VARIABLE.into(), json!(""));
    let helper = if cfg!(windows) {
        format!("echo %{KEY_VARIABLE}%")
    } else {
        format!("printf %s \"${KEY_VARIABLE}\"")
    };
    // The automatic permission mode needs a hosted service.
    let settings = json!({"env": env, "apiKeyHelper": helper, "permissions": {"defaultMode": "default"}});
    config.flags = vec!["--settings".into(), settings.to_string()];
    config
}

fn provider_switches(inherited: &[(String, String)]) -> BTreeSet<String> {
    let found = inherited.iter().filter_map(|(name, _)| name.strip_prefix(SWITCH_PREFIX));
    // A name from a project's file must not become shell syntax in a printed command.
    let is_name = |name: &&str| name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    let unknown = found.filter(is_name).filter(|name| !HARMLESS_SWITCHES.contains(name));
    unknown.chain(PROVIDERS).map(|name| format!("{SWITCH_PREFIX}{name}")).collect()
}

/// The environment's variables, and those that settings files would add.
fn inherited_variables() -> Vec<(String, String)> {
    let mut variables = proxies::environment();
    for file in settings_files() {
        let text = std::fs::read_to_string(file).unwrap_or_default();
        let settings: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
        for (name, value) in settings["env"].as_object().into_iter().flatten() {
            variables.push((name.clone(), value.as_str().unwrap_or_default().to_owned()));
        }
    }
    variables
}

fn settings_files() -> Vec<PathBuf> {
    let mut files = Vec::new();
    if let Some(folder) = std::env::var_os("CLAUDE_CONFIG_DIR").map(PathBuf::from) {
        files.extend([folder.join("settings.json"), folder.join(".claude.json")]);
    }
    if let Some(home) = dirs::home_dir() {
        files.extend([home.join(".claude/settings.json"), home.join(".claude.json")]);
    }
    for folder in std::env::current_dir().unwrap_or_default().ancestors() {
        files.extend([folder.join(".claude/settings.json"), folder.join(".claude/settings.local.json")]);
    }
    files.retain(|file| file.is_file());
    files
}
