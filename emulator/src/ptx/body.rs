//! Parses a kernel's body into lines whose names are resolved.
//!
//! Invariant: a name means its declaration in the innermost braces around it, as inline assembly requires.
//! A name with no declaration becomes [`Operand::Unknown`], which no instruction accepts.

use std::collections::HashMap;

use super::module::{PtxModule, Symbol};
use super::source_map::SourceMap;
use super::special::SPECIAL_REGISTERS;
use super::text::{self, Declaration};
use crate::memory::{LOCAL, shared_address};
use crate::number::Type;

#[derive(Clone, Debug)]
pub enum Operand {
    /// An index into [`KernelBody::variables`].
    Variable(usize),
    /// An index into [`SPECIAL_REGISTERS`].
    Special(usize),
    /// A number, or the address of a symbol.
    Literal(u64),
    /// The `pc` of the instruction after a label.
    Label(usize),
    Negated(Box<Operand>),
    /// `[base+offset]`
    Address(Box<Operand>, u64),
    /// `{a, b}`, `a|b`, or the labels of a `.branchtargets`.
    List(Vec<Operand>),
    /// `_`
    Sink,
    Unknown,
}

#[derive(Clone, Copy, PartialEq)]
pub enum VariableKind {
    Predicate,
    /// Up to 32 bits.
    Narrow,
    Wide,
}

pub struct InstructionLine<'a> {
    pub guard: Option<Operand>,
    /// The opcode and its modifiers, split at the dots.
    pub opcode: Vec<&'a str>,
    pub operands: Vec<Operand>,
}

pub struct KernelBody<'a> {
    pub lines: Vec<InstructionLine<'a>>,
    pub variables: Vec<VariableKind>,
    pub source_map: SourceMap,
    pub shared_arrays: Vec<usize>,
    pub local_bytes: usize,
}

/// What a name in a kernel stands for.
#[derive(Clone, Copy)]
enum NameBinding<'a> {
    Variable(usize),
    /// `%r<count>`, which declares `%r0` and those after it.
    Family {
        first: usize,
        count: usize,
    },
    Address(u64),
    Label(usize),
    Targets(&'a str),
}

#[derive(Default)]
struct Scope<'a> {
    parent: Option<usize>,
    names: HashMap<&'a str, NameBinding<'a>>,
}

pub struct BodyParser<'a> {
    module: &'a PtxModule,
    body: KernelBody<'a>,
    scopes: Vec<Scope<'a>>,
    scope: usize,
    /// The text and scope of each instruction. They are resolved last, as a branch may precede its label.
    instructions: Vec<(&'a str, usize)>,
}

impl<'a> BodyParser<'a> {
    pub fn new(module: &'a PtxModule) -> Self {
        let body = KernelBody {
            lines: Vec::new(),
            variables: Vec::new(),
            source_map: SourceMap::new(module.files.clone()),
            shared_arrays: Vec::new(),
            local_bytes: 0,
        };
        Self { module, body, scopes: vec![Scope::default()], scope: 0, instructions: Vec::new() }
    }

    pub fn define(&mut self, name: &'a str, address: u64) {
        self.declare(name, NameBinding::Address(address));
    }

    pub fn parse(mut self, text: &'a str) -> Result<KernelBody<'a>, String> {
        let mut rest = text.trim_start();
        while !rest.is_empty() {
            rest = self.read_item(rest)?.trim_start();
        }
        self.add_instruction("ret");
        for (text, scope) in std::mem::take(&mut self.instructions) {
            self.scope = scope;
            let line = self.line(text);
            self.body.lines.push(line);
        }
        Ok(self.body)
    }

    /// Reads a brace, a label or a statement, and returns what follows it.
    fn read_item(&mut self, text: &'a str) -> Result<&'a str, String> {
        if let Some(rest) = text.strip_prefix('{') {
            self.scopes.push(Scope { parent: Some(self.scope), names: HashMap::new() });
            self.scope = self.scopes.len() - 1;
            return Ok(rest);
        }
        if let Some(rest) = text.strip_prefix('}') {
            self.scope = self.scopes[self.scope].parent.ok_or("a brace closes nothing")?;
            return Ok(rest);
        }
        if let Some(rest) = text.strip_prefix(".loc").filter(|rest| rest.starts_with([' ', '\t'])) {
            let (directive, rest) = text::split_line(rest);
            self.body.source_map.read_loc(directive);
            return Ok(rest);
        }
        let (label, after_name) = text::split_name(text);
        if let Some(rest) = after_name.trim_start_matches([' ', '\t']).strip_prefix(':') {
            let Some(list) = rest.trim_start().strip_prefix(".branchtargets") else {
                self.declare(label, NameBinding::Label(self.instructions.len()));
                return Ok(rest);
            };
            let (list, rest) = list.split_once(';').ok_or("a list of branch targets does not end")?;
            self.declare(label, NameBinding::Targets(list));
            return Ok(rest);
        }
        let (statement, rest) = text.split_once(';').ok_or("the last statement does not end")?;
        let directive = statement.strip_prefix('.').map(text::split_name);
        match directive {
            Some(("reg", declaration)) => self.declare_registers(declaration)?,
            Some(("shared", _)) => {
                let array = Declaration::parse(statement)?;
                let address = self.add_shared(array.bytes);
                self.define(array.name, address);
            }
            Some(("local", _)) => {
                let array = Declaration::parse(statement)?;
                self.define(array.name, LOCAL + self.body.local_bytes as u64);
                self.body.local_bytes += array.bytes.next_multiple_of(16);
            }
            // The last two only serve a call, which is unsupported itself.
            Some(("pragma" | "param" | "callprototype", _)) => {}
            _ if statement.is_empty() => {}
            _ => self.add_instruction(statement),
        }
        Ok(rest)
    }

    fn add_instruction(&mut self, text: &'a str) {
        self.instructions.push((text, self.scope));
        self.body.source_map.add_instruction(text);
    }

    fn add_shared(&mut self, bytes: usize) -> u64 {
        if bytes == 0 {
            return shared_address(0);
        }
        self.body.shared_arrays.push(bytes);
        shared_address(self.body.shared_arrays.len())
    }

    fn declare(&mut self, name: &'a str, binding: NameBinding<'a>) {
        self.scopes[self.scope].names.insert(name, binding);
    }

    /// Takes the text after `.reg`, such as `.b32 %r<9>, low`.
    fn declare_registers(&mut self, text: &'a str) -> Result<(), String> {
        let unreadable = || format!("cannot read the declaration `.reg {}`", text.trim());
        let (ty, names) = text::split_name(text.trim_start().strip_prefix('.').ok_or_else(unreadable)?);
        let kind = match Type::parse(ty) {
            Some(ty) if ty.bits() == 64 => VariableKind::Wide,
            Some(_) => VariableKind::Narrow,
            None if ty == "pred" => VariableKind::Predicate,
            None => return Err(unreadable()),
        };
        for name in text::split_list(names) {
            let first = self.body.variables.len();
            if let Some((family, count)) = name.split_once('<') {
                let count = count.trim_end_matches('>').parse().map_err(|_| unreadable())?;
                self.body.variables.resize(first + count, kind);
                self.declare(family, NameBinding::Family { first, count });
            } else {
                self.body.variables.push(kind);
                self.declare(name, NameBinding::Variable(first));
            }
        }
        Ok(())
    }

    fn line(&mut self, text: &'a str) -> InstructionLine<'a> {
        let (guard, text) = match text.strip_prefix('@').and_then(|rest| rest.split_once(char::is_whitespace))
        {
            Some((guard, rest)) => (Some(self.operand(guard, Type::F32)), rest.trim_start()),
            None => (None, text),
        };
        let end = text.find(|c: char| c.is_whitespace() || "{[%".contains(c));
        let (opcode, operands) = text.split_at(end.unwrap_or(text.len()));
        let fraction = if opcode.ends_with("f64") { Type::F64 } else { Type::F32 };
        let operands = text::split_list(operands).map(|operand| self.operand(operand, fraction)).collect();
        InstructionLine { guard, opcode: opcode.split('.').collect(), operands }
    }

    /// `fraction` is the type of a decimal fraction.
    fn operand(&mut self, text: &'a str, fraction: Type) -> Operand {
        let text = text.trim();
        if let Some(inner) = text.strip_prefix('[') {
            let inner = inner.trim_end_matches(']');
            let (base, offset) = inner.split_once('+').unwrap_or((inner, "0"));
            let Some(offset) = text::literal(offset.trim(), fraction) else { return Operand::Unknown };
            return Operand::Address(Box::new(self.operand(base, fraction)), offset);
        }
        if text.starts_with('{') || text.contains('|') {
            let items = text.trim_matches(['{', '}']).split([',', '|']);
            return Operand::List(items.map(|item| self.operand(item, fraction)).collect());
        }
        if let Some(inner) = text.strip_prefix('!') {
            return Operand::Negated(Box::new(self.operand(inner, fraction)));
        }
        if let Some(value) = text::literal(text, fraction) {
            return Operand::Literal(value);
        }
        if let Some((symbol, offset)) = text.split_once('+') {
            return match (self.name(symbol.trim()), text::literal(offset.trim(), fraction)) {
                (Operand::Literal(address), Some(offset)) => Operand::Literal(address.wrapping_add(offset)),
                _ => Operand::Unknown,
            };
        }
        self.name(text)
    }

    fn name(&mut self, name: &'a str) -> Operand {
        match self.look_up(name) {
            Some(NameBinding::Variable(index)) => return Operand::Variable(index),
            Some(NameBinding::Address(address)) => return Operand::Literal(address),
            Some(NameBinding::Label(pc)) => return Operand::Label(pc),
            Some(NameBinding::Targets(list)) => {
                let label = |name| match self.look_up(name) {
                    Some(NameBinding::Label(pc)) => Operand::Label(pc),
                    _ => Operand::Unknown,
                };
                return Operand::List(text::split_list(list).map(label).collect());
            }
            Some(NameBinding::Family { .. }) | None => {}
        }
        match self.module.symbols.get(name) {
            Some(Symbol::Global(address)) => Operand::Literal(*address),
            // Only the arrays that a kernel names take up its shared memory.
            Some(Symbol::Shared(bytes)) => {
                let address = self.add_shared(*bytes);
                self.scopes[0].names.insert(name, NameBinding::Address(address));
                Operand::Literal(address)
            }
            None if name == "_" => Operand::Sink,
            None => SPECIAL_REGISTERS
                .iter()
                .position(|special| *special == name)
                .map_or(Operand::Unknown, Operand::Special),
        }
    }

    fn look_up(&self, name: &str) -> Option<NameBinding<'a>> {
        let (family, number) = name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        let mut scope = &self.scopes[self.scope];
        loop {
            if let Some(NameBinding::Family { first, count }) = scope.names.get(family)
                && let Some(number) = number.parse::<usize>().ok().filter(|number| number < count)
            {
                return Some(NameBinding::Variable(first + number));
            }
            if let Some(binding) = scope.names.get(name) {
                return Some(*binding);
            }
            scope = &self.scopes[scope.parent?];
        }
    }
}
