//! Allocations and copies.

use memmap2::MmapMut;

use super::streams::Work;
use super::{Code, Driver, Error, Handle, Result, misuse};
use crate::memory::MAX_ALLOCATION;

impl Driver {
    pub fn free_memory(&self) -> Result<usize> {
        Ok(self.settings.memory - self.cards[self.current_card()?].used)
    }

    /// The memory is unwritten.
    pub fn allocate(&mut self, bytes: usize) -> Result<u64> {
        let card = self.current_card()?;
        self.forbid_in_capture("an allocation")?;
        if bytes == 0 {
            return misuse(Code::InvalidValue, "an allocation of zero bytes");
        }
        if bytes > self.free_memory()?.min(MAX_ALLOCATION) {
            return Err(Error::Refused(Code::OutOfMemory));
        }
        self.cards[card].used += bytes;
        self.report.allocation("alloc", bytes)?;
        Ok(self.machine.memory.allocate(card, bytes))
    }

    pub fn free(&mut self, address: u64) -> Result {
        if address == 0 {
            return Ok(());
        }
        self.forbid_in_capture("freeing memory")?;
        let (card, bytes) = self.machine.memory.free(address)?;
        self.cards[card].used -= bytes;
        Ok(self.report.allocation("free", bytes)?)
    }

    pub fn allocate_pinned(&mut self, bytes: usize) -> Result<*mut u8> {
        self.current_card()?;
        self.forbid_in_capture("an allocation")?;
        let mut map = MmapMut::map_anon(bytes).map_err(|_| Error::Refused(Code::OutOfMemory))?;
        let pointer = map.as_mut_ptr();
        self.pinned.insert(pointer.addr(), map);
        Ok(pointer)
    }

    pub fn free_pinned(&mut self, address: usize) -> Result {
        self.forbid_in_capture("freeing memory")?;
        match self.pinned.remove(&address) {
            Some(_) => Ok(()),
            None => {
                misuse(Code::InvalidValue, format!("{address:#x} is not the start of page-locked memory"))
            }
        }
    }

    pub fn fill(&mut self, to: u64, value: u8, len: usize, stream: Handle) -> Result {
        self.submit(Work::Fill { to, value, len }, stream)
    }

    pub fn copy(&mut self, to: u64, from: u64, len: usize, stream: Handle) -> Result {
        self.submit(Work::Copy { to, from, len }, stream)
    }

    pub fn upload(&mut self, to: u64, bytes: &[u8], stream: Handle) -> Result {
        let host = bytes.as_ptr().addr();
        if self.is_recorded(host, bytes.len(), stream)? {
            return self.submit(Work::Upload { to, host, len: bytes.len() }, stream);
        }
        if !bytes.is_empty() {
            self.machine.memory.upload(to, bytes)?;
        }
        Ok(self.report.transfer("upload", bytes.len(), false)?)
    }

    /// Unwritten bytes come back as 0xff.
    pub fn read_back(&mut self, bytes: &mut [u8], from: u64, stream: Handle) -> Result {
        let host = bytes.as_ptr().addr();
        if self.is_recorded(host, bytes.len(), stream)? {
            return self.submit(Work::ReadBack { host, from, len: bytes.len() }, stream);
        }
        if !bytes.is_empty() {
            self.machine.memory.read_back(from, bytes)?;
        }
        Ok(self.report.transfer("read_back", bytes.len(), false)?)
    }

    /// Whether a copy with the host goes into a graph, which keeps the host's address.
    fn is_recorded(&mut self, host: usize, len: usize, stream: Handle) -> Result<bool> {
        if pinned_bytes(&mut self.pinned, host, len).is_err() {
            self.forbid_on_stream("a copy with host memory that is not page-locked", stream)?;
        }
        self.is_capturing(stream)
    }
}

pub(super) fn pinned_bytes(
    pinned: &mut std::collections::BTreeMap<usize, MmapMut>,
    address: usize,
    len: usize,
) -> Result<&mut [u8]> {
    let holder = pinned.range_mut(..=address).next_back();
    let bytes = holder.and_then(|(start, map)| map.get_mut(address - start..)?.get_mut(..len));
    bytes.ok_or_else(|| Error::Fault("out of bounds: a graph copies with host memory that was freed".into()))
}
