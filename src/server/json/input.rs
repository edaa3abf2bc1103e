//! Parses a client's JSON within a budget of depth and values.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

#[derive(Clone, Debug)]
pub enum JsonError {
    TooDeep,
    TooManyValues,
    TooManyItems,
    Syntax(String),
}

/// The keys of a body whose lists are token ids, or lists of them.
const TOKEN_KEYS: [&str; 3] = ["prompt", "tokens", "content"];
/// Bare list items get the limit on values divided by this: one can be two bytes of text, and takes 72 in a tree.
pub const BARE_ITEM_SHARE: usize = 10;

/// A body's lists of token ids. In its tree, `[n]` stands for the list with that number.
#[derive(Default)]
pub struct TokenLists(Vec<Vec<u32>>);

impl TokenLists {
    pub fn get(&self, placeholder: &Value) -> Option<&[u32]> {
        match placeholder.as_array()?.as_slice() {
            [] => Some(&[]),
            [number] => self.0.get(number.as_u64()? as usize).map(Vec::as_slice),
            _ => None,
        }
    }
}

/// A parser that counts down how much more it may read. A key counts as a value.
pub struct JsonBudget {
    depth: u8,
    values: usize,
    /// How many more list items may be anything but an object with keys.
    bare_items: usize,
    /// The token ids set aside so far, or `None` unless a whole body is being read.
    token_lists: Option<TokenLists>,
    overrun: Option<JsonError>,
}

impl JsonBudget {
    pub fn new(depth: u8, values: usize) -> Self {
        Self { depth, values, bare_items: values, token_lists: None, overrun: None }
    }

    pub fn parse_body(mut self, text: &str) -> Result<(Value, TokenLists), JsonError> {
        self.bare_items = self.values / BARE_ITEM_SHARE;
        self.token_lists = Some(TokenLists::default());
        Ok((self.parse(text)?, self.token_lists.unwrap_or_default()))
    }

    /// Half a surrogate pair, which a client makes by cutting a string, reads as U+FFFD.
    pub fn parse(&mut self, text: &str) -> Result<Value, JsonError> {
        let text = replace_lone_surrogates(text);
        let mut deserializer = serde_json::Deserializer::from_str(&text);
        let value =
            ValueSeed { depth: self.depth, holds_tokens: false, budget: self }.deserialize(&mut deserializer);
        value.and_then(|value| deserializer.end().map(|()| value)).map_err(|error| {
            let cause = error.to_string();
            // At the greatest depth, serde_json stops before the budget is asked.
            if cause.starts_with("recursion limit") {
                return JsonError::TooDeep;
            }
            self.overrun.take().unwrap_or(JsonError::Syntax(cause))
        })
    }

    /// Counts a tree that is about to be copied.
    pub fn charge_tree(&mut self, value: &Value) -> Result<(), JsonError> {
        self.values = self.values.checked_sub(count(value)).ok_or(JsonError::TooManyValues)?;
        Ok(())
    }

    fn stop<E: de::Error>(&mut self, overrun: JsonError) -> E {
        self.overrun = Some(overrun);
        E::custom("over budget")
    }

    fn charge_value<E: de::Error>(&mut self) -> Result<(), E> {
        self.values = self.values.checked_sub(1).ok_or_else(|| self.stop(JsonError::TooManyValues))?;
        Ok(())
    }

    fn charge_bare_items<E: de::Error>(&mut self, count: usize) -> Result<(), E> {
        self.bare_items =
            self.bare_items.checked_sub(count).ok_or_else(|| self.stop(JsonError::TooManyItems))?;
        Ok(())
    }
}

/// Rewrites the escape of each unpaired surrogate, which serde_json would refuse, as `\ufffd`. No byte moves.
fn replace_lone_surrogates(text: &str) -> Cow<'_, str> {
    const ESCAPE_BYTES: usize = r"\ufffd".len();
    let mut replaced = Cow::Borrowed(text);
    if !text.contains(r"\ud") && !text.contains(r"\uD") {
        return replaced;
    }
    let code_unit_at = |at: usize| {
        let digits = text.get(at..at + ESCAPE_BYTES)?.strip_prefix(r"\u")?;
        u16::from_str_radix(digits, 16).ok()
    };
    // Where the last escape ended. A backslash before that is a part of it.
    let mut end = 0;
    for (at, _) in text.match_indices('\\') {
        if at < end {
            continue;
        }
        end = at + 2;
        match code_unit_at(at) {
            Some(0xD800..=0xDBFF) if matches!(code_unit_at(at + ESCAPE_BYTES), Some(0xDC00..=0xDFFF)) => {
                end = at + 2 * ESCAPE_BYTES;
            }
            Some(0xD800..=0xDFFF) => replaced.to_mut().replace_range(at..at + ESCAPE_BYTES, r"\ufffd"),
            _ => {}
        }
    }
    replaced
}

fn count(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(count).sum::<usize>(),
        Value::Object(map) => 1 + map.len() + map.values().map(count).sum::<usize>(),
        _ => 1,
    }
}

/// About the memory that a tree takes.
pub fn tree_bytes(value: &Value) -> usize {
    const VALUE_BYTES: usize = 128;
    count(value) * VALUE_BYTES + value.to_string().len()
}

/// Builds one value, which may be `depth` lists or objects deep.
struct ValueSeed<'a> {
    budget: &'a mut JsonBudget,
    depth: u8,
    holds_tokens: bool,
}

impl ValueSeed<'_> {
    fn inner_depth<E: de::Error>(&mut self) -> Result<u8, E> {
        self.depth.checked_sub(1).ok_or_else(|| self.budget.stop(JsonError::TooDeep))
    }
}

impl<'de> DeserializeSeed<'de> for ValueSeed<'_> {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        self.budget.charge_value()?;
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ValueSeed<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        // Negative zero reads as zero.
        Ok((value + 0.0).into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut access: A) -> Result<Value, A::Error> {
        let depth = self.inner_depth()?;
        let holds_tokens = self.holds_tokens;
        let mut ids = Vec::new();
        let mut items = Vec::new();
        while let Some(item) =
            access.next_element_seed(ValueSeed { budget: self.budget, depth, holds_tokens })?
        {
            let id = item.as_u64().and_then(|id| u32::try_from(id).ok());
            if let Some(id) = id.filter(|_| holds_tokens && items.is_empty()) {
                ids.push(id);
                continue;
            }
            let is_bare = item.as_object().is_none_or(Map::is_empty);
            self.budget.charge_bare_items(ids.len() + usize::from(is_bare))?;
            items.extend(ids.drain(..).map(Value::from));
            items.push(item);
        }
        if let Some(lists) = self.budget.token_lists.as_mut().filter(|_| !ids.is_empty()) {
            items.push(lists.0.len().into());
            lists.0.push(ids);
        }
        items.shrink_to_fit();
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut access: A) -> Result<Value, A::Error> {
        let depth = self.inner_depth()?;
        let is_body = self.budget.token_lists.is_some() && self.depth == self.budget.depth;
        let mut map = Map::new();
        while let Some(key) = access.next_key::<String>()? {
            self.budget.charge_value()?;
            let holds_tokens = is_body && TOKEN_KEYS.contains(&key.as_str());
            map.insert(key, access.next_value_seed(ValueSeed { budget: self.budget, depth, holds_tokens })?);
        }
        Ok(map.into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(text: &str) -> Result<Value, JsonError> {
        JsonBudget::new(127, 1000).parse(text)
    }

    #[test]
    fn only_unpaired_surrogates_are_replaced() {
        for (text, expected) in [
            (r#""\ud83d""#, "\u{fffd}"),
            (r#""\uDE00é\uD83Dé""#, "\u{fffd}é\u{fffd}é"),
            (r#""\ud83d\ude00""#, "\u{1f600}"),
            (r#""\ude00\ud83d""#, "\u{fffd}\u{fffd}"),
            (r#""\ud83d\ud83d\ude00\ude00""#, "\u{fffd}\u{1f600}\u{fffd}"),
            (r#""\ud83d\u0041\ud83d\n""#, "\u{fffd}A\u{fffd}\n"),
            (r#""\\ud83d\ude00""#, "\\ud83d\u{fffd}"),
            (r#""\\\ud83d""#, "\\\u{fffd}"),
        ] {
            assert_eq!(parse(text).unwrap(), expected, "{text}");
        }
        assert_eq!(parse(r#"{"\ud83d": 1}"#).unwrap(), json!({"\u{fffd}": 1}));
        for broken in [r#""\ud83""#, r#""\ud8é""#, r#""\ud83d\"#, r"\ud83d"] {
            assert!(matches!(parse(broken), Err(JsonError::Syntax(_))), "{broken}");
        }
    }

    #[test]
    fn numbers_keep_their_type_and_zero_has_no_sign() {
        assert_eq!(parse("[1, -2, 0.1, 1e2, -0, -0.0]").unwrap().to_string(), "[1,-2,0.1,100.0,0.0,0.0]");
    }

    #[test]
    fn nesting_past_the_greatest_depth_is_too_deep() {
        let nested = |depth| parse(&("[".repeat(depth) + &"]".repeat(depth)));
        assert!(nested(127).is_ok());
        assert!(matches!(nested(128), Err(JsonError::TooDeep)));
    }
}
