//! Reads one tool in the form of any protocol, and writes it as the function that the model sees.

use serde_json::{Value, json};

use super::builtins::{self, BuiltinDefinition, ItemTool};
use super::client::{CUSTOM_INPUT, ToolForm};
use crate::server::error::Result;
use crate::server::json::without_nulls;
use crate::server::request::content::PARAGRAPH;
use crate::server::request::field::JsonField;

/// A namespace's name is repeated in each of its tools.
const MAX_NAME_BYTES: usize = 256;

pub fn name<'a>(tool: &JsonField<'a>) -> Result<&'a str> {
    short_text(&tool.get("name"))
}

/// The namespace that a reference to a tool gives.
pub fn namespace<'a>(reference: &JsonField<'a>) -> Result<Option<&'a str>> {
    let field = reference.get("namespace");
    field.is_present().then(|| short_text(&field)).transpose()
}

fn short_text<'a>(field: &JsonField<'a>) -> Result<&'a str> {
    match field.required_text()? {
        name if name.len() <= MAX_NAME_BYTES => Ok(name),
        _ => Err(field.invalid(format_args!("is longer than {MAX_NAME_BYTES} bytes; shorten it"))),
    }
}

/// One tool, whatever its protocol.
pub struct ToolDeclaration<'a> {
    pub name: &'a str,
    pub form: ToolForm,
    description: Option<String>,
    parameters: Value,
    is_strict: bool,
}

impl<'a> ToolDeclaration<'a> {
    /// Returns `None` for a tool that the client does not run.
    pub fn read(field: &JsonField<'a>, kind: &str) -> Result<Option<Self>> {
        if kind == "function" || field.get("input_schema").is_present() {
            return Self::function(&field.nested_or_self("function")).map(Some);
        }
        if kind == "custom" {
            return Self::custom(&field.nested_or_self("custom")).map(Some);
        }
        if let Some(definition) = builtins::anthropic(kind) {
            return Self::builtin(field, name(field)?, ToolForm::Function, definition).map(Some);
        }
        match ItemTool::of_type(kind).filter(|tool| tool.is_run_by_client(field.value)) {
            Some(tool) => {
                Self::builtin(field, tool.name(), ToolForm::Item(tool), tool.definition()).map(Some)
            }
            None => Ok(None),
        }
    }

    fn function(field: &JsonField<'a>) -> Result<Self> {
        let mut description = field.get("description").text()?.map(str::to_owned);
        let examples = field.get("input_examples");
        if examples.is_present() {
            *description.get_or_insert_default() +=
                &format!("{PARAGRAPH}Example arguments: {}", examples.value);
        }
        Ok(Self {
            name: name(field)?,
            form: ToolForm::Function,
            description,
            parameters: field.first_of(&["parameters", "input_schema"]).object()?.value.clone(),
            is_strict: field.get("strict").is_set()?,
        })
    }

    fn custom(field: &JsonField<'a>) -> Result<Self> {
        let format = field.get("format");
        let grammar = format.nested_or_self("grammar");
        let mut about = "The tool's whole input, as plain text".to_owned();
        if let Some(definition) = grammar.get("definition").text()? {
            let syntax = grammar.get("syntax").text_or_empty()?;
            about += &format!(", which must match this {syntax} grammar:\n{definition}");
            format.warn("is shown to the model, but not enforced");
        }
        let input = json!({"type": "string", "description": about});
        Ok(Self {
            name: name(field)?,
            form: ToolForm::Custom,
            description: field.get("description").text()?.map(str::to_owned),
            parameters: json!({"type": "object", "properties": {CUSTOM_INPUT: input}, "required": [CUSTOM_INPUT]}),
            is_strict: false,
        })
    }

    /// The client's own description and parameters beat ours.
    fn builtin(field: &JsonField, name: &'a str, form: ToolForm, known: BuiltinDefinition) -> Result<Self> {
        let parameters = field.get("parameters").object()?;
        Ok(Self {
            name,
            form,
            description: Some(field.get("description").text()?.unwrap_or(known.description).to_owned()),
            parameters: if parameters.is_present() { parameters.value.clone() } else { known.parameters },
            is_strict: field.get("strict").is_set()?,
        })
    }

    pub fn definition(self, qualified_name: &str, preface: &str) -> Value {
        let description = match self.description {
            own if preface.is_empty() => own,
            None => Some(preface.to_owned()),
            Some(own) => Some(format!("{preface}{PARAGRAPH}{own}")),
        };
        let function = json!({
            "name": qualified_name,
            "description": description,
            "parameters": self.parameters,
            "strict": self.is_strict.then_some(true),
        });
        json!({"type": "function", "function": without_nulls(function)})
    }
}
