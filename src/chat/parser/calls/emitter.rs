//! Writes a call's events. Where a syntax has no types, the tool's schema supplies them.
//!
//! Invariant: the arguments' last brace goes out with `CallEnd`, so a broken call never parses.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Bound;
use std::sync::Arc;

use serde_json::Value;

use super::json_repair::{PYTHON_WORDS, repaired};
use crate::chat::schema::{JsonTypes, Resolver, Validators};
use crate::{Event, Tool};

/// The most steps for one look at a schema, which is taken between two steps of the engine.
const SCHEMA_STEPS: usize = 50_000;
/// A longer name is prose that happens to follow a marker.
pub const MAX_NAME_BYTES: usize = 256;

/// Where a block of calls stands after a lexeme.
#[derive(Clone, Copy, PartialEq)]
pub enum BlockStatus {
    More,
    /// The lexeme closed the block.
    Closed,
    /// The block lacked its closing tag, and the lexeme opens the next.
    Reopened,
    Broken,
}

/// What the schema says of a tool's keys.
#[derive(Default)]
struct ToolKeys {
    /// The keys that the schema declares, and that the call has not given yet.
    unused: BTreeSet<String>,
    /// For each branch of the schema, the keys that it requires.
    required: Vec<Vec<String>>,
    /// The keys that the call has given, each with its value as it was written between tags.
    given: BTreeMap<String, String>,
}

/// The argument that is being written between tags.
#[derive(Default)]
struct Argument {
    key: String,
    text: String,
    /// Whether the call has given this key before. Nothing of the argument then goes out.
    is_repeat: bool,
    /// Whether the value has begun to go out as a string.
    is_string: bool,
}

pub struct CallEmitter {
    pub events: Vec<Event>,
    pub tools: Arc<[Tool]>,
    /// The names of tools that were removed. A call to one is refused.
    pub removed_tools: Arc<HashSet<String>>,
    pub id_prefix: String,
    /// Whether `True`, `False` and `None` are read as such even where a string is allowed too.
    pub python_words: bool,
    pub validators: Arc<Validators>,
    /// The reasons for which calls were refused.
    pub violations: Vec<String>,
    pub started: usize,
    pub ended: usize,
    /// The current call's name, until it goes out with the first argument or the call's end.
    unsent_name: Option<String>,
    is_open: bool,
    tool: Option<usize>,
    keys: ToolKeys,
    /// The types that the current value may have.
    types: JsonTypes,
    argument: Argument,
    /// The current call's arguments, as far as they have gone out.
    json: String,
}

impl CallEmitter {
    pub fn new(tools: Arc<[Tool]>) -> Self {
        Self {
            events: Vec::new(),
            tools,
            removed_tools: Arc::default(),
            id_prefix: String::new(),
            python_words: false,
            validators: Arc::default(),
            violations: Vec::new(),
            started: 0,
            ended: 0,
            unsent_name: None,
            is_open: false,
            tool: None,
            keys: ToolKeys::default(),
            types: JsonTypes::ALL,
            argument: Argument::default(),
            json: String::new(),
        }
    }

    pub fn is_declared(&self, name: &str) -> bool {
        self.tools.iter().any(|tool| tool.name() == name)
    }

    /// A model may call a tool that was not declared: its client can tell it so.
    pub fn is_name(&self, text: &str) -> bool {
        is_word(text) || self.is_declared(text)
    }

    /// The one declared tool and key of it that `text` joins, if there is just one such pair.
    pub fn split_name_and_key<'a>(&self, text: &'a str) -> Option<(&'a str, &'a str)> {
        let mut readings = self.tools.iter().filter_map(|tool| {
            let key = text.strip_prefix(tool.name())?;
            ToolKeys::of(tool).unused.contains(key).then(|| text.split_at(tool.name().len()))
        });
        readings.next().filter(|_| readings.next().is_none())
    }

    /// `None` if the tool was removed.
    pub fn set_name(&mut self, name: &str) -> Option<()> {
        if self.removed_tools.contains(name) {
            let violation = format!("a call of `{name}` came after that tool was removed");
            if !self.violations.contains(&violation) {
                self.violations.push(violation);
            }
            return None;
        }
        self.tool = self.tools.iter().position(|tool| tool.name() == name);
        self.keys = self.tool.map(|tool| ToolKeys::of(&self.tools[tool])).unwrap_or_default();
        self.unsent_name = Some(name.to_owned());
        Some(())
    }

    /// Whether the tool declares this key, and the call has not given it yet.
    pub fn expects(&self, key: &str) -> bool {
        self.keys.unused.contains(key)
    }

    pub fn expects_key_starting(&self, start: &str) -> bool {
        let mut later = self.keys.unused.range::<str, _>((Bound::Included(start), Bound::Unbounded));
        later.next().is_some_and(|key| key.starts_with(start))
    }

    pub fn is_key(&self, key: &str) -> bool {
        let is_plain = !key.is_empty() && !key.contains(['<', '>', '`', '\n']);
        is_plain || self.expects(key)
    }

    pub fn note_key(&mut self, key: &str) {
        self.keys.unused.remove(key);
        self.keys.given.entry(key.to_owned()).or_default();
    }

    pub fn has_arguments(&self) -> bool {
        !self.keys.given.is_empty()
    }

    pub fn takes_no_arguments(&self) -> bool {
        self.tool.is_some() && self.keys.unused.is_empty() && self.keys.given.is_empty()
    }

    /// Whether the arguments so far make a whole call of a declared tool.
    pub fn could_end(&self) -> bool {
        let is_met = |required: &Vec<String>| required.iter().all(|key| self.keys.given.contains_key(key));
        self.keys.required.iter().any(is_met) && (self.has_arguments() || self.takes_no_arguments())
    }

    /// Sends the name and the opening brace, unless they have gone out.
    pub fn start(&mut self) {
        if let Some(name) = self.unsent_name.take() {
            let id = format!("call_{}{}", self.id_prefix, self.started);
            self.events.push(Event::CallStart { id, name });
            self.started += 1;
            self.is_open = true;
            self.json.clear();
            self.write_json("{");
        }
    }

    pub fn write_json(&mut self, text: &str) {
        self.json += text;
        match self.events.last_mut() {
            _ if text.is_empty() => {}
            Some(Event::CallArguments(so_far)) => so_far.push_str(text),
            _ => self.events.push(Event::CallArguments(text.to_owned())),
        }
    }

    pub fn start_value(&mut self, key: &str) {
        self.start();
        let parameters = self.tool.map_or(&Value::Null, |tool| self.tools[tool].parameters());
        self.types = Resolver::new(parameters, SCHEMA_STEPS).argument_types(key);
        let is_repeat = self.keys.given.contains_key(key);
        self.argument = Argument { key: key.to_owned(), is_repeat, ..Argument::default() };
        if is_repeat {
            return;
        }
        let separator = if self.has_arguments() { "," } else { "" };
        self.write_json(&format!("{separator}{}:", Value::from(key)));
        self.note_key(key);
    }

    pub fn value_may_be_string(&self) -> bool {
        self.types.has(JsonTypes::STRING)
    }

    pub fn write_value(&mut self, text: &str) {
        self.argument.text += text;
        if self.argument.is_string {
            self.write_escaped(text);
        } else if !self.argument.is_repeat && !self.may_be_typed(self.argument.text.trim()) {
            self.argument.is_string = true;
            self.write_json("\"");
            self.write_escaped(&self.argument.text.clone());
        }
    }

    /// Ends the value. `None` if its key was given before, with another value.
    pub fn end_value(&mut self) -> Option<()> {
        let Argument { key, text, is_repeat, is_string } = std::mem::take(&mut self.argument);
        if is_repeat {
            return (self.value_json(&self.keys.given[&key]) == self.value_json(&text)).then_some(());
        }
        let rest = if is_string { "\"".to_owned() } else { self.value_json(&text) };
        self.write_json(&rest);
        self.keys.given.insert(key, text);
        Some(())
    }

    /// A raw value as JSON, of a type that the schema gives it.
    fn value_json(&self, raw: &str) -> String {
        let mut text = raw.trim();
        let is_own_word = self.python_words && PYTHON_WORDS.iter().any(|&(word, _)| word == text);
        if (is_own_word || !self.value_may_be_string())
            && let Some((_, json, _)) = WORDS.iter().find(|(word, ..)| word.eq_ignore_ascii_case(text))
        {
            text = json;
        }
        let typed = match serde_json::from_str::<Value>(text) {
            Ok(parsed) => self.allows(JsonTypes::of(&parsed)).then(|| text.to_owned()),
            Err(_) if self.value_may_be_string() => None,
            Err(_) => repaired(text),
        };
        typed.unwrap_or_else(|| Value::from(raw).to_string())
    }

    /// Ends the call. `None` if it breaks a schema that it is held to, and then it stays open.
    pub fn end(&mut self) -> Option<()> {
        self.start();
        let name = self.tool.map_or("", |tool| self.tools[tool].name());
        if let Some(validator) = self.validators.tools.get(name)
            && let Some(violation) = validator.violation(&format!("{}}}", self.json))
        {
            self.violations.push(format!("a call of `{name}` {violation}"));
            return None;
        }
        self.write_json("}");
        self.events.push(Event::CallEnd);
        self.is_open = false;
        self.ended += 1;
        Some(())
    }

    /// Gives up the current call. Returns whether any of it had gone out.
    pub fn abandon(&mut self) -> bool {
        self.unsent_name = None;
        let was_open = std::mem::take(&mut self.is_open);
        if was_open {
            self.events.push(Event::CallBroken);
        }
        was_open
    }

    fn write_escaped(&mut self, text: &str) {
        let quoted = Value::from(text).to_string();
        self.write_json(&quoted[1..quoted.len() - 1]);
    }

    /// A value that cannot be a string is passed on as whatever JSON it is, for the tool to judge.
    fn allows(&self, kind: JsonTypes) -> bool {
        kind != JsonTypes::STRING && (self.types.has(kind) || !self.value_may_be_string())
    }

    fn may_be_typed(&self, start: &str) -> bool {
        let spells =
            |word: &str| word.get(..start.len()).is_some_and(|word| word.eq_ignore_ascii_case(start));
        match start.bytes().next() {
            None => true,
            Some(b'{') => self.allows(JsonTypes::OBJECT),
            Some(b'[') => self.allows(JsonTypes::ARRAY),
            Some(b'-' | b'0'..=b'9') => self.allows(JsonTypes::NUMBER),
            Some(_) => WORDS.iter().any(|&(word, _, kind)| self.allows(kind) && spells(word)),
        }
    }
}

/// The words for constants, each with its JSON and its type. Models trained on Python write `True` and `None`.
const WORDS: [(&str, &str, JsonTypes); 4] = [
    ("true", "true", JsonTypes::BOOLEAN),
    ("false", "false", JsonTypes::BOOLEAN),
    ("null", "null", JsonTypes::NULL),
    ("none", "null", JsonTypes::NULL),
];

impl ToolKeys {
    fn of(tool: &Tool) -> Self {
        let schema = tool.parameters();
        let mut keys = Self::default();
        let mut room = SCHEMA_STEPS;
        for branch in Resolver::new(schema, SCHEMA_STEPS).branches(&[schema]).unwrap_or_default() {
            // Branches may share their keys, so these are counted too.
            let Some(left) = room.checked_sub(branch.keys().count()) else { return Self::default() };
            room = left;
            keys.unused.extend(branch.keys().map(str::to_owned));
            keys.required.push(branch.required().map(str::to_owned).collect());
        }
        keys
    }
}

pub fn is_word(text: &str) -> bool {
    !text.is_empty()
        && text.len() <= MAX_NAME_BYTES
        && !text.contains(|ch: char| ch.is_whitespace() || "<>{}\"`".contains(ch))
}
