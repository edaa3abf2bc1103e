//! The cards' memory, with every access checked.
//!
//! Invariant: launches run one at a time and each is ordered after the last, so the race history holds only
//! the running launch.

mod access;
mod address;
mod buffer;
mod clock;
mod copies;
mod fences;
mod history;
mod host;
mod races;
mod traffic;
mod written;
mod zeroed;

use crate::machine::{Kernel, Launch};
pub use address::{Addresses, LOCAL, MAX_ALLOCATION, PARAMETERS, Space, Span, Window, shared_address};
use buffer::{Allocation, Buffer, Watch};
pub use clock::{Actor, Clock, MAX_SITES, Stamp};
pub use copies::Copies;
use fences::Fences;
use history::History;
pub use races::Read;
use traffic::Counter;
pub use traffic::Traffic;

/// A read of an allocation that the running launch had not written.
struct EarlyRead {
    span: Span,
    size: usize,
    actor: Actor,
}

#[derive(Default)]
pub struct Memory {
    /// `None` once freed.
    allocations: Vec<Option<Box<Allocation>>>,
    /// `None` if there is no report to count for.
    counter: Option<Counter>,

    // The rest belongs to the running launch.
    pub clock: Clock,
    pub parameters: Vec<u8>,
    card: usize,
    shared: Vec<Buffer>,
    /// The local memory of each thread in turn.
    local: Vec<u8>,
    local_bytes: usize,
    history: History,
    fences: Fences,
    early_reads: Vec<EarlyRead>,
    touched_allocations: Vec<usize>,
}

impl Memory {
    pub fn new(count_traffic: bool) -> Self {
        Self { counter: count_traffic.then(Counter::default), ..Self::default() }
    }

    pub fn begin_launch(&mut self, kernel: &Kernel, launch: &Launch, warps: usize) {
        self.clock = Clock::default();
        self.parameters.clone_from(&launch.parameters);
        self.card = launch.card;
        self.shared.clear();
        self.shared.push(Buffer::new(launch.shape.dynamic_shared));
        self.shared.extend(kernel.shared_arrays.iter().map(|len| Buffer::new(*len)));
        self.local_bytes = kernel.local_bytes;
        self.local.resize(32 * warps * kernel.local_bytes, 0);
        self.fences = Fences::new(warps);
        if let Some(counter) = &mut self.counter {
            counter.begin_launch();
        }
    }

    pub fn begin_block(&mut self) {
        self.clock.begin_block();
        self.fences.begin_block();
        if let Some(counter) = &mut self.counter {
            counter.begin_block();
        }
    }

    pub fn end_launch(&mut self) -> Traffic {
        for index in self.touched_allocations.drain(..) {
            let allocation = self.allocations[index].as_mut().expect("nothing is freed during a launch");
            allocation.buffer.pages.clear();
            allocation.watch = Watch::Untouched;
        }
        self.history.clear();
        self.early_reads.clear();
        self.counter.as_mut().map(|counter| std::mem::take(&mut counter.traffic)).unwrap_or_default()
    }

    /// A fence that other blocks can see.
    pub fn fence(&mut self, warp: usize, mask: u32) {
        self.clock.tick();
        self.fences.fence(&self.clock.actor(warp, 0), mask);
    }
}
