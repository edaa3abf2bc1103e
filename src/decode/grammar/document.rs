//! Copies schemas into a document that llguidance can compile: it stands alone, has a bounded size and
//! depth, and lacks the keywords that cannot be enforced.

use llguidance::derivre::{RegexAst, RegexBuilder};
use llguidance::regex_to_lark;
use serde_json::{Map, Value, json};

use super::budget::{GrammarBudget, SchemaProblem, check_width};
use crate::chat::schema::{Branch, CopySchema, Definitions, Resolver, copy_type};

/// What a subschema counts for, however short it is.
const SUBSCHEMA_BYTES: usize = 64;
/// Whitespace is bounded, or a model can pad until its limit.
const JSON_WHITESPACE: &str = r"[\x20\x0A\x09]{1,20}";
const BOUNDS: [(&str, &str); 4] = [
    ("minimum", "maximum"),
    ("minLength", "maxLength"),
    ("minItems", "maxItems"),
    ("minProperties", "maxProperties"),
];
const COMBINATORS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];
/// Keywords that restrict a value, and that a grammar cannot hold it to.
const UNENFORCEABLE: [&str; 13] = [
    "$dynamicRef",
    "$recursiveRef",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "else",
    "not",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
];

pub fn is_enforceable(regex: RegexAst) -> bool {
    RegexBuilder::new().mk(&regex).is_ok()
}

pub struct SchemaDocument<'a, 'b> {
    definitions: Definitions<'a>,
    budget: &'b mut GrammarBudget,
}

impl<'a> CopySchema<'a> for SchemaDocument<'a, '_> {
    fn definitions(&mut self) -> &mut Definitions<'a> {
        &mut self.definitions
    }

    fn copy(&mut self, schema: &'a Value) -> Result<Value, SchemaProblem> {
        self.copy_keywords(schema, &[])
    }
}

impl<'a, 'b> SchemaDocument<'a, 'b> {
    pub fn new(resolver: &Resolver<'a>, budget: &'b mut GrammarBudget) -> Self {
        Self { definitions: Definitions::new(resolver.clone()), budget }
    }

    /// The Lark expression for `schema`, which is made of this document's copies.
    pub fn finish(self, schema: Value) -> String {
        let mut document = if schema.is_object() { schema } else { json!({"allOf": [schema]}) };
        document["$defs"] = self.definitions.into_json();
        document["x-guidance"] = json!({"whitespace_pattern": JSON_WHITESPACE, "lenient": true});
        format!("%json {document}")
    }

    pub fn copy_all_of(&mut self, schemas: &[&'a Value]) -> Result<Value, SchemaProblem> {
        let copies = schemas.iter().map(|schema| self.copy(schema)).collect::<Result<_, _>>()?;
        Ok(combine("allOf", copies))
    }

    pub fn copy_branch(&mut self, branch: &Branch<'a>) -> Result<Value, SchemaProblem> {
        let copies = branch.parts.iter().map(|part| self.copy_keywords(part, &COMBINATORS));
        Ok(combine("allOf", copies.collect::<Result<_, _>>()?))
    }

    fn copy_keywords(&mut self, schema: &'a Value, left_out: &[&str]) -> Result<Value, SchemaProblem> {
        self.budget.spend(SUBSCHEMA_BYTES)?;
        let Some(keywords) = schema.as_object() else { return Ok(Value::Bool(schema != false)) };
        self.definitions.descend()?;
        for (low, high) in BOUNDS {
            if schema[low].as_f64().zip(schema[high].as_f64()).is_some_and(|(low, high)| low > high) {
                self.budget.contradiction.get_or_insert_with(|| format!("a `{low}` is above its `{high}`"));
            }
        }
        let key_patterns = schema["patternProperties"].as_object().into_iter().flat_map(Map::keys);
        for pattern in key_patterns.map(String::as_str).chain(schema["pattern"].as_str()) {
            self.budget.spend_on_pattern(pattern)?;
        }
        let mut copy = Map::new();
        for (keyword, value) in keywords.iter().filter(|(keyword, _)| !left_out.contains(&keyword.as_str())) {
            if let Some(value) = self.copy_keyword(keyword, value, schema)? {
                copy.insert(keyword.clone(), value);
            }
        }
        self.definitions.ascend();
        // Without the patterns, the keys that they stand for would count as additional.
        if keywords.contains_key("patternProperties") && !copy.contains_key("patternProperties") {
            copy.shift_remove("additionalProperties");
        }
        // llguidance cannot combine keywords with a reference that leads back to them.
        if copy.contains_key("$ref") && self.definitions.is_recursive(&schema["$ref"]) {
            self.budget.is_loose |= copy.len() > 1;
            copy.retain(|keyword, _| keyword == "$ref");
        }
        Ok(copy.into())
    }

    /// A keyword's copy, or `None` for an annotation and for what cannot be enforced.
    fn copy_keyword(
        &mut self,
        keyword: &str,
        value: &'a Value,
        schema: &Value,
    ) -> Result<Option<Value>, SchemaProblem> {
        let copy = match (keyword, value) {
            ("$ref", _) => self.copy_reference(value)?,
            ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(schemas)) => {
                Some(schemas.iter().map(|schema| self.copy(schema)).collect::<Result<_, _>>()?)
            }
            ("items" | "additionalItems" | "additionalProperties", _) => Some(self.copy(value)?),
            ("properties", Value::Object(schemas)) => Some(self.copy_map(schemas)?),
            ("patternProperties", Value::Object(schemas)) if schemas.keys().all(|key| is_pattern(key)) => {
                Some(self.copy_map(schemas)?)
            }
            ("patternProperties", _) => None,
            ("type", _) => copy_type(schema),
            _ => match is_plain_enforceable(keyword, value) {
                Some(true) => {
                    self.budget.spend(value.to_string().len())?;
                    if keyword == "required" {
                        check_width(value.as_array().map_or(0, Vec::len))?;
                    }
                    Some(value.clone())
                }
                Some(false) => None,
                None => return Ok(None),
            },
        };
        self.budget.is_loose |= copy.is_none() || keyword == "oneOf";
        Ok(copy)
    }

    fn copy_map(&mut self, schemas: &'a Map<String, Value>) -> Result<Value, SchemaProblem> {
        self.budget.spend_on_object(schemas.len())?;
        self.budget.spend(schemas.keys().map(String::len).sum())?;
        schemas.iter().map(|(key, schema)| Ok((key.clone(), self.copy(schema)?))).collect()
    }
}

/// Joins schemas under `keyword`, which is `allOf` or `anyOf`.
pub fn combine(keyword: &str, mut schemas: Vec<Value>) -> Value {
    match schemas.len() {
        0 => Value::Bool(keyword == "allOf"),
        1 => schemas.remove(0),
        _ => json!({keyword: schemas}),
    }
}

fn is_pattern(pattern: &str) -> bool {
    is_enforceable(RegexAst::SearchRegex(regex_to_lark(pattern, "dw")))
}

/// Whether a keyword that holds no schema can be enforced. `None` if it restricts nothing.
fn is_plain_enforceable(keyword: &str, value: &Value) -> Option<bool> {
    let is_within =
        |low: f64, high: f64| value.as_f64().is_some_and(|number| (low..=high).contains(&number.abs()));
    Some(match keyword {
        "const" => true,
        "enum" => value.is_array(),
        "required" => value.as_array().is_some_and(|keys| keys.iter().all(Value::is_string)),
        "format" => value.is_string(),
        "pattern" => value.as_str().is_some_and(is_pattern),
        "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" => {
            value.as_u64().is_some_and(|count| count <= 1 << 24)
        }
        "exclusiveMinimum" | "exclusiveMaximum" if value.is_boolean() => true,
        // A bound as wide as a machine type is left out.
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => {
            is_within(0.0, 0.0) || is_within(1e-15, 1e18)
        }
        "multipleOf" => is_within(1e-6, 1e6),
        "uniqueItems" if value == false => return None,
        _ if UNENFORCEABLE.contains(&keyword) => false,
        _ => return None,
    })
}
