//! Sets the mode and the seed of every request in one run of a task, and counts what the replies cost.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;

use crate::cache::first_salt_of;
use crate::chat::parser::{THINK_CLOSE, THINK_OPEN};
use crate::server::{ChatWatcher, ReplyWatcher};
use crate::{ChatRequest, Reply, Role, Runtime, ThinkingMode, random_id};

/// How near a run's requests came to telling the modes apart, from least to most.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Contrast {
    #[default]
    NoRequest,
    /// No user message followed a reply.
    OneTurn,
    /// A user message followed replies, which had no reasoning.
    NoReasoning,
    /// The history had reasoning, but the chat format shows it alike in both modes.
    SamePrompts,
    DifferentPrompts,
}

/// The sums over one run's finished replies.
#[derive(Clone, Default, Serialize)]
pub struct Traffic {
    pub requests: usize,
    pub reasoning_tokens: usize,
    pub generated_tokens: usize,
    pub computed_tokens: usize,
    pub tool_calls: usize,
    pub contrast: Contrast,
    /// A digest of the replies' texts, in any order.
    #[serde(skip)]
    pub replies: u64,
}

pub struct RunWatcher {
    mode: ThinkingMode,
    seed: u64,
    /// The owner of the run's cache salts.
    owner: String,
    /// How many requests have had each number of messages.
    lengths: Mutex<HashMap<usize, u64>>,
    traffic: Arc<Mutex<Traffic>>,
}

impl RunWatcher {
    pub fn new(mode: ThinkingMode, seed: u64) -> Self {
        Self { mode, seed, owner: random_id(), lengths: Mutex::default(), traffic: Arc::default() }
    }

    /// Forgets the run's cache, which also ends its pre-warms.
    pub fn finish(&self, runtime: &Runtime) -> std::io::Result<Traffic> {
        runtime.forget_owner(&self.owner)?;
        Ok(self.traffic.lock().clone())
    }

    /// Requests at the same point of a pair's two runs get the same seed. A retry gets another, unless it names one.
    fn seed_for(&self, request: &ChatRequest) -> u64 {
        let length = request.messages.len();
        let attempt = *self.lengths.lock().entry(length).and_modify(|count| *count += 1).or_default();
        digest(&format!("{} {length} {}", self.seed, request.sampling.seed.unwrap_or(attempt)))
    }
}

impl ChatWatcher for RunWatcher {
    fn begin(&self, runtime: &Runtime, request: &mut ChatRequest) -> Option<ReplyWatcher> {
        // The client's own choice is overruled, or both runs of a pair would be in its mode.
        request.mode = Some(self.mode);
        request.sampling.seed = Some(self.seed_for(request));
        request.cache_salt =
            Some(first_salt_of(&self.owner) + request.cache_salt.as_deref().unwrap_or_default());
        if self.traffic.lock().contrast != Contrast::DifferentPrompts {
            let contrast = contrast(runtime, request);
            let mut traffic = self.traffic.lock();
            traffic.contrast = traffic.contrast.max(contrast);
        }
        let traffic = self.traffic.clone();
        Some(Box::new(move |reply| traffic.lock().add(reply)))
    }
}

impl Traffic {
    fn add(&mut self, Reply { message, usage, .. }: &Reply) {
        self.requests += 1;
        self.reasoning_tokens += usage.reasoning_tokens;
        self.generated_tokens += usage.completion_tokens;
        self.computed_tokens += usage.computed_tokens();
        self.tool_calls += message.tool_calls.len();
        self.replies =
            self.replies.wrapping_add(digest(&[message.trimmed_reasoning(), &message.content].concat()));
    }
}

fn digest(text: &str) -> u64 {
    u64::from_le_bytes(*blake3::hash(text.as_bytes()).as_bytes().first_chunk().expect("a hash has 32 bytes"))
}

fn contrast(runtime: &Runtime, request: &ChatRequest) -> Contrast {
    let last_question = request.messages.iter().rposition(|message| message.role == Role::User).unwrap_or(0);
    let finished = &request.messages[..last_question];
    if finished.iter().all(|message| message.role != Role::Assistant) {
        return Contrast::OneTurn;
    }
    // Some formats keep an empty block of reasoning in one mode only, which shows the model nothing.
    let shown = |mode| {
        let text = runtime.render(request.clone().with_mode(mode)).ok()?.text;
        Some(text.replace(THINK_OPEN, "").replace(THINK_CLOSE, "").replace(char::is_whitespace, ""))
    };
    if shown(ThinkingMode::Preserved) != shown(ThinkingMode::Interleaved) {
        Contrast::DifferentPrompts
    } else if finished.iter().all(|message| message.trimmed_reasoning().is_empty()) {
        Contrast::NoReasoning
    } else {
        Contrast::SamePrompts
    }
}
