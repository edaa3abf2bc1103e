//! The lines of a chat that start with a slash.

use std::path::PathBuf;

use crate::ThinkingMode;
use crate::cli::flags::paths;
use crate::server::settings::defaults;

pub const HELP: &str = "\
/system TEXT        give the model instructions; /system shows them, and /system off removes them
/retry              answer the last message again
/mode preserved     the model sees its reasoning from earlier turns
/mode interleaved   it sees only its earlier answers, which keeps the conversation shorter
/think on|off       whether it reasons before it answers
/save FILE          write the conversation to a file; after that, /save alone updates it
/load FILE          go on with a saved conversation, as --resume does
/clear              forget the conversation
/help               this list
/quit               leave; so does Ctrl-D

Alt-Enter starts a line. So does Enter, in a message between \"\"\" and \"\"\".
To show the model an image, write its path in a message, or drop its file here.
Ctrl-C stops a reply. The up arrow and Ctrl-R find what you typed before.
After each reply, \"cached\" counts the tokens that were remembered, and \"computed\" those that had to be read.
";

pub enum SlashCommand {
    ShowSystem,
    SetSystem(Option<String>),
    Retry,
    Mode(ThinkingMode),
    Think(bool),
    Save(Option<PathBuf>),
    Load(PathBuf),
    Clear,
    Help,
    Quit,
}

/// Gives `None` for a message, such as one that starts with a path. An error says what to write instead.
pub fn parse(line: &str) -> Option<Result<SlashCommand, String>> {
    let line = line.strip_prefix('/')?;
    let (name, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    if name != "?" && !name.chars().all(char::is_alphabetic) {
        return None;
    }
    let name = name.to_lowercase();
    let rest = rest.trim();
    let file = || paths::expand_text(rest.trim_matches(['"', '\''])).map(PathBuf::from);
    Some(match (name.as_str(), rest.to_lowercase().as_str()) {
        ("system", "") => Ok(SlashCommand::ShowSystem),
        ("system", "off") => Ok(SlashCommand::SetSystem(None)),
        ("system", _) => Ok(SlashCommand::SetSystem(Some(rest.to_owned()))),
        ("retry", "") => Ok(SlashCommand::Retry),
        ("mode", mode) if let Ok(mode) = defaults::mode(mode) => Ok(SlashCommand::Mode(mode)),
        ("mode", _) => Err("write /mode preserved or /mode interleaved".into()),
        ("think", state @ ("on" | "off")) => Ok(SlashCommand::Think(state == "on")),
        ("think", _) => Err("write /think on or /think off".into()),
        ("save", "") => Ok(SlashCommand::Save(None)),
        ("save", _) => file().map(|file| SlashCommand::Save(Some(file))),
        ("load", "") => Err("write /load FILE".into()),
        ("load", _) => file().map(SlashCommand::Load),
        ("clear", "") => Ok(SlashCommand::Clear),
        ("help" | "?", _) => Ok(SlashCommand::Help),
        ("quit" | "exit", "") => Ok(SlashCommand::Quit),
        ("retry" | "clear" | "quit" | "exit", _) => Err(format!("write /{name} alone")),
        _ => Err(format!(
            "/{name} is no command; /help lists them, and a message between \"\"\" is sent as it is"
        )),
    })
}
