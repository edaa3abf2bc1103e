//! Where a sequence leaves snapshots of its recurrent state, besides at its end.

use ruminate_kernels::PAGE_TOKENS;

/// A long prefill leaves a snapshot after every so many tokens, so that a crash or an edit loses no more.
const PERIOD: usize = 4096;
/// A question that follows a document is taken to be no longer than this.
const QUESTION_TOKENS: usize = 256;
/// The least that is taken for a document.
const DOCUMENT_TOKENS: usize = 1024;

#[derive(Default)]
pub struct SnapshotPlan {
    /// The lengths at which the caller expects a later prompt to depart.
    resume_points: Vec<usize>,
    prompt_len: usize,
    /// Where the sequence began to compute.
    resumed: usize,
    /// Where the prompt left all cached ones, if that is a page or more past `resumed`.
    fork_point: Option<usize>,
    /// For a pre-warm, the tokens that it shares with its reply. The snapshots in them are the reply's to judge.
    shared_with_reply: Option<usize>,
}

impl SnapshotPlan {
    pub fn for_request(mut resume_points: Vec<usize>, prompt_len: usize) -> Self {
        // The same prompt again must compute its last token, for the logits.
        resume_points.push(prompt_len - 1);
        Self { resume_points, prompt_len, ..Self::default() }
    }

    pub fn for_prewarm(prompt_len: usize, shared_with_reply: usize) -> Self {
        Self { prompt_len, shared_with_reply: Some(shared_with_reply), ..Self::default() }
    }

    /// Notes that the sequence starts to compute at `resumed`, though `matched` of its tokens have KV.
    pub fn start_at(&mut self, resumed: usize, matched: usize) {
        self.resumed = resumed;
        self.fork_point = (matched >= resumed + PAGE_TOKENS).then_some(matched);
    }

    pub fn wants(&self, len: usize) -> bool {
        let computed = len.saturating_sub(self.resumed);
        let is_periodic = len.is_multiple_of(PERIOD) && computed >= PERIOD / 2 && len < self.prompt_len;
        if self.shared_with_reply.is_some() {
            return is_periodic;
        }
        let ends_document = len + QUESTION_TOKENS == self.prompt_len && computed >= DOCUMENT_TOKENS;
        is_periodic || ends_document || self.is_reused(len) || self.resume_points.contains(&len)
    }

    /// Whether this very request has shown that prompts depart at this length.
    pub fn is_reused(&self, len: usize) -> bool {
        len == self.resumed || self.fork_point == Some(len)
    }

    /// Whether the sequence, by passing a snapshot at this length, shows that it is no longer needed.
    pub fn outgrows(&self, len: usize) -> bool {
        self.shared_with_reply.is_none_or(|shared| len > shared)
    }
}
