//! A module's variables, and where its kernels are.
//!
//! Loading parses no kernel. Each is parsed when it is first asked for.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use super::source_map::FileTable;
use super::text::{self, Declaration};
use crate::memory::DeviceMemory;

/// What a name outside the kernels stands for.
#[derive(Clone, Copy)]
pub(super) enum Symbol {
    /// A `.global` or `.const` variable, at this address.
    Global(u64),
    /// A shared array of this size. With size zero, it is the launch's dynamic shared memory.
    Shared(usize),
}

#[derive(Default)]
pub struct PtxModule {
    text: String,
    /// The text of each kernel, from its parameters to its closing brace.
    entries: BTreeMap<String, Range<usize>>,
    pub(super) symbols: HashMap<String, Symbol>,
    pub(super) files: Arc<FileTable>,
}

impl PtxModule {
    /// The module's variables are allocated on `device`.
    pub fn load(source: &str, memory: &mut DeviceMemory, device: usize) -> Result<Self, String> {
        let text = text::without_comments(source);
        let mut module = Self::default();
        let mut files = FileTable::new();
        let mut rest = text.trim_start();
        if !rest.starts_with(".version") {
            return Err("the module is not PTX text, which starts with `.version`".into());
        }
        while !rest.is_empty() {
            let len =
                item_len(rest).ok_or_else(|| format!("the module ends inside {:?}", first_words(rest)))?;
            let item = rest[..len].trim_end_matches(';');
            let mut directives = item.split_whitespace();
            match directives.find(|word| !matches!(*word, ".visible" | ".weak" | ".extern" | ".common")) {
                Some(".entry") => {
                    let (name, _) = text::split_name(directives.next().unwrap_or_default());
                    let start = text.len() - rest.len();
                    let parameters = item.find('(').ok_or_else(|| format!("{name} has no parameter list"))?;
                    module.entries.insert(name.to_owned(), start + parameters..start + len);
                }
                Some(".global" | ".const") => {
                    module.add_global(&Declaration::parse(item)?, memory, device)?
                }
                Some(".shared") => {
                    let array = Declaration::parse(item)?;
                    module.symbols.insert(array.name.to_owned(), Symbol::Shared(array.bytes));
                }
                Some(".file") => {
                    let number = directives.next().and_then(|number| number.parse().ok());
                    // The folder may be a string of its own.
                    let parts: Vec<_> = item.split('"').skip(1).step_by(2).collect();
                    files.insert(number.ok_or("a `.file` has no number")?, parts.join("/"));
                }
                _ => {}
            }
            rest = rest[len..].trim_start();
        }
        Ok(Self { text, files: Arc::new(files), ..module })
    }

    pub fn kernel_names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// A kernel's text from its list of parameters on, if the module has that kernel.
    pub fn kernel_text(&self, name: &str) -> Option<&str> {
        Some(&self.text[self.entries.get(name)?.clone()])
    }

    /// The addresses of the module's variables.
    pub fn allocations(&self) -> impl Iterator<Item = u64> {
        self.symbols.values().filter_map(|symbol| match symbol {
            Symbol::Global(address) => Some(*address),
            Symbol::Shared(_) => None,
        })
    }

    fn add_global(
        &mut self,
        variable: &Declaration,
        memory: &mut DeviceMemory,
        device: usize,
    ) -> Result<(), String> {
        let mut bytes = Vec::new();
        for value in variable.values.split(['{', ',', '}']).map(str::trim).filter(|value| !value.is_empty()) {
            let bits = text::literal(value, variable.item).or_else(|| self.address(value));
            let bits = bits.ok_or_else(|| format!("cannot read the value `{value}` of {}", variable.name))?;
            bytes.extend_from_slice(&bits.to_le_bytes()[..variable.item.bytes()]);
        }
        bytes.resize(variable.bytes.max(bytes.len()), 0);
        let address = memory.allocate(device, bytes.len());
        self.symbols.insert(variable.name.to_owned(), Symbol::Global(address));
        memory.upload(address, &bytes)
    }

    /// The value of `table`, `generic(table)` or `generic(table)+8`.
    fn address(&self, text: &str) -> Option<u64> {
        let (name, offset) = text.split_once('+').unwrap_or((text, "0"));
        match self.symbols.get(name.trim_start_matches("generic(").trim_end_matches(')'))? {
            Symbol::Global(address) => address.checked_add(offset.parse().ok()?),
            Symbol::Shared(_) => None,
        }
    }
}

/// The length of the directive, declaration or function that a text starts with.
fn item_len(text: &str) -> Option<usize> {
    if [".version", ".target", ".address_size", ".file"].iter().any(|directive| text.starts_with(directive)) {
        return Some(text::split_line(text).0.len());
    }
    let end = text.find([';', '=', '{'])?;
    match text.as_bytes()[end] {
        b'{' => text::braced_len(text),
        _ => Some(text.find(';')? + 1),
    }
}

fn first_words(text: &str) -> String {
    text.chars().take(60).collect()
}
