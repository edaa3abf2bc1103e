//! Turns JSON as models write it into strict JSON, where a mistake has one reading.
//!
//! Invariant: strict JSON passes through unchanged.

use serde_json::Value;

/// Models that were trained on Python write its words.
pub const PYTHON_WORDS: [(&str, &str); 3] = [("True", "true"), ("False", "false"), ("None", "null")];

/// Mends raw control characters, trailing commas, single quotes and Python's words, as the text streams.
#[derive(Default)]
pub struct JsonRepair {
    /// The quote that opened the current string.
    quote: Option<char>,
    is_escaped: bool,
    /// Whether a key or a value may start here. Anywhere else, an apostrophe is prose.
    may_start_string: bool,
    /// A comma and the space after it, which are left out if a bracket follows.
    comma: String,
    word: String,
}

impl JsonRepair {
    pub fn is_in_string(&self) -> bool {
        self.quote.is_some()
    }

    /// The strict text that this character settles. A brace outside a string is always its last character.
    pub fn push(&mut self, ch: char) -> String {
        if let Some(quote) = self.quote {
            return self.push_in_string(ch, quote);
        }
        let mut text = if ch.is_alphabetic() { String::new() } else { self.take_word() };
        let may_start_string = self.may_start_string;
        if !ch.is_whitespace() {
            self.may_start_string = matches!(ch, '{' | '[' | ',' | ':');
        }
        if ch == ',' && self.comma.is_empty() || ch.is_whitespace() && !self.comma.is_empty() {
            self.comma.push(ch);
            return text;
        }
        let comma = std::mem::take(&mut self.comma);
        if !matches!(ch, '}' | ']') {
            text += &comma;
        }
        if ch == '"' || ch == '\'' && may_start_string {
            self.quote = Some(ch);
            text.push('"');
        } else if ch.is_alphabetic() {
            self.word.push(ch);
        } else {
            text.push(ch);
        }
        text
    }

    /// The word that is held back, now that it has ended.
    pub fn take_word(&mut self) -> String {
        let word = std::mem::take(&mut self.word);
        let python = PYTHON_WORDS.iter().find(|(python, _)| *python == word);
        python.map_or(word, |(_, json)| json.to_string())
    }

    fn push_in_string(&mut self, ch: char, quote: char) -> String {
        let is_escaped = std::mem::take(&mut self.is_escaped);
        match ch {
            '\'' if is_escaped => ch.into(),
            _ if is_escaped => format!("\\{ch}"),
            '\\' => {
                self.is_escaped = true;
                String::new()
            }
            _ if ch == quote => {
                self.quote = None;
                '"'.into()
            }
            '"' | ..' ' => {
                let quoted = Value::from(ch.to_string()).to_string();
                quoted[1..quoted.len() - 1].to_owned()
            }
            _ => ch.into(),
        }
    }
}

/// The strict text of a whole value, if it has one reading. Its last bracket may be doubled or missing.
pub fn repaired(text: &str) -> Option<String> {
    let mut repair = JsonRepair::default();
    let mut strict: String = text.chars().map(|ch| repair.push(ch)).collect();
    strict += &repair.take_word();
    let closer = match strict.chars().next()? {
        '{' => '}',
        '[' => ']',
        _ => return None,
    };
    let mut values = serde_json::Deserializer::from_str(&strict).into_iter::<Value>();
    if values.next()?.is_ok() {
        let (value, rest) = strict.split_at(values.byte_offset());
        return rest.chars().all(|ch| ch == closer || ch.is_whitespace()).then(|| value.to_owned());
    }
    strict.push(closer);
    // If an inner value has the same brackets, the missing one may belong to that value.
    let whole: Value = serde_json::from_str(&strict).ok()?;
    (!has_inner_like(&whole, &whole)).then_some(strict)
}

fn has_inner_like(value: &Value, outer: &Value) -> bool {
    let is_like = |inner: &Value| {
        std::mem::discriminant(inner) == std::mem::discriminant(outer) || has_inner_like(inner, outer)
    };
    match value {
        Value::Array(items) => items.iter().any(is_like),
        Value::Object(map) => map.values().any(is_like),
        _ => false,
    }
}
