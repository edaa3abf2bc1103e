//! Turns panels back into rows, for weights that visit a GPU. The mapped file would serve too, but the
//! system drops its pages when the panels need the memory.

use std::ops::Range;

use super::panels::{BAND, Panels, for_each_run};
use crate::cpu::context::Cpu;
use crate::cpu::simd::LANES;

impl Panels {
    /// These matrices one after another, laid out as in a file.
    pub fn unpack(&self, cpu: &Cpu, matrices: Range<usize>) -> Vec<u8> {
        let row_bytes = self.format.row_bytes(self.cols);
        let mut out = vec![0; matrices.len() * self.rows * row_bytes];
        cpu.pool.chunks(&mut out, self.rows * row_bytes, |index, out| {
            for (band, out) in out.chunks_mut(BAND * row_bytes).enumerate() {
                self.with_band(matrices.start + index, band, |panels| {
                    for (row, out) in out.chunks_exact_mut(row_bytes).enumerate() {
                        self.unpack_row(&panels[row / LANES * LANES * row_bytes..], row % LANES, out);
                    }
                });
            }
        });
        out
    }

    fn unpack_row(&self, panel: &[u8], lane: usize, out: &mut [u8]) {
        for_each_run(self.format, self.cols, |offset, size, count| {
            let vectors = &panel[LANES * offset..];
            let out = &mut out[offset..][..size * count];
            match size {
                1 => pick::<1>(vectors, lane, out),
                2 => pick::<2>(vectors, lane, out),
                _ => pick::<4>(vectors, lane, out),
            }
        });
    }
}

fn pick<const SIZE: usize>(vectors: &[u8], lane: usize, out: &mut [u8]) {
    let vectors = vectors.as_chunks::<SIZE>().0.as_chunks::<LANES>().0;
    for (field, vector) in out.as_chunks_mut().0.iter_mut().zip(vectors) {
        *field = vector[lane];
    }
}
