//! The devices, and each thread's current context.

use std::cell::Cell;

use crate::driver::error::{CuResult, Result, misuse};
use crate::driver::handle::Handle;
use crate::driver::limits::{MAX_BLOCK, MAX_GRID, MAX_SHARED, MAX_SHARED_OPT_IN, MAX_THREADS};
use crate::driver::state::EmulatedDriver;

/// The handle of the first device's primary context.
const FIRST_CONTEXT: Handle = 1 << 8;

thread_local! {
    static CURRENT_CONTEXT: Cell<Handle> = const { Cell::new(0) };
}

/// A number that no other running thread has.
pub fn this_thread() -> usize {
    CURRENT_CONTEXT.with(|context| context.as_ptr().addr())
}

impl EmulatedDriver {
    pub fn device_count(&self) -> usize {
        self.devices.len()
    }

    pub fn device(&self, ordinal: i32) -> Result<usize> {
        let device = usize::try_from(ordinal).ok().filter(|device| *device < self.devices.len());
        // NVIDIA's sanitizer counts a probe past the last device as an error too.
        device.map_or_else(|| misuse(CuResult::InvalidDevice, format!("there is no card {ordinal}")), Ok)
    }

    pub fn total_memory(&self) -> usize {
        self.settings.memory
    }

    /// `which` is a `CUdevice_attribute`.
    pub fn attribute(&self, ordinal: i32, which: i32) -> Result<i32> {
        self.device(ordinal)?;
        Ok(match which {
            1 => MAX_THREADS as i32,
            2..=4 => MAX_BLOCK[which as usize - 2] as i32,
            5..=7 => MAX_GRID[which as usize - 5] as i32,
            8 => MAX_SHARED as i32,
            9 => 64 << 10,    // constant memory
            10 => 32,         // warp size
            12 | 82 => 65536, // registers of a block, and of a multiprocessor
            16 => self.settings.multiprocessors as i32,
            18 => self.settings.is_integrated.into(),
            39 => 1536,      // threads of a multiprocessor
            41 => 1,         // unified addressing
            75 => 8,         // compute capability, major
            76 => 0,         // and minor
            81 => 100 << 10, // shared memory of a multiprocessor
            97 => MAX_SHARED_OPT_IN as i32,
            115 => 0, // memory pools
            _ => {
                return misuse(
                    CuResult::InvalidValue,
                    format!("the emulator lacks device attribute {which}"),
                );
            }
        })
    }

    pub fn retain_context(&mut self, ordinal: i32) -> Result<Handle> {
        let device = self.device(ordinal)?;
        if self.devices[device].context_retains == 0 {
            self.report.context(device)?;
        }
        self.devices[device].context_retains += 1;
        Ok(FIRST_CONTEXT + device)
    }

    pub fn release_context(&mut self, ordinal: i32) -> Result {
        let device = self.device(ordinal)?;
        let Some(context_retains) = self.devices[device].context_retains.checked_sub(1) else {
            return misuse(
                CuResult::InvalidContext,
                format!("card {device}'s context is released more often than retained"),
            );
        };
        self.devices[device].context_retains = context_retains;
        Ok(())
    }

    pub fn current_context(&self) -> Handle {
        CURRENT_CONTEXT.get()
    }

    /// A context of zero leaves the thread without a context.
    pub fn set_current_context(&mut self, context: Handle) -> Result {
        if context != 0 && self.device_of(context).is_none() {
            return misuse(CuResult::InvalidContext, format!("{context:#x} is not a live context"));
        }
        CURRENT_CONTEXT.set(context);
        Ok(())
    }

    pub fn current_device(&self) -> Result<usize> {
        match self.device_of(CURRENT_CONTEXT.get()) {
            Some(device) => Ok(device),
            None => misuse(
                CuResult::InvalidContext,
                "this thread has no live context; call cuCtxSetCurrent first",
            ),
        }
    }

    fn device_of(&self, context: Handle) -> Option<usize> {
        let device = context.checked_sub(FIRST_CONTEXT)?;
        (self.devices.get(device)?.context_retains > 0).then_some(device)
    }
}
