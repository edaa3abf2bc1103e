//! Reads a recorded session: a request body, a list of messages, or one message a line.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use serde_json::value::RawValue;

use super::Session;
use crate::server::protocols::openai::message;
use crate::server::recording::FORMAT_VERSION;
use crate::server::request::field::JsonField;
use crate::server::request::tools;

pub fn read(path: &Path) -> Result<Session> {
    let text = std::fs::read_to_string(path).context("cannot be read as UTF-8 text");
    text.and_then(|text| parse(text.trim_start_matches('\u{feff}')))
        .with_context(|| path.display().to_string())
}

fn parse(text: &str) -> Result<Session> {
    // The line on which this part of the text starts.
    let line = |part: &str| 1 + text[..part.as_ptr().addr() - text.as_ptr().addr()].matches('\n').count();
    let at = |raw: &RawValue| format!("line {}", line(raw.get()));
    let mut session = Session { messages: Vec::new(), tools: Vec::new() };
    let mut items = Vec::new();
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    loop {
        let rest = text[values.byte_offset()..].trim_start();
        let Some(raw) = values.next() else { break };
        let raw: &RawValue = raw.map_err(|error| {
            // A line that is cut short is noticed only on the next.
            anyhow!("the JSON that starts on line {} is not valid: {error}", line(rest))
        })?;
        let keys: HashMap<String, &RawValue> = serde_json::from_str(raw.get()).unwrap_or_default();
        if let Some(tools) = keys.get("tools") {
            let version = keys.get("version").and_then(|version| version.get().parse().ok());
            ensure!(version <= Some(FORMAT_VERSION), "a later ruminate recorded this; upgrade to play it");
            let tools: Value = serde_json::from_str(tools.get())?;
            session.tools = tools::list(&JsonField::new(&tools, "tools")).with_context(|| at(raw))?;
        }
        match keys.get("messages").copied().or(raw.get().starts_with('[').then_some(raw)) {
            Some(_) if !items.is_empty() => {
                bail!("{}: a second conversation starts; keep one in each file", at(raw))
            }
            Some(list) => {
                items = serde_json::from_str(list.get())
                    .map_err(|_| anyhow!("{}: `messages` must be a list", at(list)))?
            }
            None if keys.contains_key("tools") && !keys.contains_key("role") => {}
            None => items.push(raw),
        }
    }
    for raw in items {
        let parsed = serde_json::from_str(raw.get())
            .map_err(anyhow::Error::from)
            .and_then(|value| Ok(message::message(&JsonField::new(&value, "message"))?));
        session.messages.extend(parsed.with_context(|| at(raw))?);
    }
    ensure!(!session.turns().is_empty(), "there is no assistant message to play");
    for message in &mut session.messages {
        crate::chat::lift_inline_reasoning(message);
    }
    Ok(session)
}
