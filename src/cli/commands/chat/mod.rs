//! `ruminate chat`: a conversation in the terminal, or one question and its answer.

mod conversation;
mod image_paths;
mod input;
mod saved;
mod screen;
mod slash_commands;
mod target;
mod wrap;

use std::io::{Read, stdin};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::cli::flags::{ModelArgs, demo_hints};
use crate::server::settings::defaults::RequestDefaults;
use conversation::Conversation;
use input::Input;
use screen::Screen;
use target::ChatTarget;

/// The same as the server's default `--max-request-size`.
const MAX_INPUT_BYTES: usize = 32_000_000;

pub const EXAMPLES: &str = "\
Examples:
  # A conversation
  ruminate chat HuggingFaceTB/SmolLM3-3B --quantize q4_k
  # One answer, from a server that is running
  ruminate chat --url 127.0.0.1:8080 \"Why is the sky blue?\"
  # About an image
  ruminate chat HuggingFaceTB/SmolVLM-256M-Instruct \"./sign.png What does it say?\"
  # In a pipe
  git diff | ruminate chat model.gguf \"Review this.\" --stdin > review.md";

#[derive(clap::Args)]
pub struct Args {
    /// Ask only this, and print only the answer on standard output
    #[arg(index = 2)]
    pub question: Option<String>,
    /// Read all of standard input as one message, after any question, and print only the answer
    #[arg(long)]
    stdin: bool,
    /// Chat with this running server, in place of loading a model. If it has several, --model picks one
    #[arg(long)]
    pub url: Option<String>,
    /// That server's key. Of several, as in a server's `--config`, the first is used
    #[arg(long, value_name = "KEY", value_parser = crate::server::settings::keys::KeyParser)]
    api_key: Vec<String>,
    /// Instructions that the model gets before the conversation
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Go on with a chat that /save or the page's Export wrote
    #[arg(long, value_name = "FILE")]
    resume: Option<PathBuf>,
    /// Do not keep what you type for the next chat's up arrow
    #[arg(long)]
    no_history: bool,
    #[command(flatten, next_help_heading = "Replies")]
    defaults: RequestDefaults,
    #[command(flatten)]
    pub model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let single_message = single_message(args.question, args.stdin)?;
    let options = args.model.options();
    let mut conversation = Conversation::default();
    if let Some(file) = &args.resume {
        conversation.load(file)?;
    }
    if args.system.is_some() {
        conversation.set_system(args.system);
    }
    let request = &mut conversation.request;
    request.mode = options.mode.or(request.mode);
    request.thinking_budget = args.defaults.thinking_budget;
    request.sampling.max_tokens = args.defaults.max_tokens;
    request.sampling.temperature = args.defaults.temperature;
    request.sampling.top_p = args.defaults.top_p;
    request.sampling.top_k = args.defaults.top_k;
    request.sampling.min_p = args.defaults.min_p;

    let target = match &args.url {
        Some(url) => {
            ChatTarget::connect(url, args.api_key.first().map(String::as_str), args.model.name.typed())?
        }
        None => ChatTarget::Local(Box::new(args.model.load(&options)?)),
    };
    let screen =
        if single_message.is_some() { Screen::for_one_answer()? } else { Screen::for_conversation()? };
    if target.is_demo() {
        for hint in demo_hints(if args.url.is_some() { "serve" } else { "chat" }) {
            screen.warn(&hint)?;
        }
    }
    let Some((question, piped)) = single_message else {
        return conversation.converse(Input::new(!args.no_history)?, &target, &screen);
    };
    // What is piped in may be anyone's text, so no path in it is opened.
    let message =
        image_paths::message_with_images(&question, target.sees_images(), &screen)?.with_text(&piped);
    let was_stopped = conversation.say(message, &target, &screen)?;
    ensure!(!was_stopped, "the answer is not complete");
    Ok(())
}

/// The question and standard input as the two parts of one message, or `None` for a conversation.
fn single_message(question: Option<String>, reads_stdin: bool) -> Result<Option<(String, String)>> {
    let question_len = question.as_deref().unwrap_or_default().trim_start_matches('\n').trim_end().len();
    let mut parts = Vec::from_iter(question);
    if reads_stdin {
        let mut bytes = Vec::new();
        stdin().take(MAX_INPUT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= MAX_INPUT_BYTES, "standard input is larger than 32 MB; send less");
        let text = String::from_utf8(bytes)
            .context("standard input is not UTF-8 text; convert it, as with iconv")?;
        parts.push(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"));
    }
    if parts.is_empty() {
        return Ok(None);
    }
    let mut message = parts.join("\n\n").trim_start_matches('\n').trim_end().to_owned();
    ensure!(!message.is_empty(), "the message is empty; give a question, or pipe in some text");
    let piped = message.split_off(question_len);
    Ok(Some((message, piped)))
}
