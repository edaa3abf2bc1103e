//! Reads what the user types: a command, or a message of one line or several.

use std::io::{IsTerminal, stdin};
use std::path::PathBuf;

use anyhow::{Result, bail};
use rustyline::error::ReadlineError;
use rustyline::{Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use crate::cli::shared::state_dir;

const HISTORY_LINES: usize = 1000;
const QUOTES: &str = r#"""""#;

pub enum Entry {
    /// This may be a command.
    Typed(String),
    /// What stood between triple quotes, which is always a message.
    Quoted(String),
    /// Ctrl-C.
    Interrupted,
    End,
}

pub struct Input {
    editor: DefaultEditor,
    history: Option<PathBuf>,
    pub is_interactive: bool,
}

impl Input {
    pub fn new(keeps_history: bool) -> Result<Self> {
        let is_interactive = stdin().is_terminal();
        let mut editor =
            DefaultEditor::with_config(Config::builder().max_history_size(HISTORY_LINES)?.build())?;
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        // A chat goes on without its history, as on a read-only disk.
        let history = (keeps_history && is_interactive).then(|| state_dir::file("history").ok()).flatten();
        if let Some(history) = &history {
            editor.load_history(history).ok();
        }
        Ok(Self { editor, history, is_interactive })
    }

    /// Skips blank entries.
    pub fn next(&mut self) -> Result<Entry> {
        let mut lines: Vec<String> = Vec::new();
        let mut is_open = false;
        loop {
            let prompt = if is_open { ". " } else { "> " };
            let line = match self.editor.readline(if self.is_interactive { prompt } else { "" }) {
                Err(ReadlineError::Interrupted) => return Ok(Entry::Interrupted),
                Err(ReadlineError::Eof) if is_open && !self.is_interactive => {
                    bail!("the input ends inside a message that begins with {QUOTES}; close it with {QUOTES}")
                }
                Err(ReadlineError::Eof) if is_open => return Ok(Entry::Interrupted),
                Err(ReadlineError::Eof) => return Ok(Entry::End),
                line => line?,
            };
            let line = line.trim_start_matches('\u{feff}');
            let inside = if is_open { Some(line) } else { line.trim_start().strip_prefix(QUOTES) };
            is_open = inside.is_some_and(|inside| !inside.trim_end().ends_with(QUOTES));
            lines.push(line.to_owned());
            if is_open {
                continue;
            }
            let typed = std::mem::take(&mut lines).join("\n").trim().to_owned();
            let entry = match typed.strip_prefix(QUOTES).and_then(|rest| rest.strip_suffix(QUOTES)) {
                Some(inside) => Entry::Quoted(inside.trim_start_matches('\n').trim_end().to_owned()),
                None => Entry::Typed(typed.clone()),
            };
            if !matches!(&entry, Entry::Typed(text) | Entry::Quoted(text) if text.is_empty()) {
                self.remember(&typed)?;
                return Ok(entry);
            }
        }
    }

    fn remember(&mut self, typed: &str) -> Result<()> {
        self.editor.add_history_entry(typed)?;
        if let Some(history) = &self.history {
            self.editor.append_history(history).ok();
        }
        Ok(())
    }
}
