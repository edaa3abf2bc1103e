//! Register allocation: gives each variable and literal of a kernel its physical registers.
//!
//! PTX has a new variable for nearly every value, and thousands of registers would not fit the CPU's cache.
//! So a temporary gives its registers back after its last use.
//!
//! Invariant: a variable is a temporary only if its first mention is an unguarded write, and no branch leads
//! to a line after that and up to its last mention. Then every thread that reads it has just written it.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::execute::registers::{Predicate, RESERVED_PREDICATES, RESERVED_REGISTERS, Register};
use crate::ptx::{InstructionLine, KernelBody, Operand, VariableKind};

#[derive(Clone, Copy)]
enum Assignment {
    Register(Register),
    Predicate(Predicate),
}

#[derive(Clone, Copy)]
struct LiveRange {
    first: usize,
    last: usize,
    starts_with_write: bool,
}

pub struct RegisterMap {
    /// Each variable's assignment, or `None` if no instruction mentions it.
    assignments: Vec<Option<Assignment>>,
    variable_registers: u32,
    predicates: u32,
    /// The physical register of each literal half that an instruction has asked for.
    constants: RefCell<HashMap<u32, u32>>,
}

impl RegisterMap {
    pub fn assign(body: &KernelBody) -> Self {
        let live_ranges = live_ranges(body);
        let extended_blocks = extended_blocks(body);
        let is_temporary = |range: LiveRange| {
            range.starts_with_write && extended_blocks[range.first] == extended_blocks[range.last]
        };
        let mut map = Self {
            assignments: vec![None; body.variables.len()],
            variable_registers: RESERVED_REGISTERS,
            predicates: RESERVED_PREDICATES,
            constants: RefCell::default(),
        };
        let mut spare = Vec::new();
        let mut ended = Vec::new();
        for (pc, line) in body.lines.iter().enumerate() {
            visit_line(line, &mut |variable, _| {
                let range = live_ranges[variable].expect("the variable is mentioned");
                if map.assignments[variable].is_none() {
                    let reusable = if is_temporary(range) { &mut spare } else { &mut Vec::new() };
                    map.assignments[variable] = Some(map.new_assignment(body.variables[variable], reusable));
                }
                if is_temporary(range) && range.last == pc && !ended.contains(&variable) {
                    ended.push(variable);
                }
            });
            for variable in ended.drain(..) {
                if let Some(Assignment::Register(register)) = map.assignments[variable] {
                    spare.push(register.low);
                    spare.extend(register.is_wide().then_some(register.high));
                }
            }
        }
        map
    }

    fn new_assignment(&mut self, kind: VariableKind, spare: &mut Vec<u32>) -> Assignment {
        let mut physical = || {
            spare.pop().unwrap_or_else(|| {
                self.variable_registers += 1;
                self.variable_registers - 1
            })
        };
        match kind {
            VariableKind::Narrow => Assignment::Register(Register::narrow(physical())),
            VariableKind::Wide => Assignment::Register(Register { low: physical(), high: physical() }),
            VariableKind::Predicate => {
                self.predicates += 1;
                Assignment::Predicate(Predicate::new(self.predicates - 1))
            }
        }
    }

    /// A register that may be read.
    pub fn source(&self, operand: &Operand) -> Option<Register> {
        match operand {
            Operand::Special(index) => Some(Register::special(*index)),
            Operand::Literal(value) => Some(Register {
                low: self.constant(*value as u32),
                high: self.constant((value >> 32) as u32),
            }),
            _ => self.dest(operand),
        }
    }

    /// A register that may be written.
    pub fn dest(&self, operand: &Operand) -> Option<Register> {
        match (operand, self.assignment(operand)) {
            (Operand::Sink, _) => Some(Register::SINK),
            (_, Some(Assignment::Register(register))) => Some(register),
            _ => None,
        }
    }

    /// A predicate that may be read.
    pub fn predicate(&self, operand: &Operand) -> Option<Predicate> {
        match operand {
            Operand::Literal(0) => Some(Predicate::TRUE.negated()),
            Operand::Literal(_) => Some(Predicate::TRUE),
            Operand::Negated(inner) => Some(self.predicate(inner)?.negated()),
            _ => self.dest_predicate(operand),
        }
    }

    /// A predicate that may be written.
    pub fn dest_predicate(&self, operand: &Operand) -> Option<Predicate> {
        match (operand, self.assignment(operand)) {
            (Operand::Sink, _) => Some(Predicate::SINK),
            (_, Some(Assignment::Predicate(predicate))) => Some(predicate),
            _ => None,
        }
    }

    fn assignment(&self, operand: &Operand) -> Option<Assignment> {
        match operand {
            Operand::Variable(variable) => self.assignments[*variable],
            _ => None,
        }
    }

    fn constant(&self, value: u32) -> u32 {
        if value == 0 {
            return Register::ZERO.low;
        }
        let next = self.count() as u32;
        *self.constants.borrow_mut().entry(value).or_insert(next)
    }

    pub fn count(&self) -> usize {
        self.variable_registers as usize + self.constants.borrow().len()
    }

    pub fn predicate_count(&self) -> usize {
        self.predicates as usize
    }

    pub fn constants(&self) -> Vec<(u32, u32)> {
        self.constants.borrow().iter().map(|(value, physical)| (*physical, *value)).collect()
    }
}

fn live_ranges(body: &KernelBody) -> Vec<Option<LiveRange>> {
    let mut live_ranges = vec![None; body.variables.len()];
    for (pc, line) in body.lines.iter().enumerate() {
        visit_line(line, &mut |variable, is_write| {
            let starts_with_write = is_write && line.guard.is_none();
            live_ranges[variable].get_or_insert(LiveRange { first: pc, last: pc, starts_with_write }).last =
                pc;
        });
    }
    live_ranges
}

/// The number of each line's extended basic block. A new one starts at each line that a branch leads to.
fn extended_blocks(body: &KernelBody) -> Vec<usize> {
    let mut extended_blocks = vec![0; body.lines.len()];
    for operand in body.lines.iter().flat_map(|line| &line.operands) {
        visit(operand, &mut |leaf| {
            if let Operand::Label(pc) = leaf {
                extended_blocks[*pc] = 1;
            }
        });
    }
    for pc in 1..extended_blocks.len() {
        extended_blocks[pc] += extended_blocks[pc - 1];
    }
    extended_blocks
}

/// Passes each variable of a line, and whether it is written. The variables that are read come first.
pub(super) fn visit_line(line: &InstructionLine, each: &mut impl FnMut(usize, bool)) {
    let has_result = !matches!(line.opcode[0], "bar" | "barrier" | "brx" | "nanosleep")
        && !matches!(line.operands.first(), None | Some(Operand::Address(..)));
    let (results, inputs) = line.operands.split_at(usize::from(has_result));
    let inputs = line.guard.iter().chain(inputs).map(|operand| (operand, false));
    for (operand, is_write) in inputs.chain(results.iter().map(|operand| (operand, true))) {
        visit(operand, &mut |leaf| {
            if let Operand::Variable(variable) = leaf {
                each(*variable, is_write);
            }
        });
    }
}

fn visit(operand: &Operand, each: &mut impl FnMut(&Operand)) {
    match operand {
        Operand::Negated(inner) | Operand::Address(inner, _) => visit(inner, each),
        Operand::List(items) => {
            for item in items {
                visit(item, each);
            }
        }
        leaf => each(leaf),
    }
}
