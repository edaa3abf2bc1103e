//! `ruminate launch`: runs a coding agent against a server, which it starts if none is named.

mod agent_config;
mod agents;
mod claude;
mod process;

use std::fs::File;
use std::io::Write;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::ThinkingMode;
use crate::cli::flags::ModelArgs;
use crate::cli::shared::client::{self, ApiClient};
use crate::cli::shared::{executor, log, own_server, state_dir};
use crate::server::ServerSettings;
use crate::server::models::short_name;
use agent_config::{AgentConfig, Endpoint, KEY_VARIABLE};
use agents::Agent;

/// An agent's instructions and tools alone take up to 20,000 tokens.
const MIN_USEFUL_CONTEXT: u64 = 36_000;
const MODE_HELP: &str = "preserved or interleaved [default: preserved]";
const DEFAULT_SERVER: &str = "http://127.0.0.1:8080";

pub const EXAMPLES: &str = "\
Examples:
  # Start a server for the agent
  ruminate launch opencode model.gguf --cache-dir ~/.cache/ruminate
  # Use one that is running
  ruminate launch claude --url 127.0.0.1:8080
  # Pass arguments on
  ruminate launch codex --url 127.0.0.1:8080 -- exec \"Fix the tests.\"";

#[derive(clap::Args)]
#[command(mut_arg("positional_model", |arg| arg.index(2)))]
#[command(mut_arg("thinking_mode", |arg| arg.help(MODE_HELP)))]
pub struct Args {
    /// The agent, which must be installed
    #[arg(index = 1, ignore_case = true)]
    agent: Agent,
    /// Arguments for the agent
    #[arg(index = 3, last = true, value_name = "ARGUMENTS")]
    passed_on: Vec<String>,
    /// Use this running server, in place of starting one
    #[arg(long)]
    pub url: Option<String>,
    /// Print the agent's command and settings, and do not run it
    #[arg(long)]
    print: bool,
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    settings: ServerSettings,
}

impl Args {
    fn endpoint(&self, root: String, model: &str, context_tokens: u64, sees_images: bool) -> Endpoint {
        if context_tokens < MIN_USEFUL_CONTEXT {
            tracing::warn!(
                "the context is {context_tokens} tokens, and an agent needs about {MIN_USEFUL_CONTEXT}; \
                 raise the server's `--ctx` if the model allows it"
            );
        }
        let mode = self.model.mode.get().unwrap_or(ThinkingMode::Preserved);
        Endpoint { root, model: model.to_owned(), context_tokens, sees_images, mode }
    }
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    // A missing agent is reported before the model loads, which can take minutes.
    let program = (!args.print).then(|| find_program(args.agent)).transpose()?;
    let executor = executor::for_server()?;
    let mut app = None;
    let endpoint = match &args.url {
        Some(url) => running_server(&args, url)?,
        None => {
            args.settings.access.is_loopback = true;
            let name = args.model.name.get();
            let options = args.model.options();
            let (root, info) = if args.print {
                (DEFAULT_SERVER.to_owned(), args.model.load(&options)?.info().clone())
            } else {
                args.model.check_cache_flags(&options);
                let (own, runtime) = own_server::open(args.settings.clone(), name, options)?;
                app = Some(own.clone());
                (executor.block_on(own_server::listen(own, std::future::pending()))?, runtime.info().clone())
            };
            args.model.warn_of_demo(&format!("launch {}", args.agent.program()));
            if app.is_some() {
                redirect_log(&root)?;
            }
            let name = args.settings.model_name.first().map_or(name, String::as_str);
            args.endpoint(root, name, info.context_length as u64, info.image_tokens.is_some())
        }
    };
    let mut config = args.agent.config(&endpoint);
    config.flags.append(&mut args.passed_on);
    let Some(mut command) = program else {
        std::io::stdout().write_all(as_shell(args.agent, &config)?.as_bytes())?;
        return Ok(ExitCode::SUCCESS);
    };

    let key = args.settings.access.api_key.first().map_or("none", String::as_str);
    command.args(config.flags).envs(config.variables);
    let key = args.agent.escape_key(key);
    command.envs(args.agent.key_variables().iter().map(|name| (name, &key)));
    let code = executor.block_on(process::supervise(command));
    if let Some(app) = app {
        app.models.close();
    }
    executor.shutdown_background();
    code
}

fn find_program(agent: Agent) -> Result<Command> {
    let program = agent.program();
    let advice = || {
        format!("`{program}` is not on the path; install it with `npm install -g {}`", agent.npm_package())
    };
    Ok(Command::new(which::which(program).ok().with_context(advice)?))
}

fn running_server(args: &Args, url: &str) -> Result<Endpoint> {
    if args.settings.record.is_some() {
        tracing::warn!("`--record` has no effect beside `--url`; give it to that server");
    }
    let client = ApiClient::new(url, args.settings.access.api_key.first().map(String::as_str))?;
    let models = client.wait_for_models()?;
    let model = client::choose_model(&models, args.model.name.typed())?;
    let id = model["id"].as_str().unwrap_or_default();
    let is_namesake = |other: &&Value| short_name(other["id"].as_str().unwrap_or_default()) == short_name(id);
    ensure!(
        models.iter().filter(is_namesake).count() == 1,
        "the agent would call two of the server's models {:?}; give each a `--model-name` there",
        short_name(id)
    );
    let given = args.model.options().context_length.map(|tokens| tokens as u64);
    let context_tokens = model["max_model_len"].as_u64().or(given).or_else(|| client.context_once_loaded(id));
    let context_tokens =
        context_tokens.context("the server does not say how long its context is; give `--ctx`")?;
    // The only model answers to any name.
    let name = args.settings.model_name.first().filter(|_| models.len() == 1).map_or(id, String::as_str);
    Ok(args.endpoint(client.root, name, context_tokens, client::may_see_images(model)))
}

/// The log goes on in a file, as the terminal will be the agent's.
fn redirect_log(root: &str) -> Result<()> {
    let path = state_dir::file("launch.log")?;
    let file = File::options().create(true).append(true).open(&path);
    let file = file.with_context(|| format!("cannot write {}", path.display()))?;
    tracing::info!("the server and its page are at {root}; its log goes on in {}", path.display());
    log::redirect(file);
    Ok(())
}

/// The agent's command for a POSIX shell. The API key appears only as a variable.
fn as_shell(agent: Agent, config: &AgentConfig) -> Result<String> {
    let refer = |name| format!("{name}=\"${{{KEY_VARIABLE}:-none}}\"");
    let mut lines: Vec<String> = agent.key_variables().iter().map(refer).collect();
    for (name, value) in &config.variables {
        lines.push(format!("{name}={}", shlex::try_quote(value)?));
    }
    lines.push(agent.program().into());
    for words in config.flags.chunk_by(|_, next| !next.starts_with('-')) {
        lines.push(format!("  {}", shlex::try_join(words.iter().map(String::as_str))?));
    }
    Ok(lines.join(" \\\n") + "\n")
}
