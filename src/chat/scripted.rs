//! For `ruminate bench` only: spells a recorded reply as the model would, so that it can be played back.

use serde_json::json;

use super::parser::THINK_CLOSE;
use super::template::escape::BREAK;
use super::turn::Turn;
use crate::{Message, Phase, Result};

impl Turn {
    /// The tokens that the model would have written after this prompt to give `reply`.
    pub fn script(&self, reply: &Message) -> Result<Vec<u32>> {
        let Self { chat, conversation, prompt, .. } = self;
        let renderer = &chat.renderer;
        // The break keeps the template from trimming what the model wrote.
        let reasoning =
            reply.reasoning.as_ref().map(|reasoning| renderer.encoder.escape_markers(reasoning) + BREAK);
        let messages = vec![
            json!({"role": "user", "content": "?"}),
            renderer.message_json(reply, renderer.encoder.escape_markers(&reply.content), reasoning),
        ];
        let text = renderer.run_template(conversation, messages, false)?;
        let text = &text[renderer.last_tag(&text).unwrap_or(0)..];
        let shared = text.chars().zip(prompt.opening.chars()).take_while(|(a, b)| a == b);
        let shared_bytes: usize = shared.map(|(ch, _)| ch.len_utf8()).sum();
        let written = match text.strip_prefix(&prompt.opening) {
            Some(written) => written.to_owned(),
            None if Phase::after(&prompt.opening) == Phase::Reasoning => {
                let answer = text.split_once(THINK_CLOSE).map_or(&text[shared_bytes..], |(_, answer)| answer);
                [THINK_CLOSE, answer].concat()
            }
            None => renderer.encoder.escape_markers(&reply.content),
        };
        let opening = self.reasoning_opening().concat();
        let written =
            if written.starts_with(&opening) { written } else { [&opening, THINK_CLOSE, &written].concat() };
        let mut tokens = Vec::new();
        renderer.encoder.encode(&written, &conversation.root, &mut tokens, &mut |_, _| {})?;
        Ok(tokens)
    }
}
