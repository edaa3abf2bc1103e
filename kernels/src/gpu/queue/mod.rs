//! A GPU's memory, and the work that is queued on it.
//!
//! Launches are recorded, and go to the driver together when the host next needs the device. So a step is
//! one graph on CUDA, and on Metal a series of command buffers that the host never waits between.
//!
//! Invariant: memory goes back to the driver only after every recorded launch has gone to it, and the driver
//! waits for those. So an address that a launch holds stays valid, even if its [`DeviceBuffer`] is dropped.

mod codebooks;
mod device_queue;
mod recorder;
mod replays;
mod slabs;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut};
use candle_core::{Layout, Result, bail};
use device_queue::DeviceQueue;
pub use recorder::KernelJob;
pub use replays::{ReplayKey, ReplayOutput, StepLimits};

use super::args::{JobKind, MAX_JOBS, MAX_SPLIT_TILES};
use super::driver::{
    Capabilities, DeviceAddress, DeviceHealth, DeviceInfo, Driver, FastPath, Kernel, KernelLaunch, Tuning,
};
use crate::weights::Blob;

/// Kernels read weights eight bytes at a time, so a buffer's length is a multiple of this.
const WORD: usize = 8;

/// A handle to one open device.
#[derive(Clone)]
pub struct Gpu(Arc<GpuInner>);

struct GpuInner {
    info: DeviceInfo,
    tuning: Tuning,
    /// Whether each of [`FastPath::ALL`] is in use.
    fast_paths: [AtomicBool; FastPath::ALL.len()],
    codebooks: DeviceAddress,
    /// The counters of `source/column_splits.cuh`.
    arrivals: DeviceAddress,
    queue: Mutex<DeviceQueue>,
}

/// Device memory, which goes back to where it came from when this is dropped.
pub struct DeviceBuffer {
    gpu: Gpu,
    address: DeviceAddress,
    len: usize,
    origin: Origin,
}

#[derive(Clone, Copy)]
enum Origin {
    Driver,
    Slab,
    ScratchPool,
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Gpu {
    pub(in crate::gpu) fn new(info: DeviceInfo, mut driver: Box<dyn Driver>) -> Result<Self> {
        let tuning = info.capabilities.default_tuning.with_environment()?;
        let unwanted = FastPath::unwanted()?;
        let mut holding = |bytes: &[u8]| -> Result<DeviceAddress> {
            let address = driver.allocate(bytes.len())?;
            // SAFETY: the allocation has just this length.
            unsafe { driver.upload(address, bytes)? };
            Ok(address)
        };
        let codebooks = holding(&codebooks::bytes())?;
        let arrivals = holding(cast_slice(&[0u32; MAX_JOBS * MAX_SPLIT_TILES]))?;
        let queue = Mutex::new(DeviceQueue::new(driver, &info.capabilities));
        let fast_paths = Default::default();
        let gpu = Self(Arc::new(GpuInner { info, tuning, fast_paths, codebooks, arrivals, queue }));
        for &path in gpu.capabilities().fast_paths {
            gpu.set_fast_path(path, !unwanted.contains(&path));
        }
        Ok(gpu)
    }

    /// The device as `--device` spells it.
    pub fn id(&self) -> &str {
        &self.0.info.id
    }

    pub fn name(&self) -> &str {
        &self.0.info.name
    }

    pub fn capabilities(&self) -> &Capabilities {
        &self.0.info.capabilities
    }

    pub fn health(&self) -> &DeviceHealth {
        &self.0.info.health
    }

    pub fn uses(&self, path: FastPath) -> bool {
        self.0.fast_paths[path as usize].load(Relaxed)
    }

    /// For the time before a model is loaded. The path must be one that the device has.
    pub fn set_fast_path(&self, path: FastPath, is_used: bool) {
        self.0.fast_paths[path as usize].store(is_used, Relaxed);
        let mut queue = self.queue();
        queue.uses_graphs = self.uses(FastPath::Graphs);
        queue.replays.clear();
    }

    pub fn launches_recorded(&self) -> usize {
        self.queue().recorder.recorded
    }

    /// Waits until all work is done.
    pub fn synchronize(&self) -> Result<()> {
        let mut queue = self.queue();
        queue.submit()?;
        queue.driver.wait()
    }

    /// What the slabs have left counts as available, so that a plan by the sizes of the weights holds.
    pub fn available_memory(&self) -> Result<usize> {
        let mut queue = self.queue();
        queue.shrink_pool()?;
        Ok(queue.driver.available_memory()? + queue.slabs.unused_bytes())
    }

    pub(in crate::gpu) fn tuning(&self) -> &Tuning {
        &self.0.tuning
    }

    pub(in crate::gpu) fn codebooks(&self) -> DeviceAddress {
        self.0.codebooks
    }

    pub(in crate::gpu) fn arrivals(&self) -> DeviceAddress {
        self.0.arrivals
    }

    /// Allocates memory that kernels write, and that outlives a step. Its bytes are undefined.
    pub(in crate::gpu) fn allocate(&self, len: usize) -> Result<DeviceBuffer> {
        let len = len.next_multiple_of(WORD);
        let address = self.queue().driver.allocate(len)?;
        Ok(DeviceBuffer { gpu: self.clone(), address, len, origin: Origin::Driver })
    }

    /// As [`Self::allocate`], for memory that kernels only read.
    pub(in crate::gpu) fn allocate_weights(&self, len: usize) -> Result<DeviceBuffer> {
        let len = len.next_multiple_of(WORD);
        let DeviceQueue { slabs, driver, .. } = &mut *self.queue();
        let address = slabs.take(len, |bytes| driver.allocate(bytes))?;
        Ok(DeviceBuffer { gpu: self.clone(), address, len, origin: Origin::Slab })
    }

    /// Lasting memory that holds these values.
    pub(in crate::gpu) fn constant<T: Pod>(&self, values: &[T]) -> Result<DeviceBuffer> {
        let buffer = self.allocate_weights(size_of_val(values))?;
        buffer.write_parts([cast_slice(values)])?;
        Ok(buffer)
    }

    /// Read-only memory that is these bytes themselves, where the GPU can share the host's.
    pub(in crate::gpu) fn map(&self, bytes: &Blob) -> Option<DeviceBuffer> {
        let address = self.queue().driver.map(bytes)?;
        Some(DeviceBuffer { gpu: self.clone(), address, len: bytes.len(), origin: Origin::Driver })
    }

    /// Room for `count` values within a step. They are undefined.
    pub(in crate::gpu) fn scratch<T>(&self, count: usize) -> Result<DeviceBuffer> {
        let len = (count * size_of::<T>()).next_multiple_of(WORD);
        let address = self.queue().take_scratch(len)?;
        Ok(DeviceBuffer { gpu: self.clone(), address, len, origin: Origin::ScratchPool })
    }

    /// Scratch memory that holds these values.
    pub(in crate::gpu) fn upload<T: Pod>(&self, values: &[T]) -> Result<DeviceBuffer> {
        let buffer = self.scratch::<T>(values.len())?;
        buffer.write(0, values)?;
        Ok(buffer)
    }

    /// # Safety
    ///
    /// The job must stay within the buffers named, and the weights and tables in its arguments.
    pub(in crate::gpu) unsafe fn job<A: Pod>(
        &self,
        mut job: KernelJob<A>,
        reads: &[Option<&DeviceBuffer>],
        writes: &[Option<&DeviceBuffer>],
    ) {
        let addresses = |buffers: &[Option<&DeviceBuffer>]| -> Vec<DeviceAddress> {
            buffers.iter().flatten().map(|buffer| buffer.address).collect()
        };
        if self.capabilities().joins_jobs && !self.uses(FastPath::FormatKernels) {
            job.kernel = job.kernel.joined_with(Kernel::GeneralJobsOfOneToken).unwrap_or(job.kernel);
        }
        let is_lasting = |buffer: &&DeviceBuffer| matches!(buffer.origin, Origin::Driver);
        let mut queue = self.queue();
        queue.has_cache_copies |= job.kind == JobKind::Gather && writes.iter().flatten().any(is_lasting);
        queue.recorder.add_job(job, &addresses(reads), &addresses(writes));
    }

    /// Whether a job that reads this buffer would need a stage after the last one.
    pub(in crate::gpu) fn is_being_written(&self, buffer: &DeviceBuffer) -> bool {
        self.queue().recorder.last_stage_writes(buffer.address)
    }

    /// # Safety
    ///
    /// The kernel must stay within the buffers in its arguments, which must be of this GPU.
    pub(in crate::gpu) unsafe fn launch(
        &self,
        kernel: Kernel,
        blocks: usize,
        shared_bytes: usize,
        args: impl Pod,
    ) {
        let launch = KernelLaunch {
            kernel,
            blocks,
            shared_bytes,
            args: bytes_of(&args).to_vec(),
            is_concurrent: false,
        };
        self.queue().recorder.add_launch(launch);
    }

    /// Queues the launches that were recorded under `key`, if they still hold, and gives their outputs.
    pub(in crate::gpu) fn replay(
        &self,
        key: &ReplayKey,
        is_within: impl FnOnce(&StepLimits) -> bool,
    ) -> Option<Vec<(DeviceBuffer, Layout)>> {
        let outputs = self.queue().replay(key, is_within)?;
        let own = |ReplayOutput { address, len, layout }| {
            (DeviceBuffer { gpu: self.clone(), address, len, origin: Origin::ScratchPool }, layout)
        };
        Some(outputs.into_iter().map(own).collect())
    }

    pub(in crate::gpu) fn begin_recording(&self) {
        self.queue().begin_recording();
    }

    pub(in crate::gpu) fn end_recording(
        &self,
        key: ReplayKey,
        limits: StepLimits,
        outputs: Vec<ReplayOutput>,
    ) {
        self.queue().end_recording(key, limits, outputs);
    }

    pub(in crate::gpu) fn cancel_recording(&self) {
        self.queue().recording = None;
    }

    fn queue(&self) -> MutexGuard<'_, DeviceQueue> {
        // Buffers are dropped while a panic unwinds, and must not panic again.
        let mut queue = self.0.queue.lock().unwrap_or_else(PoisonError::into_inner);
        queue.recording.take_if(|recording| recording.thread != std::thread::current().id());
        queue
    }
}

impl DeviceBuffer {
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    pub fn address(&self) -> DeviceAddress {
        self.address
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The address of `len` bytes, if they lie within this buffer.
    pub fn range(&self, offset: usize, len: usize) -> Result<DeviceAddress> {
        if offset + len > self.len {
            bail!("{len} bytes at {offset} are outside a buffer of {}", self.len);
        }
        Ok(self.address + offset as u64)
    }

    pub fn write<T: Pod>(&self, offset: usize, values: &[T]) -> Result<()> {
        let to = self.range(offset, size_of_val(values))?;
        let mut queue = self.gpu.queue();
        queue.submit()?;
        // SAFETY: the range was checked.
        unsafe { queue.driver.upload(to, cast_slice(values)) }
    }

    /// Writes the parts one after another, and zeros to the end of the last word.
    pub fn write_parts<'a>(&self, parts: impl IntoIterator<Item = &'a [u8]>) -> Result<()> {
        let mut offset = 0;
        for part in parts {
            self.write(offset, part)?;
            offset += part.len();
        }
        match offset % WORD {
            0 => Ok(()),
            used => self.write(offset, &[0u8; WORD][used..]),
        }
    }

    pub fn read<T: Pod>(&self, offset: usize, count: usize) -> Result<Vec<T>> {
        let from = self.range(offset, count * size_of::<T>())?;
        let mut values = bytemuck::zeroed_vec(count);
        let mut queue = self.gpu.queue();
        queue.submit()?;
        // SAFETY: the range was checked.
        unsafe { queue.driver.download(from, cast_slice_mut(&mut values))? };
        Ok(values)
    }
}

/// A buffer's address, or zero for none.
pub fn address_of(buffer: Option<&DeviceBuffer>) -> DeviceAddress {
    buffer.map_or(0, DeviceBuffer::address)
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        let mut queue = self.gpu.queue();
        let allocation = match self.origin {
            Origin::Driver => Some(self.address),
            Origin::Slab => queue.slabs.give_back(self.address),
            Origin::ScratchPool => return queue.give_back_scratch(self.address),
        };
        if let Some(Err(error)) = allocation.map(|address| queue.free(address)) {
            tracing::debug!("GPU memory could not be freed: {error}");
        }
    }
}

impl Drop for GpuInner {
    fn drop(&mut self) {
        let queue = self.queue.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Err(error) = queue.shrink_pool().and(queue.free(self.codebooks)).and(queue.free(self.arrivals))
        {
            tracing::debug!("GPU memory could not be freed: {error}");
        }
    }
}
