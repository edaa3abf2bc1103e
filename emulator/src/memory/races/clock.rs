//! Says whether a barrier lies between two accesses.
//!
//! Invariant: time moves on at the start of each block and at each barrier or fence, and starts again with
//! each launch. Blocks run one after another, so the time of an access also says which block made it.

/// The warp or lane of a stamp that stands for more than one.
pub const SEVERAL: u32 = 32;

const LANE_BITS: u32 = 0x3f;
const WARP_SHIFT: u32 = 6;
const ATOMIC: u32 = 1 << 12;
const PC_SHIFT: u32 = 13;
/// The number of instructions that a stamp can name.
pub const MAX_INSTRUCTIONS: usize = 1 << (32 - PC_SHIFT);

/// Who made an access, when, and with which instruction. Time zero means no access.
#[derive(Clone, Copy, Default)]
#[repr(align(8))]
pub struct AccessStamp {
    pub time: u32,
    tag: u32,
}

impl AccessStamp {
    /// The time of a `cp.async` that has not been waited for.
    pub const IN_FLIGHT: u32 = u32::MAX;

    #[inline(always)]
    pub fn lane(self) -> u32 {
        self.tag & LANE_BITS
    }

    #[inline(always)]
    pub fn warp(self) -> u32 {
        self.tag >> WARP_SHIFT & LANE_BITS
    }

    pub fn pc(self) -> usize {
        (self.tag >> PC_SHIFT) as usize
    }

    pub fn is_atomic(self) -> bool {
        self.tag & ATOMIC != 0
    }

    #[inline(always)]
    pub fn with_lane(self, lane: u32) -> Self {
        Self { tag: self.tag & !LANE_BITS | lane, ..self }
    }

    pub fn atomic(self) -> Self {
        Self { tag: self.tag | ATOMIC, ..self }
    }

    /// One stamp for two accesses of a block that no barrier separates.
    #[inline(always)]
    pub fn merge(self, later: Self) -> Self {
        if self.warp() == later.warp() {
            later.with_lane(SEVERAL)
        } else {
            Self { tag: self.tag & !(LANE_BITS << WARP_SHIFT) | SEVERAL << WARP_SHIFT, ..self }
        }
    }
}

/// A warp that is making an access, and the times at which it last synchronised.
#[derive(Clone, Copy)]
pub struct Accessor {
    /// The stamp of the access, for lane zero.
    pub stamp: AccessStamp,
    /// The time at which the block started.
    pub block: u32,
    pub barrier: u32,
    pub warp_barrier: u32,
}

impl Accessor {
    #[inline(always)]
    pub fn lane(&self, lane: usize) -> AccessStamp {
        AccessStamp { tag: self.stamp.tag | lane as u32, ..self.stamp }
    }

    /// Whether an access was this block's, and before its last barrier.
    #[inline(always)]
    pub fn is_before_barrier(&self, old: AccessStamp) -> bool {
        old.time.wrapping_sub(self.block) < self.barrier - self.block
    }

    /// Whether an access of this block must, on any GPU, come before the one that `lane` is making.
    #[inline(always)]
    pub fn follows(&self, old: AccessStamp, lane: usize) -> bool {
        let same_warp = old.warp() == self.stamp.warp();
        let same_thread = same_warp && old.lane() == lane as u32 && old.time != AccessStamp::IN_FLIGHT;
        old.time < self.barrier || same_thread || same_warp && old.time < self.warp_barrier
    }
}

#[derive(Default)]
pub struct SyncClock {
    now: u32,
    block: u32,
    barrier: u32,
    warp_barriers: [u32; 32],
}

impl SyncClock {
    pub fn tick(&mut self) -> u32 {
        self.now += 1;
        assert!(self.now < AccessStamp::IN_FLIGHT, "a launch passes fewer than 2^32 barriers");
        self.now
    }

    pub fn begin_block(&mut self) {
        self.block = self.tick();
        self.barrier = self.block;
    }

    pub fn pass_barrier(&mut self) {
        self.barrier = self.tick();
    }

    pub fn pass_warp_barrier(&mut self, warp: usize) {
        self.warp_barriers[warp] = self.tick();
    }

    #[inline(always)]
    pub fn accessor(&self, warp: usize, pc: usize) -> Accessor {
        Accessor {
            stamp: AccessStamp { time: self.now, tag: (pc as u32) << PC_SHIFT | (warp as u32) << WARP_SHIFT },
            block: self.block,
            barrier: self.barrier,
            warp_barrier: self.warp_barriers[warp],
        }
    }
}
