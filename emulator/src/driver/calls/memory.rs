//! Allocations and copies.

use crate::driver::error::{CuResult, Error, Result, misuse};
use crate::driver::graph::StreamOp;
use crate::driver::handle::Handle;
use crate::driver::limits::footprint;
use crate::driver::state::EmulatedDriver;
use crate::memory::MAX_ALLOCATION;

impl EmulatedDriver {
    pub fn free_memory(&self) -> Result<usize> {
        Ok(self.settings.memory - self.devices[self.current_device()?].used_bytes)
    }

    /// Counts these bytes of the current device as used, if it has them.
    pub(super) fn take_memory(&mut self, bytes: usize) -> Result {
        if bytes > self.free_memory()? {
            return Err(Error::Refused(CuResult::OutOfMemory));
        }
        let device = self.current_device()?;
        self.devices[device].used_bytes += bytes;
        Ok(())
    }

    /// New memory counts as unwritten.
    pub fn allocate(&mut self, bytes: usize) -> Result<u64> {
        let device = self.current_device()?;
        self.forbid_in_capture("an allocation")?;
        if bytes == 0 {
            return misuse(CuResult::InvalidValue, "an allocation of zero bytes");
        }
        if bytes > MAX_ALLOCATION {
            return Err(Error::Refused(CuResult::OutOfMemory));
        }
        self.take_memory(footprint(bytes))?;
        self.report.allocation("alloc", bytes)?;
        Ok(self.executor.memory.allocate(device, bytes))
    }

    pub fn free(&mut self, address: u64) -> Result {
        if address == 0 {
            return Ok(());
        }
        self.forbid_in_capture("freeing memory")?;
        let (device, bytes) = self.executor.memory.free(address)?;
        self.devices[device].used_bytes -= footprint(bytes);
        Ok(self.report.allocation("free", bytes)?)
    }

    pub fn allocate_pinned(&mut self, bytes: usize) -> Result<*mut u8> {
        self.current_device()?;
        self.forbid_in_capture("an allocation")?;
        self.pinned.allocate(bytes)
    }

    pub fn free_pinned(&mut self, address: usize) -> Result {
        self.forbid_in_capture("freeing memory")?;
        self.pinned.free(address)
    }

    pub fn fill(&mut self, to: u64, value: u8, len: usize, stream: Handle) -> Result {
        self.submit(StreamOp::Fill { to, value, len }, stream)
    }

    pub fn copy(&mut self, to: u64, from: u64, len: usize, stream: Handle) -> Result {
        self.submit(StreamOp::Copy { to, from, len }, stream)
    }

    pub fn upload(&mut self, to: u64, bytes: &[u8], stream: Handle) -> Result {
        let host = bytes.as_ptr().addr();
        if self.is_copy_captured(host, bytes.len(), stream)? {
            return self.submit(StreamOp::Upload { to, host, len: bytes.len() }, stream);
        }
        if !bytes.is_empty() {
            self.executor.memory.upload(to, bytes)?;
        }
        Ok(self.report.transfer("upload", bytes.len(), false)?)
    }

    /// Unwritten bytes come back as 0xff.
    pub fn read_back(&mut self, bytes: &mut [u8], from: u64, stream: Handle) -> Result {
        let host = bytes.as_ptr().addr();
        if self.is_copy_captured(host, bytes.len(), stream)? {
            return self.submit(StreamOp::ReadBack { host, from, len: bytes.len() }, stream);
        }
        if !bytes.is_empty() {
            self.executor.memory.read_back(from, bytes)?;
        }
        Ok(self.report.transfer("read_back", bytes.len(), false)?)
    }

    /// Whether a copy with the host goes into a graph, which keeps the host's address.
    fn is_copy_captured(&mut self, host: usize, len: usize, stream: Handle) -> Result<bool> {
        if self.pinned.bytes(host, len).is_err() {
            self.forbid_on_stream("a copy with host memory that is not page-locked", stream)?;
        }
        self.is_capturing(stream)
    }
}
