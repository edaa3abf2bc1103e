//! Where a later request is likely to depart from a prompt. A model with recurrent state takes snapshots there.

use super::renderer::Renderer;
use crate::chat::history::Conversation;
use crate::{Prompt, Role, ThinkingMode};

/// No format puts more tokens than these before a message's text.
const TAG_TOKENS: usize = 16;
/// A long preamble is cut into this many parts at most, of this many tokens at least.
const PREAMBLE_PARTS: usize = 5;
const PART_TOKENS: usize = 1024;

/// The resume points, as counts of the prompt's tokens.
pub fn resume_points(renderer: &Renderer, conversation: &Conversation, prompt: &Prompt) -> Vec<usize> {
    let messages = &conversation.request.messages;
    let text_start = |index: usize| {
        let offset = prompt.offsets[index];
        offset + renderer.encoder.tokens_within(&prompt.tokens[offset..], prompt.leads[index])
    };
    // Another conversation with this system prompt and these tools resumes here.
    let preamble_end = messages.iter().position(|message| message.role == Role::User).map(text_start);
    // A sub-agent with only some of them resumes at one of these.
    let preamble = preamble_end.unwrap_or(0);
    let part = preamble.div_ceil(PREAMBLE_PARTS).max(PART_TOKENS);
    let within_preamble = (part..preamble).step_by(part);
    // An edit of the last question resumes here.
    let last_question = messages.iter().rposition(|message| message.role == Role::User).map(text_start);
    // The next turn resumes here, as it shows this one without its reasoning.
    let turn_start = last_question
        .filter(|&start| start > 0 && conversation.mode == ThinkingMode::Interleaved)
        .and_then(|start| Some(start + through_assistant_tag(renderer, &prompt.tokens[start..])?));
    // The next request resumes here, as it no longer shows this message or its tag.
    let temporary =
        (conversation.temporary_from()..messages.len()).find(|&index| messages[index].is_temporary);
    let before_temporary = temporary.map(|index| text_start(index).saturating_sub(TAG_TOKENS));
    [preamble_end, last_question, turn_start, before_temporary]
        .into_iter()
        .flatten()
        .chain(within_preamble)
        .collect()
}

/// How many of the tokens come before the first reply in them.
fn through_assistant_tag(renderer: &Renderer, tokens: &[u32]) -> Option<usize> {
    let tag = renderer.template.assistant_tag.as_ref()?;
    let end = renderer.encoder.decode(tokens).find(tag)? + tag.len();
    Some(renderer.encoder.tokens_within(tokens, end))
}
