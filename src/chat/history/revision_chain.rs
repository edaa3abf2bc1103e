//! Finds the conversation that a request continues, whatever its tools and system prompt are now.
//!
//! Invariant: a request gets another head only if it repeats a whole dialogue up to a reply of ours, and just one
//! conversation under its salt fits that. In doubt it is rendered as it was sent, which only costs time.

use std::sync::Arc;

use super::hash::MessageHashes;
use crate::cache::Hash;
use crate::chat::ledger::Ledger;
use crate::chat::revision::{Ending, Head, RecordId, Revision, RevisionRecord};
use crate::{Message, Role};

/// A head or a revision, with its name.
pub type NamedRecord = (RecordId, Arc<RevisionRecord>);

/// A conversation's records.
#[derive(Clone)]
pub struct RevisionChain {
    /// The first head, and then each revision.
    records: Vec<NamedRecord>,
    /// The head that the client sent last.
    pub sent: NamedRecord,
}

impl RevisionChain {
    /// The chain of a new conversation.
    pub fn starting_with(head: NamedRecord) -> Self {
        Self { records: vec![head.clone()], sent: head }
    }

    /// The chain as it stood at the latest reply that shows whose it is.
    pub fn find(
        messages: &[Message],
        hashes: &[MessageHashes],
        sent: &NamedRecord,
        ledger: &Ledger,
    ) -> Option<Self> {
        let replies = messages.iter().zip(hashes).filter(|(message, _)| message.role == Role::Assistant);
        let replies: Vec<_> = replies.collect();
        for (number, &(reply, hashes)) in replies.iter().enumerate().rev() {
            let record = ledger.endings(&hashes.dialogue);
            let Some(RevisionRecord::Endings(endings)) = record.as_deref() else { continue };
            let mut fitting: Vec<&Ending> =
                endings.iter().filter(|ending| ending.sent_head == sent.0).collect();
            let has_other_head = fitting.is_empty();
            if has_other_head {
                // Histories that are mostly not ours may start alike by chance.
                let is_mostly_ours = 2 * (number + 1) > replies.len();
                if !is_mostly_ours || was_answered_as_sent(&hashes.history, endings, ledger) {
                    return None;
                }
                fitting.extend(endings);
            }
            let reasoning = reply.trimmed_reasoning();
            if !reasoning.is_empty() && (has_other_head || fitting.len() > 1) {
                fitting.retain(|ending| ledger.find(&ending.history.0, reasoning).is_some());
            }
            if let Some(first) = fitting.first()
                && fitting.iter().all(|ending| ending.tip == first.tip)
            {
                return Self::load(first, sent, ledger);
            }
        }
        None
    }

    fn load(ending: &Ending, sent: &NamedRecord, ledger: &Ledger) -> Option<Self> {
        let read = |id| Some((id, ledger.revision(id)?));
        let mut records = vec![read(ending.tip)?];
        while let RevisionRecord::Revision(revision) = &*records.last()?.1 {
            records.push(read(revision.parent)?);
        }
        records.reverse();
        let sent = if ending.sent_head == sent.0 { sent.clone() } else { read(ending.sent_head)? };
        Some(Self { records, sent })
    }

    pub fn first_head(&self) -> Option<&Head> {
        as_head(&self.records.first()?.1)
    }

    pub fn sent_head(&self) -> Option<&Head> {
        as_head(&self.sent.1)
    }

    pub fn revisions(&self) -> impl Iterator<Item = &Revision> {
        self.records.iter().filter_map(|(_, record)| match &**record {
            RevisionRecord::Revision(revision) => Some(revision),
            _ => None,
        })
    }

    pub fn tip(&self) -> RecordId {
        self.records[self.records.len() - 1].0
    }

    pub fn push(&mut self, revision: Revision, start: &Hash) {
        let record = RevisionRecord::Revision(revision);
        self.records.push((record.id(start), record.into()));
    }

    /// Notes that a reply has these hashes. Every record is kept anew, so a conversation in use loses none.
    pub fn record(&self, root: &Hash, reply: &MessageHashes, ledger: &Ledger) {
        for (id, record) in self.records.iter().chain([&self.sent]) {
            ledger.keep_revision(root, *id, record);
        }
        let ending = Ending { tip: self.tip(), sent_head: self.sent.0, history: RecordId(reply.history) };
        ledger.record_ending(root, &reply.dialogue, ending);
    }
}

fn as_head(record: &RevisionRecord) -> Option<&Head> {
    match record {
        RevisionRecord::Head(head) => Some(head),
        _ => None,
    }
}

/// Whether we also gave the reply to this very history, in a conversation whose changes were not appended.
fn was_answered_as_sent(history: &Hash, endings: &[Ending], ledger: &Ledger) -> bool {
    let is_listed = endings.iter().any(|ending| ending.history.0 == *history);
    !is_listed && ledger.is_ours(history)
}
