//! Finds what each instruction reads and writes, for the counts of `execute/profile.rs`.

use super::register_map::visit_line;
use super::statement::parse_space;
use crate::execute::{Dataflow, MAX_FILES, Role};
use crate::memory::StateSpace;
use crate::ptx::KernelBody;

/// Each instruction's dataflow, and the names of the source files that the loads' bits stand for.
pub fn dataflow(body: &KernelBody) -> (Vec<Dataflow>, Vec<String>) {
    let mut files = Vec::new();
    let mut all = Vec::new();
    for (pc, line) in body.lines.iter().enumerate() {
        let mut reads = Vec::new();
        let mut writes = Vec::new();
        visit_line(line, &mut |variable, is_write| {
            if is_write { writes.push(variable) } else { reads.push(variable) }
        });
        let space = line.opcode.iter().find_map(|word| parse_space(word));
        let role = match (line.opcode[0], space) {
            // A generic address is taken to be a global one.
            ("ld", None | Some(StateSpace::Global)) => {
                Role::Load { files: file_bits(&body.source_map.chain(pc), &mut files) }
            }
            ("mov", _) => Role::Move,
            ("mma", _) => Role::MatrixProduct,
            _ => Role::Other,
        };
        all.push(Dataflow { role, reads: reads.into(), writes: writes.into() });
    }
    (all, files)
}

/// A bit for the file of each `path:line`. A new file joins `files` while there is room.
fn file_bits(chain: &[String], files: &mut Vec<String>) -> u64 {
    let mut bits = 0;
    for place in chain {
        let name = place.rsplit(['/', ':']).nth(1).unwrap_or_default();
        if !files.iter().any(|known| known == name) && files.len() < MAX_FILES {
            files.push(name.to_owned());
        }
        bits |= files.iter().position(|known| known == name).map_or(0, |index| 1 << index);
    }
    bits
}
