//! Prints a reply as it comes.

use std::io::{self, Write};
use std::pin::pin;

use anyhow::{Context, Result};
use console::{Style, Term};
use futures_util::StreamExt;

use super::target::{ReplyDelta, ReplyDeltas, ReplySummary};
use crate::Message;
use crate::cli::shared::terminal::printable;

/// A terminal that shows a chat. The answer always goes to standard output.
pub struct Screen {
    /// Where reasoning and notes go.
    side_output: Term,
    has_colours: bool,
}

impl Screen {
    pub fn for_conversation() -> Self {
        Self { side_output: Term::stdout(), has_colours: console::colors_enabled() }
    }

    pub fn for_one_answer() -> Self {
        Self { side_output: Term::stderr(), has_colours: console::colors_enabled_stderr() }
    }

    pub fn note(&self, text: &str) -> io::Result<()> {
        self.write_to_side(&format!("[{text}]\n"), Style::new().cyan())
    }

    pub fn write_to_side(&self, text: &str, style: Style) -> io::Result<()> {
        let styled = style.force_styling(self.has_colours).apply_to(printable(text));
        self.side_output.write_str(&styled.to_string())
    }

    /// Returns what was shown, and whether Ctrl-C stopped the reply.
    pub async fn show(&self, mut deltas: ReplyDeltas) -> Result<(Message, bool)> {
        let mut shown = Message::assistant("");
        let mut interrupt = pin!(tokio::signal::ctrl_c());
        let mut out = io::stdout();
        // Without colours, tags tell the reasoning from the answer.
        let (open, close) = if self.has_colours { ("", "") } else { ("<think>", "</think>") };
        loop {
            let delta = tokio::select! {
                delta = deltas.next() => Some(delta.context("the reply broke off")??),
                _ = &mut interrupt => None,
            };
            let open_reasoning = shown.reasoning.as_ref().filter(|_| shown.content.is_empty());
            if let Some(reasoning) = open_reasoning
                && !matches!(delta, Some(ReplyDelta::Reasoning(_)))
            {
                let is_at_line_start = reasoning.ends_with('\n') && close.is_empty();
                let newline = if is_at_line_start { "" } else { "\n" };
                self.side_output.write_str(&format!("{close}{newline}"))?;
            }
            match delta {
                Some(ReplyDelta::Reasoning(text)) => {
                    let tag = if open_reasoning.is_none() { open } else { "" };
                    self.write_to_side(&format!("{tag}{text}"), Style::new().dim())?;
                    *shown.reasoning.get_or_insert_default() += &text;
                }
                Some(ReplyDelta::Content(text)) => {
                    write!(out, "{}", printable(&text))?;
                    out.flush()?;
                    shown.content += &text;
                }
                Some(ReplyDelta::Done(summary)) => {
                    writeln!(out)?;
                    self.note(&summary_line(&summary))?;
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

fn summary_line(summary: &ReplySummary) -> String {
    let ReplySummary {
        mode,
        cached_tokens,
        computed_tokens,
        generated_tokens,
        prefill_time,
        decode_speed,
        ..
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
