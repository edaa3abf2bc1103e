//! Kernel launches, and the lists in which they go to a driver.

#![cfg_attr(not(feature = "emulated-metal"), allow(dead_code, reason = "each driver reads only some fields"))]

use std::sync::Arc;

use super::kernel::Kernel;

pub struct KernelLaunch {
    pub kernel: Kernel,
    /// The size of the grid, which has one dimension.
    pub blocks: usize,
    pub shared_bytes: usize,
    /// The kernel's one parameter, a struct of `args.rs`.
    pub args: Vec<u8>,
    /// Whether it may run at the same time as the launches since the last one that may not.
    pub is_concurrent: bool,
}

/// Stands for some launches, with all their addresses.
pub type LaunchDigest = blake3::Hash;

/// Launches in their order. A list is hashed once, however often it runs.
pub struct LaunchList {
    launches: Vec<KernelLaunch>,
    digest: LaunchDigest,
}

impl LaunchList {
    pub fn new(launches: Vec<KernelLaunch>) -> Self {
        let mut bytes = Vec::new();
        for launch in &launches {
            bytes.extend(launch.kernel.name().as_bytes());
            bytes.extend(bytemuck::bytes_of(&[launch.blocks, launch.shared_bytes]));
            bytes.extend(&launch.args);
        }
        Self { launches, digest: blake3::hash(&bytes) }
    }

    pub fn digest(&self) -> LaunchDigest {
        self.digest
    }
}

/// All that was queued since the host last needed the device.
pub struct Submission {
    pub lists: Vec<Arc<LaunchList>>,
    pub may_become_graph: bool,
    /// Whether it copies rows into the cache. Unlike a step, that is not done again if it fails.
    pub has_cache_copies: bool,
}

impl Submission {
    pub fn launches(&self) -> impl Iterator<Item = &KernelLaunch> {
        self.lists.iter().flat_map(|list| &list.launches)
    }
}
