//! A tool as its client knows it, which decides how the model's calls go back.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::builtins::ItemTool;

/// The one argument of a custom tool.
pub const CUSTOM_INPUT: &str = "input";

#[derive(Clone, Copy, PartialEq)]
pub enum ToolForm {
    Function,
    /// A tool that takes free text.
    Custom,
    Item(ItemTool),
}

#[derive(Clone, PartialEq)]
pub struct ClientTool {
    pub name: String,
    pub namespace: Option<String>,
    pub form: ToolForm,
    /// Anthropic's `eager_input_streaming`.
    pub is_eager: Option<bool>,
}

/// A request's tools, by the name that the model sees.
#[derive(Default)]
pub struct ClientTools(pub(super) HashMap<String, ClientTool>);

impl ClientTools {
    pub fn of(&self, name: &str) -> ClientTool {
        let undeclared = || ClientTool {
            name: name.to_owned(),
            namespace: None,
            form: ToolForm::Function,
            is_eager: None,
        };
        self.0.get(name).cloned().unwrap_or_else(undeclared)
    }
}

/// The name that the model sees. It depends on nothing else, so past calls keep theirs.
pub fn qualified_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        None | Some("") => name.to_owned(),
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
    }
}

pub fn custom_arguments(input: &str) -> Value {
    json!({CUSTOM_INPUT: input})
}

/// The text of a call to a custom tool. If the model wrote no single text, the tool gets all that it wrote.
pub fn custom_input(arguments: &str) -> String {
    let map: serde_json::Map<String, Value> = serde_json::from_str(arguments).unwrap_or_default();
    match map.values().collect::<Vec<_>>()[..] {
        [] => String::new(),
        [Value::String(input)] => input.clone(),
        _ => arguments.to_owned(),
    }
}

/// When a call's arguments go out. Some clients complete the JSON of a call that was cut off, and run it.
#[derive(Clone, Copy)]
pub enum CallDelivery {
    Whole,
    WholeUnlessEager,
    /// The arguments go out as they are written, unless the tool says that it is not eager.
    InPieces,
}

impl CallDelivery {
    /// Whether a call to this tool waits for its end before any of it goes out.
    pub fn holds_back(self, tool: &ClientTool) -> bool {
        match self {
            // Other forms are not JSON on the wire, so nothing would show that one is broken.
            _ if tool.form != ToolForm::Function => true,
            Self::Whole => true,
            Self::WholeUnlessEager => tool.is_eager != Some(true),
            Self::InPieces => tool.is_eager == Some(false),
        }
    }
}
