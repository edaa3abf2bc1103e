//! Apple's GPUs. All memory is shared with the host, and a submission is a series of short command buffers.
//!
//! Every decision is made here, above [`MetalApi`], so that tests on any system reach it. `native` forwards those
//! calls to Metal, and `emulated` to the emulator.
//!
//! Invariant: a command buffer's failure is reported by the next transfer or wait, and never dropped.

#![cfg_attr(not(any(feature = "metal", feature = "emulated-metal")), allow(dead_code))]

mod api;
mod capabilities;
#[cfg(all(feature = "emulated-metal", not(feature = "metal")))]
pub mod emulated;
mod failure;
mod library;
mod memory;
#[cfg(feature = "metal")]
pub mod native;
mod pipelines;
mod residency;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use api::MetalApi;
use candle_core::{Error, Result, bail};
use capabilities::capabilities;
use failure::Failure;
use memory::MemoryBudget;
use pipelines::Pipelines;
use residency::Residency;

use super::{DeviceAddress, DeviceHealth, DeviceInfo, Driver, Submission};
use crate::host_memory::available_host_memory;
use crate::weights::Blob;

/// The GPU starts on a command buffer while the host encodes the next, and macOS's watchdog ends one that runs long.
const LAUNCHES_IN_A_COMMIT: usize = 32;

pub struct Metal<A: MetalApi> {
    health: DeviceHealth,
    pipelines: Pipelines<A>,
    /// By the address that was handed out.
    buffers: BTreeMap<DeviceAddress, Allocation<A>>,
    budget: MemoryBudget,
    residency: Residency<A::ResidencySet>,
    running: Vec<Running<A>>,
    failure: Option<Failure>,
    api: A,
}

struct Allocation<A: MetalApi> {
    buffer: A::Buffer,
    bytes: usize,
}

struct Running<A: MetalApi> {
    commands: A::CommandBuffer,
    has_cache_copies: bool,
}

impl<A: MetalApi> Metal<A> {
    fn new(api: A, set: A::ResidencySet, name: String, cores: usize) -> Result<(DeviceInfo, Self)> {
        let health = DeviceHealth::default();
        let metal = Self {
            health: health.clone(),
            pipelines: Pipelines::new(),
            buffers: BTreeMap::new(),
            budget: MemoryBudget::default(),
            residency: Residency::start(set)?,
            running: Vec::new(),
            failure: None,
            api,
        };
        Ok((DeviceInfo { id: "metal".into(), name, capabilities: capabilities(cores), health }, metal))
    }

    fn keep(&mut self, address: DeviceAddress, buffer: A::Buffer, bytes: usize) -> DeviceAddress {
        self.residency.state().add(&buffer);
        self.buffers.insert(address, Allocation { buffer, bytes });
        address
    }

    fn buffer_at(&self, address: DeviceAddress) -> Result<&A::Buffer> {
        match self.buffers.range(..=address).next_back() {
            Some((_, allocation)) => Ok(&allocation.buffer),
            None => bail!("no buffer holds {address:#x}"),
        }
    }

    /// Waits for the GPU, and keeps any failure for [`Driver::wait`] to report.
    fn finish(&mut self) {
        for Running { commands, has_cache_copies } in self.running.drain(..) {
            if let Err(error) = self.api.wait(commands) {
                Failure::record(&mut self.failure, error, has_cache_copies);
            }
        }
        if let Some(failure) = self.failure.take_if(|failure| failure.is_final()) {
            self.health.fail(failure.message());
        }
    }

    fn check_health(&self) -> Result<()> {
        self.health.failure().map_or(Ok(()), |cause| Err(Error::Msg(cause.to_owned())))
    }
}

impl<A: MetalApi> Driver for Metal<A> {
    fn allocate(&mut self, bytes: usize) -> Result<DeviceAddress> {
        let Some((address, buffer)) = self.api.new_buffer(bytes) else {
            bail!(
                "Metal has no room for {bytes} bytes; lower `--cache-tokens`, or use a smaller quantisation"
            )
        };
        Ok(self.keep(address, buffer, bytes))
    }

    fn map(&mut self, bytes: &Blob) -> Option<DeviceAddress> {
        let (address, buffer) = self.api.map(bytes)?;
        // The same bytes twice could get one address, and then the first to be freed would take both.
        (!self.buffers.contains_key(&address)).then(|| self.keep(address, buffer, bytes.len()))
    }

    unsafe fn free(&mut self, address: DeviceAddress) -> Result<()> {
        self.finish();
        if let Some(allocation) = self.buffers.remove(&address) {
            self.residency.state().remove(&allocation.buffer);
        }
        Ok(())
    }

    unsafe fn upload(&mut self, to: DeviceAddress, bytes: &[u8]) -> Result<()> {
        self.wait()?;
        // SAFETY: the caller vouches for the range, and the GPU is idle.
        unsafe { self.api.write(self.buffer_at(to)?, to, bytes) }
    }

    unsafe fn download(&mut self, from: DeviceAddress, out: &mut [u8]) -> Result<()> {
        self.wait()?;
        // SAFETY: the caller vouches for the range, and the GPU is idle.
        unsafe { self.api.read(self.buffer_at(from)?, from, out) }
    }

    unsafe fn run(&mut self, submission: &Submission) -> Result<()> {
        self.check_health()?;
        for launch in submission.launches() {
            self.pipelines.prepare(&self.api, launch.kernel);
        }
        let mut launches = Vec::new();
        for launch in submission.launches() {
            launches.push((self.pipelines.get(launch.kernel)?, launch));
        }
        self.residency.state().before_work();
        for part in launches.chunks(LAUNCHES_IN_A_COMMIT) {
            // SAFETY: the caller vouches for the launches. Every buffer is resident, and `free` waits for them.
            let commands = unsafe { self.api.commit(part) }?;
            self.running.push(Running { commands, has_cache_copies: submission.has_cache_copies });
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        self.finish();
        self.check_health()?;
        self.failure.take().map_or(Ok(()), |failure| Err(Error::Msg(failure.message())))
    }

    fn available_memory(&mut self) -> Result<usize> {
        let taken = self.buffers.values().map(|allocation| allocation.bytes).sum();
        Ok(self.budget.available(self.api.working_set_bytes(), taken, available_host_memory()))
    }
}

impl<A: MetalApi> Drop for Metal<A> {
    /// A command buffer does not hold on to the buffers that it reaches by address.
    fn drop(&mut self) {
        self.finish();
    }
}
