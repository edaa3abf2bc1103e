//! `ruminate chat`: a conversation in the terminal, or one question and its answer.

mod screen;
mod slash_commands;
mod target;

use std::io::{IsTerminal, Read, stdin};

use anyhow::{Context, Result, ensure};
use console::Style;
use rustyline::error::ReadlineError;
use rustyline::{Config, DefaultEditor};

use crate::cli::flags::ModelArgs;
use crate::cli::shared::state_dir;
use crate::server::settings::defaults::RequestDefaults;
use crate::{ChatRequest, Message};
use screen::Screen;
use slash_commands::SlashAction;
use target::ChatTarget;

const HISTORY_LINES: usize = 1000;
/// The same as the server's default `--max-request-size`.
const MAX_INPUT_BYTES: usize = 32_000_000;

pub const EXAMPLES: &str = "\
Examples:
  # A conversation
  ruminate chat HuggingFaceTB/SmolLM3-3B --quantize q4_k
  # One answer, from a server that is running
  ruminate chat --url 127.0.0.1:8080 \"Why is the sky blue?\"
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
    /// Chat with this running server, in place of loading a model
    #[arg(long)]
    pub url: Option<String>,
    /// That server's key. Of several, as in a server's `--config`, the first is used
    #[arg(long, value_name = "KEY", value_parser = crate::server::settings::keys::KeyParser)]
    api_key: Vec<String>,
    /// Instructions that the model gets before the conversation
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Do not keep what you type for the next chat's up arrow
    #[arg(long)]
    no_history: bool,
    #[command(flatten, next_help_heading = "Replies")]
    defaults: RequestDefaults,
    #[command(flatten)]
    pub model: ModelArgs,
}

struct TerminalChat {
    source: ChatTarget,
    request: ChatRequest,
    executor: tokio::runtime::Runtime,
}

pub fn run(args: Args) -> Result<()> {
    let single_message = single_message(args.question, args.stdin)?;
    let options = args.model.options();
    let source = match &args.url {
        Some(url) => ChatTarget::connect(url, args.api_key.first().map(String::as_str))?,
        None => ChatTarget::Local(Box::new(args.model.load(&options, "chat")?)),
    };
    let mut request = ChatRequest::new(Vec::from_iter(args.system.map(Message::system)));
    request.mode = options.mode;
    request.thinking_budget = args.defaults.thinking_budget;
    request.sampling.max_tokens = args.defaults.max_tokens;
    request.sampling.temperature = args.defaults.temperature;
    request.sampling.top_p = args.defaults.top_p;
    request.sampling.top_k = args.defaults.top_k;
    request.sampling.min_p = args.defaults.min_p;
    let executor = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut chat = TerminalChat { source, request, executor };

    let Some(message) = single_message else { return chat.converse(!args.no_history) };
    let was_stopped = chat.say(&message, &Screen::for_one_answer())?;
    ensure!(!was_stopped, "the answer is not complete");
    Ok(())
}

/// The question and standard input as one message, or `None` for a conversation.
fn single_message(question: Option<String>, reads_stdin: bool) -> Result<Option<String>> {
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
    let message = parts.join("\n\n").trim_start_matches('\n').trim_end().to_owned();
    ensure!(!message.is_empty(), "the message is empty; give a question, or pipe in some text");
    Ok(Some(message))
}

impl TerminalChat {
    /// Returns whether Ctrl-C stopped the reply. After an error, the history is as it was.
    fn say(&mut self, text: &str, screen: &Screen) -> Result<bool> {
        self.request.messages.push(Message::user(text));
        let shown =
            self.source.reply(&self.request).and_then(|deltas| self.executor.block_on(screen.show(deltas)));
        let (reply, was_stopped) = shown.inspect_err(|_| drop(self.request.messages.pop()))?;
        self.request.messages.push(reply);
        Ok(was_stopped)
    }

    /// Reads lines until the user leaves. Each is a message or a slash command.
    fn converse(&mut self, keeps_history: bool) -> Result<()> {
        let screen = Screen::for_conversation();
        let is_interactive = stdin().is_terminal();
        let mut editor =
            DefaultEditor::with_config(Config::builder().max_history_size(HISTORY_LINES)?.build())?;
        // A chat goes on without its history, as on a read-only disk.
        let history = (keeps_history && is_interactive).then(|| state_dir::file("history").ok()).flatten();
        if let Some(history) = &history {
            editor.load_history(history).ok();
        }
        if is_interactive {
            screen.note("/help lists the commands; Ctrl-C stops a reply, and Ctrl-D leaves")?;
        }
        loop {
            let line = match editor.readline(if is_interactive { "> " } else { "" }) {
                // A Ctrl-C that comes just after a reply's end must not cost the conversation.
                Err(ReadlineError::Interrupted) if is_interactive => {
                    screen.note("Ctrl-D or /quit leaves")?;
                    continue;
                }
                Err(ReadlineError::Eof | ReadlineError::Interrupted) => return Ok(()),
                line => line?,
            };
            let line = line.trim_start_matches('\u{feff}').trim();
            if line.is_empty() {
                continue;
            }
            editor.add_history_entry(line)?;
            if let Some(history) = &history {
                editor.append_history(history).ok();
            }
            match slash_commands::run(line, &mut self.request) {
                Some(SlashAction::Quit) => return Ok(()),
                Some(SlashAction::Help) => screen.write_to_side(slash_commands::HELP, Style::new())?,
                Some(SlashAction::Note(note)) => screen.note(&note)?,
                None => match self.say(line, &screen) {
                    Ok(true) if !is_interactive => return Ok(()),
                    Ok(_) => {}
                    Err(error) if is_interactive => {
                        screen.note(&format!("{error:#}; /clear starts afresh"))?
                    }
                    Err(error) => return Err(error),
                },
            }
        }
    }
}
