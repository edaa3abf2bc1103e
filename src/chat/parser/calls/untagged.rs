//! JSON calls that lack their tags, as SmolLM3 often writes them.
//!
//! They count only if they are all of the answer, and each is just a declared tool's name and its arguments.
//! Any other JSON is released at the first character that rules out a call, so that it still streams.

use serde_json::{Map, Value};

use super::emitter::CallEmitter;
use super::json_repair::JsonRepair;
use crate::chat::parser::syntax::{Lexeme, Tag};

#[derive(Default)]
pub struct UntaggedCalls {
    pub held: Vec<Lexeme>,
    repair: JsonRepair,
    depth: usize,
    /// The object that is being written, as strict JSON.
    text: String,
    /// The object's tool name and the offset of its arguments, once they have started.
    head: Option<(String, usize)>,
    /// The name and the arguments of each whole call.
    whole: Vec<(String, String)>,
}

impl UntaggedCalls {
    /// Holds the lexeme, unless it shows that what is held was text. `may_call` says which tools count.
    pub fn hold(&mut self, lexeme: Lexeme, calls: &CallEmitter, may_call: impl Fn(&str) -> bool) -> bool {
        let is_held = match lexeme {
            // Space is left out, except where it separates two numbers or words.
            _ if lexeme.is_space() && !self.repair.is_in_string() && !self.may_be_in_word() => true,
            Lexeme::Tag(Tag::Close) => self.depth == 0,
            Lexeme::Char(ch) if self.depth > 0 || ch == '{' => self.read(ch, calls, may_call).is_some(),
            _ => false,
        };
        self.held.extend(is_held.then_some(lexeme));
        is_held
    }

    fn may_be_in_word(&self) -> bool {
        self.head.is_some() && matches!(self.held.last(), Some(Lexeme::Char(last)) if last.is_alphanumeric())
    }

    fn read(&mut self, ch: char, calls: &CallEmitter, may_call: impl Fn(&str) -> bool) -> Option<()> {
        let is_structure = !self.repair.is_in_string();
        self.text += &self.repair.push(ch);
        match ch {
            '{' if is_structure => self.depth += 1,
            '}' if is_structure => self.depth -= 1,
            _ => {}
        }
        let Some((name, start)) = &self.head else {
            let names = calls.tools.iter().map(|tool| tool.name()).filter(|name| may_call(name));
            let mut heads =
                names.map(|name| (name, format!(r#"{{"name":{},"arguments":{{"#, Value::from(name))));
            let (name, head) = heads.find(|(_, head)| head.starts_with(&self.text))?;
            self.head = (head == self.text).then(|| (name.to_owned(), head.len() - 1));
            return Some(());
        };
        if self.depth == 0 {
            let arguments = &self.text[*start..self.text.len() - 1];
            serde_json::from_str::<Map<String, Value>>(arguments).ok()?;
            let validator = calls.validators.tools.get(name);
            if validator.is_some_and(|validator| validator.violation(arguments).is_some()) {
                return None;
            }
            self.whole.push((name.clone(), arguments.to_owned()));
            self.text.clear();
            self.head = None;
        }
        Some(())
    }

    /// Emits the held calls at the end of the turn. Returns whether what is held was whole calls.
    pub fn confirm(&self, calls: &mut CallEmitter) -> bool {
        if self.depth > 0 {
            return false;
        }
        for (name, arguments) in &self.whole {
            calls.set_name(name);
            calls.start();
            calls.write_json(&arguments[1..arguments.len() - 1]);
            calls.end();
        }
        true
    }
}
