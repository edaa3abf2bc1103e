//! Remembers recent requests by their hashes, and finds where a new one departs from the closest of them.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::cache::{Hash, Roots, common_prefix};
use crate::chat::history::Conversation;
use crate::chat::template::Template;
use crate::{Message, Prompt, Role};

const MAX_TRACES: usize = 1024;
const MAX_BYTES: usize = 64 << 20;

/// What is remembered of a message: hashes, and no text.
#[derive(Clone, Copy, PartialEq)]
struct MessageDigest {
    visible: u64,
    /// The hash of the reasoning that the model saw, or zero if it saw none.
    reasoning: u64,
    is_reply: bool,
    /// Whether it is a temporary message that is no longer shown.
    is_hidden: bool,
}

/// What is remembered of a request and, once it has one, of its reply.
pub struct RequestTrace {
    root: Hash,
    tools: Hash,
    /// The hash of what the head says about thinking.
    effort: Hash,
    digests: Vec<MessageDigest>,
    tokens: Vec<u32>,
}

fn short_hash(hash: &Hash) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}

impl MessageDigest {
    fn new(message: &Message, visible: &Hash, keeps_reasoning: bool) -> Self {
        let text = message.trimmed_reasoning();
        let is_seen = keeps_reasoning && !text.is_empty();
        let reasoning = if is_seen { short_hash(&blake3::hash(text.as_bytes())) } else { 0 };
        Self {
            visible: short_hash(visible),
            reasoning,
            is_reply: message.role == Role::Assistant,
            is_hidden: false,
        }
    }
}

impl RequestTrace {
    pub fn new(template: &Template, conversation: &Conversation, prompt: &Prompt) -> Self {
        let request = &conversation.request;
        let kept_from = conversation.kept_from();
        let temporary_from = conversation.temporary_from();
        let digest = |(index, message): (usize, &Message)| MessageDigest {
            is_hidden: message.is_temporary && index < temporary_from,
            ..MessageDigest::new(message, &conversation.hashes[index].visible, index >= kept_from)
        };
        let thinking = conversation.first_thinking;
        let effort = template.thinking_preamble(thinking.switch(template), thinking.effort);
        let listed = request.tools.iter().filter(|tool| tool.is_listed());
        let tools: String = listed.map(|tool| tool.definition().to_string()).collect();
        let digests = request.messages.iter().enumerate().map(digest).collect();
        Self {
            root: conversation.root,
            tools: blake3::hash(tools.as_bytes()),
            effort: blake3::hash(effort.as_bytes()),
            digests,
            tokens: prompt.keys(),
        }
    }

    /// `computed` are the reply's tokens that have KV.
    pub fn with_reply(&self, reply: &Message, visible: &Hash, computed: &[u32]) -> Self {
        let digests = [&self.digests[..], &[MessageDigest::new(reply, visible, true)]].concat();
        Self { digests, tokens: [&self.tokens, computed].concat(), ..*self }
    }

    fn bytes(&self) -> usize {
        size_of_val(&self.digests[..]) + size_of_val(&self.tokens[..])
    }

    /// How closely `new` matches, if it is this conversation at all: it repeats a reply, or all that led to one.
    fn similarity(&self, new: &Self) -> Option<Similarity> {
        let pairs = || self.digests.iter().zip(&new.digests);
        let same = || pairs().filter(|(old, new)| old.visible == new.visible);
        let prefix = pairs().take_while(|(old, new)| old.visible == new.visible).count();
        let is_known = same().any(|(old, _)| old.is_reply)
            || self.digests.get(prefix).is_some_and(|next| next.is_reply && prefix > 0);
        is_known.then(|| Similarity {
            same_messages: same().count(),
            same_with_reasoning: same().filter(|(old, new)| old == new).count(),
            same_tools: self.tools == new.tools,
            same_effort: self.effort == new.effort,
        })
    }
}

/// Similarities are compared field by field.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Similarity {
    same_messages: usize,
    same_with_reasoning: usize,
    same_tools: bool,
    same_effort: bool,
}

/// The traces of the latest conversations, newest first.
#[derive(Default)]
pub struct MissTracker(Mutex<VecDeque<RequestTrace>>);

impl MissTracker {
    pub fn remember(&self, trace: RequestTrace) {
        let mut traces = self.0.lock();
        traces.retain(|old| {
            let has_same_head = old.tools == trace.tools && old.effort == trace.effort;
            old.root != trace.root || !has_same_head || !trace.digests.starts_with(&old.digests)
        });
        traces.push_front(trace);
        let mut bytes = 0;
        let fitting = traces.iter().take(MAX_TRACES).take_while(|trace| {
            bytes += trace.bytes();
            bytes <= MAX_BYTES
        });
        let fitting = fitting.count();
        traces.truncate(fitting);
    }

    pub fn forget(&self, roots: &Roots) {
        self.0.lock().retain(|trace| !roots.contains(&trace.root));
    }

    /// Compares a request, before it runs, with the closest earlier one.
    pub fn compare(&self, new: &RequestTrace) -> Option<TraceDiff> {
        let traces = self.0.lock();
        let candidates = traces.iter().rev().filter(|old| old.root == new.root);
        let (_, old) = candidates
            .filter_map(|old| Some((old.similarity(new)?, old)))
            .max_by_key(|&(similarity, _)| similarity)?;
        let difference = old.digests.iter().zip(&new.digests).position(|(old, new)| old != new);
        let change = difference.map(|index| match (old.digests[index], new.digests[index]) {
            (old, new) if old.visible != new.visible => (index, Difference::Text),
            (old, new) if old.is_hidden != new.is_hidden => (index, Difference::Hidden),
            (_, new) if new.reasoning == 0 => (index, Difference::ReasoningGone),
            (old, _) if old.reasoning == 0 => (index, Difference::ReasoningBack),
            _ => (index, Difference::Reasoning),
        });
        Some(TraceDiff {
            known_tokens: common_prefix(&old.tokens, &new.tokens),
            known_messages: old.digests.len(),
            change,
            head_change: (old.effort != new.effort)
                .then_some(Difference::Effort)
                .or((old.tools != new.tools).then_some(Difference::Tools)),
        })
    }
}

#[derive(Clone, Copy)]
pub enum Difference {
    Effort,
    Tools,
    Text,
    Hidden,
    Reasoning,
    ReasoningGone,
    ReasoningBack,
}

/// How a request differs from the closest earlier one.
pub struct TraceDiff {
    /// How many of the prompt's first tokens had been computed before.
    pub known_tokens: usize,
    pub known_messages: usize,
    /// The first message that differs.
    pub change: Option<(usize, Difference)>,
    /// The first difference before all messages.
    pub head_change: Option<Difference>,
}
