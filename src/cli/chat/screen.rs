//! Prints a reply as it comes.

use std::io::{self, Write};
use std::pin::pin;

use anyhow::{Context, Result};
use console::{Style, Term};
use futures_util::StreamExt;

use super::speaker::{Piece, Pieces, Summary};
use crate::Message;
use crate::cli::printable;

/// The answer goes to standard output.
pub struct Screen {
    /// Where reasoning and notes go.
    aside: Term,
    has_colours: bool,
}

impl Screen {
    pub fn for_conversation() -> Self {
        Self { aside: Term::stdout(), has_colours: console::colors_enabled() }
    }

    pub fn for_one_answer() -> Self {
        Self { aside: Term::stderr(), has_colours: console::colors_enabled_stderr() }
    }

    pub fn note(&self, text: &str) -> io::Result<()> {
        self.write_aside(&format!("[{text}]\n"), Style::new().cyan())
    }

    pub fn write_aside(&self, text: &str, style: Style) -> io::Result<()> {
        self.aside.write_str(&style.force_styling(self.has_colours).apply_to(printable(text)).to_string())
    }

    /// Returns what was shown, and whether Ctrl-C stopped it.
    pub async fn show(&self, mut pieces: Pieces) -> Result<(Message, bool)> {
        let mut shown = Message::assistant("");
        let mut interrupt = pin!(tokio::signal::ctrl_c());
        let mut out = io::stdout();
        // Without colours, tags tell the reasoning from the answer.
        let (open, close) = if self.has_colours { ("", "") } else { ("<think>", "</think>") };
        loop {
            let piece = tokio::select! {
                piece = pieces.next() => Some(piece.context("the reply broke off")??),
                _ = &mut interrupt => None,
            };
            let open_thought = shown.reasoning.as_ref().filter(|_| shown.content.is_empty());
            if let Some(thought) = open_thought.filter(|_| !matches!(piece, Some(Piece::Reasoning(_)))) {
                let is_at_line_start = thought.ends_with('\n') && close.is_empty();
                self.aside.write_str(&format!("{close}{}", if is_at_line_start { "" } else { "\n" }))?;
            }
            match piece {
                Some(Piece::Reasoning(text)) => {
                    let tag = if open_thought.is_none() { open } else { "" };
                    self.write_aside(&format!("{tag}{text}"), Style::new().dim())?;
                    *shown.reasoning.get_or_insert_default() += &text;
                }
                Some(Piece::Content(text)) => {
                    write!(out, "{}", printable(&text))?;
                    out.flush()?;
                    shown.content += &text;
                }
                Some(Piece::Done(summary)) => {
                    writeln!(out)?;
                    self.note(&costs(&summary))?;
                    return Ok((shown, false));
                }
                None => {
                    writeln!(out)?;
                    self.note("stopped")?;
                    return Ok((shown, true));
                }
            }
        }
    }
}

fn costs(summary: &Summary) -> String {
    let Summary {
        mode, cached_tokens, computed_tokens, generated_tokens, prefill_time, decode_speed, ..
    } = summary;
    let mut text = format!(
        "{mode}: {cached_tokens} cached, {computed_tokens} computed in {prefill_time:.0?}, \
         {generated_tokens} generated at {decode_speed:.1} tokens/s"
    );
    if summary.is_cut_off {
        text += "; cut off by `--max-tokens` or the context's end";
    }
    if let Some(note) = &summary.note {
        text += &format!("; {note}");
    }
    text
}
