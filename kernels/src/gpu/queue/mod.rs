//! A GPU's memory, and the work that is queued on it.
//!
//! Launches are recorded, and go to the driver together when the host next needs the device. So a step is
//! one graph on CUDA and one command buffer on Metal.
//!
//! Invariant: memory goes back to the driver only after every recorded launch has gone to it, and the driver
//! waits for those. So an address that a launch holds stays valid, even if its [`DeviceBuffer`] is dropped.

mod codebooks;
mod recorder;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut};
use candle_core::{Result, bail};
pub use recorder::KernelJob;
use recorder::LaunchRecorder;

use super::driver::{Capabilities, DeviceAddress, DeviceInfo, Driver, Kernel, KernelLaunch, Tuning};
use crate::weights::Blob;

/// Idle scratch buffers are given back before the pool grows past this.
const POOL_BYTES: usize = 1 << 30;
/// Kernels read whole words, so a buffer's length is a multiple of this.
const WORD: usize = 4;

/// A handle to one open device.
#[derive(Clone)]
pub struct Gpu(Arc<GpuInner>);

struct GpuInner {
    info: DeviceInfo,
    tuning: Tuning,
    codebooks: DeviceAddress,
    queue: Mutex<DeviceQueue>,
}

struct DeviceQueue {
    driver: Box<dyn Driver>,
    recorder: LaunchRecorder,
    /// Every scratch buffer, oldest first, so that like steps get the same addresses.
    pool: Vec<ScratchBuffer>,
}

struct ScratchBuffer {
    address: DeviceAddress,
    capacity: usize,
    is_idle: bool,
}

/// Device memory, which is freed or goes back to the pool when this is dropped.
pub struct DeviceBuffer {
    gpu: Gpu,
    address: DeviceAddress,
    len: usize,
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Gpu {
    pub(in crate::gpu) fn new(info: DeviceInfo, mut driver: Box<dyn Driver>) -> Result<Self> {
        let tuning = info.capabilities.default_tuning.with_environment()?;
        let tables = codebooks::bytes();
        let codebooks = driver.allocate(tables.len())?;
        // SAFETY: the allocation has just this length.
        unsafe { driver.upload(codebooks, &tables)? };
        let queue = Mutex::new(DeviceQueue { driver, recorder: LaunchRecorder::default(), pool: Vec::new() });
        Ok(Self(Arc::new(GpuInner { info, tuning, codebooks, queue })))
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

    /// Waits until all work is done.
    pub fn synchronize(&self) -> Result<()> {
        let mut queue = self.queue();
        queue.submit()?;
        queue.driver.wait()
    }

    pub fn available_memory(&self) -> Result<usize> {
        let mut queue = self.queue();
        queue.shrink_pool()?;
        queue.driver.available_memory()
    }

    pub(in crate::gpu) fn tuning(&self) -> &Tuning {
        &self.0.tuning
    }

    pub(in crate::gpu) fn codebooks(&self) -> DeviceAddress {
        self.0.codebooks
    }

    /// Allocates memory that outlives a step. Its bytes are undefined.
    pub(in crate::gpu) fn allocate(&self, len: usize) -> Result<DeviceBuffer> {
        let len = len.next_multiple_of(WORD);
        let address = self.queue().driver.allocate(len)?;
        Ok(DeviceBuffer { gpu: self.clone(), address, len })
    }

    /// Lasting memory that holds these values.
    pub(in crate::gpu) fn constant<T: Pod>(&self, values: &[T]) -> Result<DeviceBuffer> {
        let buffer = self.allocate(size_of_val(values))?;
        buffer.write_parts([cast_slice(values)])?;
        Ok(buffer)
    }

    /// Read-only memory that is these bytes themselves, where the GPU can share the host's.
    pub(in crate::gpu) fn map(&self, bytes: &Blob) -> Option<DeviceBuffer> {
        let address = self.queue().driver.map(bytes)?;
        Some(DeviceBuffer { gpu: self.clone(), address, len: bytes.len() })
    }

    /// Room for `count` values within a step. They are undefined.
    pub(in crate::gpu) fn scratch<T>(&self, count: usize) -> Result<DeviceBuffer> {
        let len = (count * size_of::<T>()).next_multiple_of(WORD);
        let address = self.queue().take_scratch(len)?;
        Ok(DeviceBuffer { gpu: self.clone(), address, len })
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
        job: KernelJob<A>,
        reads: &[Option<&DeviceBuffer>],
        writes: &[Option<&DeviceBuffer>],
    ) {
        let addresses = |buffers: &[Option<&DeviceBuffer>]| -> Vec<DeviceAddress> {
            buffers.iter().flatten().map(|buffer| buffer.address).collect()
        };
        self.queue().recorder.add_job(job, &addresses(reads), &addresses(writes));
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
        let launch = KernelLaunch { kernel, blocks, shared_bytes, args: bytes_of(&args).to_vec() };
        self.queue().recorder.add_launch(launch);
    }

    fn queue(&self) -> MutexGuard<'_, DeviceQueue> {
        // Buffers are dropped while a panic unwinds, and must not panic again.
        self.0.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl DeviceQueue {
    fn submit(&mut self) -> Result<()> {
        let launches = self.recorder.take();
        if launches.is_empty() {
            return Ok(());
        }
        // SAFETY: those who recorded the launches vouched for their ranges, and the invariant keeps them valid.
        unsafe { self.driver.run(launches) }
    }

    /// Frees an allocation of the driver's, which the caller gives up.
    fn free(&mut self, address: DeviceAddress) -> Result<()> {
        let submitted = self.submit();
        // SAFETY: nothing recorded is left to use it, and nobody else has the address.
        let freed = unsafe { self.driver.free(address) };
        submitted.and(freed)
    }

    fn take_scratch(&mut self, len: usize) -> Result<DeviceAddress> {
        let capacity = capacity_for(len);
        let is_usable = |scratch: &&mut ScratchBuffer| {
            scratch.is_idle
                && scratch.capacity == capacity
                && !self.recorder.last_launch_uses(scratch.address)
        };
        if let Some(scratch) = self.pool.iter_mut().find(is_usable) {
            scratch.is_idle = false;
            return Ok(scratch.address);
        }
        if self.pool.iter().map(|scratch| scratch.capacity).sum::<usize>() + capacity > POOL_BYTES {
            self.shrink_pool()?;
        }
        let address = self.driver.allocate(capacity)?;
        self.pool.push(ScratchBuffer { address, capacity, is_idle: false });
        Ok(address)
    }

    fn shrink_pool(&mut self) -> Result<()> {
        while let Some(index) = self.pool.iter().position(|scratch| scratch.is_idle) {
            let address = self.pool.remove(index).address;
            self.free(address)?;
        }
        Ok(())
    }
}

/// The size class of a scratch buffer: few classes, so that buffers are reused, and finer ones where the waste
/// would matter.
fn capacity_for(len: usize) -> usize {
    const LARGE: usize = 32 << 20;
    if len <= LARGE { len.max(256).next_power_of_two() } else { len.next_multiple_of(LARGE) }
}

impl DeviceBuffer {
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    pub fn address(&self) -> DeviceAddress {
        self.address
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
        if let Some(scratch) = queue.pool.iter_mut().find(|scratch| scratch.address == self.address) {
            scratch.is_idle = true;
        } else if let Err(error) = queue.free(self.address) {
            tracing::debug!("GPU memory could not be freed: {error}");
        }
    }
}

impl Drop for GpuInner {
    fn drop(&mut self) {
        let queue = self.queue.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Err(error) = queue.shrink_pool().and(queue.free(self.codebooks)) {
            tracing::debug!("GPU memory could not be freed: {error}");
        }
    }
}
