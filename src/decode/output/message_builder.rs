//! Folds events into a message.

use crate::{Event, Message, ToolCall};

pub struct MessageBuilder {
    pub message: Message,
    /// The calls that began and then broke, as far as they got, each with its index among all calls.
    pub broken: Vec<(usize, ToolCall)>,
    open_call: Option<ToolCall>,
}

impl MessageBuilder {
    pub fn new() -> Self {
        Self { message: Message::assistant(""), broken: Vec::new(), open_call: None }
    }

    pub fn add(&mut self, event: &Event) {
        match event {
            Event::Reasoning(text) => self.message.reasoning.get_or_insert_default().push_str(text),
            Event::Content(text) => self.message.content.push_str(text),
            Event::CallStart { id, name } => self.open_call = Some(ToolCall::new(id, name, "")),
            Event::CallArguments(text) => {
                if let Some(call) = &mut self.open_call {
                    call.arguments.push_str(text);
                }
            }
            Event::CallEnd => self.message.tool_calls.extend(self.open_call.take()),
            Event::CallBroken => {
                if let Some(call) = self.open_call.take() {
                    let index = self.message.tool_calls.len() + self.broken.len();
                    self.broken.push((index, call));
                }
            }
            Event::Logprob(_) | Event::Done(_) => {}
        }
    }

    /// The message as held by a client that keeps every streamed call, broken or not.
    pub fn as_streamed(&self) -> Message {
        let mut message = self.message.clone();
        for (index, call) in &self.broken {
            message.tool_calls.insert(*index, call.clone());
        }
        message
    }
}
