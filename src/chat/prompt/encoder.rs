//! Turns rendered text into tokens, keeping apart what the template wrote and what the caller wrote.
//!
//! Invariant: a marker in the caller's text never becomes a control token. [`Encoder::escape_markers`] puts
//! a break into each one before the template sees it. Markers are then matched, and the breaks removed.

use std::ops::Range;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, MatchKind};
use parking_lot::Mutex;
use ruminate_models::Tokenizer;
use serde_json::Value;

use super::token_ring::TokenRing;
use crate::cache::{Hash, Roots, derive};
use crate::chat::parser::{THINK_CLOSE, THINK_OPEN};
use crate::chat::template::escape::{BREAK, escape_literals, unescape};
use crate::{Error, Result};

const CACHE_BYTES: usize = 32 << 20;
/// The tokenizer's working memory is many times its input, so long texts go through it in pieces.
const PIECE_BYTES: usize = 64 << 10;
/// A prompt this far past the context is refused without counting the rest, which is then estimated.
const OVERSHOOT_TOKENS: usize = 1 << 20;
const TYPICAL_TOKEN_BYTES: usize = 4;

/// Tokenises for one model.
pub struct Encoder {
    pub tokenizer: Arc<Tokenizer>,
    context_length: usize,
    added: AhoCorasick,
    markers: AhoCorasick,
    /// The tokens of the runs of text between markers, as a history sends the same runs again and again.
    runs: Mutex<TokenRing>,
}

impl Encoder {
    pub fn new(tokenizer: Arc<Tokenizer>, context_length: usize) -> Result<Self> {
        let matcher = |patterns: Vec<&str>| {
            AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(patterns).map_err(Error::load)
        };
        let added = tokenizer.added_tokens().iter().map(|token| token.content.as_str());
        // Other added tokens are words, or switches such as `/nothink` that users type on purpose.
        let markers = added.clone().filter(|token| token.len() > 1 && token.starts_with(['<', '[', ']']));
        let markers = matcher(markers.chain([THINK_OPEN, THINK_CLOSE]).collect())?;
        let added = matcher(added.collect())?;
        let runs = Mutex::new(TokenRing::new(CACHE_BYTES));
        Ok(Self { tokenizer, context_length, added, markers, runs })
    }

    pub fn cached_bytes(&self) -> usize {
        self.runs.lock().bytes()
    }

    pub fn forget(&self, roots: &Roots) {
        self.runs.lock().forget(roots);
    }

    /// The caller's text, escaped so that no marker in it is matched.
    pub fn escape_markers(&self, text: &str) -> String {
        let text = escape_literals(text);
        let mut escaped = String::with_capacity(text.len());
        let mut from = 0;
        // The search goes on from inside each marker, as another may start there.
        while let Some(found) = self.markers.find(&text[from..]) {
            escaped.extend([&text[from..=from + found.start()], BREAK]);
            from += found.start() + 1;
        }
        escaped + &text[from..]
    }

    pub fn escape_markers_in_json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.escape_markers(text).into(),
            Value::Array(items) => items.iter().map(|item| self.escape_markers_in_json(item)).collect(),
            Value::Object(map) => map
                .iter()
                .map(|(key, value)| (self.escape_markers(key), self.escape_markers_in_json(value)))
                .collect(),
            other => other.clone(),
        }
    }

    /// Tokenises text in which every marker counts, as in a raw prompt.
    pub fn encode_raw(&self, text: &str, root: &Hash) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        self.encode(&escape_literals(text), root, &mut tokens, &mut |_, _| {})?;
        Ok(tokens)
    }

    /// Appends the tokens of escaped text. `on_run` is given each run's range in the text, and the number
    /// of tokens before it.
    pub fn encode(
        &self,
        text: &str,
        root: &Hash,
        tokens: &mut Vec<u32>,
        on_run: &mut dyn FnMut(Range<usize>, usize),
    ) -> Result<()> {
        let mut from = 0;
        for found in self.added.find_iter(text).map(Some).chain([None]) {
            let end = found.map_or(text.len(), |found| found.start());
            on_run(from..end, tokens.len());
            if from < end {
                let run = self.encode_run(&text[from..end], root, tokens.len(), text.len() - end)?;
                tokens.extend_from_slice(&run);
            }
            if let Some(found) = found {
                tokens.push(self.tokenizer.added_tokens()[found.pattern().as_usize()].id);
                from = found.end();
            }
        }
        Ok(())
    }

    /// The run follows `tokens_before` tokens, and `bytes_after` bytes follow it.
    fn encode_run(
        &self,
        run: &str,
        root: &Hash,
        tokens_before: usize,
        bytes_after: usize,
    ) -> Result<Vec<u32>> {
        // Keyed by the root, so that not even timing tells one salt what another has sent.
        let key = derive(root, run.as_bytes());
        if let Some(tokens) = self.runs.lock().get(*root, &key) {
            return Ok(tokens);
        }
        let run = unescape(run);
        let mut tokens = Vec::new();
        let mut rest = &run[..];
        while !rest.is_empty() {
            let counted = tokens_before + tokens.len();
            if counted > self.context_length + OVERSHOOT_TOKENS {
                let prompt = counted + (rest.len() + bytes_after) / TYPICAL_TOKEN_BYTES;
                return Err(Error::PromptTooLong { prompt, capacity: self.context_length });
            }
            let (piece, after) = rest.split_at(piece_end(rest));
            let refuse = |error| Error::invalid("messages", format_args!("cannot be tokenised: {error}"));
            tokens.extend(self.tokenizer.encode_plain(piece).map_err(refuse)?);
            rest = after;
        }
        self.runs.lock().put(*root, key, &tokens);
        Ok(tokens)
    }

    /// How many of the tokens lie wholly within the first `bytes` bytes of their text.
    pub fn tokens_within(&self, tokens: &[u32], bytes: usize) -> usize {
        let mut end = 0;
        let is_within = |&&token: &&u32| {
            end += self.tokenizer.token_bytes()[token as usize].len();
            end <= bytes
        };
        tokens.iter().take_while(is_within).count()
    }

    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> =
            tokens.iter().flat_map(|&token| &self.tokenizer.token_bytes()[token as usize]).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// Cuts after a letter that punctuation or a space follows, where every pre-tokenizer splits anyway. Only a
/// text with no such place in a whole piece, which is no word in any language, is cut by force.
fn piece_end(text: &str) -> usize {
    if text.len() <= PIECE_BYTES {
        return text.len();
    }
    let window = &text[..text.floor_char_boundary(PIECE_BYTES)];
    let mut breaks =
        window.rmatch_indices([' ', '\n', '\t', ',', '.', '"', '+', '，', '。']).map(|(at, _)| at);
    let follows_word = |&at: &usize| {
        window[..at].chars().next_back().is_some_and(|ch| {
            ch.is_ascii_alphanumeric() || ('\u{4e00}'..='\u{9fff}').contains(&ch) || ch.is_lowercase()
        })
    };
    breaks.find(follows_word).unwrap_or(window.len())
}
