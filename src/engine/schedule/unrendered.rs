//! The replies that have ended, and whose pre-warms are still being rendered on another thread.

use std::collections::HashMap;

use crate::Result;
use crate::cache::{Hash, Reuse, Roots, TreePath};
use crate::engine::job::{Prewarm, ReplyHandler, ReplyStats};
use crate::engine::sequence::Sequence;

/// Names a reply from its end until its pre-warm is reported.
pub type ReplyId = u64;

/// A reply that has left the engine. Its handler has yet to be told.
pub struct EndedReply {
    pub handler: Box<dyn ReplyHandler>,
    pub result: Result<ReplyStats>,
    pub id: ReplyId,
}

struct EndedSequence {
    prewarm_path: TreePath,
    /// The reply's prompt, and those of its tokens that have KV.
    tokens: Vec<u32>,
    reuse: Reuse,
    /// What the requests that have arrived since follow on from.
    followed: Vec<Hash>,
    /// Those who have had the reply forgotten, and wait until it has left all that it will.
    waiters: Vec<flume::Sender<()>>,
}

#[derive(Default)]
pub struct Unrendered {
    replies: HashMap<ReplyId, EndedSequence>,
    last_id: ReplyId,
}

impl Unrendered {
    pub fn len(&self) -> usize {
        self.replies.len()
    }

    pub fn add(&mut self, prewarm_path: TreePath, tokens: Vec<u32>, reuse: Reuse) -> ReplyId {
        let reply = EndedSequence { prewarm_path, tokens, reuse, followed: Vec::new(), waiters: Vec::new() };
        self.last_id += 1;
        self.replies.insert(self.last_id, reply);
        self.last_id
    }

    /// Notes that a request has arrived which follows on from these points of a history.
    pub fn note_request(&mut self, follows: &[Hash]) {
        for reply in self.replies.values_mut() {
            reply.followed.extend(follows);
        }
    }

    /// Drops these roots' pre-warms. A clone of `waiter` is kept until each of their replies is reported.
    pub fn forget(&mut self, roots: &Roots, waiter: &flume::Sender<()>) {
        for reply in self.replies.values_mut().filter(|reply| roots.contains(&reply.prewarm_path.root())) {
            reply.waiters.push(waiter.clone());
        }
    }

    /// The sequence for a reply's pre-warm, if it has one that is still of use.
    pub fn resolve(&mut self, id: ReplyId, prewarm: Option<Prewarm>) -> Option<Sequence> {
        let reply = self.replies.remove(&id)?;
        let sequence = Sequence::prewarm(prewarm?, reply.prewarm_path, reply.tokens, reply.reuse);
        let is_forgotten = !reply.waiters.is_empty();
        (!is_forgotten && !sequence.is_overtaken_by(&reply.followed)).then_some(sequence)
    }
}
