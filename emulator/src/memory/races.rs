//! The rules that say which accesses race.
//!
//! Two accesses to a byte race when one of them writes and a card could run them in either order. There are
//! two exceptions: atomics do not race with each other, and threads may all store the same value.

use super::clock::{Actor, SEVERAL, Stamp};
use super::fences::Fences;
use super::history::Cell;
use crate::fault::{Fault, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum Read {
    Plain,
    /// `ld.global.nc`, whose cache does not see what its own launch writes.
    NonCoherent,
    Atomic,
}

/// Checks one warp's access to one buffer.
pub struct Check<'a> {
    pub actor: Actor,
    pub fences: &'a Fences,
    /// What earlier blocks did to shared memory is gone.
    pub shared: bool,
}

impl Check<'_> {
    #[inline(always)]
    pub fn read(&self, cell: &mut Cell, lane: usize, kind: Read) -> Result {
        let writer = cell.writer;
        let settled = self.actor.is_settled(writer) && kind != Read::NonCoherent;
        let from_earlier_launch = writer.time == 0 && !self.shared;
        if !settled && !from_earlier_launch {
            self.check_writer(writer, lane, kind)?;
        }
        self.note_reader(cell, lane);
        Ok(())
    }

    #[inline(always)]
    pub fn note_reader(&self, cell: &mut Cell, lane: usize) {
        let old = cell.reader;
        let new = self.actor.lane(lane);
        if old.time < self.actor.block {
            // Another block's read races with more writes than this block's does, so it is the one to keep.
            if self.shared || old.time == 0 {
                cell.reader = new;
            }
        } else if self.actor.follows(old, lane) {
            cell.reader = new;
        } else if old.warp() != SEVERAL {
            cell.reader = old.merge(new);
        }
    }

    /// `new` is the lane's stamp, and `unchanged` says whether it stores the value that is there.
    #[inline(always)]
    pub fn write(&self, cell: &mut Cell, lane: usize, new: Stamp, unchanged: impl Fn() -> bool) -> Result {
        if !self.follows(cell.writer, lane) {
            let in_flight = |stamp: Stamp| stamp.time == Stamp::IN_FLIGHT;
            if !unchanged() || cell.writer.is_atomic() || in_flight(cell.writer) != in_flight(new) {
                return Err(self.race("overwrites", cell.writer, "wrote"));
            }
            let same_warp = cell.writer.time >= self.actor.block && cell.writer.warp() == new.warp();
            cell.writer = if same_warp { new.with_lane(SEVERAL) } else { new };
            return Ok(());
        }
        if !self.follows(cell.reader, lane) {
            return Err(self.race("overwrites", cell.reader, "read"));
        }
        cell.writer = new;
        Ok(())
    }

    pub fn write_atomically(&self, cell: &mut Cell, lane: usize) -> Result {
        let old = cell.writer;
        let new = self.actor.lane(lane).atomic();
        if !old.is_atomic() && !self.follows(old, lane) {
            return Err(self.race("atomically changes", old, "wrote"));
        }
        if !self.follows(cell.reader, lane) {
            return Err(self.race("atomically changes", cell.reader, "read or wrote"));
        }
        // The plain write must still race with other threads' atomics, as a read would.
        if !old.is_atomic() && old.time >= self.actor.barrier {
            cell.reader = old;
        }
        // Atomics on one address have an order, so this one stands for those of earlier blocks.
        let replaces = old.time < self.actor.block || self.actor.follows(old, lane);
        cell.writer = if replaces { new } else { old.merge(new) };
        Ok(())
    }

    /// Checks that a lane may read what `writer` left.
    #[inline(never)]
    pub fn check_writer(&self, writer: Stamp, lane: usize, kind: Read) -> Result {
        let this_block = writer.time >= self.actor.block;
        if self.shared && !this_block {
            return Err(Fault::new("unwritten: reads shared memory that this block has not written"));
        }
        if kind == Read::NonCoherent {
            let message = "stale: `ld.global.nc` reads what its own launch wrote";
            return Err(Fault::involving(writer.site(), message));
        }
        let both_atomic = kind == Read::Atomic && writer.is_atomic();
        let warp_stored_one_value = this_block
            && writer.warp() == self.actor.stamp.warp()
            && writer.lane() == SEVERAL
            && writer.time != Stamp::IN_FLIGHT
            && !writer.is_atomic();
        if both_atomic || warp_stored_one_value || self.follows(writer, lane) {
            return Ok(());
        }
        Err(self.race("reads", writer, "wrote"))
    }

    #[inline(always)]
    fn follows(&self, old: Stamp, lane: usize) -> bool {
        if old.time < self.actor.block {
            self.shared || old.time == 0 || self.fences.orders(old, &self.actor, lane)
        } else {
            self.actor.follows(old, lane)
        }
    }

    #[cold]
    fn race(&self, does: &str, old: Stamp, did: &str) -> Box<Fault> {
        let space = if self.shared { "shared" } else { "global" };
        let message = if old.time == Stamp::IN_FLIGHT {
            format!("race: {does} shared memory with no wait for the `cp.async`")
        } else if old.time < self.actor.block {
            format!(
                "race: with no fence, atomic and barrier between, {does} global memory that another block {did}"
            )
        } else if old.warp() == SEVERAL {
            format!("race: with no barrier between, {does} {space} memory that several warps {did}")
        } else {
            format!(
                "race: with no barrier between, {does} {space} memory that a lane of warp {} {did}",
                old.warp()
            )
        };
        Fault::involving(old.site(), message)
    }
}
