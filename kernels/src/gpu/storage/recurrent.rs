//! The slots of recurrent state in a GPU's memory, laid out as on the host.
//!
//! Invariant: a step reads only slots that were saved to or imported, so the memory is never cleared.

use candle_core::{Result, bail};

use super::step::DeviceStep;
use crate::gpu::driver::DeviceAddress;
use crate::gpu::queue::{DeviceBuffer, Gpu};

pub struct DeviceStates(DeviceBuffer);

impl DeviceStates {
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        gpu.allocate(bytes).map(Self)
    }

    pub fn read(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        self.0.read(offset, len)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.write(offset, bytes)
    }

    /// The address of slot zero. Refuses a step that uses slots which, at this size, are not here.
    pub(in crate::gpu) fn address(&self, step: &DeviceStep, slot_bytes: usize) -> Result<DeviceAddress> {
        let slots = self.0.len() / slot_bytes;
        if !step.fits_state_slots(slots) || step.gpu() != self.0.gpu() {
            bail!("a step uses a slot past {slots} of recurrent state, or another GPU's");
        }
        Ok(self.0.address())
    }
}
