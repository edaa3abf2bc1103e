//! Gives each variable and literal of a kernel its place in a warp's registers.
//!
//! PTX has a new variable for nearly every value, and thousands of slots would not fit the CPU's cache. So a
//! temporary gives its slots back after its last use.
//!
//! Invariant: a variable is a temporary only if its first mention is an unguarded write, and no branch leads
//! to a line after that and up to its last mention. Then every thread that reads it has just written it.

use std::cell::RefCell;
use std::collections::HashMap;

use super::body::{Body, Kind, Line, Operand};
use crate::machine::registers::{Predicate, RESERVED_PREDICATES, RESERVED_SLOTS, Register};

#[derive(Clone, Copy)]
enum Place {
    Register(Register),
    Predicate(Predicate),
}

#[derive(Clone, Copy)]
struct Life {
    first: usize,
    last: usize,
    starts_with_write: bool,
}

pub struct Slots {
    /// `None` for a variable that is never mentioned.
    places: Vec<Option<Place>>,
    variable_slots: u32,
    predicates: u32,
    /// The slot of each literal half that an instruction has asked for.
    constants: RefCell<HashMap<u32, u32>>,
}

impl Slots {
    pub(super) fn assign(body: &Body) -> Self {
        let lives = lives(body);
        let stretches = stretches(body);
        let is_temporary =
            |life: Life| life.starts_with_write && stretches[life.first] == stretches[life.last];
        let mut slots = Self {
            places: vec![None; body.variables.len()],
            variable_slots: RESERVED_SLOTS,
            predicates: RESERVED_PREDICATES,
            constants: RefCell::default(),
        };
        let mut spare = Vec::new();
        let mut ended = Vec::new();
        for (site, line) in body.lines.iter().enumerate() {
            visit_line(line, &mut |variable, _| {
                let life = lives[variable].expect("the variable is mentioned");
                if slots.places[variable].is_none() {
                    let reusable = if is_temporary(life) { &mut spare } else { &mut Vec::new() };
                    slots.places[variable] = Some(slots.new_place(body.variables[variable], reusable));
                }
                if is_temporary(life) && life.last == site && !ended.contains(&variable) {
                    ended.push(variable);
                }
            });
            for variable in ended.drain(..) {
                if let Some(Place::Register(register)) = slots.places[variable] {
                    spare.push(register.low);
                    spare.extend(register.is_wide().then_some(register.high));
                }
            }
        }
        slots
    }

    fn new_place(&mut self, kind: Kind, spare: &mut Vec<u32>) -> Place {
        let mut slot = || {
            spare.pop().unwrap_or_else(|| {
                self.variable_slots += 1;
                self.variable_slots - 1
            })
        };
        match kind {
            Kind::Narrow => Place::Register(Register::narrow(slot())),
            Kind::Wide => Place::Register(Register { low: slot(), high: slot() }),
            Kind::Predicate => {
                self.predicates += 1;
                Place::Predicate(Predicate::new(self.predicates - 1))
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
            _ => self.target(operand),
        }
    }

    /// A register that may be written.
    pub fn target(&self, operand: &Operand) -> Option<Register> {
        match (operand, self.place(operand)) {
            (Operand::Sink, _) => Some(Register::SINK),
            (_, Some(Place::Register(register))) => Some(register),
            _ => None,
        }
    }

    /// A predicate that may be read.
    pub fn predicate(&self, operand: &Operand) -> Option<Predicate> {
        match operand {
            Operand::Literal(0) => Some(Predicate::TRUE.negated()),
            Operand::Literal(_) => Some(Predicate::TRUE),
            Operand::Negated(inner) => Some(self.predicate(inner)?.negated()),
            _ => self.target_predicate(operand),
        }
    }

    /// A predicate that may be written.
    pub fn target_predicate(&self, operand: &Operand) -> Option<Predicate> {
        match (operand, self.place(operand)) {
            (Operand::Sink, _) => Some(Predicate::SINK),
            (_, Some(Place::Predicate(predicate))) => Some(predicate),
            _ => None,
        }
    }

    fn place(&self, operand: &Operand) -> Option<Place> {
        match operand {
            Operand::Variable(variable) => self.places[*variable],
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

    pub(super) fn count(&self) -> usize {
        self.variable_slots as usize + self.constants.borrow().len()
    }

    pub(super) fn predicate_count(&self) -> usize {
        self.predicates as usize
    }

    pub(super) fn constants(&self) -> Vec<(u32, u32)> {
        self.constants.borrow().iter().map(|(value, slot)| (*slot, *value)).collect()
    }
}

fn lives(body: &Body) -> Vec<Option<Life>> {
    let mut lives = vec![None; body.variables.len()];
    for (site, line) in body.lines.iter().enumerate() {
        visit_line(line, &mut |variable, is_write| {
            let starts_with_write = is_write && line.guard.is_none();
            lives[variable].get_or_insert(Life { first: site, last: site, starts_with_write }).last = site;
        });
    }
    lives
}

/// Numbers the lines, so that a new number starts at each line that a branch leads to.
fn stretches(body: &Body) -> Vec<usize> {
    let mut stretches = vec![0; body.lines.len()];
    for operand in body.lines.iter().flat_map(|line| &line.operands) {
        visit(operand, &mut |leaf| {
            if let Operand::Label(site) = leaf {
                stretches[*site] = 1;
            }
        });
    }
    for site in 1..stretches.len() {
        stretches[site] += stretches[site - 1];
    }
    stretches
}

/// Passes each variable of a line, and whether it is written. Those that are read come first.
fn visit_line(line: &Line, each: &mut impl FnMut(usize, bool)) {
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
