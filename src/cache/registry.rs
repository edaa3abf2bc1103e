//! Records whose each root is, as a root is a hash that does not tell. That lets an owner's salts be forgotten
//! together, and a salt's data under other models too.
//!
//! Invariants:
//! - A root is recorded before anything is stored under it, and until all of that is gone.
//! - A request holds a [`RootUse`] until the engine has it, and no root is in use while it is being forgotten.
//!   So a request is either forgotten with the rest, or finds nothing of it.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use blake3::Hash;
use lru::LruCache;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::disk::DiskCache;
use super::salts::{SaltId, Salts};

const MAX_ROOTS: usize = 4096;
/// Forgetting waits for the engine and the disk, so room is made for this many roots at once.
const SURPLUS_ROOTS: usize = 256;
/// A record in use is written again this often, as the files' times give the order of use after a restart.
const REFRESH: Duration = Duration::from_secs(600);

pub struct RootRegistry {
    state: Mutex<RegistryState>,
    changed: Condvar,
    disk: Option<Arc<DiskCache>>,
}

struct RegistryState {
    roots: LruCache<Hash, RootEntry>,
    /// What is being forgotten. There is one forgetting at a time.
    closed: Option<Closed>,
}

struct RootEntry {
    id: SaltId,
    uses: usize,
    saved: Option<Instant>,
}

enum Closed {
    Salts(Salts),
    Surplus(HashSet<Hash>),
}

impl Closed {
    fn contains(&self, root: &Hash, id: &SaltId) -> bool {
        match self {
            Self::Salts(salts) => salts.contains(id),
            Self::Surplus(roots) => roots.contains(root),
        }
    }
}

/// Keeps a root from being forgotten.
pub struct RootUse<'a> {
    registry: &'a RootRegistry,
    pub root: Hash,
}

/// Keeps roots from being used. Dropping it takes them out of the registry.
pub struct ClosedRoots<'a> {
    registry: &'a RootRegistry,
    pub roots: HashSet<Hash>,
}

impl RootRegistry {
    pub fn new(disk: Option<Arc<DiskCache>>) -> Self {
        let state = RegistryState { roots: LruCache::unbounded(), closed: None };
        let registry = Self { state: Mutex::new(state), changed: Condvar::new(), disk };
        registry.read_records();
        registry
    }

    /// Records a root, and marks it as in use. Waits while it is being forgotten.
    pub fn enter(&self, root: Hash, id: SaltId) -> RootUse<'_> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| {
            state.closed.as_ref().is_some_and(|closed| closed.contains(&root, &id))
        });
        let entry = state.roots.get_or_insert_mut(root, || RootEntry { id, uses: 0, saved: None });
        entry.uses += 1;
        if let Some(disk) = &self.disk {
            if entry.saved.is_none_or(|saved| saved.elapsed() > REFRESH) {
                // The lock is held, so that no second request can get its pages to the writer first.
                disk.save_root(root, id);
                entry.saved = Some(Instant::now());
            } else {
                drop(state);
                if disk.is_ready() && !disk.has_root(&root) {
                    disk.save_root(root, id);
                }
            }
        }
        RootUse { registry: self, root }
    }

    /// Closes the roots of these salts, once the requests that use them are in the engine.
    pub fn close(&self, salts: Salts) -> ClosedRoots<'_> {
        self.read_records();
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.closed.is_some());
        self.close_in(state, Closed::Salts(salts))
    }

    /// Closes some roots if there are too many, and none are closed yet.
    pub fn close_surplus(&self) -> Option<ClosedRoots<'_>> {
        let state = self.state.lock();
        if state.roots.len() < MAX_ROOTS || state.closed.is_some() {
            return None;
        }
        let surplus = state.least_needed(state.roots.len() - MAX_ROOTS + SURPLUS_ROOTS);
        Some(self.close_in(state, Closed::Surplus(surplus)))
    }

    fn close_in(&self, mut state: MutexGuard<RegistryState>, closed: Closed) -> ClosedRoots<'_> {
        let chosen = state.roots.iter().filter(|(root, entry)| closed.contains(root, &entry.id));
        let roots: HashSet<Hash> = chosen.map(|(&root, _)| root).collect();
        state.closed = Some(closed);
        self.changed.wait_while(&mut state, |state| {
            roots.iter().any(|root| state.roots.peek(root).is_some_and(|entry| entry.uses > 0))
        });
        ClosedRoots { registry: self, roots }
    }

    /// Takes in the records that only the folder has: those of other runs, and those whose deletion failed.
    fn read_records(&self) {
        let Some(disk) = &self.disk else { return };
        for root in disk.roots_oldest_first() {
            let is_known = self.state.lock().roots.contains(&root);
            if !is_known && let Some(id) = disk.read_root(&root) {
                self.state.lock().roots.get_or_insert(root, || RootEntry { id, uses: 0, saved: None });
            }
        }
    }
}

impl RegistryState {
    /// The least recently used roots of the owners that have most, so that no owner's salts push out another's few.
    fn least_needed(&self, count: usize) -> HashSet<Hash> {
        let mut newer_by_owner = HashMap::<Hash, usize>::new();
        let mut ranked = Vec::new();
        for (age, (&root, entry)) in self.roots.iter().enumerate() {
            let newer = newer_by_owner.entry(entry.id.owner).or_default();
            if entry.uses == 0 {
                ranked.push((Reverse((*newer, age)), root));
            }
            *newer += 1;
        }
        ranked.sort_unstable_by_key(|&(rank, _)| rank);
        ranked.into_iter().take(count).map(|(_, root)| root).collect()
    }
}

impl Drop for RootUse<'_> {
    fn drop(&mut self) {
        if let Some(entry) = self.registry.state.lock().roots.peek_mut(&self.root) {
            entry.uses -= 1;
        }
        self.registry.changed.notify_all();
    }
}

impl Drop for ClosedRoots<'_> {
    fn drop(&mut self) {
        let mut state = self.registry.state.lock();
        for root in &self.roots {
            state.roots.pop(root);
        }
        state.closed = None;
        self.registry.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    use super::*;

    fn root(salt: &str) -> Hash {
        blake3::hash(format!("root of {salt}").as_bytes())
    }

    fn enter<'a>(registry: &'a RootRegistry, salt: &str) -> RootUse<'a> {
        registry.enter(root(salt), SaltId::new(salt))
    }

    #[test]
    fn the_surplus_is_the_oldest_unused_roots_of_the_owner_that_has_most() {
        let registry = RootRegistry::new(None);
        let flood = |number: usize| format!("key:b:{number}");
        enter(&registry, "key:a:oldest");
        let _in_use = enter(&registry, &flood(0));
        for number in 1..MAX_ROOTS - 1 {
            assert!(registry.close_surplus().is_none());
            enter(&registry, &flood(number));
        }
        enter(&registry, &flood(1));
        let expected = (2..2 + SURPLUS_ROOTS).map(|number| root(&flood(number))).collect();
        assert_eq!(registry.close_surplus().unwrap().roots, expected);
        assert_eq!(registry.state.lock().roots.len(), MAX_ROOTS - SURPLUS_ROOTS);
    }

    #[test]
    fn a_root_is_never_in_use_and_closed_at_once_and_other_owners_do_not_wait() {
        let registry = RootRegistry::new(None);
        let is_used = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let user = scope.spawn(|| {
                for number in 0..2_000 {
                    let _use = enter(&registry, &format!("key:a:{}", number % 3));
                    is_used.store(true, SeqCst);
                    std::thread::yield_now();
                    is_used.store(false, SeqCst);
                }
            });
            while !user.is_finished() {
                let closed = registry.close(Salts::OfOwner(SaltId::new("key:a:").owner));
                assert!(!closed.roots.contains(&enter(&registry, "key:ab:0").root));
                assert!(!is_used.load(SeqCst));
                drop(closed);
                std::thread::yield_now();
            }
        });
    }
}
