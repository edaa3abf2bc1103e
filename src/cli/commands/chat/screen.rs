//! Prints a reply as it comes.

use std::io::{self, Write};
use std::pin::pin;

use anyhow::{Context, Result};
use console::{Style, Term};
use futures_util::StreamExt;

use super::target::{ReplyDelta, ReplyDeltas, ReplySummary};
use super::wrap::WordWrap;
use crate::Message;
use crate::cli::shared::progress::WaitLine;
use crate::cli::shared::terminal::printable;

/// A terminal that shows a chat. The answer always goes to standard output.
pub struct Screen {
    /// Where reasoning and notes go.
    side_output: Term,
    has_colours: bool,
    executor: tokio::runtime::Runtime,
}

impl Screen {
    pub fn for_conversation() -> io::Result<Self> {
        Self::new(Term::stdout(), console::colors_enabled())
    }

    pub fn for_one_answer() -> io::Result<Self> {
        Self::new(Term::stderr(), console::colors_enabled_stderr())
    }

    fn new(side_output: Term, has_colours: bool) -> io::Result<Self> {
        let executor = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { side_output, has_colours, executor })
    }

    pub fn note(&self, text: &str) -> io::Result<()> {
        self.write_to_side(&format!("[{text}]\n"), Style::new().cyan())
    }

    /// A note that always goes to standard error.
    pub fn warn(&self, text: &str) -> io::Result<()> {
        Passage::new(Term::stderr(), Style::new().for_stderr().yellow()).end_with(&format!("[{text}]\n"))
    }

    pub fn write_to_side(&self, text: &str, style: Style) -> io::Result<()> {
        self.side_passage(style).end_with(text)
    }

    fn side_passage(&self, style: Style) -> Passage {
        Passage::new(self.side_output.clone(), style.force_styling(self.has_colours))
    }

    /// Returns what was shown, and whether Ctrl-C stopped the reply.
    pub fn show(&self, deltas: ReplyDeltas) -> Result<(Message, bool)> {
        let mut reply = ShownReply {
            screen: self,
            message: Message::assistant(""),
            waiting: None,
            reasoning: None,
            answer: Passage::new(Term::stdout(), Style::new()),
        };
        let summary = self.executor.block_on(reply.follow(deltas));
        reply.waiting = None;
        reply.end_reasoning()?;
        if summary.is_ok() || !reply.message.content.is_empty() {
            reply.answer.end_with("\n")?;
        }
        let summary = summary?;
        self.note(&summary.as_ref().map_or("stopped".into(), summary_line))?;
        Ok((reply.message, summary.is_none()))
    }
}

/// A run of text in one style. On a terminal its lines break between words; in a file or a pipe it stays as it is.
struct Passage {
    output: Term,
    style: Style,
    wrap: Option<WordWrap>,
}

impl Passage {
    fn new(output: Term, style: Style) -> Self {
        let size = output.size_checked().filter(|_| output.is_term());
        Self { wrap: size.map(|(_, columns)| WordWrap::new(usize::from(columns).max(1))), output, style }
    }

    fn write(&mut self, text: &str) -> io::Result<()> {
        let text = printable(text);
        let ready = self.wrap.as_mut().map(|wrap| wrap.push(&text)).unwrap_or(text);
        self.print(&ready)
    }

    fn end_with(mut self, text: &str) -> io::Result<()> {
        self.write(text)?;
        let rest = self.wrap.take().map(WordWrap::finish).unwrap_or_default();
        self.print(&rest)
    }

    fn print(&mut self, text: &str) -> io::Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        self.output.write_all(self.style.apply_to(text).to_string().as_bytes())
    }
}

struct ShownReply<'a> {
    screen: &'a Screen,
    message: Message,
    waiting: Option<WaitLine>,
    /// The reasoning, while it is being written.
    reasoning: Option<Passage>,
    answer: Passage,
}

impl ShownReply<'_> {
    /// Gives `None` after Ctrl-C.
    async fn follow(&mut self, mut deltas: ReplyDeltas) -> Result<Option<ReplySummary>> {
        let mut interrupt = pin!(tokio::signal::ctrl_c());
        loop {
            let delta = tokio::select! {
                delta = deltas.next() => delta.context("the reply broke off")??,
                _ = &mut interrupt => return Ok(None),
            };
            match delta {
                ReplyDelta::Loading(text)
                    if self.message.reasoning.is_none() && self.message.content.is_empty() =>
                {
                    self.waiting.get_or_insert_with(WaitLine::new).show(&printable(&text));
                }
                ReplyDelta::Loading(_) => {}
                ReplyDelta::Reasoning(text) => self.add_reasoning(&text)?,
                ReplyDelta::Content(text) => {
                    self.waiting = None;
                    self.end_reasoning()?;
                    self.answer.write(&text)?;
                    self.message.content += &text;
                }
                ReplyDelta::Done(summary) => return Ok(Some(summary)),
            }
        }
    }

    fn add_reasoning(&mut self, text: &str) -> io::Result<()> {
        self.waiting = None;
        // Without colours, tags tell the reasoning from the answer.
        let tag = if self.reasoning.is_none() && !self.screen.has_colours { "<think>" } else { "" };
        let passage = self.reasoning.get_or_insert_with(|| self.screen.side_passage(Style::new().dim()));
        *self.message.reasoning.get_or_insert_default() += text;
        passage.write(&format!("{tag}{text}"))
    }

    fn end_reasoning(&mut self) -> io::Result<()> {
        let Some(passage) = self.reasoning.take() else { return Ok(()) };
        let is_at_line_start = self.message.reasoning.as_ref().is_some_and(|text| text.ends_with('\n'));
        passage.end_with(match (self.screen.has_colours, is_at_line_start) {
            (false, _) => "</think>\n",
            (true, false) => "\n",
            (true, true) => "",
        })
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
