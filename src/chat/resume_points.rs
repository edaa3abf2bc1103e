//! Where in a prompt a later request is likely to depart from it. A model with recurrent state takes snapshots there.

use super::conversation::Conversation;
use super::renderer::{Prompt, Renderer};
use crate::{Role, ThinkingMode};

/// As counts of the prompt's tokens.
pub fn resume_points(renderer: &Renderer, conversation: &Conversation, prompt: &Prompt) -> Vec<usize> {
    let messages = &conversation.request.messages;
    let text_start = |index: usize| {
        let offset = prompt.offsets[index];
        offset + renderer.encoder.tokens_within(&prompt.tokens[offset..], prompt.leads[index])
    };
    // For another conversation with this system prompt and these tools.
    let preamble_end = messages.iter().position(|message| message.role == Role::User).map(text_start);
    // For an edit.
    let last_question = messages.iter().rposition(|message| message.role == Role::User).map(text_start);
    // For the next turn, which shows this one without its reasoning.
    let turn_start = last_question
        .filter(|&start| start > 0 && conversation.mode == ThinkingMode::Interleaved)
        .and_then(|start| Some(start + through_assistant_tag(renderer, &prompt.tokens[start..])?));
    [preamble_end, last_question, turn_start].into_iter().flatten().collect()
}

/// How many of the tokens come before the first reply in them.
fn through_assistant_tag(renderer: &Renderer, tokens: &[u32]) -> Option<usize> {
    let tag = renderer.template.assistant_tag.as_ref()?;
    let end = renderer.encoder.decode(tokens).find(tag)? + tag.len();
    Some(renderer.encoder.tokens_within(tokens, end))
}
