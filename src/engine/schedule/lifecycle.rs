//! How sequences enter the scheduler, and how they leave it.

use std::time::Instant;

use super::scheduler::Scheduler;
use super::unrendered::{EndedReply, ReplyId};
use crate::Error;
use crate::cache::Roots;
use crate::engine::job::{Job, Prewarm};
use crate::engine::memory::recurrent;
use crate::engine::metrics::count;
use crate::engine::sequence::EndReason;

impl Scheduler {
    /// Queues the replies of one request.
    pub fn submit(&mut self, jobs: Vec<Job>, arrived: Instant) {
        self.background.charge_wait(arrived);
        if let Some(job) = jobs.first() {
            self.unrendered.note_request(&job.follows);
        }
        self.queue.push_request(jobs, arrived);
    }

    /// Takes the finisher's last word on a reply.
    pub fn submit_prewarm(&mut self, reply: ReplyId, prewarm: Option<Prewarm>) {
        if let Some(sequence) = self.unrendered.resolve(reply, prewarm) {
            self.queue.push_prewarm(sequence);
        }
    }

    /// Drops all that is cached under these roots. Their open replies go on, and leave nothing when they end.
    ///
    /// A clone of `waiter` is kept for each reply that has ended, until its handler is done.
    pub fn forget(&mut self, roots: Roots, waiter: &flume::Sender<()>) {
        for sequence in &mut self.queue.sequences {
            if roots.contains(&sequence.path.root()) {
                sequence.stats.is_forgotten = true;
                if !sequence.is_requested() {
                    sequence.end_reason = Some(EndReason::Cancelled);
                }
            }
        }
        self.retire();
        self.unrendered.forget(&roots, waiter);
        self.cache.forget(roots);
    }

    pub(super) fn drop_cancelled(&mut self) {
        for sequence in &mut self.queue.sequences {
            if sequence.handler.as_ref().is_some_and(|handler| handler.has_hung_up()) {
                sequence.end_reason = Some(EndReason::Cancelled);
            }
        }
        self.retire();
    }

    pub(super) fn retire(&mut self) {
        for sequence in &mut self.queue.sequences {
            if sequence.is_prewarm() && sequence.pending() == 0 {
                sequence.finish_prewarm();
            }
        }
        for mut sequence in self.queue.take_ended() {
            let computed = sequence.path.len();
            let reached = computed.min(sequence.prompt_len);
            let root = sequence.path.root();
            let reuse = sequence.reuse();
            let prewarm_path = self.cache.prewarm_path(root);
            recurrent::release(&mut sequence, reuse, &mut self.cache);
            if let Some(branch) = &sequence.replaces {
                self.cache.abandon(root, branch);
            }
            let Some(handler) = sequence.handler else { continue };
            let mut stats = sequence.stats;
            // After a pre-emption, part of the prompt may have been computed twice.
            stats.prefilled = stats.prefilled.min(sequence.prompt_len);
            count(&self.metrics.cached_tokens, reached.saturating_sub(stats.prefilled));
            let (counter, result) = match sequence.end_reason {
                Some(EndReason::Failed(error)) => (&self.metrics.failed, Err(error)),
                Some(EndReason::Cancelled) => (&self.metrics.cancelled, Ok(stats)),
                _ => (&self.metrics.finished, Ok(stats)),
            };
            count(counter, 1);
            sequence.tokens.truncate(computed);
            let id = self.unrendered.add(prewarm_path, sequence.tokens, reuse);
            self.ended.push(EndedReply { handler, result, id });
        }
        self.drop_unwanted_tower_runs();
    }

    /// Ends every sequence with [`Error::Stopped`].
    pub fn stop(&mut self) -> Vec<EndedReply> {
        for sequence in &mut self.queue.sequences {
            sequence.end_reason = Some(EndReason::Failed(Error::Stopped));
        }
        self.retire();
        self.take_ended()
    }

    pub fn take_ended(&mut self) -> Vec<EndedReply> {
        std::mem::take(&mut self.ended)
    }
}
