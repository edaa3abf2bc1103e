//! What each coding agent must be told. All of it goes in flags and variables, so that no file of the user's changes.

use serde_json::{Map, Value, json};

use crate::ThinkingMode;
use crate::server::defaults::{MODE_HEADER, mode_name};

/// A key in the environment stays out of the process list.
pub const KEY_VARIABLE: &str = "RUMINATE_API_KEY";
/// A long history can take a CPU most of an hour to prefill.
const PATIENCE_MS: u64 = 3_600_000;
/// Agents keep this much of the context free for a reply, so it is also held to a quarter of that.
const LONGEST_REPLY_TOKENS: u64 = 32_000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Agent {
    Codex,
    Claude,
    Opencode,
}

/// The server, as an agent needs to know it.
pub struct Target {
    /// Without `/v1`.
    pub root: String,
    pub model: String,
    pub context_tokens: u64,
    pub mode: ThinkingMode,
}

#[derive(Default)]
pub struct Recipe {
    pub flags: Vec<String>,
    pub variables: Vec<(&'static str, String)>,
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

    /// Where it looks for the server's key.
    pub fn key_variable(self) -> &'static str {
        if self == Self::Claude { "ANTHROPIC_AUTH_TOKEN" } else { KEY_VARIABLE }
    }

    pub fn recipe(self, target: &Target) -> Recipe {
        match self {
            Self::Codex => codex(target),
            Self::Claude => claude(target),
            Self::Opencode => opencode(target),
        }
    }
}

impl Target {
    /// The server answers to any name. Agents read slashes, brackets and braces in one as syntax.
    fn short_model(&self) -> String {
        let last = self.model.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or("model");
        last.replace(|letter: char| !letter.is_ascii_alphanumeric() && !"._:".contains(letter), "-")
    }

    fn reply_tokens(&self) -> u64 {
        LONGEST_REPLY_TOKENS.min(self.context_tokens / 4)
    }
}

fn codex(target: &Target) -> Recipe {
    let mode_header = format!("model_providers.ruminate.http_headers.{MODE_HEADER}");
    // Codex reads each value as TOML, which spells these as JSON does.
    let settings = [
        ("model", json!(target.short_model())),
        ("model_context_window", json!(target.context_tokens)),
        ("model_provider", json!("ruminate")),
        ("model_providers.ruminate.name", json!("ruminate")),
        ("model_providers.ruminate.base_url", json!(format!("{}/v1", target.root))),
        ("model_providers.ruminate.wire_api", json!("responses")),
        ("model_providers.ruminate.env_key", json!(KEY_VARIABLE)),
        ("model_providers.ruminate.stream_idle_timeout_ms", json!(PATIENCE_MS)),
        (&mode_header, json!(mode_name(target.mode))),
        ("show_raw_agent_reasoning", json!(true)),
        ("web_search", json!("disabled")),
    ];
    let flags = settings.into_iter().flat_map(|(key, value)| ["-c".into(), format!("{key}={value}")]);
    Recipe { flags: flags.collect(), ..Recipe::default() }
}

fn claude(target: &Target) -> Recipe {
    let model = target.short_model();
    let variables = vec![
        ("ANTHROPIC_BASE_URL", target.root.clone()),
        ("ANTHROPIC_API_KEY", String::new()),
        ("ANTHROPIC_CUSTOM_HEADERS", format!("{MODE_HEADER}: {}", mode_name(target.mode))),
        ("ANTHROPIC_MODEL", model.clone()),
        ("ANTHROPIC_DEFAULT_HAIKU_MODEL", model.clone()),
        ("CLAUDE_CODE_SUBAGENT_MODEL", model),
        ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", target.context_tokens.to_string()),
        ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", target.reply_tokens().to_string()),
        ("API_TIMEOUT_MS", PATIENCE_MS.to_string()),
        ("CLAUDE_STREAM_IDLE_TIMEOUT_MS", PATIENCE_MS.to_string()),
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1".into()),
        // Each of these would send the conversation to a hosted service.
        ("CLAUDE_CODE_USE_ANTHROPIC_AWS", "0".into()),
        ("CLAUDE_CODE_USE_BEDROCK", "0".into()),
        ("CLAUDE_CODE_USE_FOUNDRY", "0".into()),
        ("CLAUDE_CODE_USE_GATEWAY", "0".into()),
        ("CLAUDE_CODE_USE_VERTEX", "0".into()),
    ];
    // Variables in the user's settings file beat the environment, and only this flag beats them.
    let env: Map<String, Value> =
        variables.iter().map(|(name, value)| (name.to_string(), json!(value))).collect();
    // The automatic permission mode needs a hosted service.
    let settings = json!({"env": env, "permissions": {"defaultMode": "default"}});
    Recipe { flags: vec!["--settings".into(), settings.to_string()], variables }
}

fn opencode(target: &Target) -> Recipe {
    let model = target.short_model();
    let options = json!({
        "baseURL": format!("{}/v1", target.root),
        "apiKey": format!("{{env:{KEY_VARIABLE}}}"),
        "headers": {MODE_HEADER: mode_name(target.mode)},
        "timeout": false,
        "chunkTimeout": PATIENCE_MS,
    });
    let limit = json!({"context": target.context_tokens, "output": target.reply_tokens()});
    let config = json!({
        "model": format!("ruminate/{model}"),
        "small_model": format!("ruminate/{model}"),
        // Or it may fall back to a hosted model.
        "enabled_providers": ["ruminate"],
        "provider": {
            "ruminate": {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {model: {"limit": limit}}},
        },
    });
    Recipe { variables: vec![("OPENCODE_CONFIG_CONTENT", config.to_string())], ..Recipe::default() }
}
