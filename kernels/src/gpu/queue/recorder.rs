//! Collects launches. Neighbouring jobs that do not depend on each other form a *stage*, and run at the same time: in
//! one launch where the device joins jobs, and otherwise in concurrent ones.
//!
//! Invariant: no job of a stage writes a buffer that another job of it reads or writes.

use std::sync::Arc;

use bytemuck::{Pod, bytes_of, bytes_of_mut};

use crate::gpu::args::{JobKind, Jobs, MAX_JOBS, MAX_SPLIT_TILES};
use crate::gpu::driver::{DeviceAddress, Kernel, KernelLaunch, LaunchList, WARPS};

/// Work for some blocks, which may share a launch.
pub struct KernelJob<A> {
    /// The kernel that the job needs.
    pub kernel: Kernel,
    pub kind: JobKind,
    pub blocks: usize,
    pub shared_bytes: usize,
    pub args: A,
}

impl<A> KernelJob<A> {
    /// Any job but a matmul. It gets a float of shared memory for each warp.
    pub fn small(kind: JobKind, blocks: usize, args: A) -> Self {
        Self { kernel: Kernel::SmallJob(kind), kind, blocks, shared_bytes: WARPS * size_of::<f32>(), args }
    }
}

/// The last stage, while jobs may still join it.
#[derive(Default)]
struct Stage {
    jobs: Vec<KernelJob<Vec<u8>>>,
    reads: Vec<DeviceAddress>,
    writes: Vec<DeviceAddress>,
}

pub struct LaunchRecorder {
    joins_jobs: bool,
    lists: Vec<Arc<LaunchList>>,
    /// The launches after the last list.
    launches: Vec<KernelLaunch>,
    stage: Stage,
    /// How many launches have ever been recorded. Those of a replayed list do not count again.
    pub recorded: usize,
}

impl Stage {
    fn is_independent_of(&self, reads: &[DeviceAddress], writes: &[DeviceAddress]) -> bool {
        let overlap = |ours: &[DeviceAddress], theirs: &[DeviceAddress]| {
            ours.iter().any(|buffer| theirs.contains(buffer))
        };
        !(overlap(&self.writes, reads) || overlap(&self.writes, writes) || overlap(&self.reads, writes))
    }

    /// The kernel that would run this stage's jobs and another's, if there is one.
    fn kernel_with(&self, kernel: Kernel) -> Option<Kernel> {
        self.jobs.iter().try_fold(kernel, |joined, job| joined.joined_with(job.kernel))
    }

    fn joined_launch(&self) -> Option<KernelLaunch> {
        let mut packed = Jobs::default();
        for (index, (job, packed)) in self.jobs.iter().zip(&mut packed.jobs).enumerate() {
            packed.kind = job.kind as u32;
            packed.blocks = job.blocks as u32;
            // A matmul has the longest arguments.
            bytes_of_mut(&mut packed.args)[..job.args.len()].copy_from_slice(&job.args);
            if job.kind == JobKind::Matmul {
                // The jobs of a launch run at once, so each has counters of its own.
                packed.args.arrivals += (index * MAX_SPLIT_TILES * size_of::<u32>()) as DeviceAddress;
            }
        }
        Some(KernelLaunch {
            kernel: self.kernel_with(self.jobs.first()?.kernel)?,
            blocks: self.jobs.iter().map(|job| job.blocks).sum(),
            shared_bytes: self.jobs.iter().map(|job| job.shared_bytes).max()?,
            args: bytes_of(&packed).to_vec(),
            is_concurrent: false,
        })
    }

    fn concurrent_launches(self) -> impl Iterator<Item = KernelLaunch> {
        self.jobs.into_iter().enumerate().map(
            |(index, KernelJob { kernel, blocks, shared_bytes, args, .. })| KernelLaunch {
                kernel,
                blocks,
                shared_bytes,
                args,
                is_concurrent: index > 0,
            },
        )
    }
}

impl LaunchRecorder {
    pub fn new(joins_jobs: bool) -> Self {
        Self { joins_jobs, lists: Vec::new(), launches: Vec::new(), stage: Stage::default(), recorded: 0 }
    }

    /// `reads` and `writes` name buffers by their first addresses.
    pub fn add_job<A: Pod>(&mut self, job: KernelJob<A>, reads: &[DeviceAddress], writes: &[DeviceAddress]) {
        let KernelJob { kernel, kind, blocks, shared_bytes, args } = job;
        let has_kernel = !self.joins_jobs || self.stage.kernel_with(kernel).is_some();
        if !has_kernel || self.stage.jobs.len() == MAX_JOBS || !self.stage.is_independent_of(reads, writes) {
            self.close();
        }
        self.stage.jobs.push(KernelJob {
            kernel,
            kind,
            blocks,
            shared_bytes,
            args: bytes_of(&args).to_vec(),
        });
        self.stage.reads.extend(reads);
        self.stage.writes.extend(writes);
    }

    pub fn add_launch(&mut self, launch: KernelLaunch) {
        self.close();
        self.launches.push(launch);
    }

    /// Whether writing this buffer would keep a job out of the last stage.
    pub fn last_stage_uses(&self, buffer: DeviceAddress) -> bool {
        self.stage.reads.contains(&buffer) || self.stage.writes.contains(&buffer)
    }

    /// Whether a job that reads this buffer would have to wait for the last stage.
    pub fn last_stage_writes(&self, buffer: DeviceAddress) -> bool {
        self.stage.writes.contains(&buffer)
    }

    pub fn add_list(&mut self, list: Arc<LaunchList>) {
        self.end_list();
        self.lists.push(list);
    }

    /// Makes a list of the launches since the last one, if there are any.
    pub fn end_list(&mut self) -> Option<Arc<LaunchList>> {
        self.close();
        if self.launches.is_empty() {
            return None;
        }
        self.recorded += self.launches.len();
        let list = Arc::new(LaunchList::new(std::mem::take(&mut self.launches)));
        self.lists.push(list.clone());
        Some(list)
    }

    pub fn take(&mut self) -> Vec<Arc<LaunchList>> {
        self.end_list();
        std::mem::take(&mut self.lists)
    }

    fn close(&mut self) {
        let stage = std::mem::take(&mut self.stage);
        if self.joins_jobs {
            self.launches.extend(stage.joined_launch());
        } else {
            self.launches.extend(stage.concurrent_launches());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::driver::Submission;

    /// Records jobs of one block that each read one buffer and write one.
    fn submission(joins_jobs: bool, jobs: &[(Kernel, DeviceAddress, DeviceAddress)]) -> Submission {
        let mut recorder = LaunchRecorder::new(joins_jobs);
        for &(kernel, read, write) in jobs {
            let job = KernelJob { kernel, kind: JobKind::Gather, blocks: 1, shared_bytes: 0, args: 0u64 };
            recorder.add_job(job, &[read], &[write]);
        }
        Submission { lists: recorder.take(), may_become_graph: false, has_cache_copies: false }
    }

    /// The blocks of each launch, where jobs are joined.
    fn launched(jobs: &[(Kernel, DeviceAddress, DeviceAddress)]) -> Vec<(Kernel, usize)> {
        submission(true, jobs).launches().map(|launch| (launch.kernel, launch.blocks)).collect()
    }

    #[test]
    fn jobs_with_kernels_of_their_own_are_concurrent_only_if_neither_depends_on_the_other() {
        let [norm, gate] = [JobKind::Norm, JobKind::Gate].map(Kernel::SmallJob);
        for (read, write, is_concurrent) in [(1, 3, true), (2, 3, false), (3, 2, false), (3, 1, false)] {
            let submission = submission(false, &[(norm, 1, 2), (gate, read, write)]);
            let launches: Vec<_> =
                submission.launches().map(|launch| (launch.kernel, launch.is_concurrent)).collect();
            assert_eq!(launches, [(norm, false), (gate, is_concurrent)]);
        }
    }

    #[test]
    fn jobs_share_a_launch_only_if_neither_depends_on_the_other() {
        let one = Kernel::JobsOfOneToken;
        assert_eq!(launched(&[(one, 1, 2), (one, 1, 3)]), [(one, 2)]);
        for (read, write) in [(2, 3), (3, 2), (3, 1)] {
            assert_eq!(launched(&[(one, 1, 2), (one, read, write)]), [(one, 1), (one, 1)]);
        }
    }

    #[test]
    fn a_launch_has_a_kernel_for_all_its_jobs_and_no_more_jobs_than_fit() {
        let one = Kernel::JobsOfOneToken;
        let few = Kernel::JobsOfFewTokens;
        let tiles = Kernel::SmallTiles;
        assert_eq!(launched(&[(few, 1, 2), (one, 1, 3), (tiles, 1, 4)]), [(few, 2), (tiles, 1)]);
        assert_eq!(launched(&[(Kernel::SmallJob(JobKind::Norm), 1, 2)]), [(one, 1)]);
        let general = Kernel::GeneralJobsOfOneToken;
        assert_eq!(launched(&[(general, 1, 2), (few, 1, 3)]), [(Kernel::GeneralJobsOfFewTokens, 2)]);
        assert_eq!(launched(&[2, 3, 4, 5, 6].map(|write| (one, 1, write))), [(one, MAX_JOBS), (one, 1)]);
    }
}
