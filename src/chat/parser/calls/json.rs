//! Qwen3's calls: a JSON object with a name and arguments.
//!
//! Arguments that follow the name stream as they are written. In any other form the call comes whole.

use serde_json::{Map, Value};

use super::emitter::{BlockStatus, CallEmitter};
use super::json_repair::{JsonRepair, repaired};
use crate::chat::parser::syntax::{CallSyntax, Lexeme, Tag};

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

#[derive(Clone, Copy, Default, PartialEq)]
enum JsonState {
    /// Before the first inner object.
    #[default]
    Head,
    /// In a call that cannot stream, and so goes out whole at its end.
    Whole,
    /// In arguments that stream.
    Arguments,
    /// After arguments that streamed.
    Tail,
}

#[derive(Default)]
pub struct JsonReader {
    state: JsonState,
    /// The current state's text, as strict JSON.
    text: String,
    /// The arguments that streamed, once they are closed.
    arguments: String,
    depth: usize,
    repair: JsonRepair,
}

impl JsonReader {
    pub fn read(&mut self, lexeme: Lexeme, calls: &mut CallEmitter) -> BlockStatus {
        match lexeme {
            Lexeme::Char(ch) => self.read_char(ch, calls),
            Lexeme::Tag(tag) if self.repair.is_in_string() => {
                for ch in CallSyntax::Json.spelling(tag).chars() {
                    self.read_char(ch, calls);
                }
                BlockStatus::More
            }
            Lexeme::Tag(Tag::Open) if self.state == JsonState::Head && self.text.is_empty() => {
                BlockStatus::More
            }
            Lexeme::Tag(Tag::Open) if self.end(calls) => BlockStatus::Reopened,
            Lexeme::Tag(Tag::Close) if self.end(calls) => BlockStatus::Closed,
            Lexeme::Tag(_) => BlockStatus::Broken,
        }
    }

    /// Reads the end of the model's turn inside the block. Returns whether the block has one reading.
    pub fn read_turn_end(&mut self, calls: &mut CallEmitter) -> bool {
        self.end(calls)
    }

    fn read_char(&mut self, ch: char, calls: &mut CallEmitter) -> BlockStatus {
        if self.depth == 0 {
            let is_first = self.state == JsonState::Head && self.text.is_empty();
            match ch {
                '{' if is_first => {}
                // This brace is one too many.
                '}' if !is_first => return BlockStatus::More,
                _ if ch.is_whitespace() => return BlockStatus::More,
                _ => return BlockStatus::Broken,
            }
        }
        let is_brace = matches!(ch, '{' | '}') && !self.repair.is_in_string();
        let text = self.repair.push(ch);
        if is_brace {
            self.write(&text[..text.len() - 1], calls);
            self.read_brace(ch, calls);
        } else {
            self.write(&text, calls);
        }
        BlockStatus::More
    }

    fn read_brace(&mut self, brace: char, calls: &mut CallEmitter) {
        self.depth = if brace == '{' { self.depth + 1 } else { self.depth - 1 };
        match (self.state, brace, self.depth) {
            (JsonState::Head, '{', 2) => self.read_inner_object(calls),
            (JsonState::Arguments, '}', 1) => {
                self.arguments = std::mem::take(&mut self.text) + "}";
                self.state = JsonState::Tail;
            }
            _ => self.write(brace.encode_utf8(&mut [0; 4]), calls),
        }
    }

    fn read_inner_object(&mut self, calls: &mut CallEmitter) {
        let head = parse_object(&format!("{}{{}}}}", self.text)).unwrap_or_default();
        let is_arguments = head.keys().next_back().is_some_and(|key| ARGUMENT_KEYS.contains(&key.as_str()));
        self.state = JsonState::Whole;
        if let Some(name) = name(&head, calls).filter(|_| is_arguments)
            && calls.set_name(name).is_some()
        {
            calls.start();
            self.state = JsonState::Arguments;
            self.text.clear();
        }
        self.text.push('{');
    }

    fn write(&mut self, text: &str, calls: &mut CallEmitter) {
        self.text.push_str(text);
        if self.state == JsonState::Arguments {
            calls.write_json(text);
        }
    }

    /// Ends the call, if it is sound.
    fn end(&mut self, calls: &mut CallEmitter) -> bool {
        let lacks_brace = self.depth == 1;
        if lacks_brace {
            self.text += &self.repair.take_word();
            self.text.push('}');
        }
        let is_sound = match self.state {
            JsonState::Head | JsonState::Whole => self.write_whole(lacks_brace, calls).is_some(),
            JsonState::Arguments => false,
            JsonState::Tail => self.check_streamed(lacks_brace, calls).is_some(),
        };
        is_sound && calls.end().is_some()
    }

    fn write_whole(&self, lacks_brace: bool, calls: &mut CallEmitter) -> Option<()> {
        let call = parse_object(&self.text)?;
        let arguments = match ARGUMENT_KEYS.iter().find_map(|key| call.get(*key)) {
            // Other keys beside the name may be the arguments, or may not.
            None if call.len() > 1 => return None,
            None | Some(Value::Null) => Map::new(),
            Some(Value::String(encoded)) => parse_object(&repaired(encoded.trim())?)?,
            Some(other) => other.as_object()?.clone(),
        };
        calls.set_name(name(&call, calls)?)?;
        if lacks_brace && !has_one_reading(&arguments, calls) {
            return None;
        }
        let json = Value::from(arguments).to_string();
        calls.start();
        calls.write_json(&json[1..json.len() - 1]);
        Some(())
    }

    fn check_streamed(&self, lacks_brace: bool, calls: &mut CallEmitter) -> Option<()> {
        let arguments = parse_object(&self.arguments)?;
        let is_sure = !lacks_brace || has_one_reading(&arguments, calls);
        // An argument out here means that a brace came too early.
        let tail = parse_object(&format!(r#"{{"":0{}"#, self.text))?;
        let is_misplaced = |key: &String| calls.expects(key) || key == "name" || key == "arguments";
        (is_sure && !tail.keys().any(is_misplaced)).then_some(())
    }
}

fn parse_object(text: &str) -> Option<Map<String, Value>> {
    serde_json::from_str(text).ok()
}

fn name<'a>(call: &'a Map<String, Value>, calls: &CallEmitter) -> Option<&'a str> {
    call.get("name")?.as_str().filter(|name| calls.is_name(name))
}

/// Whether a missing brace must be the last one. If it were an inner one, an argument would have landed
/// in the object before it.
fn has_one_reading(arguments: &Map<String, Value>, calls: &mut CallEmitter) -> bool {
    for key in arguments.keys() {
        calls.note_key(key);
    }
    let last = arguments.values().next_back().and_then(Value::as_object);
    let has_misplaced_key = last.is_some_and(|last| last.keys().any(|key| calls.expects(key)));
    calls.could_end() && !has_misplaced_key
}
