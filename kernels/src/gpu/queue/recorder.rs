//! Collects launches, joining neighbouring jobs that do not depend on each other into one.
//!
//! Invariant: no job of a launch writes a buffer that another job of it reads or writes.

use std::sync::Arc;

use bytemuck::{Pod, bytes_of, bytes_of_mut};

use crate::gpu::args::{JobKind, Jobs, MAX_JOBS, MAX_SPLIT_TILES};
use crate::gpu::driver::{DeviceAddress, Kernel, KernelLaunch, LaunchList, WARPS};

/// Work for some blocks of a kernel that takes [`Jobs`].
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
        Self { kernel: Kernel::JobsOfOneToken, kind, blocks, shared_bytes: WARPS * size_of::<f32>(), args }
    }
}

/// The last launch, while jobs may still join it.
struct OpenLaunch {
    kernel: Kernel,
    jobs: Jobs,
    count: usize,
    shared_bytes: usize,
    reads: Vec<DeviceAddress>,
    writes: Vec<DeviceAddress>,
}

#[derive(Default)]
pub struct LaunchRecorder {
    lists: Vec<Arc<LaunchList>>,
    /// The launches after the last list.
    launches: Vec<KernelLaunch>,
    open: Option<OpenLaunch>,
    /// How many launches have ever been recorded. Those of a replayed list do not count again.
    pub recorded: usize,
}

impl OpenLaunch {
    /// The kernel that would run both this launch's jobs and another, if they may share one.
    fn kernel_with(
        &self,
        kernel: Kernel,
        reads: &[DeviceAddress],
        writes: &[DeviceAddress],
    ) -> Option<Kernel> {
        let overlap = |ours: &[DeviceAddress], theirs: &[DeviceAddress]| {
            ours.iter().any(|buffer| theirs.contains(buffer))
        };
        let depends =
            overlap(&self.writes, reads) || overlap(&self.writes, writes) || overlap(&self.reads, writes);
        self.kernel.joined_with(kernel).filter(|_| !depends && self.count < MAX_JOBS)
    }
}

impl LaunchRecorder {
    /// `reads` and `writes` name buffers by their first addresses.
    pub fn add_job<A: Pod>(&mut self, job: KernelJob<A>, reads: &[DeviceAddress], writes: &[DeviceAddress]) {
        let shared_kernel = self.open.as_ref().and_then(|open| open.kernel_with(job.kernel, reads, writes));
        if shared_kernel.is_none() {
            self.close();
        }
        let open = self.open.get_or_insert_with(|| OpenLaunch {
            kernel: job.kernel,
            jobs: Jobs::default(),
            count: 0,
            shared_bytes: 0,
            reads: Vec::new(),
            writes: Vec::new(),
        });
        let packed = &mut open.jobs.jobs[open.count];
        packed.kind = job.kind as u32;
        packed.blocks = job.blocks as u32;
        // A matmul has the longest arguments.
        bytes_of_mut(&mut packed.args)[..size_of::<A>()].copy_from_slice(bytes_of(&job.args));
        if job.kind == JobKind::Matmul {
            // The jobs of a launch run at once, so each has counters of its own.
            packed.args.arrivals += (open.count * MAX_SPLIT_TILES * size_of::<u32>()) as DeviceAddress;
        }
        open.kernel = shared_kernel.unwrap_or(job.kernel);
        open.count += 1;
        open.shared_bytes = open.shared_bytes.max(job.shared_bytes);
        open.reads.extend(reads);
        open.writes.extend(writes);
    }

    pub fn add_launch(&mut self, launch: KernelLaunch) {
        self.close();
        self.launches.push(launch);
    }

    /// Whether writing this buffer would keep a job out of the last launch.
    pub fn last_launch_uses(&self, buffer: DeviceAddress) -> bool {
        self.open.as_ref().is_some_and(|open| open.reads.contains(&buffer) || open.writes.contains(&buffer))
    }

    /// Whether a job that reads this buffer would have to wait for the last launch.
    pub fn last_launch_writes(&self, buffer: DeviceAddress) -> bool {
        self.open.as_ref().is_some_and(|open| open.writes.contains(&buffer))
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
        if let Some(OpenLaunch { kernel, jobs, shared_bytes, .. }) = self.open.take() {
            let blocks = jobs.jobs.iter().map(|job| job.blocks as usize).sum();
            self.launches.push(KernelLaunch { kernel, blocks, shared_bytes, args: bytes_of(&jobs).to_vec() });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::driver::Submission;

    /// The blocks of each launch, for jobs of one block that each read one buffer and write one.
    fn launched(jobs: &[(Kernel, DeviceAddress, DeviceAddress)]) -> Vec<(Kernel, usize)> {
        let mut recorder = LaunchRecorder::default();
        for &(kernel, read, write) in jobs {
            let job = KernelJob { kernel, kind: JobKind::Gather, blocks: 1, shared_bytes: 0, args: 0u64 };
            recorder.add_job(job, &[read], &[write]);
        }
        let submission = Submission { lists: recorder.take(), may_become_graph: false };
        submission.launches().map(|launch| (launch.kernel, launch.blocks)).collect()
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
        let general = Kernel::GeneralJobsOfOneToken;
        assert_eq!(launched(&[(general, 1, 2), (few, 1, 3)]), [(Kernel::GeneralJobsOfFewTokens, 2)]);
        assert_eq!(launched(&[2, 3, 4, 5, 6].map(|write| (one, 1, write))), [(one, MAX_JOBS), (one, 1)]);
    }
}
