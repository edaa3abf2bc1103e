//! Memory for repacked weights. Decode reads all of them once per token, so they sit close together
//! on huge pages, where that costs few TLB misses.

use std::io;
use std::sync::{Arc, Mutex};

use memmap2::{MmapMut, MmapRaw};

use super::simd::CACHE_LINE;
use super::topology::Team;

const CHUNK: usize = 256 << 20;

/// Memory near one team of threads.
pub struct Arena {
    team: Team,
    /// The newest chunk, and how much of it is handed out. What is never written is never resident.
    newest: Mutex<Option<(Arc<MmapRaw>, usize)>>,
}

/// Zeroed bytes that no other `Allocation` overlaps.
pub struct Allocation {
    chunk: Arc<MmapRaw>,
    start: usize,
    len: usize,
}

impl Arena {
    pub fn new(team: Team) -> Self {
        Self { team, newest: Mutex::new(None) }
    }

    pub fn allocate(&self, len: usize) -> io::Result<Allocation> {
        let mut newest = self.newest.lock().expect("nothing panics under this lock");
        let (chunk, start) = match newest.take().filter(|(chunk, used)| used + len <= chunk.len()) {
            Some(roomy) => roomy,
            None => {
                let map = MmapMut::map_anon(len.max(CHUNK))?;
                #[cfg(target_os = "linux")]
                let _ = map.advise(memmap2::Advice::HugePage); // only a hint
                self.team.prefer_node(&map);
                (Arc::new(map.into()), 0)
            }
        };
        *newest = Some((chunk.clone(), (start + len).next_multiple_of(CACHE_LINE)));
        Ok(Allocation { chunk, start, len })
    }
}

impl Allocation {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range lies in the chunk, which we keep mapped, and belongs to us alone.
        unsafe { std::slice::from_raw_parts(self.chunk.as_ptr().add(self.start), self.len) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `&mut self` excludes every other reference to the range.
        unsafe { std::slice::from_raw_parts_mut(self.chunk.as_mut_ptr().add(self.start), self.len) }
    }
}
