//! Tools that a client runs but declares by their type alone. Hosted models know them; ours must be told.

use serde_json::{Value, json};

use crate::server::json::{merged, without_nulls};

pub struct BuiltinDefinition {
    pub description: &'static str,
    pub parameters: Value,
}

fn definition(description: &'static str, properties: Value, required: &[&str]) -> BuiltinDefinition {
    BuiltinDefinition {
        description,
        parameters: json!({"type": "object", "properties": properties, "required": required}),
    }
}

fn string(description: &str) -> Value {
    json!({"type": "string", "description": description})
}

fn integer(description: &str) -> Value {
    json!({"type": "integer", "description": description})
}

fn list(kind: &str, description: &str) -> Value {
    json!({"type": "array", "items": {"type": kind}, "description": description})
}

fn one_of(names: &[&str]) -> Value {
    json!({"type": "string", "enum": names})
}

/// Anthropic's types are a name and a date. Their calls are ordinary `tool_use` blocks.
pub fn anthropic(kind: &str) -> Option<BuiltinDefinition> {
    let (name, date) = kind.rsplit_once('_')?;
    date.parse::<u32>().ok()?;
    Some(match name {
        "bash" => {
            let restart = json!({"type": "boolean", "description": "Starts a fresh shell instead"});
            let properties = json!({"command": string("What to run"), "restart": restart});
            definition("Runs a command in a bash shell that keeps its state.", properties, &[])
        }
        "text_editor" => {
            let mut properties = editor_properties(&["view", "create", "str_replace", "insert"]);
            // Before Claude 4, the text to insert was `new_str`.
            if date < "20250429" {
                properties["command"] = one_of(&["view", "create", "str_replace", "insert", "undo_edit"]);
                properties["insert_text"] = Value::Null;
                properties["new_str"] = string("For str_replace and insert: the new text");
            }
            definition("Views, creates and edits files.", without_nulls(properties), &["command", "path"])
        }
        "memory" => {
            let editing = editor_properties(&["view", "create", "str_replace", "insert", "delete", "rename"]);
            let renaming = json!({"old_path": string("For rename"), "new_path": string("For rename")});
            let description = "Keeps notes between conversations, as files under /memories.";
            definition(description, merged(editing, renaming), &["command"])
        }
        "computer" => {
            let actions =
                ["key", "type", "mouse_move", "left_click", "right_click", "double_click", "screenshot"];
            let properties = json!({
                "action": one_of(&actions),
                "coordinate": list("integer", "x and y, in pixels"),
                "text": string("What to type, or keys such as ctrl+s"),
            });
            definition("Uses the mouse and the keyboard.", properties, &["action"])
        }
        "wait" => {
            let properties = json!({"timeout_seconds": integer("The longest wait")});
            definition("Waits until a running tool has a result.", properties, &[])
        }
        _ => return None,
    })
}

fn editor_properties(commands: &[&str]) -> Value {
    json!({
        "command": one_of(commands),
        "path": string("A file or a folder"),
        "view_range": list("integer", "For view: the first and the last line"),
        "file_text": string("For create"),
        "old_str": string("For str_replace: text that occurs exactly once"),
        "new_str": string("For str_replace: what takes its place"),
        "insert_line": integer("For insert: the line that the text follows, or 0"),
        "insert_text": string("For insert"),
    })
}

/// A tool of OpenAI's Responses, whose calls are items of a type of their own.
#[derive(Clone, Copy, PartialEq)]
pub enum ItemTool {
    LocalShell,
    Shell,
    ApplyPatch,
    ToolSearch,
    Computer,
}

impl ItemTool {
    pub fn of_type(kind: &str) -> Option<Self> {
        let kind = kind.strip_suffix("_use_preview").unwrap_or(kind);
        let all = [Self::LocalShell, Self::Shell, Self::ApplyPatch, Self::ToolSearch, Self::Computer];
        all.into_iter().find(|tool| tool.name() == kind)
    }

    /// The tool's type, which the model sees as its name. Its items are `NAME_call` and `NAME_call_output`.
    pub fn name(self) -> &'static str {
        match self {
            Self::LocalShell => "local_shell",
            Self::Shell => "shell",
            Self::ApplyPatch => "apply_patch",
            Self::ToolSearch => "tool_search",
            Self::Computer => "computer",
        }
    }

    /// The shell and the tool search may also be declared for a hosted service to run.
    pub fn is_run_by_client(self, declared: &Value) -> bool {
        match self {
            Self::Shell => declared["environment"]["type"].as_str().is_none_or(|place| place == "local"),
            Self::ToolSearch => declared["execution"] == "client",
            _ => true,
        }
    }

    pub fn definition(self) -> BuiltinDefinition {
        match self {
            Self::LocalShell => {
                let properties = json!({
                    "command": list("string", "The program and its arguments"),
                    "working_directory": string("Where to run it"),
                    "timeout_ms": integer("The longest that it may take"),
                });
                definition("Runs a program.", properties, &["command"])
            }
            Self::Shell => {
                let properties = json!({
                    "commands": list("string", "Command lines"),
                    "timeout_ms": integer("The longest that they may take"),
                });
                definition("Runs shell commands, one after another.", properties, &["commands"])
            }
            Self::ApplyPatch => {
                let diff = "To create: each line after a +. To update: hunks that start with a line @@, \
                            whose lines start with a space, - or +";
                let properties = json!({
                    "type": one_of(&["create_file", "update_file", "delete_file"]),
                    "path": string("The file"),
                    "diff": string(diff),
                });
                definition("Creates, changes or deletes one file.", properties, &["type", "path"])
            }
            Self::ToolSearch => {
                definition("Finds more tools.", json!({"query": string("What they should do")}), &["query"])
            }
            Self::Computer => {
                let properties = json!({
                    "type": one_of(&["click", "double_click", "move", "keypress", "type", "wait", "screenshot"]),
                    "x": integer("In pixels"),
                    "y": integer("In pixels"),
                    "button": one_of(&["left", "right"]),
                    "keys": list("string", "For keypress"),
                    "text": string("For type"),
                });
                definition("Uses the mouse and the keyboard.", properties, &["type"])
            }
        }
    }

    /// The fields of a call's item.
    pub fn item(self, arguments: Value) -> Value {
        match self {
            Self::LocalShell => json!({"action": merged(json!({"type": "exec", "env": {}}), arguments)}),
            Self::Shell => json!({"action": arguments}),
            Self::ApplyPatch => json!({"operation": arguments}),
            Self::ToolSearch => json!({"arguments": arguments, "execution": "client"}),
            Self::Computer => json!({"action": arguments, "pending_safety_checks": []}),
        }
    }

    /// The reverse of [`Self::item`], without what we or the client's SDK filled in, so that a reply is replayed.
    pub fn arguments(self, item: &Value) -> Value {
        let key = match self {
            Self::ApplyPatch => "operation",
            Self::ToolSearch => "arguments",
            _ => "action",
        };
        let mut arguments = without_nulls(item[key].clone());
        if let Some(map) = arguments.as_object_mut().filter(|_| self == Self::LocalShell) {
            map.retain(|key, value| key != "type" && *value != json!({}));
        }
        arguments
    }
}
