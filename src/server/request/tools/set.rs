//! Reads a list of tools, and the choice among them.

use super::builtins::ItemTool;
use super::client::{ClientTool, ClientTools, qualified_name};
use super::declaration::{self, ToolDeclaration};
use crate::server::error::Result;
use crate::server::request::field::JsonField;
use crate::server::request::limits::check_limit;
use crate::{Tool, ToolChoice};

/// How the result of a search shows a tool that the prompt does not list.
pub fn announcement(tool: &Tool) -> String {
    format!("You may now call this function: {}", tool.definition()["function"])
}

/// Reads a list of tools, or one.
pub fn list(field: &JsonField) -> Result<Vec<Tool>> {
    let mut tool_set = ToolSet::new(usize::MAX);
    tool_set.add_all(field)?;
    Ok(tool_set.tools)
}

pub struct ToolSet {
    pub tools: Vec<Tool>,
    pub client_tools: ClientTools,
    pub(super) max_tools: usize,
}

impl ToolSet {
    pub fn new(max_tools: usize) -> Self {
        Self { tools: Vec::new(), client_tools: ClientTools::default(), max_tools }
    }

    pub fn add_all(&mut self, list: &JsonField) -> Result<()> {
        let tools = if list.value.is_object() { vec![list.clone()] } else { list.items()? };
        let is_hosted_search = |tool: &JsonField| {
            tool.value["type"].as_str().is_some_and(|kind| kind.starts_with("tool_search_tool"))
        };
        let client_searches = !tools.iter().any(is_hosted_search);
        for tool in tools {
            if tool.value["type"] == "namespace" {
                self.add_namespace(&tool)?;
                continue;
            }
            // Anthropic's deferred tool is shown where the client refers to it. We run no search ourselves.
            let is_deferred = tool.value["defer_loading"] == true && tool.get("input_schema").is_present();
            if let Some(added) = self.declare(&tool, None, "")? {
                self.tools.push(if is_deferred && client_searches { added.unlisted() } else { added });
            }
        }
        Ok(())
    }

    fn add_namespace(&mut self, namespace: &JsonField) -> Result<()> {
        let name = declaration::name(namespace)?;
        // The model reads what the tools have in common once, with the first.
        let mut preface = namespace.get("description").text_or_empty()?;
        for member in namespace.get("tools").items()? {
            let added = self.declare(&member, Some(name), std::mem::take(&mut preface))?;
            self.tools.extend(added);
        }
        Ok(())
    }

    /// Notes how the client knows a tool, and gives the function that stands for it.
    fn declare(&mut self, field: &JsonField, namespace: Option<&str>, preface: &str) -> Result<Option<Tool>> {
        let kind = field.get("type").keyword()?.unwrap_or("function".into());
        let Some(declared) = ToolDeclaration::read(field, &kind)? else {
            field.warn(format_args!(
                "is left out: it is of type {kind:.64}, which this server cannot run or describe"
            ));
            return Ok(None);
        };
        let qualified_name = qualified_name(namespace, declared.name);
        let client_tool = ClientTool {
            name: declared.name.into(),
            namespace: namespace.map(Into::into),
            form: declared.form,
            is_eager: field.get("eager_input_streaming").flag()?,
        };
        check_limit("tools", self.tools.len() + 1, self.max_tools, "--max-tools")?;
        match self.client_tools.0.insert(qualified_name.clone(), client_tool.clone()) {
            Some(earlier) if earlier != client_tool => {
                return Err(field.invalid(format_args!(
                    "has the name {qualified_name:?}, as another tool has; rename one"
                )));
            }
            _ => {}
        }
        // OpenAI's chat form is what templates are written for, so it reaches them untouched.
        let is_chat_form = field.value["function"].is_object() && namespace.is_none();
        let definition =
            if is_chat_form { field.value.clone() } else { declared.definition(&qualified_name, preface) };
        Ok(Some(Tool::from_definition(definition)))
    }

    /// Adds the tools of an item that stands before the dialogue, or was stored without its place.
    pub fn add_found(&mut self, item: &JsonField) -> Result<()> {
        let mut found = Self::new(self.max_tools);
        found.add_all(&item.get("tools"))?;
        let is_search_result = item.value["type"] == "tool_search_output";
        for tool in found.tools {
            if !self.client_tools.0.contains_key(tool.name()) {
                self.client_tools.0.insert(tool.name().to_owned(), found.client_tools.of(tool.name()));
                self.tools.push(if is_search_result { tool.unlisted() } else { tool });
            }
        }
        check_limit("tools", self.tools.len(), self.max_tools, "--max-tools")
    }

    /// Reads `tool_choice`: a word, an object whose `type` is such a word, or an object that names tools.
    pub fn choice(&self, field: &JsonField) -> Result<ToolChoice> {
        let kind = if field.value.is_object() { field.get("type") } else { field.clone() };
        Ok(match kind.keyword()?.as_deref() {
            None if field.value["name"].is_null() => ToolChoice::Auto,
            Some("auto") => ToolChoice::Auto,
            Some("none") => ToolChoice::None,
            Some("required" | "any") => ToolChoice::Required,
            Some("allowed_tools") => self.allowed(&field.nested_or_self("allowed_tools"))?,
            _ => match self.named_by(field).into_iter().next() {
                Some(name) => ToolChoice::Named(name),
                None => {
                    return Err(field.invalid("must be auto, none or required, or name a tool in `tools`"));
                }
            },
        })
    }

    fn allowed(&self, field: &JsonField) -> Result<ToolChoice> {
        let mode = field.get("mode");
        let required = match mode.keyword()?.as_deref() {
            None | Some("auto") => false,
            Some("required") => true,
            Some(_) => return Err(mode.invalid("must be auto or required")),
        };
        let entries = field.get("tools").items()?;
        check_limit("tool_choice", entries.len(), self.max_tools, "--max-tools")?;
        let mut names = Vec::new();
        for entry in entries {
            let named = self.named_by(&entry);
            if named.is_empty() {
                entry.warn("names no tool that the model has");
            }
            names.extend(named);
            names.sort_unstable();
            names.dedup();
        }
        Ok(if names.is_empty() && !required {
            ToolChoice::None
        } else {
            ToolChoice::Allowed { names, required }
        })
    }

    /// The model's names for the tools that a choice refers to.
    fn named_by(&self, field: &JsonField) -> Vec<String> {
        let kind = field.value["type"].as_str().unwrap_or_default();
        let reference = field.nested_or_self("function").nested_or_self("custom").value;
        let name =
            reference["name"].as_str().or(ItemTool::of_type(kind).map(ItemTool::name)).unwrap_or_default();
        let namespace = reference["namespace"].as_str();
        let exact = qualified_name(namespace, name);
        if kind != "namespace" && self.client_tools.0.contains_key(&exact) {
            return vec![exact];
        }
        let is_meant = |client_tool: &ClientTool| match kind {
            "namespace" => client_tool.namespace.as_deref() == Some(name),
            _ => namespace.is_none() && client_tool.name == name,
        };
        let names = self.tools.iter().map(Tool::name);
        names.filter(|&name| is_meant(&self.client_tools.0[name])).map(str::to_owned).collect()
    }
}
