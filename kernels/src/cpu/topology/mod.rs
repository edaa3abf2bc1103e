//! How many threads to run, and where.
//!
//! Invariant: a thread is only ever pinned to a whole set of like cores, within the process's own affinity mask,
//! that has a core for each thread sent there. The system still balances within the set, so several processes
//! can share a machine. Where all allowed cores are alike and on one memory node, nothing is pinned.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(not(target_os = "linux"))]
mod other;
mod processor;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

#[cfg(target_os = "linux")]
use linux as system;
#[cfg(not(target_os = "linux"))]
use other as system;
use processor::Processor;

/// Some of the pool's threads, with the processors that they run on and the NUMA node that holds their share of
/// the weights. The default team is not pinned.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Team {
    processors: Option<Vec<usize>>,
    node: Option<usize>,
}

impl Team {
    /// Pins the calling thread to the team's processors, unless the system refuses.
    pub fn pin_this_thread(&self) {
        if let Some(processors) = &self.processors {
            system::pin_this_thread(processors);
        }
    }

    /// Asks that this mapping's pages be on the team's node, while that has room.
    pub fn prefer_node(&self, mapping: &[u8]) {
        if let Some(node) = self.node {
            system::prefer_node(mapping, node);
        }
    }
}

/// The processors that this process may use, or none where the system does not say.
pub struct Topology(Vec<Processor>);

impl Topology {
    pub fn detect() -> Self {
        Self(system::processors().unwrap_or_default())
    }

    /// The physical performance cores, within the affinity mask and the cgroup's quota.
    pub fn default_threads(&self) -> usize {
        let cores = match count_cores(&self.fast_processors()) {
            0 => system::performance_cores().unwrap_or_else(num_cpus::get_physical),
            cores => cores,
        };
        cores.min(num_cpus::get())
    }

    /// A team for each NUMA node, if each has cores for an equal part of the threads. Otherwise just one team.
    pub fn teams(&self, threads: usize) -> Vec<Team> {
        let fast_processors = self.fast_processors();
        let usable = if threads <= count_cores(&fast_processors) { fast_processors } else { self.0.clone() };
        let ids = |processors: &[Processor]| processors.iter().map(|processor| processor.id).collect();
        let nodes: BTreeSet<usize> = usable.iter().map(|processor| processor.node).collect();
        let team_on = |&node: &usize| {
            let local: Vec<_> = usable.iter().copied().filter(|processor| processor.node == node).collect();
            let has_room = count_cores(&local) >= threads.div_ceil(nodes.len());
            has_room.then(|| Team { processors: Some(ids(&local)), node: Some(node) })
        };
        if (2..=threads).contains(&nodes.len())
            && let Some(teams) = nodes.iter().map(team_on).collect()
        {
            return teams;
        }
        vec![Team { processors: (usable.len() < self.0.len()).then(|| ids(&usable)), node: None }]
    }

    /// The performance cores' processors. Efficiency cores count only if there are no others.
    fn fast_processors(&self) -> Vec<Processor> {
        let has_no_others = self.0.iter().all(|processor| processor.is_efficiency_core);
        self.0.iter().copied().filter(|processor| has_no_others || !processor.is_efficiency_core).collect()
    }
}

fn count_cores(processors: &[Processor]) -> usize {
    processors.iter().map(|processor| processor.core).collect::<BTreeSet<_>>().len()
}
