//! Follows the tools through the changes in a history, and resolves each reference to a definition.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::builtins::ItemTool;
use super::client::qualified_name;
use super::declaration;
use super::set::ToolSet;
use crate::server::error::Result;
use crate::server::request::field::JsonField;
use crate::server::request::limits::check_limit;
use crate::{Change, Tool};

pub struct ToolChanges {
    /// Has the latest definition of every tool so far, removed or not.
    defined: ToolSet,
    /// Each tool's place in `defined`.
    places: HashMap<String, usize>,
    namespaces: HashMap<String, BTreeSet<String>>,
    callable: BTreeSet<String>,
    /// What the current message adds, by place, and what it removes.
    added: BTreeMap<usize, Tool>,
    removed: BTreeSet<String>,
    /// The tools named so far. They are limited, as a short reference to a namespace names many.
    named: usize,
    max_named: usize,
}

impl ToolChanges {
    pub fn new(first: ToolSet, max_named: usize) -> Result<Self> {
        let mut changes = Self {
            defined: ToolSet::new(first.max_tools),
            places: HashMap::new(),
            namespaces: HashMap::new(),
            callable: BTreeSet::new(),
            added: BTreeMap::new(),
            removed: BTreeSet::new(),
            named: 0,
            max_named,
        };
        changes.callable = changes.define_all(first)?.into_iter().collect();
        Ok(changes)
    }

    /// Takes in a list of definitions, or one, and gives their names.
    pub fn define(&mut self, list: &JsonField) -> Result<Vec<String>> {
        let mut tools = ToolSet::new(self.defined.max_tools);
        tools.add_all(list)?;
        self.define_all(tools)
    }

    fn define_all(&mut self, set: ToolSet) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for tool in set.tools {
            let name = tool.name().to_owned();
            let client_tool = set.client_tools.of(&name);
            if let Some(namespace) = &client_tool.namespace {
                self.namespaces.entry(namespace.clone()).or_default().insert(name.clone());
            }
            self.defined.client_tools.0.insert(name.clone(), client_tool);
            if let Some(&place) = self.places.get(&name) {
                self.defined.tools[place] = tool;
            } else {
                self.places.insert(name.clone(), self.defined.tools.len());
                self.defined.tools.push(tool);
            }
            names.push(name);
        }
        check_limit("tools", self.defined.tools.len(), self.defined.max_tools, "--max-tools")?;
        Ok(names)
    }

    /// The model's names for the tools that a reference selects.
    pub fn resolve(&self, reference: &JsonField) -> Result<Vec<String>> {
        let kind = reference.get("type").required_text()?;
        let names = match kind {
            "tool_reference" | "function" | "custom" => {
                let namespace = declaration::namespace(reference)?;
                vec![qualified_name(namespace, declaration::name(reference)?)]
            }
            "namespace" => {
                let members = self.namespaces.get(declaration::name(reference)?);
                members.into_iter().flatten().cloned().collect()
            }
            _ => Vec::from_iter(ItemTool::of_type(kind).map(|tool| tool.name().to_owned())),
        };
        if !names.iter().any(|name| self.places.contains_key(name)) {
            reference.warn("names no tool that the model has");
        }
        Ok(names)
    }

    pub fn add(&mut self, names: &[String]) -> Result<()> {
        self.count(names.len())?;
        for name in names {
            let Some(&place) = self.places.get(name) else { continue };
            let tool = &mut self.defined.tools[place];
            if !tool.is_listed() {
                *tool = Tool::from_definition(tool.definition().clone());
            }
            self.added.insert(place, tool.clone());
            self.removed.remove(name);
            self.callable.insert(name.clone());
        }
        Ok(())
    }

    /// Adds the tools that a search has found. Its result shows them, and the same ones may turn up again.
    pub fn add_found(&mut self, list: &JsonField) -> Result<()> {
        let mut found = ToolSet::new(self.defined.max_tools);
        found.add_all(list)?;
        found.tools.retain(|tool| !self.callable.contains(tool.name()));
        for name in self.define_all(found)? {
            let place = self.places[&name];
            self.added.insert(place, self.defined.tools[place].clone().unlisted());
            self.callable.insert(name);
        }
        Ok(())
    }

    pub fn remove(&mut self, names: Vec<String>) -> Result<()> {
        self.count(names.len())?;
        for name in names {
            if let Some(place) = self.places.get(&name) {
                self.added.remove(place);
            }
            self.callable.remove(&name);
            self.removed.insert(name);
        }
        Ok(())
    }

    /// Removes every tool that the current message has not added.
    pub fn remove_all_but_added(&mut self) -> Result<()> {
        let others = self.callable.iter().filter(|&name| !self.added.contains_key(&self.places[name]));
        self.remove(others.cloned().collect())
    }

    fn count(&mut self, more: usize) -> Result<()> {
        self.named += more;
        check_limit("tools", self.named, self.max_named, "--max-json-values")
    }

    /// What the current message has changed.
    pub fn take_change(&mut self) -> Change {
        let mut change = Change::removing(std::mem::take(&mut self.removed));
        change.added_tools = std::mem::take(&mut self.added).into_values().collect();
        change
    }

    /// The tools that the reply may call.
    pub fn into_callable(mut self) -> ToolSet {
        self.defined.tools.retain(|tool| self.callable.contains(tool.name()));
        self.defined.client_tools.0.retain(|name, _| self.callable.contains(name));
        self.defined
    }
}
