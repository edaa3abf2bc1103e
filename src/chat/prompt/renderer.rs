//! Renders a request as tokens. Replies of ours that came back unchanged are spliced in as they were sampled.

use std::sync::Arc;

use serde_json::Value;

use super::canaries::Canaries;
use super::encoder::Encoder;
use super::placeholders::{Placeholder, Placeholders};
use crate::chat::history::{Conversation, ThinkingSettings};
use crate::chat::ledger::Ledger;
use crate::chat::template::Template;
use crate::chat::template::escape::{split_placeholders, unescape};
use crate::images::{ImagePlanner, PlannedImage};
use crate::{Error, Prompt, Result, ThinkingMode};

/// Where a rendering stops.
#[derive(Clone, Copy, PartialEq)]
pub enum PromptEnd {
    AsRequested,
    /// Just before the last message's text, or before its tag in a conversation that has changes.
    BeforeLastText,
}

/// Renders for one model.
pub struct Renderer {
    pub template: Template,
    pub encoder: Encoder,
    pub ledger: Ledger,
    /// `None` if the model reads text only.
    pub images: Option<ImagePlanner>,
    pub mode: ThinkingMode,
    pub replay: bool,
    pub restore_reasoning: bool,
    pub append_changes: bool,
}

impl Renderer {
    pub fn render(&self, conversation: &Conversation, end: PromptEnd) -> Result<Prompt> {
        let images = conversation.request.messages.iter().flat_map(|message| &message.images);
        let planner = ImagePlanner::for_images(self.images.as_ref(), images.map(|placed| &placed.image))?;
        let (text, placeholders) = self.render_text(conversation, end)?;
        let unknown = vec![0; conversation.hashes.len()];
        let mut prompt = Prompt { offsets: unknown.clone(), leads: unknown, ..Prompt::default() };
        let (first, rest) = split_placeholders(&text);
        let mut pending = first.to_owned();
        let mut offsets = Vec::new();
        for (number, after) in rest {
            match placeholders.get(number) {
                Some(Placeholder::Offset(message)) => offsets.push((pending.len(), *message)),
                Some(Placeholder::Paste(text)) => pending += text,
                Some(Placeholder::Image(image)) => {
                    let planner = planner.expect("a request with an image has a planner");
                    let image = planner.plan(image, &conversation.root);
                    let mut markup = planner.vision.markup(&image.plan).into_iter();
                    pending.extend(markup.next());
                    for (frame, after_frame) in markup.enumerate() {
                        self.flush(&pending, &mut offsets, conversation, &mut prompt)?;
                        self.push_frame(planner, &image, frame, &mut prompt);
                        pending = after_frame;
                    }
                }
                Some(Placeholder::Replay(sampled)) => {
                    pending.truncate(self.last_tag(&pending).unwrap_or(pending.len()));
                    self.flush(&(pending + &sampled.opening), &mut offsets, conversation, &mut prompt)?;
                    prompt.tokens.extend(&sampled.tokens);
                    prompt.text += &self.encoder.decode(&sampled.tokens);
                    pending = sampled.closing.clone();
                }
                Some(Placeholder::End) | None => break,
            }
            pending += after;
        }
        if adds_generation_prompt(conversation, end) {
            self.switch_opening(conversation, &mut pending);
        }
        self.flush(&pending, &mut offsets, conversation, &mut prompt)?;
        prompt.opening = pending.split_off(self.last_tag(&pending).unwrap_or(0));
        if end == PromptEnd::BeforeLastText && conversation.expects_changes() {
            self.drop_user_tag(&mut prompt);
        }
        Ok(prompt)
    }

    fn push_frame(
        &self,
        planner: &ImagePlanner,
        image: &Arc<PlannedImage>,
        frame: usize,
        prompt: &mut Prompt,
    ) {
        let placeholders = vec![planner.vision.placeholder; image.plan.grid.area()];
        prompt.images.push(planner, prompt.tokens.len(), image, frame);
        prompt.text += &self.encoder.decode(&placeholders);
        prompt.tokens.extend(placeholders);
    }

    /// Ends a prompt where a note could come in place of the user's message. Recurrent state cannot be rewound to there.
    fn drop_user_tag(&self, prompt: &mut Prompt) {
        let mut bytes = 0;
        let is_in_tag = |&&token: &&u32| {
            let is_in_tag = bytes < self.template.user_tag_bytes;
            bytes += self.encoder.tokenizer.token_bytes()[token as usize].len();
            is_in_tag
        };
        let count = prompt.tokens.iter().rev().take_while(is_in_tag).count();
        let tag = self.encoder.decode(&prompt.tokens.split_off(prompt.tokens.len() - count));
        prompt.text.truncate(prompt.text.strip_suffix(&tag).unwrap_or(&prompt.text).len());
    }

    /// Rewrites the generation prompt if a change has switched thinking, as the template was not told of that.
    fn switch_opening(&self, conversation: &Conversation, text: &mut String) {
        let switch = ThinkingSettings::of(&conversation.request).switch(&self.template);
        if switch != self.head_thinking(conversation).enable_thinking
            && let Some(start) = self.last_tag(text)
            && let Some(opening) = self.template.opening(switch)
        {
            text.replace_range(start.., &opening);
        }
    }

    /// Where the last assistant tag starts.
    pub fn last_tag(&self, text: &str) -> Option<usize> {
        text.rfind(self.template.assistant_tag.as_ref()?)
    }

    /// Appends escaped text to the prompt. `offsets` are the places in it where messages start.
    fn flush(
        &self,
        text: &str,
        offsets: &mut Vec<(usize, usize)>,
        conversation: &Conversation,
        prompt: &mut Prompt,
    ) -> Result<()> {
        prompt.text += &unescape(text);
        let mut offsets = offsets.drain(..).peekable();
        self.encoder.encode(text, &conversation.root, &mut prompt.tokens, &mut |run, tokens_before| {
            let mut from = run.start;
            let mut lead = 0;
            while let Some((at, message)) = offsets.next_if(|&(at, _)| at <= run.end) {
                // A template may put the text where it completes a marker.
                let at = at.max(from);
                lead += unescape(&text[from..at]).len();
                from = at;
                prompt.offsets[message] = tokens_before;
                prompt.leads[message] = lead;
            }
        })
    }

    /// The template's output, and what its placeholders stand for.
    fn render_text(&self, conversation: &Conversation, end: PromptEnd) -> Result<(String, Placeholders)> {
        let add_generation_prompt = adds_generation_prompt(conversation, end);
        let mut placeholders = Placeholders::default();
        let (mut messages, origins) = self.template_messages(conversation, end, &mut placeholders);
        if self.template.is_built_in {
            return Ok((self.run_template(conversation, messages, add_generation_prompt)?, placeholders));
        }
        // A template that is not built in may look at how a text starts, and then the offsets must give way.
        let marked = self.run_template(conversation, messages.clone(), add_generation_prompt);
        for message in &mut messages {
            let content = placeholders.without_offsets(message["content"].as_str().unwrap_or_default());
            message["content"] = content.into();
        }
        let plain = self.run_template(conversation, messages.clone(), add_generation_prompt)?;
        self.check_all_is_shown(conversation, messages, &origins, add_generation_prompt)?;
        let marked = marked.ok().filter(|marked| placeholders.without_offsets(marked) == plain);
        Ok((marked.unwrap_or(plain), placeholders))
    }

    fn check_all_is_shown(
        &self,
        conversation: &Conversation,
        mut messages: Vec<Value>,
        origins: &[usize],
        add_generation_prompt: bool,
    ) -> Result<()> {
        let request = &conversation.request;
        let mut canaries = Canaries::new();
        for (message, &origin) in messages.iter_mut().zip(origins).rev() {
            canaries.mark_message(message, origin, self.template.format.thinks);
        }
        let mut context = self.context(conversation, messages, add_generation_prompt);
        // A model that may call no tool loses nothing by not seeing the tools.
        if let Some(tools) = context[self.template.tools_variable].as_array_mut()
            && !request.tool_choice.forbids_calls()
        {
            for (index, tool) in tools.iter_mut().enumerate() {
                canaries.mark_tool(tool, index);
            }
        }
        // A template that compares texts may refuse those with canaries, which proves nothing.
        let Ok(rendering) = self.template.render(context, conversation.date) else { return Ok(()) };
        canaries.check(&rendering)
    }

    pub fn run_template(
        &self,
        conversation: &Conversation,
        messages: Vec<Value>,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let context = self.context(conversation, messages, add_generation_prompt);
        self.template.render(context, conversation.date).map_err(|error| {
            Error::invalid("messages", format_args!("cannot be rendered by the chat template: {error}"))
        })
    }
}

fn adds_generation_prompt(conversation: &Conversation, end: PromptEnd) -> bool {
    end == PromptEnd::AsRequested
        && conversation.continues.is_none()
        && !conversation.request.omit_generation_prompt
}
