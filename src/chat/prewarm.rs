//! What the next turn will start with, if it shows this one otherwise, so that it can be computed before it is asked for.

use super::api::Prompt;
use super::history::Conversation;
use super::ledger::Ledger;
use super::prompt::PromptEnd;
use super::turn::Turn;
use crate::cache::Hash;
use crate::{Message, Role, ThinkingMode};

impl Turn {
    /// Whether the next user message will change how this turn, with this reply, is shown.
    pub fn needs_prewarm(&self, reply: &Message) -> bool {
        let clears_reasoning =
            self.conversation.mode == ThinkingMode::Interleaved && self.chat.renderer.template.format.thinks;
        let will_clear = clears_reasoning || self.conversation.next_message_hides_text();
        let last =
            if self.request().omit_generation_prompt { self.request().messages.last() } else { Some(reply) };
        // A reply that never got past its reasoning is asked for again, and not continued.
        let is_answered = last.is_some_and(|last| {
            last.role == Role::Assistant && (!last.content.is_empty() || !last.tool_calls.is_empty())
        });
        self.chat.prewarm && will_clear && is_answered && self.conversation.continues.is_none()
    }

    /// The turn so far as the next one will show it: up to the user's next words, or the results of the reply's calls.
    /// With the prompt come the points in its history that only this conversation has.
    pub fn render_prewarm(&self, reply: Message) -> Option<(Prompt, Vec<Hash>)> {
        let renderer = &self.chat.renderer;
        let mut next = self.conversation.clone();
        let mut lineage = Vec::from_iter(next.hashes.last().map(|hashes| hashes.history));
        lineage.extend(own_replies(&next, &renderer.ledger));
        // With no generation prompt, what the model wrote is no message of its own.
        if !self.request().omit_generation_prompt {
            lineage.push(next.hashes_with(&reply).history);
            next.push(reply);
        }
        let Some(call) = next.request.messages.last()?.tool_calls.first() else {
            next.push(Message::user(""));
            return Some((renderer.render(&next, PromptEnd::BeforeLastText).ok()?, lineage));
        };
        let result = next.hashes.len();
        next.push(Message::tool_result(call.id.clone(), "?"));
        next.push(Message::user(""));
        let mut prompt = renderer.render(&next, PromptEnd::BeforeLastText).ok()?;
        // The offset is that of the last marker before the result, as the text after it may be tokenised otherwise.
        prompt.tokens.truncate(prompt.offsets[result]);
        (!prompt.tokens.is_empty()).then_some((prompt, lineage))
    }

    /// The points in a history that this request goes on from: its last reply, and for a retry its last message.
    pub fn follows(&self) -> Vec<Hash> {
        let last_reply = self.request().messages.iter().rposition(|message| message.role == Role::Assistant);
        let hashes = &self.conversation.hashes;
        let points = last_reply.map(|index| &hashes[index]).into_iter().chain(hashes.last());
        points.map(|hashes| hashes.history).collect()
    }

    /// Whether the history has a reply of ours, and so is a conversation and not a single request.
    pub fn continues_conversation(&self) -> bool {
        own_replies(&self.conversation, &self.chat.renderer.ledger).next().is_some()
    }
}

/// The history hashes of the replies that we wrote, the latest first. A client may put others in every conversation.
fn own_replies(conversation: &Conversation, ledger: &Ledger) -> impl Iterator<Item = Hash> {
    let messages = conversation.request.messages.iter().zip(&conversation.hashes).rev();
    let replies = messages.filter(|(message, _)| message.role == Role::Assistant);
    replies.map(|(_, hashes)| hashes.history).filter(|history| ledger.is_ours(history))
}
