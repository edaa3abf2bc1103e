//! Turns the text of one `.entry` into a kernel.

use super::Module;
use super::body::{Body, Reader};
use super::slots::Slots;
use super::text::{self, Declaration};
use crate::instructions::{self, Statement};
use crate::machine::registers::Predicate;
use crate::machine::{Flow, Instruction, Kernel, action};
use crate::memory::{MAX_SITES, PARAMETERS};

/// `text` starts at the list of parameters.
pub fn decode(module: &Module, name: &str, text: &str, skip_barrier: Option<&str>) -> Result<Kernel, String> {
    let (parameter_list, rest) = text[1..].split_once(')').ok_or("the parameter list does not end")?;
    let (directives, body) = rest.split_at(rest.find('{').ok_or("there is no body")?);

    let mut reader = Reader::new(module);
    let mut parameters = Vec::new();
    let mut end = 0usize;
    for declaration in text::split_list(parameter_list) {
        let parameter = Declaration::parse(declaration)?;
        let start = end.next_multiple_of(parameter.alignment);
        end = start + parameter.bytes;
        parameters.push(start..end);
        reader.define(parameter.name, PARAMETERS + start as u64);
    }
    let body = reader.read(body)?;
    if body.lines.len() > MAX_SITES {
        return Err(format!(
            "there are {} instructions, and the emulator takes {MAX_SITES}",
            body.lines.len()
        ));
    }

    let slots = Slots::assign(&body);
    let code = (0..body.lines.len()).map(|site| instruction(&body, &slots, site, skip_barrier)).collect();
    Ok(Kernel {
        name: name.to_owned(),
        code,
        sources: body.sources,
        slots: slots.count(),
        predicates: slots.predicate_count(),
        constants: slots.constants(),
        parameters,
        shared_arrays: body.shared_arrays,
        local_bytes: body.local_bytes,
        max_threads: dimensions(directives, ".maxntid").map_or(1024, |sizes| sizes.iter().product()),
        required_block: dimensions(directives, ".reqntid"),
    })
}

fn instruction(body: &Body, slots: &Slots, site: usize, skip_barrier: Option<&str>) -> Instruction {
    let line = &body.lines[site];
    let Some(guard) = line.guard.as_ref().map_or(Some(Predicate::TRUE), |guard| slots.predicate(guard))
    else {
        return Instruction { guard: Predicate::TRUE, flow: Flow::Unsupported };
    };
    let statement = Statement { opcode: &line.opcode, operands: &line.operands, slots, site };
    let flow = match instructions::decode(&statement) {
        Some(Flow::Barrier(None) | Flow::WarpBarrier { .. })
            if skip_barrier.is_some_and(|place| body.sources.passes_through(site, place)) =>
        {
            Flow::Plain(action::scalar(|_, _, _| Ok(())))
        }
        Some(flow) => flow,
        None => Flow::Unsupported,
    };
    Instruction { guard, flow }
}

/// The sizes after a directive such as `.maxntid 128, 1, 1`.
fn dimensions(directives: &str, name: &str) -> Option<[u32; 3]> {
    let (_, rest) = directives.split_once(name)?;
    let words = rest.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
    let mut sizes = [1; 3];
    for (size, value) in sizes.iter_mut().zip(words.map_while(|word| word.parse().ok())) {
        *size = value;
    }
    Some(sizes)
}
