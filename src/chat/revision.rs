//! What the ledger keeps of a conversation whose changes are appended. The JSON is a stored format.
//!
//! A conversation's first head and its revisions form a chain, in which each record is named by a hash of its content.
//! So a reply adds one record at most, and conversations that branch share their common part.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Tool;
use crate::cache::{Hash, derive};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RevisionRecord {
    Head(Head),
    Revision(Revision),
    /// Keyed by a dialogue: the conversations in which we gave its last reply.
    Endings(Vec<Ending>),
    /// Keyed by a dialogue that too many conversations share.
    ManyEndings,
}

/// What a prompt starts with.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub system_messages: Vec<String>,
    pub tools: Vec<StoredTool>,
}

/// What one request changed. A position is a count of the messages before it that are not system messages.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Revision {
    /// The revision before this one, or else the first head.
    pub parent: RecordId,
    pub position: usize,
    /// What the model is told of a new system prompt.
    pub system_note: String,
    pub removed_tools: Vec<String>,
    pub added_tools: Vec<StoredTool>,
    /// The reminders that ended user messages, by position.
    pub reminders: Vec<(usize, String)>,
}

/// How a conversation stood at one of its replies.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    /// The last revision, or else the first head.
    pub tip: RecordId,
    /// The head that the client had sent.
    pub sent_head: RecordId,
    /// The history under which the reply is in the ledger.
    pub history: RecordId,
}

/// The definition is JSON text, which takes a fraction of a tree's memory.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredTool {
    definition: String,
    is_listed: bool,
}

/// A key of the ledger, stored in hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct RecordId(pub Hash);

impl From<RecordId> for String {
    fn from(id: RecordId) -> Self {
        id.0.to_string()
    }
}

impl TryFrom<String> for RecordId {
    type Error = blake3::HexError;

    fn try_from(hex: String) -> Result<Self, Self::Error> {
        Hash::from_hex(hex).map(Self)
    }
}

impl StoredTool {
    pub fn new(tool: &Tool) -> Self {
        Self { definition: tool.definition().to_string(), is_listed: tool.is_listed() }
    }

    pub fn restore(&self) -> Option<Tool> {
        let tool = Tool::from_definition(serde_json::from_str::<Value>(&self.definition).ok()?);
        Some(if self.is_listed { tool } else { tool.unlisted() })
    }
}

impl RevisionRecord {
    /// The name of a head or a revision. `start` has the salt and the chat format in it.
    pub fn id(&self, start: &Hash) -> RecordId {
        RecordId(derive(start, &self.json()))
    }

    pub fn bytes(&self) -> usize {
        self.json().len()
    }

    fn json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a record has no map with other keys than text")
    }
}
