//! The slots that hold recurrent state, and which of them to give up next.
//!
//! Invariant: a slot is written only between `allocate` and `name`, while it has one holder and cannot be found.
//! So a named slot is a snapshot with no copy made, and any number of sequences can go on from it.
//!
//! The engine's randomised tests check this with a model that compares each state with its pages.

use std::sync::Arc;

use super::point::{Point, Prefix};

pub type SlotId = u32;

/// A hold on a slot that has, or is about to get, the state after `len` tokens.
#[derive(Clone)]
pub struct State {
    pub len: usize,
    slot: Arc<SlotId>,
}

impl State {
    pub fn slot(&self) -> SlotId {
        *self.slot
    }
}

/// Snapshots are given up in this order, and within a worth the least recently used first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Worth {
    /// Where a step happened to end. Sequences with the same prompt follow each other by these.
    Passing,
    /// Its conversation has gone on past it.
    Outgrown,
    /// A conversation is likely to resume here.
    Wanted,
}

struct Slot {
    id: Arc<SlotId>,
    point: Option<Point>,
    worth: Worth,
    used: u64,
    /// Whether the disk tier has yet to be offered it.
    is_unsaved: bool,
}

impl Slot {
    fn is_held(&self) -> bool {
        Arc::strong_count(&self.id) > 1
    }

    fn clear(&mut self) {
        self.point = None;
        self.worth = Worth::Passing;
        self.used = 0;
        self.is_unsaved = false;
    }
}

pub struct Snapshots {
    capacity: usize,
    /// Grows on demand, so that memory is taken as it is used.
    slots: Vec<Slot>,
    clock: u64,
}

impl Snapshots {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, slots: Vec::new(), clock: 0 }
    }

    /// It is zero for a model that has no recurrent state.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// How many are kept for later requests.
    pub fn kept(&self) -> usize {
        self.slots.iter().filter(|slot| slot.worth > Worth::Passing).count()
    }

    #[cfg(any(test, debug_assertions))]
    pub fn holds(&self) -> usize {
        self.slots.iter().map(|slot| Arc::strong_count(&slot.id) - 1).sum()
    }

    /// A slot for the state after `len` tokens, unless all are held.
    pub fn allocate(&mut self, len: usize) -> Option<State> {
        let has_spare = self.slots.iter().any(|slot| slot.worth == Worth::Passing && !slot.is_held());
        if !has_spare && self.slots.len() < self.capacity {
            let id = Arc::new(self.slots.len() as SlotId);
            self.slots.push(Slot { id, point: None, worth: Worth::Passing, used: 0, is_unsaved: false });
        }
        let unheld = self.slots.iter_mut().filter(|slot| !slot.is_held());
        let slot = unheld.min_by_key(|slot| (slot.worth, slot.used))?;
        slot.clear();
        Some(State { len, slot: slot.id.clone() })
    }

    /// Declares that the slot now has the state at this point. An older snapshot of the point keeps the name.
    pub fn name(&mut self, state: &mut State, point: &Point) {
        match self.take(point) {
            Some(older) => *state = older,
            None => self.slots[state.slot() as usize].point = Some(point.clone()),
        }
    }

    /// The points in the prefix that have a snapshot.
    pub fn points_in<'a>(&'a self, prefix: &'a Prefix) -> impl Iterator<Item = &'a Point> {
        self.slots.iter().filter_map(|slot| slot.point.as_ref()).filter(|point| prefix.contains(point))
    }

    /// Holds the point's snapshot, and marks it as just used.
    pub fn take(&mut self, point: &Point) -> Option<State> {
        Some(State { len: point.len, slot: self.touch(point)?.id.clone() })
    }

    pub fn want(&mut self, point: &Point) {
        if let Some(slot) = self.touch(point) {
            slot.worth = Worth::Wanted;
            slot.is_unsaved = true;
        }
    }

    pub fn outgrow(&mut self, point: &Point) {
        if let Some(slot) = self.find(point) {
            slot.worth = slot.worth.min(Worth::Outgrown);
            slot.is_unsaved = false;
        }
    }

    pub fn forget(&mut self, point: &Point) {
        if let Some(slot) = self.find(point) {
            slot.clear();
        }
    }

    pub fn has_unsaved(&self) -> bool {
        self.slots.iter().any(|slot| slot.is_unsaved)
    }

    /// The newest first, as that is where its conversation goes on.
    pub fn next_unsaved(&mut self) -> Option<(Point, SlotId)> {
        let slot = self.slots.iter_mut().filter(|slot| slot.is_unsaved).max_by_key(|slot| slot.used)?;
        slot.is_unsaved = false;
        Some((slot.point.clone()?, *slot.id))
    }

    fn find(&mut self, point: &Point) -> Option<&mut Slot> {
        self.slots.iter_mut().find(|slot| slot.point.as_ref() == Some(point))
    }

    fn touch(&mut self, point: &Point) -> Option<&mut Slot> {
        self.clock += 1;
        let now = self.clock;
        let slot = self.find(point)?;
        slot.used = now;
        Some(slot)
    }
}
