//! The slots that hold recurrent state, and which snapshot to evict next.
//!
//! Invariant: a slot is written only between `allocate` and `name`, while it has one holder and cannot be found.
//! So a named slot is a snapshot with no copy made, and any number of sequences can go on from it.
//!
//! A snapshot saves only the tokens since the one before it. So when it is evicted, those after it gain in worth, and
//! the one before it takes over its chance of reuse. A conversation's last snapshot is thus worth its whole history.
//!
//! The engine's randomised tests check this with a model that compares each state with its pages.

use std::sync::Arc;
use std::time::Instant;

use super::point::{Prefix, SnapshotPoint};
use super::save_budget::{SaveBudget, SaveMoment};
use crate::cache::priority::{Priority, Reuse};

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

struct StateSlot {
    id: Arc<SlotId>,
    point: Option<SnapshotPoint>,
    /// `None` if a step only happened to end here. Sequences with the same prompt follow each other by such slots.
    retention: Option<Retention>,
    used: u64,
}

/// What is known of a snapshot that is kept for later requests.
#[derive(Clone, Copy)]
struct Retention {
    priority: Priority,
    /// The slot of the nearest kept snapshot before this one.
    previous: Option<SlotId>,
    /// Since when a sequence has ended here, if none has gone on from it.
    tip_since: Option<Instant>,
    is_on_disk: bool,
    /// Whether the snapshot has yet to be offered to the disk cache.
    is_unsaved: bool,
    /// The length of the last snapshot before this one that has left memory for the disk.
    spilled_len: usize,
}

impl StateSlot {
    fn is_held(&self) -> bool {
        Arc::strong_count(&self.id) > 1
    }

    fn len(&self) -> usize {
        self.point.as_ref().map_or(0, |point| point.len)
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
        self.slots.iter().filter(|slot| slot.retention.is_some()).count()
    }

    /// How many handles to slots exist.
    #[cfg(any(test, debug_assertions))]
    pub fn handle_count(&self) -> usize {
        self.slots.iter().map(|slot| Arc::strong_count(&slot.id) - 1).sum()
    }

    /// Whether the next slot can be had only by evicting a kept snapshot.
    pub fn is_full(&self) -> bool {
        self.slots.len() == self.capacity && self.spare_slot().is_none()
    }

    /// A slot for the state after `len` tokens, unless all are held.
    pub fn allocate(&mut self, len: usize) -> Option<StateHandle> {
        if self.spare_slot().is_none() && self.slots.len() < self.capacity {
            let id = Arc::new(self.slots.len() as SlotId);
            self.slots.push(StateSlot { id, point: None, retention: None, used: 0 });
        }
        let slot = self.spare_slot().or_else(|| self.victim())?;
        self.clear(slot);
        Some(StateHandle { len, slot: self.slots[slot as usize].id.clone() })
    }

    fn spare_slot(&self) -> Option<SlotId> {
        let spare = self.slots.iter().filter(|slot| slot.retention.is_none() && !slot.is_held());
        spare.min_by_key(|slot| slot.used).map(|slot| *slot.id)
    }

    /// The kept snapshot that is likely to save the least work.
    fn victim(&self) -> Option<SlotId> {
        let worth = |slot: &StateSlot| {
            let retention = slot.retention?;
            let fallback = retention.previous.map_or(0, |previous| self.slots[previous as usize].len());
            Some((retention.priority.saving(slot.len() - fallback), *slot.id))
        };
        let unheld = self.slots.iter().filter(|slot| !slot.is_held());
        unheld.filter_map(worth).min().map(|(_, slot)| slot)
    }

    fn clear(&mut self, id: SlotId) {
        let slot = &mut self.slots[id as usize];
        let len = slot.len();
        slot.point = None;
        slot.used = 0;
        let Some(cleared) = slot.retention.take() else { return };
        let spilled_len = if cleared.is_on_disk { len } else { cleared.spilled_len };
        for (other, slot) in (0..).zip(&mut self.slots) {
            let Some(retention) = &mut slot.retention else { continue };
            if retention.previous == Some(id) {
                retention.previous = cleared.previous;
                retention.spilled_len = retention.spilled_len.max(spilled_len);
            } else if cleared.previous == Some(other) {
                retention.priority = retention.priority.max(cleared.priority);
            }
        }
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

    /// Keeps the snapshot at which a sequence ended, where its conversation would go on. Returns its priority.
    pub fn keep_tip(&mut self, point: &SnapshotPoint, reuse: Reuse) -> Priority {
        let priority = Priority::now(reuse);
        let Some(retention) = self.retain(point) else { return priority };
        retention.priority = retention.priority.max(priority);
        retention.tip_since.get_or_insert_with(Instant::now);
        retention.priority
    }

    /// Keeps a snapshot that a sequence has gone on from, for an edit, a retry or a fork. Returns its priority.
    pub fn keep_branch_point(&mut self, point: &SnapshotPoint, reuse: Reuse) -> Priority {
        let priority = Priority::now(reuse).unlikely();
        let Some(retention) = self.retain(point) else { return priority };
        retention.priority = retention.priority.min(Priority::now(Reuse::Proven).unlikely()).max(priority);
        retention.tip_since = None;
        retention.priority
    }

    fn retain(&mut self, point: &SnapshotPoint) -> Option<&mut Retention> {
        let retention = self.touch(point)?.retention.get_or_insert(Retention {
            priority: Priority::LOWEST,
            previous: None,
            tip_since: None,
            is_on_disk: false,
            is_unsaved: true,
            spilled_len: 0,
        });
        // The file may have gone since.
        retention.is_unsaved = true;
        Some(retention)
    }

    /// Tells each kept snapshot in the prefix which one comes before it.
    pub fn link(&mut self, prefix: &Prefix) {
        let is_in_prefix =
            |slot: &&mut StateSlot| slot.point.as_ref().is_some_and(|point| prefix.contains(point));
        let mut slots: Vec<_> = self.slots.iter_mut().filter(is_in_prefix).collect();
        slots.sort_by_key(|slot| slot.len());
        let mut previous = None;
        for slot in slots {
            if let Some(retention) = &mut slot.retention {
                retention.previous = previous.replace(*slot.id);
            }
        }
    }

    /// Makes a snapshot one of the first to be evicted, and no longer worth saving.
    pub fn abandon(&mut self, point: &SnapshotPoint) {
        if let Some(retention) = self.find(point).and_then(|slot| slot.retention.as_mut()) {
            retention.priority = retention.priority.min(Priority::now(Reuse::Abandoned));
            retention.is_unsaved = false;
        }
    }

    pub fn forget_if(&mut self, is_unwanted: impl Fn(&SnapshotPoint) -> bool) {
        for slot in 0..self.slots.len() {
            if self.slots[slot].point.as_ref().is_some_and(&is_unwanted) {
                self.clear(slot as SlotId);
            }
        }
    }

    /// Whether any snapshot may yet come to be saved by waiting.
    pub fn has_unsaved_tips(&self, budget: SaveBudget) -> bool {
        let mut tips =
            self.slots.iter().filter(|slot| slot.retention.is_some_and(|kept| kept.tip_since.is_some()));
        tips.any(|slot| self.is_due(slot, budget, SaveMoment::LastChance))
    }

    /// The next snapshot to save. The oldest goes first, as it may make those after it needless.
    pub fn next_to_save(&self, budget: SaveBudget, moment: SaveMoment) -> Option<SlotId> {
        let due = self.slots.iter().filter(|slot| self.is_due(slot, budget, moment));
        due.min_by_key(|slot| slot.used).map(|slot| *slot.id)
    }

    /// The snapshot that would be evicted next, if it should be saved first.
    pub fn victim_to_save(&self, budget: SaveBudget) -> Option<SlotId> {
        self.victim().filter(|&slot| self.is_due(&self.slots[slot as usize], budget, SaveMoment::LastChance))
    }

    fn is_due(&self, slot: &StateSlot, budget: SaveBudget, moment: SaveMoment) -> bool {
        let Some(retention) = slot.retention.filter(|retention| retention.is_unsaved) else { return false };
        budget.allows(slot.len() - self.saved_before(retention), retention.tip_since, moment)
    }

    /// The length of the last snapshot on disk that comes before this one.
    fn saved_before(&self, mut retention: Retention) -> usize {
        let mut len = retention.spilled_len;
        while let Some(slot) = retention.previous.map(|previous| &self.slots[previous as usize]) {
            retention = slot.retention.expect("only kept snapshots are linked");
            len = len.max(if retention.is_on_disk { slot.len() } else { retention.spilled_len });
        }
        len
    }

    /// Declares that a kept snapshot is on the disk, or on its way there. Returns its point and its priority.
    pub fn mark_saved(&mut self, slot: SlotId) -> Option<(SnapshotPoint, Priority)> {
        let slot = &mut self.slots[slot as usize];
        let retention = slot.retention.as_mut()?;
        retention.is_unsaved = false;
        retention.is_on_disk = true;
        Some((slot.point.clone()?, retention.priority))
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
