//! The lines of a chat that start with a slash.

use crate::server::settings::defaults::{self, mode_name};
use crate::{ChatRequest, Role};

pub const HELP: &str = "\
/mode preserved     the model sees its reasoning from earlier turns
/mode interleaved   it sees only its earlier answers, which keeps the conversation shorter
/think on|off       whether it reasons before it answers
/clear              forget the conversation
/help               this list
/quit               leave; so does Ctrl-D

Ctrl-C stops a reply. The up arrow and Ctrl-R find what you typed before.
After each reply, \"cached\" counts the tokens that were remembered, and \"computed\" those that had to be read.
";

pub enum SlashAction {
    Note(String),
    Help,
    Quit,
}

/// If the line is a command, carries it out.
pub fn run(line: &str, request: &mut ChatRequest) -> Option<SlashAction> {
    let is_command =
        |word: &str| word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic));
    let note = match line.to_lowercase().split_whitespace().collect::<Vec<_>>()[..] {
        ["/quit" | "/exit"] => return Some(SlashAction::Quit),
        ["/help" | "/?", ..] => return Some(SlashAction::Help),
        ["/clear"] => {
            request.messages.retain(|message| message.role == Role::System);
            "the conversation is cleared".into()
        }
        ["/mode", name] if let Ok(mode) = defaults::mode(name) => {
            request.mode = Some(mode);
            format!("mode: {}", mode_name(mode))
        }
        ["/think", state @ ("on" | "off")] => {
            request.enable_thinking = Some(state == "on");
            format!("thinking: {state}")
        }
        ["/mode", ..] => "write /mode preserved or /mode interleaved".into(),
        ["/think", ..] => "write /think on or /think off".into(),
        ["/clear", ..] => "write /clear alone".into(),
        [word] if is_command(word) => format!("{word} is no command; /help lists them"),
        _ => return None,
    };
    Some(SlashAction::Note(note))
}
