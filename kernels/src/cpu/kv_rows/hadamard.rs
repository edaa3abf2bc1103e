//! The Hadamard rotation, which spreads a row's outliers over its other values before it is rounded to eight bits.
//!
//! It keeps dot products, and is its own inverse.

/// Values are rotated in stretches of this many, counted from the start of their row.
pub const STRETCH: usize = 128;

/// A short last stretch is rotated in equal blocks whose length is a power of two.
#[inline(always)]
pub fn rotate(values: &mut [f32]) {
    let [mut from, mut to] = [&mut [0.0; STRETCH], &mut [0.0; STRETCH]];
    for stretch in values.chunks_mut(STRETCH) {
        let rounds = stretch.len().trailing_zeros();
        let len = 1 << rounds;
        for block in stretch.chunks_exact_mut(len) {
            from[..len].copy_from_slice(block);
            for _ in 0..rounds {
                let (sums, differences) = to[..len].split_at_mut(len / 2);
                for ((sum, difference), [even, odd]) in
                    sums.iter_mut().zip(differences).zip(from.as_chunks().0)
                {
                    *sum = even + odd;
                    *difference = even - odd;
                }
                std::mem::swap(&mut from, &mut to);
            }
            let scale = (len as f32).sqrt().recip();
            for (value, rotated) in block.iter_mut().zip(from.iter()) {
                *value = rotated * scale;
            }
        }
    }
}
