//! The `cp.async` copies of a warp that have not been waited for.
//!
//! Invariant: a copy's bytes arrive at once, but are stamped as in flight until their thread waits for them.
//! Any access to them until then is a fault, and after that they count as that thread's write.

use super::Memory;
use super::address::Span;
use crate::machine::lanes::{Lanes, ballot, holds, per_lane};

struct Pending {
    /// Its mask holds the lanes that are still in flight.
    target: Span,
    size: usize,
    site: usize,
    /// Each lane's number for the group that the copy is in.
    groups: Lanes,
}

#[derive(Default)]
pub struct Copies {
    pending: Vec<Pending>,
    /// The number of groups that each lane has committed, which is also the number of its open group.
    committed: Lanes,
}

impl Copies {
    pub fn clear(&mut self) {
        self.pending.clear();
        self.committed = [0; 32];
    }

    pub fn start(&mut self, target: Span, size: usize, site: usize) {
        self.pending.push(Pending { target, size, site, groups: self.committed });
    }

    pub fn commit(&mut self, mask: u32) {
        self.committed = per_lane!(|lane| self.committed[lane] + u32::from(holds(mask, lane)));
    }

    /// Waits for every committed group but the newest `groups_left`.
    pub fn wait(&mut self, memory: &mut Memory, warp: usize, mask: u32, groups_left: u32) {
        self.pending.retain_mut(|copy| {
            let due = mask & ballot!(|lane| self.committed[lane] - copy.groups[lane] > groups_left);
            memory.land(
                &copy.target,
                copy.target.mask & due,
                copy.size,
                &memory.clock.actor(warp, copy.site),
            );
            copy.target.mask &= !due;
            copy.target.mask != 0
        });
    }

    pub fn wait_all(&mut self, memory: &mut Memory, warp: usize, mask: u32) {
        self.commit(mask);
        self.wait(memory, warp, mask, 0);
    }
}
