//! `ruminate chat`.

use std::io::{self, IsTerminal, Write, stdin, stdout};
use std::pin::pin;

use anyhow::Result;
use console::style;
use rustyline::error::ReadlineError;

use super::model_args::ModelArgs;
use super::terminal::printable;
use crate::{ChatRequest, Error, Event, Message, Reply, ReplyStream, Role, ThinkingMode};

const COMMANDS: &str = "/mode preserved|interleaved, /think on|off, /clear, /quit; Ctrl-C stops a reply";

#[derive(clap::Args)]
pub struct Args {
    /// A system prompt
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// The longest reply, reasoning included
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// The sampling temperature [default: the model's]
    #[arg(long)]
    temperature: Option<f32>,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let runtime = args.model.load(&args.model.options(), "chat")?;
    let mut request = ChatRequest::new(Vec::from_iter(args.system.map(Message::system)));
    request.sampling.max_tokens = args.max_tokens;
    request.sampling.temperature = args.temperature;
    let mut editor = rustyline::DefaultEditor::new()?;
    let is_interactive = stdin().is_terminal();
    let executor = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    if is_interactive {
        note(COMMANDS)?;
    }
    loop {
        let line = match editor.readline(if is_interactive { "> " } else { "" }) {
            // A Ctrl-C that comes just after a reply's end must not cost the conversation.
            Err(ReadlineError::Interrupted) if is_interactive => {
                note("Ctrl-D or /quit leaves")?;
                continue;
            }
            Err(ReadlineError::Eof | ReadlineError::Interrupted) => return Ok(()),
            line => line?,
        };
        let line = line.trim_start_matches('\u{feff}').trim();
        editor.add_history_entry(line)?;
        if line.eq_ignore_ascii_case("/quit") || line.eq_ignore_ascii_case("/exit") {
            return Ok(());
        }
        if line.is_empty() {
            continue;
        }
        if let Some(outcome) = obey(line, &mut request) {
            note(&outcome)?;
            continue;
        }
        request.messages.push(Message::user(line));
        match runtime.chat(request.clone()) {
            Ok(events) => {
                let (message, was_stopped) = executor.block_on(show(events))?;
                request.messages.push(message);
                if was_stopped && !is_interactive {
                    return Ok(());
                }
            }
            Err(error @ Error::PromptTooLong { .. }) if is_interactive => {
                request.messages.pop();
                note(&format!("{error}; /clear starts afresh"))?;
            }
            Err(error) => return Err(error.into()),
        }
    }
}

/// If the line is a command, carries it out and says what to tell the user.
fn obey(line: &str, request: &mut ChatRequest) -> Option<String> {
    let is_command =
        |word: &str| word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic));
    match line.to_lowercase().split_whitespace().collect::<Vec<_>>()[..] {
        ["/clear"] => {
            request.messages.retain(|message| message.role == Role::System);
            Some("the conversation is cleared".into())
        }
        ["/mode", mode @ ("preserved" | "interleaved")] => {
            request.mode = Some(ThinkingMode::from_clear_thinking(mode == "interleaved"));
            Some(format!("mode: {mode}"))
        }
        ["/think", state @ ("on" | "off")] => {
            request.enable_thinking = Some(state == "on");
            Some(format!("thinking: {state}"))
        }
        ["/mode" | "/think" | "/clear" | "/help", ..] => Some(COMMANDS.into()),
        [word] if is_command(word) => Some(COMMANDS.into()),
        _ => None,
    }
}

fn note(text: &str) -> io::Result<()> {
    writeln!(stdout(), "{}", style(format!("[{text}]")).cyan())
}

/// Prints a reply as it comes. Returns what was shown, and whether Ctrl-C stopped it.
async fn show(mut events: ReplyStream) -> Result<(Message, bool)> {
    let mut shown = Message::assistant("");
    let mut interrupt = pin!(tokio::signal::ctrl_c());
    let mut out = stdout();
    // Without colours, tags tell the reasoning from the answer.
    let (open, close) = if console::colors_enabled() { ("", "") } else { ("<think>", "</think>") };
    loop {
        let event = tokio::select! {
            event = events.next_event() => event.transpose()?,
            _ = &mut interrupt => None,
        };
        let open_thought = shown.reasoning.as_ref().filter(|_| shown.content.is_empty());
        if let Some(thought) = open_thought.filter(|_| !matches!(event, Some(Event::Reasoning(_)))) {
            let is_at_line_start = thought.ends_with('\n') && close.is_empty();
            write!(out, "{close}{}", if is_at_line_start { "" } else { "\n" })?;
        }
        match event {
            Some(Event::Reasoning(text)) => {
                let tag = if open_thought.is_none() { open } else { "" };
                write!(out, "{tag}{}", style(printable(&text)).dim())?;
                *shown.reasoning.get_or_insert_default() += &text;
            }
            Some(Event::Content(text)) => {
                write!(out, "{}", printable(&text))?;
                shown.content += &text;
            }
            Some(Event::Done(reply)) => {
                writeln!(out)?;
                note(&costs(&reply))?;
                return Ok((reply.message, false));
            }
            None => {
                writeln!(out)?;
                note("stopped")?;
                return Ok((shown, true));
            }
            Some(_) => {}
        }
        out.flush()?;
    }
}

fn costs(reply: &Reply) -> String {
    let usage = &reply.usage;
    let mode = format!("{:?}", reply.thinking.mode).to_lowercase();
    let prompt = format!(
        "{} cached, {} computed in {:.0?}",
        usage.cached_tokens,
        usage.computed_tokens(),
        usage.prefill_time
    );
    let speed = usage.decode_speed.unwrap_or(0.0);
    let note = reply.thinking.note.as_ref().map_or(String::new(), |note| format!("; {note}"));
    format!("{mode}: {prompt}, {} generated at {speed:.1} tokens/s{note}", usage.completion_tokens)
}
