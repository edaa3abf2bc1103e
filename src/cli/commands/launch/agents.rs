//! What each coding agent must be told. All of it goes in flags and variables, so that no file of the user's changes.

use serde_json::{Map, Value, json};

use super::agent_config::{AgentConfig, Endpoint, KEY_VARIABLE, TIMEOUT_MS};
use super::claude;
use crate::cli::shared::proxies;
use crate::server::settings::defaults::{MODE_HEADER, mode_name};

/// Codex's `.env` file beats the environment, except for names with this prefix.
const CODEX_KEY_VARIABLE: &str = "CODEX_RUMINATE_API_KEY";
/// The user's settings may give each of these a model of its own.
const OPENCODE_AGENTS: [&str; 7] = ["build", "plan", "general", "explore", "title", "summary", "compaction"];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Agent {
    Codex,
    Claude,
    Opencode,
}

impl Agent {
    pub fn program(self) -> &'static str {
        match self {
            Self::Codex => "codex",
            Self::Claude => "claude",
            Self::Opencode => "opencode",
        }
    }

    pub fn npm_package(self) -> &'static str {
        match self {
            Self::Codex => "@openai/codex",
            Self::Claude => "@anthropic-ai/claude-code",
            Self::Opencode => "opencode-ai",
        }
    }

    /// The variables in which the agent looks for the server's key.
    pub fn key_variables(self) -> &'static [&'static str] {
        match self {
            Self::Codex => &[KEY_VARIABLE, CODEX_KEY_VARIABLE],
            Self::Claude => &[KEY_VARIABLE, claude::TOKEN_VARIABLE],
            Self::Opencode => &[KEY_VARIABLE],
        }
    }

    /// The key as those variables must spell it. opencode pastes it into JSON as it is.
    pub fn escape_key(self, key: &str) -> String {
        if self == Self::Opencode { key.replace('\\', r"\\").replace('"', r#"\""#) } else { key.to_owned() }
    }

    pub fn config(self, endpoint: &Endpoint) -> AgentConfig {
        match self {
            Self::Codex => codex(endpoint),
            Self::Claude => claude::config(endpoint),
            Self::Opencode => opencode(endpoint),
        }
    }
}

fn codex(endpoint: &Endpoint) -> AgentConfig {
    let mode_header = format!("model_providers.ruminate.http_headers.{MODE_HEADER}");
    // Codex reads each value as TOML, which spells these as JSON does.
    let settings = [
        ("model", json!(endpoint.short_model())),
        ("model_context_window", json!(endpoint.context_tokens)),
        ("model_provider", json!("ruminate")),
        ("model_providers.ruminate.name", json!("ruminate")),
        ("model_providers.ruminate.base_url", json!(format!("{}/v1", endpoint.root))),
        ("model_providers.ruminate.wire_api", json!("responses")),
        ("model_providers.ruminate.env_key", json!(CODEX_KEY_VARIABLE)),
        ("model_providers.ruminate.stream_idle_timeout_ms", json!(TIMEOUT_MS)),
        (&mode_header, json!(mode_name(endpoint.mode))),
        ("show_raw_agent_reasoning", json!(true)),
        ("web_search", json!("disabled")),
    ];
    let flags = settings.into_iter().flat_map(|(key, value)| ["-c".into(), format!("{key}={value}")]);
    AgentConfig {
        flags: flags.collect(),
        variables: proxies::bypass(&endpoint.root, &proxies::environment()),
    }
}

fn opencode(endpoint: &Endpoint) -> AgentConfig {
    let model = endpoint.short_model();
    let full_name = format!("ruminate/{model}");
    let agents: Map<String, Value> =
        OPENCODE_AGENTS.iter().map(|&name| (name.into(), json!({"model": full_name}))).collect();
    let key = format!("{{env:{KEY_VARIABLE}}}");
    let options = json!({
        "baseURL": format!("{}/v1", endpoint.root),
        "apiKey": key,
        "headers": {"Authorization": format!("Bearer {key}"), MODE_HEADER: mode_name(endpoint.mode)},
        "timeout": false,
        "chunkTimeout": TIMEOUT_MS,
    });
    let limit = json!({"context": endpoint.context_tokens, "output": endpoint.reply_tokens()});
    // opencode puts a model's options in each request. Plan and Build differ in a tool and a passing reminder.
    let mut details = json!({"limit": limit, "options": {"append_changes": true}});
    // Codex and Claude Code send images unless they are refused. opencode drops them unless it is told.
    if endpoint.sees_images {
        details["attachment"] = true.into();
        details["modalities"] = json!({"input": ["text", "image"], "output": ["text"]});
    }
    let settings = json!({
        "model": full_name,
        "small_model": full_name,
        "agent": agents,
        // Without this, opencode may fall back to a hosted model.
        "enabled_providers": ["ruminate"],
        // Sharing uploads the conversation, and the user's settings may do it unasked.
        "share": "disabled",
        "provider": {
            "ruminate": {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {model: details}},
        },
    });
    let mut config = AgentConfig::with_variables([
        ("OPENCODE_CONFIG_CONTENT", settings.to_string()),
        ("OPENCODE_AUTO_SHARE", "false".into()),
    ]);
    config.variables.extend(proxies::bypass(&endpoint.root, &proxies::environment()));
    config
}
