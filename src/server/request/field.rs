//! Reads a request's JSON, so that every error names the field. `null` is the same as absent.
//!
//! Invariant: no setting is ignored in silence. Reading a field notes its path, and each setting that nothing
//! read becomes a warning in the reply.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;

use serde_json::Value;

use super::caller::Caller;
use super::warning::Warning;
use crate::server::error::{ApiError, Result};
use crate::server::json::TokenLists;

const MAX_WARNINGS: usize = 32;
/// Objects whose keys are settings too.
const GROUPS: [&str; 7] = [
    "context_management",
    "output_config",
    "reasoning",
    "stream_options",
    "structured_outputs",
    "text",
    "thinking",
];
/// Names for a request, and hints for a hosted service's billing and cache. They ask nothing of a reply.
const LABELS: [&str; 11] = [
    "cache_control",
    "client_metadata",
    "metadata",
    "model",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "user",
    "user_id",
];

/// What came with one body, and what was learnt while it was read.
#[derive(Default)]
pub struct BodyContext {
    caller: Caller,
    token_lists: TokenLists,
    reads_images: bool,
    /// The paths of the fields that were read.
    read: RefCell<HashSet<String>>,
    warnings: RefCell<Vec<Warning>>,
}

impl BodyContext {
    pub fn new(caller: Caller, token_lists: TokenLists) -> Self {
        Self { caller, token_lists, ..Self::default() }
    }

    /// Sets whether images are kept, or left out as for a model that reads text only.
    pub fn reading_images(self, reads_images: bool) -> Self {
        Self { reads_images, ..self }
    }

    pub fn body<'a>(&'a self, value: &'a Value) -> JsonField<'a> {
        JsonField { value, path: String::new(), context: Some(self) }
    }

    pub fn into_warnings(self, body: &Value) -> Vec<Warning> {
        self.warn_of_unread("", body);
        self.warnings.into_inner()
    }

    fn warn_of_unread(&self, prefix: &str, object: &Value) {
        for (key, value) in object.as_object().into_iter().flatten() {
            let path = format!("{prefix}{key:.64}");
            if value.is_null() || LABELS.contains(&path.as_str()) {
                continue;
            }
            if !self.read.borrow().contains(&path) {
                self.warn(&path, "has no effect here");
            } else if GROUPS.contains(&path.as_str()) {
                self.warn_of_unread(&format!("{path}."), value);
            }
        }
    }

    fn warn(&self, param: &str, problem: impl Display) {
        let mut warnings = self.warnings.borrow_mut();
        if warnings.len() < MAX_WARNINGS {
            warnings.push(Warning::new(param, format!("`{param}` {problem}")));
        }
    }
}

/// A value in a request's body, with its path.
#[derive(Clone)]
pub struct JsonField<'a> {
    pub value: &'a Value,
    path: String,
    context: Option<&'a BodyContext>,
}

impl<'a> JsonField<'a> {
    pub fn new(value: &'a Value, path: impl Into<String>) -> Self {
        Self { value, path: path.into(), context: None }
    }

    pub fn caller(&self) -> Caller {
        self.context.map(|context| context.caller).unwrap_or_default()
    }

    pub fn reads_images(&self) -> bool {
        self.context.is_some_and(|context| context.reads_images)
    }

    /// The salt of the request whose body this is: its `cache_salt`, within its tenant.
    pub fn salt(&self) -> Result<Option<String>> {
        Ok(self.caller().tenant.salt(self.get("cache_salt").text()?))
    }

    /// The token ids that parsing set aside for this field. Only some keys of a body, and their lists, have any.
    pub fn token_ids(&self) -> Option<&'a [u32]> {
        self.context?.token_lists.get(self.value)
    }

    /// Another value, read as if it stood in this place.
    pub fn replaced_by(&self, value: &'a Value) -> Self {
        Self { value, ..self.clone() }
    }

    pub fn get(&self, key: &str) -> Self {
        let path = if self.path.is_empty() { key.to_owned() } else { [&self.path, ".", key].concat() };
        let is_in_list = path.contains('[');
        if let Some(context) = self.context.filter(|_| !is_in_list) {
            context.read.borrow_mut().insert(path.clone());
        }
        Self { value: &self.value[key], path, context: self.context }
    }

    /// The first of these keys that is present, or else the first.
    pub fn first_of(&self, keys: &[&str]) -> Self {
        let present = keys.iter().find(|&&key| !self.value[key].is_null());
        self.get(present.unwrap_or(&keys[0]))
    }

    /// What is under `key`, where one protocol nests what another writes in place.
    pub fn nested_or_self(&self, key: &str) -> Self {
        if self.value[key].is_object() { self.get(key) } else { self.clone() }
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn is_present(&self) -> bool {
        !self.value.is_null()
    }

    pub fn invalid(&self, problem: impl Display) -> ApiError {
        ApiError::invalid(&self.path, problem)
    }

    /// Tells the client, in the reply, that this field was not obeyed.
    pub fn warn(&self, problem: impl Display) {
        if let Some(context) = self.context {
            context.warn(&self.path, problem);
        }
    }

    fn read<T>(&self, kind: &str, convert: impl FnOnce(&'a Value) -> Option<T>) -> Result<Option<T>> {
        if !self.is_present() {
            return Ok(None);
        }
        convert(self.value).map(Some).ok_or_else(|| self.invalid(format_args!("must be {kind}")))
    }

    pub fn flag(&self) -> Result<Option<bool>> {
        self.read("true or false", Value::as_bool)
    }

    pub fn is_set(&self) -> Result<bool> {
        Ok(self.flag()? == Some(true))
    }

    pub fn text(&self) -> Result<Option<&'a str>> {
        self.read("a string", Value::as_str)
    }

    pub fn text_or_empty(&self) -> Result<&'a str> {
        Ok(self.text()?.unwrap_or_default())
    }

    pub fn required_text(&self) -> Result<&'a str> {
        self.text()?.ok_or_else(|| self.invalid("is missing"))
    }

    /// A list of strings, or one.
    pub fn texts(&self) -> Result<Vec<String>> {
        self.one_or_more().iter().map(|item| item.required_text().map(str::to_owned)).collect()
    }

    /// A name from a fixed set, in any letter case.
    pub fn keyword(&self) -> Result<Option<String>> {
        Ok(self.text()?.map(|text| text.trim().to_lowercase()))
    }

    pub fn number(&self) -> Result<Option<f32>> {
        self.read("a number", |value| value.as_f64().map(|number| number as f32))
    }

    /// A whole number, which saturates at either end of the range.
    pub fn integer(&self) -> Result<Option<i64>> {
        self.read("an integer", |value| {
            let whole = value.as_f64().filter(|number| number.fract() == 0.0);
            value.as_i64().or(whole.map(|number| number as i64))
        })
    }

    pub fn count(&self) -> Result<Option<usize>> {
        let Some(integer) = self.integer()? else { return Ok(None) };
        integer.try_into().map(Some).map_err(|_| self.invalid("must not be negative"))
    }

    /// A count, where -1 asks for no limit.
    pub fn limit(&self) -> Result<Option<usize>> {
        if self.integer()? == Some(-1) { Ok(None) } else { self.count() }
    }

    /// Checks that the value is an object, if present.
    pub fn object(self) -> Result<Self> {
        self.read("an object", Value::as_object)?;
        Ok(self)
    }

    pub fn items(&self) -> Result<Vec<Self>> {
        let items = self.read("a list", Value::as_array)?.into_iter().flatten();
        let field =
            |(index, value)| Self { value, path: format!("{}[{index}]", self.path), context: self.context };
        Ok(items.enumerate().map(field).collect())
    }

    /// The items of a list, or else the one value.
    pub fn one_or_more(&self) -> Vec<Self> {
        self.items().unwrap_or_else(|_| vec![self.clone()])
    }
}
