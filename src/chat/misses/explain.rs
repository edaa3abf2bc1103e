//! Names the cause of a cache miss, and what to do about it.

use super::trace::{Difference, TraceDiff};
use crate::chat::history::Conversation;
use crate::{CacheMiss, MissCause, Prompt};

const EVICTED: &str = "The cache no longer held this conversation from here on; raise `--cache-tokens`, or \
    add `--cache-dir`.";
const NO_SNAPSHOT: &str = "The cache held this conversation, but no snapshot of the model's recurrent state \
    to resume from; raise `--cache-snapshots`, or add `--cache-dir`.";
const TOOLS_CHANGED: &str = "The tool definitions differ from the last request's, and they start the prompt; \
    send the same tools in the same order, or use `--append-changes`.";
const EFFORT_CHANGED: &str = "The effort or the thinking switch differs from the last request's, and this chat format \
    states it first; keep it the same, or change it by a `configuration_update` or a system message's `output_config`.";
const HIDDEN: &str = "This message was to be cleared at the next user message, so all after it moved; leave out \
    `clear_at` to keep it.";
const TEXT_CHANGED: &str =
    "This message differs from the one sent before; append to a history rather than editing it.";
const REASONING_CHANGED: &str =
    "This message's reasoning differs from what the model saw before; send it back unchanged.";
const REASONING_BACK: &str =
    "This message now shows reasoning that the last request left out; keep to one thinking mode.";
const REASONING_CLEARED: &str = "Interleaved mode cleared this message's reasoning before its cleared form \
    was pre-warmed; `clear_thinking: false` avoids that.";
const REASONING_DROPPED: &str = "This assistant message came back without its reasoning, so the model no \
    longer sees it; send `reasoning_content` back, or use `--restore-reasoning`, which works where just one \
    reply fits the history.";

/// The cause of the miss, if `cached` tokens are fewer than this conversation had reason to expect.
///
/// `matched` tokens had KV. They are more than `cached` only for a model with recurrent state.
pub fn explain(
    conversation: &Conversation,
    prompt: &Prompt,
    diff: Option<&TraceDiff>,
    cached: usize,
    matched: usize,
) -> Option<CacheMiss> {
    let messages = &conversation.request.messages;
    let miss = |index: usize, cause, detail: &str| {
        Some(CacheMiss {
            message_index: messages[index].origin.unwrap_or(index),
            cause,
            detail: detail.to_owned(),
        })
    };
    // Whether anything before the first message from `index` on with a known place had to be computed.
    let recomputed_before = |index: usize| {
        let offset =
            prompt.offsets.get(index..).and_then(|offsets| offsets.iter().find(|&&offset| offset > 0));
        // The last token before an offset is the marker that opens that message, and so is part of it.
        let start = offset.map(|offset| offset - 1);
        cached < start.unwrap_or(if index < messages.len() { prompt.tokens.len() - 1 } else { 0 })
    };
    let dropped = |index| miss(index, MissCause::ReasoningDropped, REASONING_DROPPED);
    let by_ledger =
        || conversation.dropped.iter().copied().find(|&index| recomputed_before(index + 1)).and_then(dropped);
    let Some(diff) = diff else { return by_ledger() };
    // The last token of a prompt is always computed, for its logits.
    let known = diff.known_tokens.min(prompt.tokens.len() - 1);
    let resumed_in = prompt.offsets.iter().rposition(|&offset| (1..=cached).contains(&offset)).unwrap_or(0);
    if matched < known {
        return miss(resumed_in, MissCause::Evicted, EVICTED);
    }
    // Another head is not the first difference if it renders alike, or if the cache had it from another request.
    let preamble = prompt.offsets.iter().copied().find(|&offset| offset > 0).unwrap_or(usize::MAX);
    let start_of = |(index, _)| prompt.offsets[..=index].iter().copied().max().unwrap_or(0);
    let is_cached_past_head =
        matched > known && diff.change.is_some_and(|change| matched >= start_of(change));
    let head_change = diff.head_change.filter(|_| known < preamble && !is_cached_past_head);
    let change = head_change.map(|change| (0, change)).or(diff.change);
    // No snapshot is to be expected inside a message that has changed.
    if cached < change.map_or(known, start_of).min(known) {
        return miss(resumed_in, MissCause::NoSnapshot, NO_SNAPSHOT);
    }
    // A change in the last message wastes nothing: that message is new.
    let first_new = diff.known_messages.min(messages.len() - 1);
    let is_costly = |&(index, change): &(usize, Difference)| match change {
        Difference::Effort | Difference::Tools => recomputed_before(first_new),
        _ => index < first_new && recomputed_before(first_new),
    };
    let Some((index, change)) = change.filter(is_costly) else { return by_ledger() };
    match change {
        Difference::Effort => miss(index, MissCause::EffortChanged, EFFORT_CHANGED),
        Difference::Hidden => miss(index, MissCause::MessageChanged, HIDDEN),
        Difference::Tools => miss(index, MissCause::ToolsChanged, TOOLS_CHANGED),
        Difference::Text => miss(index, MissCause::MessageChanged, TEXT_CHANGED),
        Difference::Reasoning => miss(index, MissCause::MessageChanged, REASONING_CHANGED),
        Difference::ReasoningBack => miss(index, MissCause::MessageChanged, REASONING_BACK),
        Difference::ReasoningGone if index >= conversation.kept_from() => dropped(index),
        Difference::ReasoningGone => miss(index, MissCause::ReasoningCleared, REASONING_CLEARED),
    }
}
