//! Reads a JSON Schema through its `$ref`s and combinators. The parser takes its types from here, and the
//! grammar its rules, so the two cannot disagree.
//!
//! Invariant: nothing here recurses, and a resolver gives up after a set number of steps.

use std::cell::Cell;
use std::collections::HashSet;

use serde_json::Value;

/// A set of JSON types. Integers count as numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JsonTypes(u8);

impl JsonTypes {
    pub const NONE: Self = Self(0);
    pub const STRING: Self = Self(1);
    pub const NUMBER: Self = Self(2);
    pub const BOOLEAN: Self = Self(4);
    pub const NULL: Self = Self(8);
    pub const ARRAY: Self = Self(16);
    pub const OBJECT: Self = Self(32);
    pub const ALL: Self = Self(63);

    pub fn of(value: &Value) -> Self {
        match value {
            Value::String(_) => Self::STRING,
            Value::Number(_) => Self::NUMBER,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Null => Self::NULL,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

const TYPE_NAMES: [(&str, JsonTypes); 7] = [
    ("string", JsonTypes::STRING),
    ("number", JsonTypes::NUMBER),
    ("integer", JsonTypes::NUMBER),
    ("boolean", JsonTypes::BOOLEAN),
    ("null", JsonTypes::NULL),
    ("array", JsonTypes::ARRAY),
    ("object", JsonTypes::OBJECT),
];

/// The types that a schema's own `type` names, in any case, with OpenAPI's `nullable`. Empty if it names none.
pub(super) fn named_types(schema: &Value) -> Vec<(&'static str, JsonTypes)> {
    let names = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    let is_named =
        |known: &str| names.iter().filter_map(Value::as_str).any(|name| name.eq_ignore_ascii_case(known));
    let mut types: Vec<_> = TYPE_NAMES.into_iter().filter(|(name, _)| is_named(name)).collect();
    if schema["nullable"] == true && !types.is_empty() && !is_named("null") {
        types.push(("null", JsonTypes::NULL));
    }
    types
}

/// The values that a schema's own `enum` or `const` lists.
fn listed(schema: &Value) -> Option<&[Value]> {
    match schema.get("const") {
        Some(value) => Some(std::slice::from_ref(value)),
        None => schema["enum"].as_array().map(Vec::as_slice),
    }
}

/// One way to satisfy a schema: a value must meet the plain keywords of all these parts.
#[derive(Clone, Default)]
pub struct Branch<'a> {
    pub parts: Vec<&'a Value>,
}

impl<'a> Branch<'a> {
    pub fn types(&self) -> JsonTypes {
        let mut types = JsonTypes::ALL;
        for part in &self.parts {
            if let Some(named) = named_types(part).into_iter().map(|(_, types)| types).reduce(JsonTypes::or) {
                types = types.and(named);
            }
            if let Some(values) = listed(part) {
                types = types.and(values.iter().map(JsonTypes::of).fold(JsonTypes::NONE, JsonTypes::or));
            }
        }
        types
    }

    /// The steps that finding the branch's types costs.
    fn list_lengths(&self) -> usize {
        let lists = self.parts.iter().flat_map(|part| [&part["type"], &part["enum"]]);
        lists.filter_map(Value::as_array).map(Vec::len).sum()
    }

    /// The only values that the branch admits, if it lists them.
    pub fn values(&self) -> Option<Vec<&'a Value>> {
        let mut lists = self.parts.iter().filter_map(|part| listed(part));
        let types = self.types();
        let mut values: Vec<_> =
            lists.next()?.iter().filter(|value| types.has(JsonTypes::of(value))).collect();
        for list in lists {
            let list: HashSet<_> = list.iter().collect();
            values.retain(|value| list.contains(value));
        }
        Some(values)
    }

    /// The keys that the branch names, in their order. A key that several parts name comes several times.
    pub fn keys(&self) -> impl Iterator<Item = &'a str> {
        let properties = self.parts.iter().filter_map(|&part| part["properties"].as_object());
        properties.flat_map(|properties| properties.keys().map(String::as_str)).chain(self.required())
    }

    pub fn required(&self) -> impl Iterator<Item = &'a str> {
        self.parts.iter().filter_map(|&part| part["required"].as_array()).flatten().filter_map(Value::as_str)
    }

    /// The optional keys that would meet a second option of a `oneOf`, where that option only requires keys.
    pub fn excluded_keys(&self) -> HashSet<&'a str> {
        let required: HashSet<_> = self.required().collect();
        let options = self.parts.iter().filter_map(|&part| part["oneOf"].as_array()).flatten();
        let only_requiring =
            options.filter(|option| option.as_object().is_some_and(|option| option.len() == 1));
        let last_missing = |option: &'a Value| {
            let keys = option["required"].as_array()?.iter().filter_map(Value::as_str);
            let mut missing = keys.filter(|key| !required.contains(key));
            missing.next().filter(|_| missing.next().is_none())
        };
        only_requiring.filter_map(last_missing).collect()
    }

    /// The schemas that the value of this key must meet.
    pub fn property(&self, key: &str) -> Vec<&'a Value> {
        let own: Vec<_> = self.parts.iter().filter_map(|&part| part["properties"].get(key)).collect();
        if own.is_empty() { self.other_properties() } else { own }
    }

    /// The schemas for the values of keys that the branch does not name.
    pub fn other_properties(&self) -> Vec<&'a Value> {
        self.parts.iter().filter_map(|&part| part.get("additionalProperties")).collect()
    }
}

/// A schema, or a choice of schemas, that a branch has yet to take in.
#[derive(Clone, Copy)]
enum PendingSchema<'a> {
    Schema(&'a Value),
    Choice(&'a [Value]),
}

/// Resolves the schemas within one document.
#[derive(Clone)]
pub struct Resolver<'a> {
    root: &'a Value,
    steps_left: Cell<usize>,
}

impl<'a> Resolver<'a> {
    pub fn new(root: &'a Value, steps: usize) -> Self {
        Self { root, steps_left: Cell::new(steps) }
    }

    /// The target of a `$ref`. Other documents are never fetched.
    pub fn follow(&self, reference: &Value) -> Option<&'a Value> {
        let pointer = percent_encoding::percent_decode_str(reference.as_str()?.strip_prefix('#')?);
        self.root.pointer(&pointer.decode_utf8().ok()?)
    }

    /// The ways to satisfy all of `schemas`, with `oneOf` read as `anyOf`. `None` once the steps are used up.
    pub fn branches(&self, schemas: &[&'a Value]) -> Option<Vec<Branch<'a>>> {
        let start: Vec<_> = schemas.iter().rev().map(|schema| PendingSchema::Schema(schema)).collect();
        let mut open = vec![(Branch::default(), start)];
        let mut done = Vec::new();
        while let Some((mut branch, mut pending)) = open.pop() {
            self.spend(1 + branch.parts.len())?;
            match pending.pop() {
                None => {
                    self.spend(branch.list_lengths())?;
                    done.push(branch);
                }
                Some(PendingSchema::Schema(Value::Bool(false))) => {}
                Some(PendingSchema::Schema(schema)) => {
                    // Meeting a schema again adds nothing, which also ends a loop of references.
                    if !branch.parts.iter().any(|part| std::ptr::eq(*part, schema)) {
                        branch.parts.push(schema);
                        self.expand(schema, &mut pending)?;
                    }
                    open.push((branch, pending));
                }
                Some(PendingSchema::Choice(options)) => {
                    for option in options.iter().rev() {
                        self.spend(branch.parts.len() + pending.len())?;
                        let mut pending = pending.clone();
                        pending.push(PendingSchema::Schema(option));
                        open.push((branch.clone(), pending));
                    }
                }
            }
        }
        Some(done)
    }

    /// The types that the value of `key` may have in the root object. All, where that is not known.
    pub fn argument_types(&self, key: &str) -> JsonTypes {
        self.known_types(key).filter(|&types| types != JsonTypes::NONE).unwrap_or(JsonTypes::ALL)
    }

    fn known_types(&self, key: &str) -> Option<JsonTypes> {
        let mut types = JsonTypes::NONE;
        for object in self.branches(&[self.root])? {
            let schemas = object.property(key);
            if !schemas.is_empty() {
                types = self.branches(&schemas)?.iter().map(Branch::types).fold(types, JsonTypes::or);
            }
        }
        Some(types)
    }

    fn expand(&self, schema: &'a Value, pending: &mut Vec<PendingSchema<'a>>) -> Option<()> {
        for keyword in ["oneOf", "anyOf"] {
            if let Some(options) = schema[keyword].as_array() {
                pending.push(PendingSchema::Choice(options));
            }
        }
        if let Some(all) = schema["allOf"].as_array() {
            self.spend(all.len())?;
            pending.extend(all.iter().rev().map(PendingSchema::Schema));
        }
        pending.extend(self.follow(&schema["$ref"]).map(PendingSchema::Schema));
        Some(())
    }

    fn spend(&self, steps: usize) -> Option<()> {
        self.steps_left.set(self.steps_left.get().checked_sub(steps)?);
        Some(())
    }
}
