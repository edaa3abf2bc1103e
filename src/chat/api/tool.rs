//! A tool's definition.

use std::sync::Arc;

use serde_json::{Value, json};

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    definition: Arc<Value>,
    is_listed: bool,
}

impl Tool {
    /// A tool whose arguments have the JSON Schema `parameters`.
    pub fn new(name: &str, description: &str, parameters: Value) -> Self {
        let function = json!({"name": name, "description": description, "parameters": parameters});
        Self::from_definition(json!({"type": "function", "function": function}))
    }

    /// A tool from OpenAI's `{"type": "function", "function": {…}}`, which reaches the template as it is.
    pub fn from_definition(definition: Value) -> Self {
        Self { definition: Arc::new(definition), is_listed: true }
    }

    /// The same tool, left out of the prompt's list, for one whose definition is in the history as the result
    /// of a search. It may be called, and adding it to a conversation keeps the cache.
    pub fn unlisted(self) -> Self {
        Self { is_listed: false, ..self }
    }

    /// Whether the prompt lists the tool.
    pub fn is_listed(&self) -> bool {
        self.is_listed
    }

    /// The tool's name.
    pub fn name(&self) -> &str {
        self.definition["function"]["name"].as_str().unwrap_or_default()
    }

    /// Whether the definition has `"strict": true`. A grammar then holds the tool's calls to their schema.
    pub fn is_strict(&self) -> bool {
        self.definition["function"]["strict"] == true
    }

    /// The JSON Schema of the tool's arguments, or null if it has none.
    pub fn parameters(&self) -> &Value {
        &self.definition["function"]["parameters"]
    }

    /// The whole definition, in OpenAI's form.
    pub fn definition(&self) -> &Value {
        &self.definition
    }
}
