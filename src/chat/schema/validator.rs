//! Checks a finished value against its JSON Schema, as a grammar cannot hold a model to every keyword.
//!
//! The validator gets a copy in the 2020-12 dialect, so it takes the loose spellings that the grammar takes.

use std::collections::{BTreeSet, HashMap};
use std::thread;

use jsonschema::{Draft, PatternOptions};
use serde_json::{Map, Value, json};

use super::copy::{CopySchema, Definitions, copy_type};
use super::resolver::Resolver;

/// Validation recurses through the schema at each level of the value. Only what it touches is ever resident.
const STACK_BYTES: usize = 256 << 20;
/// The most backtracking for one match of a pattern that looks around or back.
const BACKTRACKS: usize = 100_000;

/// The validators of one request.
#[derive(Default)]
pub struct Validators {
    pub answer: Option<Validator>,
    /// The validator of each tool that is held to its schema, by name.
    pub tools: HashMap<String, Validator>,
}

pub struct Validator {
    compiled: jsonschema::Validator,
    /// The keywords that cannot be checked, such as a `$ref` to another document.
    pub unchecked: BTreeSet<String>,
}

fn options() -> jsonschema::ValidationOptions<'static> {
    let patterns = PatternOptions::fancy_regex().backtrack_limit(BACKTRACKS);
    let dialect = jsonschema::options().with_draft(Draft::Draft202012).offline();
    dialect.should_validate_formats(true).with_pattern_options(patterns)
}

impl Validator {
    /// The error says what is wrong with the schema.
    pub fn new(schema: &Value) -> Result<Self, String> {
        let definitions = Definitions::new(Resolver::new(schema, 0));
        let mut normalizer = SchemaNormalizer { definitions, unchecked: BTreeSet::new() };
        let root = normalizer.copy(schema)?;
        let document = json!({"allOf": [root], "$defs": normalizer.definitions.into_json()});
        let compiled = options().build(&document).map_err(|error| format!("{:.300}", error.to_string()))?;
        Ok(Self { compiled, unchecked: normalizer.unchecked })
    }

    /// How the text fails the schema, if it does. The message quotes none of the value.
    pub fn violation(&self, text: &str) -> Option<String> {
        let Ok(value) = serde_json::from_str::<Value>(text) else { return Some("is not whole JSON".into()) };
        let validate = || {
            let error = self.compiled.validate(&value).err()?;
            Some(format!("breaks `{}` at `#{:.200}`", error.kind().keyword(), error.instance_path().as_str()))
        };
        thread::scope(|scope| {
            let worker = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, validate);
            let outcome = worker.ok().and_then(|worker| worker.join().ok());
            outcome.unwrap_or_else(|| Some("could not be checked".into()))
        })
    }
}

/// Copies a schema into the 2020-12 dialect, without what cannot be checked.
struct SchemaNormalizer<'a> {
    definitions: Definitions<'a>,
    unchecked: BTreeSet<String>,
}

impl<'a> CopySchema<'a> for SchemaNormalizer<'a> {
    fn definitions(&mut self) -> &mut Definitions<'a> {
        &mut self.definitions
    }

    fn copy(&mut self, schema: &'a Value) -> Result<Value, String> {
        let Some(keywords) = schema.as_object() else { return Ok(Value::Bool(schema != false)) };
        self.definitions.descend()?;
        let mut copy = Map::new();
        for (keyword, value) in keywords {
            if let Some(value) = self.copy_keyword(keyword, value, schema)? {
                copy.insert(modern_name(keyword, schema).to_owned(), value);
            }
        }
        self.definitions.ascend();
        Ok(copy.into())
    }
}

impl<'a> SchemaNormalizer<'a> {
    /// A keyword's copy, or `None` for an annotation and for what cannot be checked.
    fn copy_keyword(
        &mut self,
        keyword: &str,
        value: &'a Value,
        schema: &Value,
    ) -> Result<Option<Value>, String> {
        let kept_if = |is_sound: bool| is_sound.then(|| value.clone());
        let copy = match keyword {
            "$ref" => self.copy_reference(value)?,
            "allOf" | "anyOf" | "oneOf" | "prefixItems" => self.copy_list(value)?,
            "items" if value.is_array() => self.copy_list(value)?,
            "additionalItems" if !schema["items"].is_array() => return Ok(None),
            "items"
            | "additionalItems"
            | "unevaluatedItems"
            | "contains"
            | "additionalProperties"
            | "unevaluatedProperties"
            | "propertyNames"
            | "not"
            | "if"
            | "then"
            | "else" => Some(self.copy(value)?),
            "properties" | "dependentSchemas" | "dependentRequired" | "dependencies" => {
                self.copy_map(keyword, value)?
            }
            "patternProperties" => {
                let is_readable = value.as_object().is_some_and(|map| map.keys().all(|key| is_pattern(key)));
                // Without the patterns, the keys that they stand for would count as additional.
                if !is_readable {
                    self.unchecked.insert(keyword.to_owned());
                }
                Some(self.copy_map(keyword, value)?.filter(|_| is_readable).unwrap_or(json!({"": true})))
            }
            "type" => copy_type(schema),
            "required" => key_list(value),
            "const" => Some(value.clone()),
            "enum" => kept_if(value.is_array()),
            "uniqueItems" => kept_if(value.is_boolean()),
            "pattern" => kept_if(value.as_str().is_some_and(is_pattern)),
            "format" => kept_if(
                value.as_str().is_some_and(|name| options().is_known_format(Draft::Draft202012, name)),
            ),
            "exclusiveMinimum" | "exclusiveMaximum" if value.is_boolean() => return Ok(None),
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => kept_if(value.is_number()),
            "multipleOf" => kept_if(value.as_f64().is_some_and(|step| step > 0.0)),
            "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties"
            | "minContains" | "maxContains" => kept_if(value.is_u64()),
            "$dynamicRef" | "$recursiveRef" => None,
            _ => return Ok(None),
        };
        if copy.is_none() {
            self.unchecked.insert(keyword.to_owned());
        }
        Ok(copy)
    }

    fn copy_list(&mut self, list: &'a Value) -> Result<Option<Value>, String> {
        let schemas = list.as_array().filter(|schemas| !schemas.is_empty());
        schemas.map(|schemas| schemas.iter().map(|schema| self.copy(schema)).collect()).transpose()
    }

    fn copy_map(&mut self, keyword: &str, map: &'a Value) -> Result<Option<Value>, String> {
        let Some(map) = map.as_object() else { return Ok(None) };
        let mut copies = Map::new();
        for (key, value) in map {
            let copy = match (keyword, key_list(value)) {
                ("dependentRequired", keys) => keys.unwrap_or(json!([])),
                ("dependencies", Some(keys)) => keys,
                _ => self.copy(value)?,
            };
            copies.insert(key.clone(), copy);
        }
        Ok(Some(copies.into()))
    }
}

/// What 2020-12 calls a keyword of an older draft.
fn modern_name<'a>(keyword: &'a str, schema: &Value) -> &'a str {
    match keyword {
        "items" if schema["items"].is_array() => "prefixItems",
        "additionalItems" => "items",
        "minimum" if schema["exclusiveMinimum"] == true => "exclusiveMinimum",
        "maximum" if schema["exclusiveMaximum"] == true => "exclusiveMaximum",
        _ => keyword,
    }
}

/// A list of keys, each of them once.
fn key_list(list: &Value) -> Option<Value> {
    let keys: BTreeSet<&str> = list.as_array()?.iter().map(Value::as_str).collect::<Option<_>>()?;
    Some(keys.into_iter().collect())
}

fn is_pattern(pattern: &str) -> bool {
    options().build(&json!({"pattern": pattern})).is_ok()
}
