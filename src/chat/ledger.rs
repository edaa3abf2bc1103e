//! The replay ledger: remembers the tokens that each reply was sampled as.
//!
//! Invariant: a reply is found only by a hash of its salt, the visible history up to and including it, and
//! its reasoning. So any real edit misses, and the template renders the edited message.

use std::sync::Arc;

use jiff::civil::DateTime;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::revision::{Ending, RecordId, RevisionRecord};
use crate::cache::{ByteLru, DiskCache, Hash, Priority, Reuse, Roots, derive};

const MEMORY_BYTES: usize = 64 << 20;
/// The most conversations with one dialogue that are told apart.
const MAX_ENDINGS: usize = 16;

/// A reply as the model saw it. The texts are escaped, as a template's output is.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SampledReply {
    /// The end of the reply's prompt, from the assistant's tag on.
    pub opening: String,
    pub tokens: Vec<u32>,
    /// The text that completes a reply that was cut short.
    pub closing: String,
}

/// A value of the ledger. Its JSON is a stored format.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LedgerEntry {
    Reply(Arc<SampledReply>),
    /// Keyed by a visible history: the reasoning of the one reply that ends it.
    OnlyReasoning(String),
    /// Keyed by a visible history: replies with different reasoning end it.
    SeveralReasonings,
    /// The local date and time that a reply's prompt showed, in ISO 8601.
    Date(String),
    RevisionV1(Arc<RevisionRecord>),
}

impl LedgerEntry {
    fn bytes(&self) -> usize {
        match self {
            Self::Reply(reply) => reply.opening.len() + size_of_val(&reply.tokens[..]) + reply.closing.len(),
            Self::OnlyReasoning(text) | Self::Date(text) => text.len(),
            Self::SeveralReasonings => 0,
            Self::RevisionV1(record) => record.bytes(),
        }
    }
}

/// An entry in memory, with the root that its file's header names.
struct CachedEntry {
    root: Hash,
    entry: LedgerEntry,
}

/// What is known of the reasoning behind a message that came back without any.
#[derive(PartialEq)]
pub enum KnownReasoning {
    NotOurs,
    One(String),
    Several,
}

/// The replies of one runtime.
pub struct Ledger {
    memory: ByteLru<CachedEntry>,
    disk: Option<Arc<DiskCache>>,
    /// Held while a list of endings grows. If one were lost, its conversation would be taken for another.
    endings_lock: Mutex<()>,
}

fn reply_key(history: &Hash, reasoning: &str) -> Hash {
    derive(history, format!("reasoning:{reasoning}").as_bytes())
}

fn date_key(history: &Hash) -> Hash {
    derive(history, b"date")
}

fn endings_key(dialogue: &Hash) -> RecordId {
    RecordId(derive(dialogue, b"endings"))
}

impl Ledger {
    pub fn new(disk: Option<Arc<DiskCache>>) -> Self {
        Self { memory: ByteLru::new(MEMORY_BYTES), disk, endings_lock: Mutex::default() }
    }

    pub fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    /// Drops these roots' entries from memory. Their files are the disk cache's to delete.
    pub fn forget(&self, roots: &Roots) {
        self.memory.remove_if(|cached| roots.contains(&cached.root));
    }

    /// `history` ends with the reply. An earlier reply that reads the same keeps its place, as conversations
    /// may have been built on its tokens.
    pub fn record(&self, root: &Hash, history: &Hash, reasoning: &str, sampled: SampledReply) {
        if self.find(history, reasoning).is_some() {
            return;
        }
        let summary = match self.known_reasoning(history) {
            KnownReasoning::NotOurs => LedgerEntry::OnlyReasoning(reasoning.to_owned()),
            KnownReasoning::One(known) if known == reasoning => LedgerEntry::OnlyReasoning(known),
            _ => LedgerEntry::SeveralReasonings,
        };
        self.put(root, *history, summary);
        self.put(root, reply_key(history, reasoning), LedgerEntry::Reply(sampled.into()));
    }

    /// `history` ends with a reply whose prompt showed this date.
    pub fn record_date(&self, root: &Hash, history: &Hash, date: DateTime) {
        self.put(root, date_key(history), LedgerEntry::Date(date.to_string()));
    }

    pub fn date(&self, history: &Hash) -> Option<DateTime> {
        match &self.get(&date_key(history))?.entry {
            LedgerEntry::Date(date) => date.parse().ok(),
            _ => None,
        }
    }

    pub fn find(&self, history: &Hash, reasoning: &str) -> Option<Arc<SampledReply>> {
        match &self.get(&reply_key(history, reasoning))?.entry {
            LedgerEntry::Reply(sampled) => Some(sampled.clone()),
            _ => None,
        }
    }

    /// Whether a reply of ours ends this history.
    pub fn is_ours(&self, history: &Hash) -> bool {
        self.known_reasoning(history) != KnownReasoning::NotOurs
    }

    pub fn known_reasoning(&self, history: &Hash) -> KnownReasoning {
        match self.get(history).as_ref().map(|cached| &cached.entry) {
            Some(LedgerEntry::OnlyReasoning(reasoning)) => KnownReasoning::One(reasoning.clone()),
            Some(LedgerEntry::SeveralReasonings) => KnownReasoning::Several,
            _ => KnownReasoning::NotOurs,
        }
    }

    pub fn revision(&self, id: RecordId) -> Option<Arc<RevisionRecord>> {
        match &self.get(&id.0)?.entry {
            LedgerEntry::RevisionV1(record) => Some(record.clone()),
            _ => None,
        }
    }

    /// Stores a head or a revision, or marks it as just used.
    pub fn keep_revision(&self, root: &Hash, id: RecordId, record: &Arc<RevisionRecord>) {
        if self.revision(id).is_none() {
            self.put(root, id.0, LedgerEntry::RevisionV1(record.clone()));
        }
    }

    /// The conversations in which we gave the reply that ends this dialogue.
    pub fn endings(&self, dialogue: &Hash) -> Option<Arc<RevisionRecord>> {
        self.revision(endings_key(dialogue))
    }

    pub fn record_ending(&self, root: &Hash, dialogue: &Hash, ending: Ending) {
        let _held = self.endings_lock.lock();
        let record = match self.endings(dialogue).as_deref() {
            None => RevisionRecord::Endings(vec![ending]),
            Some(RevisionRecord::Endings(known)) if known.contains(&ending) => return,
            Some(RevisionRecord::Endings(known)) if known.len() < MAX_ENDINGS => {
                RevisionRecord::Endings([known, &[ending][..]].concat())
            }
            Some(_) => RevisionRecord::ManyEndings,
        };
        self.put(root, endings_key(dialogue).0, LedgerEntry::RevisionV1(record.into()));
    }

    fn get(&self, key: &Hash) -> Option<Arc<CachedEntry>> {
        if let Some(disk) = &self.disk {
            disk.ledger.set_priority(key, Priority::now(Reuse::Proven));
        }
        let Some(cached) = self.memory.get(key) else {
            let record = self.disk.as_ref()?.read_entry(key)?;
            let entry = serde_json::from_slice(&record.payload).ok()?;
            return Some(self.cache(*key, CachedEntry { root: record.header.parent, entry }));
        };
        // An entry in use stays on the disk too, and comes back to it if its file has gone.
        if self.disk.as_ref().is_some_and(|disk| !disk.ledger.file_exists(key)) {
            self.save(*key, &cached);
        }
        Some(cached)
    }

    fn put(&self, root: &Hash, key: Hash, entry: LedgerEntry) {
        let cached = self.cache(key, CachedEntry { root: *root, entry });
        self.save(key, &cached);
    }

    fn cache(&self, key: Hash, cached: CachedEntry) -> Arc<CachedEntry> {
        let cached = Arc::new(cached);
        self.memory.put(key, cached.clone(), cached.entry.bytes());
        cached
    }

    fn save(&self, key: Hash, cached: &CachedEntry) {
        if let Some(disk) = &self.disk
            && let Ok(json) = serde_json::to_vec(&cached.entry)
        {
            disk.save_entry(cached.root, key, json);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chat::revision::Head;

    fn sampled(tokens: Vec<u32>) -> SampledReply {
        SampledReply { opening: "<a>".into(), tokens, closing: String::new() }
    }

    #[test]
    fn memory_is_bounded_and_the_replies_in_use_stay() {
        let ledger = Ledger { memory: ByteLru::new(20_000), ..Ledger::new(None) };
        let history = |n: u32| blake3::hash(&n.to_le_bytes());
        for n in 0..500 {
            ledger.record(&history(0), &history(n), "r", sampled(vec![n; 100]));
            assert!(ledger.find(&history(0), "r").is_some() && ledger.bytes() <= 20_000);
        }
        assert!(ledger.find(&history(1), "r").is_none());
    }

    #[test]
    fn entries_of_version_1_open() {
        let open = |json| serde_json::from_str::<LedgerEntry>(json).unwrap();
        assert_eq!(
            open(r#"{"reply": {"opening": "<a>", "tokens": [1, 2], "closing": ""}}"#),
            LedgerEntry::Reply(sampled(vec![1, 2]).into())
        );
        assert_eq!(open(r#"{"only_reasoning": "r"}"#), LedgerEntry::OnlyReasoning("r".into()));
        let head = open(r#"{"revision_v1": {"head": {"system_messages": ["s"], "tools": []}}}"#);
        let expected = Head { system_messages: vec!["s".into()], tools: Vec::new() };
        assert_eq!(head, LedgerEntry::RevisionV1(RevisionRecord::Head(expected).into()));
        assert_eq!(open(r#""several_reasonings""#), LedgerEntry::SeveralReasonings);
        assert_eq!(
            open(r#"{"date": "2026-01-02T03:04:05"}"#),
            LedgerEntry::Date("2026-01-02T03:04:05".into())
        );
    }
}
