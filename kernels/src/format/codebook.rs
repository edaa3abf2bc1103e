//! A table of short runs of weights, which the IQ types index.

/// `LEN` entries of `WIDTH` weights, each weight one of a few levels.
///
/// An entry has 16 bits, so that a vector register holds 32 of them. Each weight is the number of its level,
/// in `16 / WIDTH` bits. Even weights fill the low byte from its lowest bit, and odd weights the high byte.
#[repr(C, align(64))]
pub struct Codebook<const LEN: usize, const WIDTH: usize> {
    pub entries: [u16; LEN],
    pub levels: &'static [i8],
}

impl<const LEN: usize, const WIDTH: usize> Codebook<LEN, WIDTH> {
    pub const fn new(levels: &'static [i8], entries: [u16; LEN]) -> Self {
        Self { entries, levels }
    }

    pub fn weights(&self, index: usize) -> [i8; WIDTH] {
        let bits = 16 / WIDTH;
        let entry = usize::from(self.entries[index]);
        std::array::from_fn(|place| {
            let shift = 8 * (place % 2) + bits * (place / 2);
            self.levels[entry >> shift & ((1 << bits) - 1)]
        })
    }

    /// Every entry's weights in order, one byte each.
    pub fn expanded(&self) -> Vec<i8> {
        (0..LEN).flat_map(|index| self.weights(index)).collect()
    }
}
