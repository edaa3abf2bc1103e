//! The form that an answer must have, as OpenAI, Anthropic, vLLM, SGLang and llama.cpp ask for it.

use serde_json::{Value, json};

use super::field::JsonField;
use crate::server::error::Result;
use crate::server::json::JsonBudget;
use crate::server::settings::limits::Limits;
use crate::{ChatRequest, Grammar};

#[derive(Clone, Copy)]
enum ConstraintKind {
    /// An object with a `type`, and perhaps a schema.
    Format,
    Schema,
    AnyObject,
    Regex,
    Choice,
    Lark,
}

/// The one field that constrains the answer.
pub struct OutputConstraint<'a> {
    pub field: JsonField<'a>,
    kind: ConstraintKind,
}

impl<'a> OutputConstraint<'a> {
    pub fn find(body: &JsonField<'a>) -> Result<Option<Self>> {
        let structured = body.get("structured_outputs").object()?;
        let spellings = [
            (body.get("response_format").object()?, ConstraintKind::Format),
            (body.get("text").get("format").object()?, ConstraintKind::Format),
            (body.get("output_config").get("format").object()?, ConstraintKind::Format),
            (body.get("output_format").object()?, ConstraintKind::Format),
            (body.get("json_schema"), ConstraintKind::Schema),
            (body.get("guided_json"), ConstraintKind::Schema),
            (structured.get("json"), ConstraintKind::Schema),
            (structured.get("json_object"), ConstraintKind::AnyObject),
            (body.get("regex"), ConstraintKind::Regex),
            (body.get("guided_regex"), ConstraintKind::Regex),
            (structured.get("regex"), ConstraintKind::Regex),
            (body.get("guided_choice"), ConstraintKind::Choice),
            (structured.get("choice"), ConstraintKind::Choice),
            (body.get("grammar"), ConstraintKind::Lark),
            (body.get("ebnf"), ConstraintKind::Lark),
            (body.get("guided_grammar"), ConstraintKind::Lark),
            (structured.get("grammar"), ConstraintKind::Lark),
        ];
        let mut asked =
            spellings.into_iter().map(|(field, kind)| Self { field, kind }).filter(Self::constrains);
        let first = asked.next();
        if let (Some(first), Some(second)) = (&first, asked.next()) {
            let problem = format!("cannot be combined with `{}`; send one of them", first.field.path());
            return Err(second.field.invalid(problem));
        }
        Ok(first)
    }

    fn constrains(&self) -> bool {
        let value = self.field.value;
        match self.kind {
            ConstraintKind::Format => {
                let is_text =
                    value["type"].as_str().is_some_and(|kind| kind.trim().eq_ignore_ascii_case("text"));
                !value["type"].is_null() && !is_text
            }
            _ => !value.is_null() && *value != false && *value != "",
        }
    }

    pub fn apply(&self, request: &mut ChatRequest, limits: &Limits) -> Result<()> {
        let field = &self.field;
        match self.kind {
            ConstraintKind::Format => request.response_schema = Some(format_schema(field)?),
            ConstraintKind::Schema => request.response_schema = Some(schema(field, limits)?),
            ConstraintKind::AnyObject => request.response_schema = field.is_set()?.then(any_object),
            ConstraintKind::Regex => {
                request.grammar = Some(Grammar::Regex(field.required_text()?.to_owned()))
            }
            ConstraintKind::Choice => request.grammar = Some(Grammar::Choice(field.texts()?)),
            ConstraintKind::Lark => request.grammar = Some(Grammar::Lark(lark(field)?.to_owned())),
        }
        Ok(())
    }
}

fn any_object() -> Value {
    json!({"type": "object"})
}

fn format_schema(format: &JsonField) -> Result<Value> {
    let kind = format.get("type");
    let schema = format.nested_or_self("json_schema").get("schema");
    match kind.keyword()?.as_deref() {
        Some("json_object" | "json_schema") if schema.is_present() => Ok(schema.object()?.value.clone()),
        Some("json_object") => Ok(any_object()),
        Some("json_schema") => Err(schema.invalid("is missing")),
        _ => Err(kind.invalid("must be text, json_object or json_schema")),
    }
}

/// Reads a schema, given as an object or as its text.
fn schema(field: &JsonField, limits: &Limits) -> Result<Value> {
    let Some(text) = field.value.as_str() else { return Ok(field.clone().object()?.value.clone()) };
    let parsed = JsonBudget::new(limits.max_json_depth, limits.max_copied_values()).parse(text);
    let problem =
        "must be a JSON Schema, or the text of one within `--max-json-depth` and `--max-json-values`";
    parsed.ok().filter(Value::is_object).ok_or_else(|| field.invalid(problem))
}

fn lark<'a>(field: &JsonField<'a>) -> Result<&'a str> {
    let text = field.required_text()?;
    let has_gbnf_root = text.lines().any(|line| {
        line.trim_start().strip_prefix("root").is_some_and(|rest| rest.trim_start().starts_with("::="))
    });
    if has_gbnf_root {
        return Err(
            field.invalid("is in GBNF; write it in Lark, with a rule `start`, or send a schema or a regex")
        );
    }
    Ok(text)
}
