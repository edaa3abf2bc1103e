//! Byte-level BPE, with the added tokens kept apart so that text can never turn into one by accident.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;

use crate::error::{Error, Result};

/// The `tokenizers` crate's cache of words takes 4 MB on every thread that ever tokenises, and saves little.
pub(crate) const CACHED_WORDS: usize = 0;

/// A token that stands outside the merges: a role tag, a think tag, and the like.
#[derive(Clone, Debug, Deserialize)]
pub struct AddedToken {
    pub id: u32,
    pub content: String,
    /// Whether this is a control token, which is never shown.
    #[serde(default)]
    pub special: bool,
}

pub struct Tokenizer {
    plain: tokenizers::Tokenizer,
    added: Vec<AddedToken>,
    /// Each token's bytes, by id. A padding token has none.
    bytes: Vec<Box<[u8]>>,
}

impl Tokenizer {
    /// Reads the contents of a `tokenizer.json`, for a model with `vocab_size` embeddings.
    pub(crate) fn from_json(mut json: Value, vocab_size: usize) -> Result<Self, String> {
        if json["model"]["type"] != "BPE" || !json["decoder"].to_string().contains("ByteLevel") {
            return Err("only byte-level BPE tokenizers are supported".into());
        }
        let added =
            json.get_mut("added_tokens").map(|added| std::mem::replace(added, Value::Array(Vec::new())));
        let added =
            added.map_or(Ok(Vec::new()), serde_json::from_value).map_err(|error| error.to_string())?;
        for limit in ["truncation", "padding"] {
            json[limit] = Value::Null;
        }
        let mut plain: tokenizers::Tokenizer =
            json.to_string().parse().map_err(|error| format!("{error}"))?;
        // `tokenizers` gives no mutable access to its model, so a copy is changed and put back.
        let mut model = plain.get_model().clone();
        model.resize_cache(CACHED_WORDS);
        plain.with_model(model);
        Self::new(plain, added, vocab_size)
    }

    pub(crate) fn new(
        plain: tokenizers::Tokenizer,
        mut added: Vec<AddedToken>,
        vocab_size: usize,
    ) -> Result<Self, String> {
        added.retain(|token| !token.content.is_empty() && (token.id as usize) < vocab_size);
        // GPT-2's alphabet: printable bytes stand for themselves, and the rest are moved past 255.
        let (printable, moved): (Vec<u8>, Vec<u8>) =
            (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..));
        let alphabet: HashMap<char, u8> =
            printable.iter().map(|&byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(moved)).collect();
        let mut bytes = vec![Box::default(); vocab_size];
        for (token, id) in plain.get_vocab(false) {
            let entry = bytes
                .get_mut(id as usize)
                .ok_or_else(|| format!("token {id} is beyond the model's {vocab_size} embeddings"))?;
            *entry = token.chars().filter_map(|letter| alphabet.get(&letter).copied()).collect();
        }
        for token in &added {
            bytes[token.id as usize] = token.content.as_bytes().into();
        }
        Ok(Self { plain, added, bytes })
    }

    /// Encodes text without ever giving an added token.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        let encoding =
            self.plain.encode_fast(text, false).map_err(|error| Error::Tokenizer(error.to_string()))?;
        Ok(encoding.get_ids().to_vec())
    }

    pub fn added_tokens(&self) -> &[AddedToken] {
        &self.added
    }

    pub fn added_id(&self, content: &str) -> Option<u32> {
        self.added.iter().find(|token| token.content == content).map(|token| token.id)
    }

    /// Each token's bytes, by id, for as many ids as the model has rows.
    pub fn token_bytes(&self) -> &[Box<[u8]>] {
        &self.bytes
    }
}
