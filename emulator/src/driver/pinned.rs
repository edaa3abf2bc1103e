//! Page-locked host memory, the only host memory that a graph may copy with.

use std::collections::BTreeMap;

use memmap2::MmapMut;

use super::error::{CuResult, Error, Result, misuse};

#[derive(Default)]
pub struct PinnedMemory {
    by_address: BTreeMap<usize, MmapMut>,
}

impl PinnedMemory {
    pub fn allocate(&mut self, bytes: usize) -> Result<*mut u8> {
        let mut map = MmapMut::map_anon(bytes).map_err(|_| Error::Refused(CuResult::OutOfMemory))?;
        let pointer = map.as_mut_ptr();
        self.by_address.insert(pointer.addr(), map);
        Ok(pointer)
    }

    pub fn free(&mut self, address: usize) -> Result {
        if self.by_address.remove(&address).is_none() {
            let message = format!("{address:#x} is not the start of page-locked memory");
            return misuse(CuResult::InvalidValue, message);
        }
        Ok(())
    }

    pub fn bytes(&mut self, address: usize, len: usize) -> Result<&mut [u8]> {
        let holder = self.by_address.range_mut(..=address).next_back();
        let bytes = holder.and_then(|(start, map)| map.get_mut(address - start..)?.get_mut(..len));
        let message = "out of bounds: a graph copies with host memory that was freed";
        bytes.ok_or_else(|| Error::Fault(message.into()))
    }
}
