//! Writes past calls as the model would, for a template that does not show them.

use serde_json::{Map, Value};

use super::encoder::Encoder;
use crate::{CallSyntax, ToolCall};

/// The calls as escaped text: the syntax's tags count as markers, and the caller's names and values do not.
pub fn write(calls: &[ToolCall], syntax: CallSyntax, encoder: &Encoder) -> String {
    let write_one = |call: &ToolCall| {
        let arguments = encoder.escape_markers_in_json(&call.argument_map().into());
        let name = encoder.escape_markers(&call.name);
        let list = |argument| tagged(arguments.as_object(), argument);
        match syntax {
            CallSyntax::Json => {
                format!(
                    "<tool_call>\n{{\"name\": {}, \"arguments\": {arguments}}}\n</tool_call>",
                    Value::from(name)
                )
            }
            CallSyntax::Glm => {
                let list =
                    list(|key, value| format!("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"));
                format!("<tool_call>{name}{list}</tool_call>")
            }
            CallSyntax::Invoke => {
                let list = list(|key, value| format!("<parameter name=\"{key}\">{value}</parameter>\n"));
                format!(
                    "<minimax:tool_call>\n<invoke name=\"{name}\">\n{list}</invoke>\n</minimax:tool_call>"
                )
            }
            CallSyntax::Function => {
                let list = list(|key, value| format!("<parameter={key}>\n{value}\n</parameter>\n"));
                format!("<tool_call>\n<function={name}>\n{list}</function>\n</tool_call>")
            }
        }
    };
    calls.iter().map(write_one).collect::<Vec<_>>().join("\n")
}

/// Strings are written raw, and all else as JSON.
fn tagged(arguments: Option<&Map<String, Value>>, argument: fn(&str, &str) -> String) -> String {
    let raw = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    arguments.into_iter().flatten().map(|(key, value)| argument(key, &raw(value))).collect()
}
