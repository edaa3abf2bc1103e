//! The rows of the cache test, and what they show of the server.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::script::CacheEvent;
use crate::cli::commands::bench::endpoint::Answer;

/// A template may respell the tokens that opened a reply, such as `<think>`. No cache could have saved those.
const OPENING_TAG_TOKENS: usize = 4;

#[derive(Clone, Default)]
pub struct CacheResults {
    rows: BTreeMap<CacheEvent, Row>,
    /// Whether any reply stated its cached tokens. Some servers leave out a zero.
    pub reports_cache: bool,
    pub refuses_modes: bool,
}

#[derive(Clone, Default)]
struct Row {
    prompt_tokens: usize,
    new_tokens: usize,
    computed_tokens: usize,
    needless_tokens: usize,
    wait: Duration,
    /// How much longer the prompt was than the conversation's one before.
    growth: isize,
}

/// The counts of computed tokens are `None` if the server does not report its cache.
#[derive(Serialize)]
pub struct EventCost {
    pub prompt_tokens: usize,
    pub new_tokens: usize,
    pub computed_tokens: Option<usize>,
    pub needless_tokens: Option<usize>,
    pub first_token_seconds: f64,
}

impl CacheResults {
    /// `last_prompt` is the length of the prompt before this one.
    pub fn add(&mut self, event: CacheEvent, answer: &Answer, new_tokens: usize, last_prompt: usize) {
        let row = self.rows.entry(event).or_default();
        row.prompt_tokens += answer.prompt_tokens;
        row.new_tokens += new_tokens;
        row.computed_tokens += answer.computed_tokens();
        let excess = answer.computed_tokens().saturating_sub(new_tokens);
        if excess > OPENING_TAG_TOKENS {
            row.needless_tokens += excess;
        }
        row.wait += answer.first_token;
        row.growth = answer.prompt_tokens.cast_signed() - last_prompt.cast_signed();
    }

    pub fn events(&self) -> BTreeMap<CacheEvent, EventCost> {
        let cost = |row: &Row| EventCost {
            prompt_tokens: row.prompt_tokens,
            new_tokens: row.new_tokens,
            computed_tokens: self.reports_cache.then_some(row.computed_tokens),
            needless_tokens: self.reports_cache.then_some(row.needless_tokens),
            first_token_seconds: row.wait.as_secs_f64(),
        };
        self.rows.iter().map(|(&event, row)| (event, cost(row))).collect()
    }

    pub fn notes(&self) -> Vec<String> {
        let growth = |event| self.rows.get(&event).map(|row| row.growth);
        let preserved = growth(CacheEvent::NextTurnPreserved);
        let mut notes = Vec::new();
        if self.refuses_modes || (preserved.is_some() && preserved == growth(CacheEvent::NextTurnInterleaved))
        {
            let verb = if self.refuses_modes { "refuses" } else { "ignores" };
            notes.push(format!(
                "This server {verb} `clear_thinking`, so both next turns are in its own mode."
            ));
        }
        // Both rows add a question, and one also a tool, which is far longer.
        let new_tokens = |event| self.rows.get(&event).map(|row| row.new_tokens);
        if let (Some(with_tool), Some(question)) =
            (new_tokens(CacheEvent::ToolsChanged), new_tokens(CacheEvent::Edit))
            && with_tool < 2 * question
        {
            notes.push(
                "This server leaves the tools out of the prompt, so their change tested nothing.".into(),
            );
        }
        if !self.reports_cache {
            notes.push(
                "This server reports no cached tokens, so only the waits show what it computed.".into(),
            );
        }
        notes
    }

    pub fn conclusion(&self) -> Option<String> {
        let needless: usize = self.rows.values().map(|row| row.needless_tokens).sum();
        let events = self.rows.len();
        self.reports_cache
            .then(|| format!("Over {events} events, the server computed {needless} needless tokens."))
    }
}
