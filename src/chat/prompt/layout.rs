//! Decides what text each message shows, and under which role the template gets it.
//!
//! Invariant: a change or a temporary message is shown where it stands, whatever the template would do with a
//! system message there. In a tool loop it starts no new turn.

use super::change_notes::NoteWriter;
use super::encoder::Encoder;
use super::placeholders::{Placeholder, Placeholders};
use crate::chat::history::Conversation;
use crate::chat::template::Template;
use crate::{Message, Role};

pub const PARAGRAPH: &str = "\n\n";

#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    /// The message has nothing to show.
    Hidden,
    /// A message of its own, under this role. One that the template would drop is shown as the user's.
    Own(Role),
    /// A paragraph at the end of the message before it.
    Joined,
}

/// Each message's placement, and its escaped text.
pub fn lay_out(
    template: &Template,
    encoder: &Encoder,
    conversation: &Conversation,
    placeholders: &mut Placeholders,
) -> Vec<(Placement, String)> {
    let temporary_from = conversation.temporary_from();
    let mut notes = NoteWriter::new(template, encoder, conversation);
    let mut placer = Placer { template, last_role: None, is_leading: true, has_lone_note: false };
    let mut layout = Vec::new();
    let mut is_reply_due = false;
    for (index, message) in conversation.request.messages.iter().enumerate() {
        if message.role != Role::System {
            is_reply_due = message.role != Role::Assistant;
        }
        let is_hidden = message.is_temporary && index < temporary_from;
        let mut text =
            if is_hidden { String::new() } else { escaped_content(message, encoder, placeholders) };
        if let Some(change) = &message.change {
            let note = notes.write(change, is_reply_due);
            let gap = if text.is_empty() || note.is_empty() { "" } else { PARAGRAPH };
            text.extend([gap, &note]);
        }
        let placement =
            if is_note(message) && text.is_empty() { Placement::Hidden } else { placer.place(message) };
        layout.push((placement, text));
    }
    layout
}

/// An image passes through the template as a placeholder, so any template that shows text shows it too.
fn escaped_content(message: &Message, encoder: &Encoder, placeholders: &mut Placeholders) -> String {
    let mut escaped = String::new();
    for (text, image) in message.parts() {
        escaped += &encoder.escape_markers(text);
        escaped.extend(image.map(|image| placeholders.add(Placeholder::Image(image.clone()))));
    }
    escaped
}

fn is_note(message: &Message) -> bool {
    message.role == Role::System && (message.change.is_some() || message.is_temporary)
}

/// Places the messages that are shown, in order.
struct Placer<'a> {
    template: &'a Template,
    /// The role of the template's last message.
    last_role: Option<Role>,
    /// Whether all messages so far are system messages.
    is_leading: bool,
    /// Whether the template's last message is a note under the user's role. Some refuse two such messages in a row.
    has_lone_note: bool,
}

impl Placer<'_> {
    fn place(&mut self, message: &Message) -> Placement {
        let template = self.template;
        self.is_leading &= message.role == Role::System;
        let is_displaced = is_note(message) && !self.is_leading && !template.keeps_system_in_place;
        let role = match message.role {
            Role::System if self.is_leading && template.shows_first_system => Role::System,
            Role::System if is_displaced || !template.shows_later_system => Role::User,
            Role::Tool if !template.shows_results => Role::User,
            role => role,
        };
        let joins = match self.last_role {
            Some(Role::System) => role == Role::System && !template.shows_later_system,
            Some(Role::User | Role::Tool) => is_displaced || self.has_lone_note && message.role == Role::User,
            _ => false,
        };
        self.has_lone_note = is_displaced && (self.has_lone_note || !joins);
        if joins {
            return Placement::Joined;
        }
        self.last_role = Some(role);
        Placement::Own(role)
    }
}
