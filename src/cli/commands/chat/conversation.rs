//! A chat in the terminal: its history, its replies and its commands.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use console::Style;

use super::image_paths::message_with_images;
use super::input::{Entry, Input};
use super::saved;
use super::screen::Screen;
use super::slash_commands::{self, SlashCommand};
use super::target::ChatTarget;
use crate::server::settings::defaults::mode_name;
use crate::{ChatRequest, Message, Role};

#[derive(Default)]
pub struct Conversation {
    pub request: ChatRequest,
    /// The file that holds an earlier state of this conversation, and so may be replaced.
    file: Option<PathBuf>,
    /// The last message, if it got an error and so is not in the history.
    unanswered: Option<Message>,
}

impl Conversation {
    pub fn load(&mut self, file: &Path) -> Result<()> {
        let may_replace = saved::load(file, &mut self.request)?;
        self.file = may_replace.then(|| file.to_owned());
        self.unanswered = None;
        Ok(())
    }

    pub fn set_system(&mut self, text: Option<String>) {
        let messages = &mut self.request.messages;
        let old = messages.iter().take_while(|message| message.role == Role::System).count();
        messages.splice(..old, text.map(Message::system));
    }

    /// Returns whether Ctrl-C stopped the reply. After an error, the history is as it was.
    pub fn say(&mut self, message: Message, target: &ChatTarget, screen: &Screen) -> Result<bool> {
        self.unanswered = Some(message.clone());
        self.request.messages.push(message);
        let shown = target.reply(&self.request).and_then(|deltas| screen.show(deltas));
        let (reply, was_stopped) = shown.inspect_err(|_| drop(self.request.messages.pop()))?;
        self.request.messages.push(reply);
        self.unanswered = None;
        Ok(was_stopped)
    }

    /// Reads messages and commands until the user leaves.
    pub fn converse(&mut self, mut input: Input, target: &ChatTarget, screen: &Screen) -> Result<()> {
        if input.is_interactive {
            screen.note("/help lists the commands; Ctrl-C stops a reply, and Ctrl-D leaves")?;
        }
        self.recall(screen)?;
        loop {
            let outcome = match input.next()? {
                // A Ctrl-C that comes just after a reply's end must not cost the conversation.
                Entry::Interrupted if input.is_interactive => {
                    Ok(screen.note("Ctrl-D or /quit leaves").map(|()| false)?)
                }
                Entry::Interrupted | Entry::End => return Ok(()),
                Entry::Typed(line) if let Some(command) = slash_commands::parse(&line) => match command {
                    Ok(SlashCommand::Quit) => return Ok(()),
                    Ok(command) => self.obey(command, target, screen),
                    Err(advice) => Ok(screen.note(&advice).map(|()| false)?),
                },
                Entry::Typed(text) => message_with_images(&text, target.sees_images(), screen)
                    .and_then(|message| self.say(message, target, screen)),
                Entry::Quoted(text) => self.say(Message::user(text), target, screen),
            };
            match outcome {
                Ok(true) if !input.is_interactive => return Ok(()),
                Ok(_) => {}
                Err(error) if input.is_interactive => screen.note(&format!("{error:#}"))?,
                Err(error) => return Err(error),
            }
        }
    }

    /// Returns whether Ctrl-C stopped a reply.
    fn obey(&mut self, command: SlashCommand, target: &ChatTarget, screen: &Screen) -> Result<bool> {
        match command {
            SlashCommand::Retry => return self.retry(target, screen),
            SlashCommand::Help | SlashCommand::Quit => {
                screen.write_to_side(slash_commands::HELP, Style::new())?
            }
            SlashCommand::ShowSystem => {
                let system = self.request.messages.first().filter(|first| first.role == Role::System);
                screen.note(&format!("system: {}", system.map_or("none", |system| &system.content)))?;
            }
            SlashCommand::SetSystem(text) => {
                screen.note(if text.is_some() {
                    "the system prompt is set"
                } else {
                    "the system prompt is removed"
                })?;
                self.set_system(text);
            }
            SlashCommand::Mode(mode) => {
                self.request.mode = Some(mode);
                screen.note(&format!("mode: {}", mode_name(mode)))?;
            }
            SlashCommand::Think(thinks) => {
                self.request.enable_thinking = Some(thinks);
                screen.note(if thinks { "thinking: on" } else { "thinking: off" })?;
            }
            SlashCommand::Save(file) => {
                let file = file.or(self.file.clone()).context("write /save FILE")?;
                let is_own = self
                    .file
                    .as_ref()
                    .is_some_and(|own| same_file::is_same_file(own, &file).unwrap_or(false));
                saved::save(&file, &self.request, is_own)?;
                screen
                    .note(&format!("saved in {}; `--resume` or /load goes on from there", file.display()))?;
                self.file = Some(file);
            }
            SlashCommand::Load(file) => {
                self.load(&file)?;
                self.recall(screen)?;
            }
            SlashCommand::Clear => {
                self.request.messages.retain(|message| message.role == Role::System);
                self.file = None;
                self.unanswered = None;
                screen.note("the conversation is cleared")?;
            }
        }
        Ok(false)
    }

    /// The earlier answer stays unless a new one has begun.
    fn retry(&mut self, target: &ChatTarget, screen: &Screen) -> Result<bool> {
        if let Some(message) = self.unanswered.take() {
            return self.say(message, target, screen);
        }
        let messages = &mut self.request.messages;
        let last = messages.iter().rposition(|message| message.role == Role::User);
        let last = last.context("there is no message to answer again")?;
        let earlier = messages.split_off(last);
        let outcome = self.say(earlier[0].clone(), target, screen);
        let messages = &mut self.request.messages;
        let has_answer = messages.get(last + 1).is_some_and(|reply| !reply.content.is_empty());
        if !has_answer && !matches!(outcome, Ok(false)) {
            messages.splice(last.., earlier);
        }
        self.unanswered = None;
        outcome
    }

    /// Shows where a saved conversation left off.
    fn recall(&self, screen: &Screen) -> Result<()> {
        let messages = &self.request.messages;
        let Some(last) = messages.iter().rposition(|message| message.role == Role::User) else {
            return Ok(());
        };
        let turns = messages.iter().filter(|message| message.role == Role::User).count();
        screen.note(&format!("going on after turn {turns}"))?;
        for message in &messages[last..] {
            let mark = if message.role == Role::User { "> " } else { "" };
            screen.write_to_side(&format!("{mark}{}\n", message.content), Style::new())?;
        }
        Ok(())
    }
}
