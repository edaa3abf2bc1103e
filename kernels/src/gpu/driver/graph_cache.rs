//! Decides which submissions get a graph.
//!
//! A graph takes device memory for each of its launches, so only a few are kept. Making one takes as long as
//! several direct launches of its kernels, so it replaces another only if it has been needed often since that one was.

use std::collections::HashMap;
use std::hash::Hash;

const MAX_GRAPHS: usize = 32;
/// A submission replaces a graph once it has run this often since the graph last did.
const USES_TO_REPLACE: usize = 12;
/// Past this many submissions without a graph, their uses are forgotten.
const MAX_CANDIDATES: usize = 4096;

pub struct GraphCache<Key, Graph> {
    /// Each graph, with the time of its last use.
    graphs: HashMap<Key, (Graph, u64)>,
    /// The times of the last uses of each submission without a graph, newest first. Zero stands for never.
    candidates: HashMap<Key, [u64; USES_TO_REPLACE]>,
    clock: u64,
    capacity: usize,
}

#[derive(Debug, PartialEq)]
pub enum GraphUse<Graph> {
    Replay(Graph),
    /// The caller destroys the graph that was `replaced`, makes one, and inserts it.
    Make {
        replaced: Option<Graph>,
    },
    LaunchDirectly,
}

impl<Key: Copy + Eq + Hash, Graph: Copy> GraphCache<Key, Graph> {
    pub fn new() -> Self {
        Self { graphs: HashMap::new(), candidates: HashMap::new(), clock: 0, capacity: MAX_GRAPHS }
    }

    /// Notes that a submission is about to run.
    pub fn plan(&mut self, key: Key) -> GraphUse<Graph> {
        self.clock += 1;
        if let Some((graph, last_use)) = self.graphs.get_mut(&key) {
            *last_use = self.clock;
            return GraphUse::Replay(*graph);
        }
        if self.candidates.len() >= MAX_CANDIDATES {
            self.candidates.clear();
        }
        let uses = self.candidates.entry(key).or_default();
        uses.rotate_right(1);
        uses[0] = self.clock;
        if self.graphs.len() < self.capacity {
            return if uses[1] > 0 { GraphUse::Make { replaced: None } } else { GraphUse::LaunchDirectly };
        }
        match self.graphs.iter().min_by_key(|(_, (_, last_use))| last_use) {
            Some((&oldest, &(graph, last_use))) if uses[USES_TO_REPLACE - 1] > last_use => {
                self.graphs.remove(&oldest);
                GraphUse::Make { replaced: Some(graph) }
            }
            _ => GraphUse::LaunchDirectly,
        }
    }

    pub fn insert(&mut self, key: Key, graph: Graph) {
        self.candidates.remove(&key);
        self.graphs.insert(key, (graph, self.clock));
    }

    /// Forgets everything, and gives the graphs to destroy.
    pub fn clear(&mut self) -> Vec<Graph> {
        self.candidates.clear();
        self.graphs.drain().map(|(_, (graph, _))| graph).collect()
    }

    /// As [`Self::clear`], for a device that could not hold what there was. From now on it keeps half as many.
    pub fn shrink(&mut self) -> Vec<Graph> {
        self.capacity = self.graphs.len() / 2;
        self.clear()
    }

    pub fn is_empty(&self) -> bool {
        self.graphs.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs these submissions, and gives how many graphs were made and how many replayed.
    fn run(cache: &mut GraphCache<u32, u32>, keys: impl IntoIterator<Item = u32>) -> (usize, usize) {
        let mut made = 0;
        let mut replayed = 0;
        for key in keys {
            match cache.plan(key) {
                GraphUse::Replay(graph) => {
                    assert_eq!(graph, key);
                    replayed += 1;
                }
                GraphUse::Make { .. } => {
                    cache.insert(key, key);
                    made += 1;
                }
                GraphUse::LaunchDirectly => {}
            }
            assert!(cache.graphs.len() <= MAX_GRAPHS && cache.candidates.len() <= MAX_CANDIDATES);
        }
        (made, replayed)
    }

    #[test]
    fn only_what_comes_again_gets_a_graph() {
        let mut cache = GraphCache::new();
        assert_eq!(run(&mut cache, 1..10_000), (0, 0));
        assert_eq!(run(&mut cache, [0; 5]), (1, 3));
    }

    /// With experts in host memory, a step is a submission for each layer.
    #[test]
    fn a_cycle_that_is_longer_than_the_cache_replaces_nothing() {
        let cycles = (0..10).flat_map(|_| 0..47);
        assert_eq!(run(&mut GraphCache::new(), cycles), (32, 8 * 32));
    }

    #[test]
    fn varied_traffic_seldom_makes_a_graph_and_steady_traffic_soon_does() {
        let mut cache = GraphCache::new();
        let mut rng = fastrand::Rng::with_seed(1);
        let (made, _) = run(&mut cache, std::iter::repeat_with(|| rng.u32(..600)).take(20_000));
        assert!(made < 100, "{made}");
        assert_eq!(run(&mut cache, [600; 20]), (1, 8));
    }

    #[test]
    fn a_device_that_holds_no_graph_is_asked_once() {
        let mut cache = GraphCache::<u32, u32>::new();
        cache.plan(0);
        assert_eq!(cache.plan(0), GraphUse::Make { replaced: None });
        assert!(cache.shrink().is_empty() && cache.is_empty());
        assert_eq!(run(&mut cache, [0; 10]), (0, 0));
    }
}
