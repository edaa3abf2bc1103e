//! What each token means to a reply.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ruminate_models::Tokenizer;

use super::grammar::GrammarCompiler;
use crate::cache::Salts;
use crate::chat::Template;
use crate::chat::parser::{THINK_CLOSE, THINK_TAGS, Tag};
use crate::{CallSyntax, Error, Result};

pub struct Vocabulary {
    pub tokenizer: Arc<Tokenizer>,
    pub stop_tokens: Vec<u32>,
    pub syntax: Option<CallSyntax>,
    before_closing_tag: &'static str,
    /// The markers that the parser reads, where they have a token of their own.
    pub(super) markers: HashMap<u32, &'static str>,
    /// The control tokens that are no such marker, and show as no text.
    hidden: HashSet<u32>,
    /// The markers, and each byte's own token. Any text can be spelled in these.
    pub(super) atoms: Vec<u32>,
    pub(super) grammars: Arc<GrammarCompiler>,
}

impl Vocabulary {
    pub fn new(tokenizer: Arc<Tokenizer>, model_stops: &[u32], template: &Template) -> Self {
        let syntax = template.format.syntax;
        let format_stops =
            template.format.stop_markers.iter().filter_map(|marker| tokenizer.added_id(marker));
        let model_stops =
            model_stops.iter().filter(|&&token| (token as usize) < tokenizer.token_bytes().len());
        let stop_tokens: Vec<u32> = format_stops.chain(model_stops.copied()).collect();
        let tags = THINK_TAGS.iter().chain(syntax.map_or(&[][..], CallSyntax::tags));
        let markers: HashMap<_, _> =
            tags.filter_map(|&(_, marker)| Some((tokenizer.added_id(marker)?, marker))).collect();
        let control = tokenizer.added_tokens().iter().filter(|token| token.special).map(|token| token.id);
        let bytes = (0..).zip(tokenizer.token_bytes()).filter(|(_, bytes)| bytes.len() == 1);
        let mut atoms: Vec<u32> = bytes.map(|(token, _)| token).collect();
        atoms.extend(markers.keys());
        atoms.sort_unstable();
        Self {
            atoms,
            hidden: control.filter(|token| !markers.contains_key(token)).collect(),
            markers,
            grammars: Arc::new(GrammarCompiler::new(
                tokenizer.clone(),
                stop_tokens.clone(),
                &template.format,
            )),
            tokenizer,
            stop_tokens,
            syntax,
            before_closing_tag: template.format.before_closing_tag,
        }
    }

    pub fn forget_grammars(&self, salts: Salts) {
        self.grammars.forget(salts);
    }

    pub fn size(&self) -> usize {
        self.tokenizer.token_bytes().len()
    }

    pub fn bytes(&self, token: u32) -> &[u8] {
        &self.tokenizer.token_bytes()[token as usize]
    }

    pub fn shown_bytes(&self, token: u32) -> &[u8] {
        if self.hidden.contains(&token) { &[] } else { self.bytes(token) }
    }

    /// The marker that opens a block of calls.
    pub fn opener(&self) -> Option<&'static str> {
        self.syntax.map(|syntax| syntax.spelling(Tag::Open))
    }

    /// The token of a marker that the parser reads, if it has one.
    pub fn marker_token(&self, marker: &str) -> Option<u32> {
        self.markers.iter().find(|(_, text)| **text == marker).map(|(&token, _)| token)
    }

    /// The tokens that end the reasoning after `tail`, as the model would write them.
    pub fn reasoning_end(&self, tail: &[u8]) -> Result<Vec<u32>> {
        let has_gap = tail.ends_with(self.before_closing_tag.as_bytes());
        self.spell_all(&[if has_gap { "" } else { self.before_closing_tag }, THINK_CLOSE])
    }

    pub fn spell_all(&self, pieces: &[&str]) -> Result<Vec<u32>> {
        Ok(pieces.iter().map(|piece| self.spell(piece)).collect::<Result<Vec<_>>>()?.concat())
    }

    /// A marker's own token, or its spelling where it has none.
    pub fn spell(&self, marker: &str) -> Result<Vec<u32>> {
        match self.marker_token(marker) {
            Some(token) => Ok(vec![token]),
            None => self.tokenizer.encode_plain(marker).map_err(Error::compute),
        }
    }
}
