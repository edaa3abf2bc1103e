//! Where a later request is likely to depart from a prompt. A model with recurrent state takes snapshots there.

use super::renderer::Renderer;
use crate::chat::history::Conversation;
use crate::{Prompt, Role, ThinkingMode};

/// The resume points, as counts of the prompt's tokens.
pub fn resume_points(renderer: &Renderer, conversation: &Conversation, prompt: &Prompt) -> Vec<usize> {
    let messages = &conversation.request.messages;
    let text_start = |index: usize| {
        let offset = prompt.offsets[index];
        offset + renderer.encoder.tokens_within(&prompt.tokens[offset..], prompt.leads[index])
    };
    // Another conversation with this system prompt and these tools resumes here.
    let preamble_end = messages.iter().position(|message| message.role == Role::User).map(text_start);
    // An edit of the last question resumes here.
    let last_question = messages.iter().rposition(|message| message.role == Role::User).map(text_start);
    // The next turn resumes here, as it shows this one without its reasoning.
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
