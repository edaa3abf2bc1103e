//! Writes the events of reasoning and answer, and knows when their text is inside Markdown code.

use super::syntax::Phase;
use crate::Event;

pub struct TextEmitter {
    pub phase: Phase,
    /// Whether the current part has shown anything but whitespace.
    pub has_begun: bool,
    /// Whether whitespace in the answer waits for what follows, as it is only padding before a call.
    pub holds_padding: bool,
    /// The last character that was shown, if it is a quotation mark.
    pub last_quote: Option<char>,
    padding: String,
    code: CodeTracker,
}

impl TextEmitter {
    pub fn new(phase: Phase) -> Self {
        Self {
            phase,
            has_begun: false,
            holds_padding: false,
            last_quote: None,
            padding: String::new(),
            code: CodeTracker::default(),
        }
    }

    pub fn start_answer(&mut self) {
        if self.phase == Phase::Reasoning {
            self.has_begun = false;
            self.last_quote = None;
            self.code = CodeTracker::default();
        }
        self.phase = Phase::Answer;
    }

    pub fn show(&mut self, text: &str, events: &mut Vec<Event>) {
        for ch in text.chars() {
            self.code.read(ch);
            self.last_quote = matches!(ch, '"' | '\'').then_some(ch);
        }
        self.show_call(text, events);
    }

    /// Shows the text of a call, whose backticks open no code.
    pub fn show_call(&mut self, text: &str, events: &mut Vec<Event>) {
        let text = if self.has_begun { text } else { text.trim_start() };
        if text.is_empty() {
            return;
        }
        self.has_begun = true;
        if self.phase == Phase::Reasoning {
            match events.last_mut() {
                Some(Event::Reasoning(so_far)) => so_far.push_str(text),
                _ => events.push(Event::Reasoning(text.to_owned())),
            }
            return;
        }
        let non_space = if self.holds_padding { text.trim_end() } else { text };
        if !non_space.is_empty() {
            self.padding.push_str(non_space);
            self.flush(events);
        }
        self.padding.push_str(&text[non_space.len()..]);
    }

    pub fn drop_padding(&mut self) {
        self.padding.clear();
    }

    pub fn flush(&mut self, events: &mut Vec<Event>) {
        let text = std::mem::take(&mut self.padding);
        match events.last_mut() {
            _ if text.is_empty() => {}
            Some(Event::Content(so_far)) => so_far.push_str(&text),
            _ => events.push(Event::Content(text)),
        }
    }

    pub fn is_in_code(&self) -> bool {
        self.code.opened_by() > 0
    }

    /// Whether the last character was a backtick that opened a code span.
    pub fn has_just_opened_code(&self) -> bool {
        self.code.open == 0 && self.code.run > 0
    }
}

/// The fewest backticks of a fence, which unlike a span goes on past a blank line.
const FENCE: usize = 3;

/// Follows Markdown's code spans and fences.
#[derive(Default)]
struct CodeTracker {
    /// How many backticks opened the code that was open before the current run.
    open: usize,
    /// The backticks just read.
    run: usize,
    is_line_blank: bool,
}

impl CodeTracker {
    fn opened_by(&self) -> usize {
        match self.open {
            0 => self.run,
            open if self.run == open || open >= FENCE && self.run > open => 0,
            open => open,
        }
    }

    fn read(&mut self, ch: char) {
        if ch == '`' {
            self.run += 1;
        } else {
            self.open = self.opened_by();
            self.run = 0;
        }
        if ch == '\n' && self.is_line_blank && self.open < FENCE {
            self.open = 0;
        }
        self.is_line_blank = ch == '\n' || self.is_line_blank && ch.is_whitespace();
    }
}
