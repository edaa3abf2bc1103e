//! Remembers the tokens that each reply was sampled as.
//!
//! Invariant: a reply is found only by a hash of its salt, the visible history up to and including it, and
//! its reasoning. So any real edit misses, and the template renders the edited message.

use std::sync::Arc;

use jiff::civil::DateTime;
use serde::{Deserialize, Serialize};

use crate::cache::{Disk, Hash, Memo, derive};

const MEMORY_BYTES: usize = 64 << 20;

/// A reply as the model saw it. The texts are escaped, as a template's output is.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampled {
    /// The end of its prompt, from the assistant's tag on.
    pub opening: String,
    pub tokens: Vec<u32>,
    /// What completes a reply that was cut short.
    pub closing: String,
}

/// Stored on disk as JSON.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Entry {
    Reply(Arc<Sampled>),
    /// Under a visible history: the reasoning of the one reply that ends it.
    OnlyReasoning(String),
    /// Under a visible history: replies with different reasoning end it.
    SeveralReasonings,
    /// The local date and time that a reply's prompt showed, in ISO 8601.
    Date(String),
}

impl Entry {
    fn bytes(&self) -> usize {
        match self {
            Self::Reply(reply) => reply.opening.len() + size_of_val(&reply.tokens[..]) + reply.closing.len(),
            Self::OnlyReasoning(text) | Self::Date(text) => text.len(),
            Self::SeveralReasonings => 0,
        }
    }
}

/// An entry in memory, with the root that its file names.
struct Kept {
    root: Hash,
    entry: Entry,
}

/// What is known of the reasoning behind a message that came back without any.
#[derive(PartialEq)]
pub enum Recollection {
    NotOurs,
    One(String),
    Several,
}

/// The replies of one runtime.
pub struct Ledger {
    memory: Memo<Kept>,
    disk: Option<Arc<Disk>>,
}

fn reply_key(history: &Hash, reasoning: &str) -> Hash {
    derive(history, format!("reasoning:{reasoning}").as_bytes())
}

fn date_key(history: &Hash) -> Hash {
    derive(history, b"date")
}

impl Ledger {
    pub fn new(disk: Option<Arc<Disk>>) -> Self {
        Self { memory: Memo::new(MEMORY_BYTES), disk }
    }

    pub fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    /// `history` ends with the reply. An earlier reply that reads the same keeps its place, as conversations
    /// may have been built on its tokens.
    pub fn record(&self, root: &Hash, history: &Hash, reasoning: &str, sampled: Sampled) {
        if self.find(history, reasoning).is_some() {
            return;
        }
        let author = match self.recall(history) {
            Recollection::NotOurs => Entry::OnlyReasoning(reasoning.to_owned()),
            Recollection::One(known) if known == reasoning => Entry::OnlyReasoning(known),
            _ => Entry::SeveralReasonings,
        };
        self.put(root, *history, author);
        self.put(root, reply_key(history, reasoning), Entry::Reply(sampled.into()));
    }

    /// `history` ends with a reply whose prompt showed this date.
    pub fn record_date(&self, root: &Hash, history: &Hash, date: DateTime) {
        self.put(root, date_key(history), Entry::Date(date.to_string()));
    }

    pub fn date(&self, history: &Hash) -> Option<DateTime> {
        match &self.get(&date_key(history))?.entry {
            Entry::Date(date) => date.parse().ok(),
            _ => None,
        }
    }

    pub fn find(&self, history: &Hash, reasoning: &str) -> Option<Arc<Sampled>> {
        match &self.get(&reply_key(history, reasoning))?.entry {
            Entry::Reply(sampled) => Some(sampled.clone()),
            _ => None,
        }
    }

    pub fn recall(&self, history: &Hash) -> Recollection {
        match self.get(history).as_ref().map(|kept| &kept.entry) {
            Some(Entry::OnlyReasoning(reasoning)) => Recollection::One(reasoning.clone()),
            Some(Entry::SeveralReasonings) => Recollection::Several,
            _ => Recollection::NotOurs,
        }
    }

    fn get(&self, key: &Hash) -> Option<Arc<Kept>> {
        let Some(kept) = self.memory.get(key) else {
            let record = self.disk.as_ref()?.read_entry(key)?;
            let entry = serde_json::from_slice(&record.payload).ok()?;
            return Some(self.keep(*key, Kept { root: record.header.parent, entry }));
        };
        // An entry in use stays on the disk too, and comes back to it if its file has gone.
        if self.disk.as_ref().is_some_and(|disk| !disk.ledger.holds(key)) {
            self.save(*key, &kept);
        }
        Some(kept)
    }

    fn put(&self, root: &Hash, key: Hash, entry: Entry) {
        let kept = self.keep(key, Kept { root: *root, entry });
        self.save(key, &kept);
    }

    fn keep(&self, key: Hash, kept: Kept) -> Arc<Kept> {
        let kept = Arc::new(kept);
        self.memory.put(key, kept.clone(), kept.entry.bytes());
        kept
    }

    fn save(&self, key: Hash, kept: &Kept) {
        if let Some(disk) = &self.disk
            && let Ok(json) = serde_json::to_vec(&kept.entry)
        {
            disk.save_entry(kept.root, key, json);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sampled(tokens: Vec<u32>) -> Sampled {
        Sampled { opening: "<a>".into(), tokens, closing: String::new() }
    }

    #[test]
    fn memory_is_bounded_and_the_replies_in_use_stay() {
        let ledger = Ledger { memory: Memo::new(20_000), disk: None };
        let history = |n: u32| blake3::hash(&n.to_le_bytes());
        for n in 0..500 {
            ledger.record(&history(0), &history(n), "r", sampled(vec![n; 100]));
            assert!(ledger.find(&history(0), "r").is_some() && ledger.bytes() <= 20_000);
        }
        assert!(ledger.find(&history(1), "r").is_none());
    }

    #[test]
    fn entries_of_version_1_open() {
        let open = |json| serde_json::from_str::<Entry>(json).unwrap();
        assert_eq!(
            open(r#"{"reply": {"opening": "<a>", "tokens": [1, 2], "closing": ""}}"#),
            Entry::Reply(sampled(vec![1, 2]).into())
        );
        assert_eq!(open(r#"{"only_reasoning": "r"}"#), Entry::OnlyReasoning("r".into()));
        assert_eq!(open(r#""several_reasonings""#), Entry::SeveralReasonings);
        assert_eq!(open(r#"{"date": "2026-01-02T03:04:05"}"#), Entry::Date("2026-01-02T03:04:05".into()));
    }
}
