//! What a rendered prompt means for the model's thinking.

use super::encoder::Encoder;
use crate::chat::history::Conversation;
use crate::chat::parser::THINK_OPEN;
use crate::chat::template::Template;
use crate::{Message, Phase, Prompt, Thinking};

const CANNOT_TURN_OFF: &str =
    "this model's chat format cannot turn thinking off; `thinking_budget: 0` ends it at once";
const CANNOT_TURN_ON: &str = "this model's chat format does not think, or its system message turns that off";
const NO_EFFORT_LEVELS: &str =
    "this model's chat format has no levels of effort; `thinking_budget` limits the reasoning";

/// The most masked reasoning that is tokenised for one request's drafts.
const MASKED_BYTES: usize = 256 << 10;

/// The phase that the model starts in, going by the prompt itself, and the settings really in effect.
pub fn thinking_at_start(
    template: &Template,
    conversation: &Conversation,
    prompt: &Prompt,
) -> (Phase, Thinking) {
    let phase = conversation.continues.unwrap_or_else(|| Phase::after(&prompt.opening));
    let enabled = phase == Phase::Reasoning || phase == Phase::Undecided && template.format.thinks;
    let note = ignored_setting(template, conversation, enabled).map(str::to_owned);
    (phase, Thinking { enabled, mode: conversation.mode, note })
}

/// The text that opens the reasoning, where the prompt leaves that to the model. Unless it is forced, the
/// model copies a history that has no reasoning.
pub fn reasoning_opening<'a>(
    template: &'a Template,
    conversation: &Conversation,
    prompt: &Prompt,
) -> Vec<&'a str> {
    let request = &conversation.request;
    let (phase, thinking) = thinking_at_start(template, conversation, prompt);
    let gap = template.before_opening_tag.as_deref();
    // Some models that never think have the tags in their template, but none of them has a switch.
    let is_known_to_think =
        gap.is_some() || request.messages.iter().any(|message| !message.trimmed_reasoning().is_empty());
    let is_wanted = thinking.enabled && request.enable_thinking != Some(false);
    if phase == Phase::Undecided && is_wanted && is_known_to_think && !request.omit_generation_prompt {
        vec![gap.unwrap_or_default(), THINK_OPEN]
    } else {
        Vec::new()
    }
}

/// A note on the thinking setting that the request asked for and did not get.
fn ignored_setting(template: &Template, conversation: &Conversation, thinks: bool) -> Option<&'static str> {
    let request = &conversation.request;
    match request.enable_thinking {
        _ if conversation.continues.is_some() => None,
        Some(false) if thinks => Some(CANNOT_TURN_OFF),
        Some(true) if !thinks => Some(CANNOT_TURN_ON),
        _ if thinks && request.effort.is_some() && !template.has_effort_levels => Some(NO_EFFORT_LEVELS),
        _ => None,
    }
}

/// The tokens of the latest reasoning that the history has, and the mode hides from the model.
pub fn masked_reasoning(encoder: &Encoder, conversation: &Conversation) -> Vec<u32> {
    let masked = &conversation.request.messages[..conversation.kept_from()];
    let mut bytes = 0;
    let latest = masked.iter().rev().map(Message::trimmed_reasoning).take_while(|text| {
        bytes += text.len();
        bytes <= MASKED_BYTES
    });
    let mut tokens = Vec::new();
    for text in latest.collect::<Vec<_>>().into_iter().rev() {
        // These tokens only serve drafts, so a text that cannot be tokenised does not fail the request.
        _ = encoder.encode(&encoder.escape_markers(text), &conversation.root, &mut tokens, &mut |_, _| {});
    }
    tokens
}
