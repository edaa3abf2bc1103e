//! The slots that hold recurrent state, and which snapshot to evict next.
//!
//! Invariant: a slot is written only between `allocate` and `name`, while it has one holder and cannot be found.
//! So a named slot is a snapshot with no copy made, and any number of sequences can go on from it.
//!
//! The engine's randomised tests check this with a model that compares each state with its pages.

use std::sync::Arc;

use super::point::{Prefix, SnapshotPoint};

pub type SlotId = u32;

/// A hold on a slot that has, or is about to get, the state after `len` tokens.
#[derive(Clone)]
pub struct StateHandle {
    pub len: usize,
    slot: Arc<SlotId>,
}

impl StateHandle {
    pub fn slot(&self) -> SlotId {
        *self.slot
    }
}

/// Snapshots are evicted in this order, and within a priority the least recently used first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// A step happened to end here. Sequences with the same prompt follow each other by these.
    Transient,
    /// The snapshot's conversation has gone on past it.
    Superseded,
    /// A conversation is likely to resume here.
    ResumePoint,
}

struct StateSlot {
    id: Arc<SlotId>,
    point: Option<SnapshotPoint>,
    priority: Priority,
    used: u64,
    /// Whether the snapshot has yet to be offered to the disk cache.
    is_unsaved: bool,
}

impl StateSlot {
    fn is_held(&self) -> bool {
        Arc::strong_count(&self.id) > 1
    }

    fn clear(&mut self) {
        self.point = None;
        self.priority = Priority::Transient;
        self.used = 0;
        self.is_unsaved = false;
    }
}

pub struct Snapshots {
    capacity: usize,
    /// The list grows on demand, so that memory is taken as it is used.
    slots: Vec<StateSlot>,
    clock: u64,
}

impl Snapshots {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, slots: Vec::new(), clock: 0 }
    }

    /// The most slots. A model with no recurrent state has none.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// How many snapshots are kept for later requests.
    pub fn retained_count(&self) -> usize {
        self.slots.iter().filter(|slot| slot.priority > Priority::Transient).count()
    }

    /// How many handles to slots exist.
    #[cfg(any(test, debug_assertions))]
    pub fn handle_count(&self) -> usize {
        self.slots.iter().map(|slot| Arc::strong_count(&slot.id) - 1).sum()
    }

    /// A slot for the state after `len` tokens, unless all are held.
    pub fn allocate(&mut self, len: usize) -> Option<StateHandle> {
        let has_spare = self.slots.iter().any(|slot| slot.priority == Priority::Transient && !slot.is_held());
        if !has_spare && self.slots.len() < self.capacity {
            let id = Arc::new(self.slots.len() as SlotId);
            self.slots.push(StateSlot {
                id,
                point: None,
                priority: Priority::Transient,
                used: 0,
                is_unsaved: false,
            });
        }
        let unheld = self.slots.iter_mut().filter(|slot| !slot.is_held());
        let slot = unheld.min_by_key(|slot| (slot.priority, slot.used))?;
        slot.clear();
        Some(StateHandle { len, slot: slot.id.clone() })
    }

    /// Declares that the slot now has the state at this point. An older snapshot of the point keeps the name.
    pub fn publish(&mut self, state: &mut StateHandle, point: &SnapshotPoint) {
        match self.acquire(point) {
            Some(older) => *state = older,
            None => self.slots[state.slot() as usize].point = Some(point.clone()),
        }
    }

    /// The points in the prefix that have a snapshot.
    pub fn points_in<'a>(&'a self, prefix: &'a Prefix) -> impl Iterator<Item = &'a SnapshotPoint> {
        self.slots.iter().filter_map(|slot| slot.point.as_ref()).filter(|point| prefix.contains(point))
    }

    /// Holds the point's snapshot, and marks it as just used.
    pub fn acquire(&mut self, point: &SnapshotPoint) -> Option<StateHandle> {
        Some(StateHandle { len: point.len, slot: self.touch(point)?.id.clone() })
    }

    /// Keeps the point's snapshot as a resume point, and queues it for the disk cache.
    pub fn mark_resume_point(&mut self, point: &SnapshotPoint) {
        if let Some(slot) = self.touch(point) {
            slot.priority = Priority::ResumePoint;
            slot.is_unsaved = true;
        }
    }

    /// Lowers the priority of a snapshot that its conversation has gone on past.
    pub fn mark_superseded(&mut self, point: &SnapshotPoint) {
        if let Some(slot) = self.find(point) {
            slot.priority = slot.priority.min(Priority::Superseded);
            slot.is_unsaved = false;
        }
    }

    pub fn forget(&mut self, point: &SnapshotPoint) {
        if let Some(slot) = self.find(point) {
            slot.clear();
        }
    }

    pub fn has_unsaved(&self) -> bool {
        self.slots.iter().any(|slot| slot.is_unsaved)
    }

    /// The next snapshot to save. The newest goes first, as that is where its conversation goes on.
    pub fn next_unsaved(&mut self) -> Option<(SnapshotPoint, SlotId)> {
        let slot = self.slots.iter_mut().filter(|slot| slot.is_unsaved).max_by_key(|slot| slot.used)?;
        slot.is_unsaved = false;
        Some((slot.point.clone()?, *slot.id))
    }

    fn find(&mut self, point: &SnapshotPoint) -> Option<&mut StateSlot> {
        self.slots.iter_mut().find(|slot| slot.point.as_ref() == Some(point))
    }

    fn touch(&mut self, point: &SnapshotPoint) -> Option<&mut StateSlot> {
        self.clock += 1;
        let now = self.clock;
        let slot = self.find(point)?;
        slot.used = now;
        Some(slot)
    }
}
