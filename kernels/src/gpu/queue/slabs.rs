//! Packs weights into few allocations.
//!
//! A driver rounds each allocation up to its page, which on CUDA would waste half a gigabyte of a model's 600
//! matrices. A *slab* is one allocation of whole pages. It is filled from the front, and freed when all of it is.

use candle_core::Result;

use crate::gpu::driver::DeviceAddress;

/// The pages of a slab for small buffers.
const SLAB_PAGES: usize = 32;
/// A buffer of this many pages gets a slab of its own, and shares only the rest of its last page.
const LARGE_PAGES: usize = 4;
const ALIGNMENT: usize = 256;

struct Slab {
    address: DeviceAddress,
    bytes: usize,
    used: usize,
    buffers: usize,
}

pub struct Slabs {
    page_bytes: usize,
    slabs: Vec<Slab>,
}

impl Slabs {
    pub fn new(page_bytes: usize) -> Self {
        Self { page_bytes, slabs: Vec::new() }
    }

    /// Finds room for `len` bytes, in a new slab from `allocate` if need be.
    pub fn take(
        &mut self,
        len: usize,
        allocate: impl FnOnce(usize) -> Result<DeviceAddress>,
    ) -> Result<DeviceAddress> {
        let pages = len.div_ceil(self.page_bytes);
        let is_small = pages < LARGE_PAGES;
        let index = match self.slabs.iter().position(|slab| is_small && slab.used + len.max(1) <= slab.bytes)
        {
            Some(index) => index,
            None => {
                let bytes = self.page_bytes * if is_small { SLAB_PAGES } else { pages };
                self.slabs.push(Slab { address: allocate(bytes)?, bytes, used: 0, buffers: 0 });
                self.slabs.len() - 1
            }
        };
        let slab = &mut self.slabs[index];
        let address = slab.address + slab.used as u64;
        // A gap of unwritten bytes lets the emulator see a kernel that reads past a buffer's end.
        slab.used = (slab.used + len + 1).next_multiple_of(ALIGNMENT).min(slab.bytes);
        slab.buffers += 1;
        Ok(address)
    }

    /// Gives the address of the buffer's slab, if that is now to be freed.
    pub fn give_back(&mut self, address: DeviceAddress) -> Option<DeviceAddress> {
        let holds = |slab: &Slab| (slab.address..slab.address + slab.bytes as u64).contains(&address);
        let index = self.slabs.iter().position(holds)?;
        self.slabs[index].buffers -= 1;
        (self.slabs[index].buffers == 0).then(|| self.slabs.remove(index).address)
    }

    pub fn unused_bytes(&self) -> usize {
        self.slabs.iter().map(|slab| slab.bytes - slab.used).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: usize = 2 << 20;

    /// Takes these buffers. Gives their addresses, and the size of each slab.
    fn take_all(slabs: &mut Slabs, lens: &[usize]) -> (Vec<DeviceAddress>, Vec<usize>) {
        let mut sizes = Vec::new();
        let mut take = |&len: &usize| {
            let allocate = |bytes| {
                sizes.push(bytes);
                Ok((sizes.len() as u64) << 40)
            };
            slabs.take(len, allocate).unwrap()
        };
        (lens.iter().map(&mut take).collect(), sizes)
    }

    #[test]
    fn buffers_never_overlap_and_each_slab_is_freed_with_its_last() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let lens: Vec<usize> = (0..300).map(|_| rng.usize(..16 * PAGE) >> rng.usize(..20)).collect();
            let mut slabs = Slabs::new(PAGE);
            let (mut addresses, sizes) = take_all(&mut slabs, &lens);
            let mut ranges: Vec<_> =
                addresses.iter().zip(&lens).map(|(&at, &len)| (at, at + len as u64)).collect();
            ranges.sort_unstable();
            assert!(ranges.windows(2).all(|pair| pair[0].1 <= pair[1].0 && pair[0].0 < pair[1].0));
            for (start, end) in ranges {
                assert!(start % 256 == 0 && end % (1 << 40) <= sizes[(start >> 40) as usize - 1] as u64);
            }

            rng.shuffle(&mut addresses);
            while let Some(address) = addresses.pop() {
                let is_last = addresses.iter().all(|other| other >> 40 != address >> 40);
                assert_eq!(slabs.give_back(address), is_last.then_some(address >> 40 << 40));
            }
        }
    }

    #[test]
    fn a_model_of_flashs_sizes_wastes_less_than_two_slabs() {
        // A layer in Q4_K_M, from the shapes in GLM-4.7-Flash's config.
        let attention = [884_736, 2_211_840, 1_253_376, 2_088_960, 2_785_280, 5_898_240];
        let experts = [524_288, 113_246_208, 113_246_208, 165_150_720, 2_162_688, 2_162_688, 2_580_480];
        let lens = [&attention[..], &experts, &[8192, 8192, 3072, 2048]].concat().repeat(47);
        let (_, sizes) = take_all(&mut Slabs::new(PAGE), &lens);
        let waste = sizes.iter().sum::<usize>() - lens.iter().sum::<usize>();
        assert!(waste < 2 * SLAB_PAGES * PAGE, "{waste}");
    }
}
