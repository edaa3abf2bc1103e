//! The `cp.async` copies of a warp that have not been waited for.
//!
//! Invariant: a copy's bytes arrive at once, but are stamped as in flight until their thread waits for them.
//! Any access to them until then is a fault, and after that they count as that thread's write.

use super::address::WindowAccess;
use super::state::DeviceMemory;
use crate::lanes::{PerLane, ballot, has_lane, per_lane};

struct PendingCopy {
    /// The copy's destination, whose mask holds the lanes that are still in flight.
    dest: WindowAccess,
    size: usize,
    pc: usize,
    /// Each lane's number for the group that the copy is in.
    groups: PerLane,
}

#[derive(Default)]
pub struct AsyncCopies {
    pending: Vec<PendingCopy>,
    /// The number of groups that each lane has committed, which is also the number of its open group.
    committed: PerLane,
}

impl AsyncCopies {
    pub fn clear(&mut self) {
        self.pending.clear();
        self.committed = [0; 32];
    }

    pub fn start(&mut self, dest: WindowAccess, size: usize, pc: usize) {
        self.pending.push(PendingCopy { dest, size, pc, groups: self.committed });
    }

    pub fn commit(&mut self, mask: u32) {
        self.committed = per_lane!(|lane| self.committed[lane] + u32::from(has_lane(mask, lane)));
    }

    /// Waits for every committed group but the newest `groups_left`.
    pub fn wait(&mut self, memory: &mut DeviceMemory, warp: usize, mask: u32, groups_left: u32) {
        self.pending.retain_mut(|copy| {
            let due = mask & ballot!(|lane| self.committed[lane] - copy.groups[lane] > groups_left);
            let accessor = memory.clock.accessor(warp, copy.pc);
            memory.complete_copy(&copy.dest, copy.dest.mask & due, copy.size, &accessor);
            copy.dest.mask &= !due;
            copy.dest.mask != 0
        });
    }

    pub fn wait_all(&mut self, memory: &mut DeviceMemory, warp: usize, mask: u32) {
        self.commit(mask);
        self.wait(memory, warp, mask, 0);
    }
}
