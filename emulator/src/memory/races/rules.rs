//! The rules that say which accesses race.
//!
//! Two accesses to a byte race when one of them writes and a GPU could run them in either order. There are
//! two exceptions: atomics do not race with each other, and threads may all store the same value.

use super::clock::{AccessStamp, Accessor, SEVERAL};
use super::fences::Fences;
use super::shadow::ShadowCell;
use crate::fault::{KernelFault, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum ReadKind {
    Plain,
    /// `ld.global.nc`, whose cache does not see what its own launch writes.
    NonCoherent,
    Atomic,
}

/// Checks one warp's access to one buffer.
pub struct RaceCheck<'a> {
    pub accessor: Accessor,
    pub fences: &'a Fences,
    /// Whether the buffer is shared memory, where what earlier blocks did is gone.
    pub shared: bool,
}

impl RaceCheck<'_> {
    #[inline(always)]
    pub fn read(&self, cell: &mut ShadowCell, lane: usize, kind: ReadKind) -> Result {
        let writer = cell.writer;
        let before_barrier = self.accessor.is_before_barrier(writer) && kind != ReadKind::NonCoherent;
        let from_earlier_launch = writer.time == 0 && !self.shared;
        if !before_barrier && !from_earlier_launch {
            self.check_writer(writer, lane, kind)?;
        }
        self.note_reader(cell, lane);
        Ok(())
    }

    #[inline(always)]
    pub fn note_reader(&self, cell: &mut ShadowCell, lane: usize) {
        let old = cell.reader;
        let new = self.accessor.lane(lane);
        if old.time < self.accessor.block {
            // Another block's read races with more writes than this block's does, so it is the one to keep.
            if self.shared || old.time == 0 {
                cell.reader = new;
            }
        } else if self.accessor.follows(old, lane) {
            cell.reader = new;
        } else if old.warp() != SEVERAL {
            cell.reader = old.merge(new);
        }
    }

    /// `new` is the lane's stamp, and `unchanged` says whether it stores the value that is there.
    #[inline(always)]
    pub fn write(
        &self,
        cell: &mut ShadowCell,
        lane: usize,
        new: AccessStamp,
        unchanged: impl Fn() -> bool,
    ) -> Result {
        if !self.follows(cell.writer, lane) {
            let in_flight = |stamp: AccessStamp| stamp.time == AccessStamp::IN_FLIGHT;
            if !unchanged() || cell.writer.is_atomic() || in_flight(cell.writer) != in_flight(new) {
                return Err(self.race("overwrites", cell.writer, "wrote"));
            }
            let same_warp = cell.writer.time >= self.accessor.block && cell.writer.warp() == new.warp();
            cell.writer = if same_warp { new.with_lane(SEVERAL) } else { new };
            return Ok(());
        }
        if !self.follows(cell.reader, lane) {
            return Err(self.race("overwrites", cell.reader, "read"));
        }
        cell.writer = new;
        Ok(())
    }

    pub fn write_atomically(&self, cell: &mut ShadowCell, lane: usize) -> Result {
        let old = cell.writer;
        let new = self.accessor.lane(lane).atomic();
        if !old.is_atomic() && !self.follows(old, lane) {
            return Err(self.race("atomically changes", old, "wrote"));
        }
        if !self.follows(cell.reader, lane) {
            return Err(self.race("atomically changes", cell.reader, "read or wrote"));
        }
        // The plain write must still race with other threads' atomics, as a read would.
        if !old.is_atomic() && old.time >= self.accessor.barrier {
            cell.reader = old;
        }
        // Atomics on one address have an order, so this one stands for those of earlier blocks.
        let replaces = old.time < self.accessor.block || self.accessor.follows(old, lane);
        cell.writer = if replaces { new } else { old.merge(new) };
        Ok(())
    }

    /// Checks that a lane may read what `writer` left.
    #[inline(never)]
    pub fn check_writer(&self, writer: AccessStamp, lane: usize, kind: ReadKind) -> Result {
        let this_block = writer.time >= self.accessor.block;
        if self.shared && !this_block {
            return Err(KernelFault::new("unwritten: reads shared memory that this block has not written"));
        }
        if kind == ReadKind::NonCoherent {
            let message = "stale: `ld.global.nc` reads what its own launch wrote";
            return Err(KernelFault::involving(writer.pc(), message));
        }
        let both_atomic = kind == ReadKind::Atomic && writer.is_atomic();
        let warp_stored_one_value = this_block
            && writer.warp() == self.accessor.stamp.warp()
            && writer.lane() == SEVERAL
            && writer.time != AccessStamp::IN_FLIGHT
            && !writer.is_atomic();
        if both_atomic || warp_stored_one_value || self.follows(writer, lane) {
            return Ok(());
        }
        Err(self.race("reads", writer, "wrote"))
    }

    #[inline(always)]
    fn follows(&self, old: AccessStamp, lane: usize) -> bool {
        if old.time < self.accessor.block {
            self.shared || old.time == 0 || self.fences.orders(old, &self.accessor, lane)
        } else {
            self.accessor.follows(old, lane)
        }
    }

    #[cold]
    fn race(&self, does: &str, old: AccessStamp, did: &str) -> Box<KernelFault> {
        let space = if self.shared { "shared" } else { "global" };
        let message = if old.time == AccessStamp::IN_FLIGHT {
            format!("race: {does} shared memory with no wait for the `cp.async`")
        } else if old.time < self.accessor.block {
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
        KernelFault::involving(old.pc(), message)
    }
}
