//! Weights rearranged so that each vector lane works on its own row.
//!
//! A *panel* is sixteen rows with their fields interleaved: the field at byte `o` of a row's blocks
//! lies at byte `16 * o`, followed by the same field of the other fifteen rows. Nothing is decoded, so
//! a panel is exactly as large as its rows, and a dot product needs no horizontal sum. Two panels make
//! a *band*, the unit of work.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{cast, pod_read_unaligned};
use candle_core::{Result, bail};

use crate::cpu::arena::Allocation;
use crate::cpu::context::Cpu;
use crate::cpu::pool::DisjointSlice;
use crate::cpu::simd::{LANES, Simd};
use crate::format::Format;
use crate::weights::Matrix;

/// Rows in a band.
pub const BAND: usize = 2 * LANES;
/// How far ahead of the arithmetic the weights are asked for, in bytes.
pub const PREFETCH: usize = 8192;

#[derive(Clone, Copy)]
pub struct Packing {
    /// Whether activations stay in f32.
    pub exact: bool,
    /// Whether weights are repacked at load, or read from their mapping at each use.
    pub repack: bool,
}

struct TeamBands {
    bands: Range<usize>,
    bytes: Allocation,
}

enum Backing {
    /// For each team of threads, its bands of every matrix.
    Packed(Vec<TeamBands>),
    /// Packed a band at a time, at each use.
    Mapped(Vec<Matrix>),
}

/// A stack of matrices of one shape and format.
pub struct Panels {
    /// What the kernel reads: F32 where quantised weights must meet full-precision activations.
    pub format: Format,
    pub count: usize,
    pub rows: usize,
    pub cols: usize,
    backing: Backing,
}

impl Panels {
    pub fn new(cpu: &Cpu, stack: Vec<Matrix>, packing: Packing) -> Result<Self> {
        let Some(first) = stack.first() else { bail!("a stack of weights is empty") };
        let stored = first.format();
        let count = stack.len();
        let rows = first.rows();
        let cols = first.cols();
        if !stack.iter().all(|matrix| matrix.is_like(first)) {
            bail!("the matrices of one stack differ in shape or format");
        }
        let format = if packing.exact && stored.is_quantized() { Format::F32 } else { stored };
        let backing = if packing.repack && format == stored {
            Backing::Packed(pack_all(cpu, &stack)?)
        } else {
            Backing::Mapped(stack)
        };
        Ok(Self { format, count, rows, cols, backing })
    }

    pub fn bands(&self) -> usize {
        self.rows.div_ceil(BAND)
    }

    pub fn with_band(&self, matrix: usize, band: usize, read: impl FnOnce(&[u8])) {
        thread_local!(static SCRATCH: RefCell<Vec<u8>> = RefCell::default());
        let len = BAND * self.format.row_bytes(self.cols);
        match &self.backing {
            Backing::Packed(shares) => {
                let TeamBands { bands, bytes } = &shares[band / shares[0].bands.len()];
                read(&bytes.bytes()[(matrix * bands.len() + band - bands.start) * len..][..len]);
            }
            Backing::Mapped(stack) => SCRATCH.with_borrow_mut(|scratch| {
                let rows = stack[matrix].slice(band * BAND..self.rows.min((band + 1) * BAND));
                scratch.resize(len, 0);
                if rows.format() == self.format {
                    pack(self.format, self.cols, rows.bytes(), scratch);
                } else {
                    let values = rows.values().expect("a valid matrix expands");
                    pack(Format::F32, self.cols, bytemuck::cast_slice(&values), scratch);
                }
                read(scratch);
            }),
        }
    }
}

fn pack_all(cpu: &Cpu, stack: &[Matrix]) -> Result<Vec<TeamBands>> {
    // The source is let go of in pieces, so that the two copies are never resident together.
    const PIECE: usize = 16 << 20;
    let format = stack[0].format();
    let rows = stack[0].rows();
    let cols = stack[0].cols();
    let band_bytes = BAND * format.row_bytes(cols);
    let bands = rows.div_ceil(BAND);
    let per_piece = PIECE.div_ceil(band_bytes);
    let mut shares = Vec::new();
    for (team, arena) in cpu.arenas.iter().enumerate() {
        let bands = cpu.pool.columns_of(team, bands);
        shares.push(TeamBands { bytes: arena.allocate(stack.len() * bands.len() * band_bytes)?, bands });
    }
    let parts: Vec<_> = shares
        .iter_mut()
        .map(|TeamBands { bands, bytes }| (&*bands, DisjointSlice::new(bytes.bytes_mut())))
        .collect();
    cpu.pool.grid(stack.len(), bands, |matrix, band| {
        let (bands, bytes) = &parts[band / parts[0].0.len()];
        let source = |first: usize| stack[matrix].slice(first * BAND..rows.min((band + 1) * BAND));
        let index = band - bands.start;
        // SAFETY: this task alone has this band of this matrix.
        let out = unsafe { bytes.part((matrix * bands.len() + index) * band_bytes, band_bytes) };
        pack(format, cols, source(band).bytes(), out);
        if band + 1 == bands.end || (index + 1).is_multiple_of(per_piece) {
            source(band - index.min(per_piece - 1)).bytes().release();
        }
    });
    for matrix in stack {
        matrix.bytes().release();
    }
    Ok(shares)
}

/// Packs up to a band of rows. Missing rows repeat the last one, and their results are dropped.
fn pack(format: Format, cols: usize, rows: &[u8], out: &mut [u8]) {
    let row_bytes = format.row_bytes(cols);
    let last = rows.len() / row_bytes - 1;
    for (panel, out) in out.chunks_exact_mut(LANES * row_bytes).enumerate() {
        let rows =
            std::array::from_fn(|lane| &rows[last.min(panel * LANES + lane) * row_bytes..][..row_bytes]);
        for_each_run(format, cols, |offset, size, count| {
            let out = &mut out[LANES * offset..][..LANES * size * count];
            match size {
                1 => interleave::<1>(&rows, offset, out),
                2 => interleave::<2>(&rows, offset, out),
                _ => interleave::<4>(&rows, offset, out),
            }
        });
    }
}

/// Gives `visit` each run of like fields in a row: its offset, the bytes in a field, and the number of fields.
#[inline(always)]
pub fn for_each_run(format: Format, cols: usize, mut visit: impl FnMut(usize, usize, usize)) {
    let row_bytes = format.row_bytes(cols);
    let whole_row = [(format.block_bytes(), cols)];
    let fields = if format.block_len() == 1 { &whole_row[..] } else { format.fields() };
    let mut offset = 0;
    while offset < row_bytes {
        for &(size, count) in fields {
            visit(offset, size, count);
            offset += size * count;
        }
    }
}

fn interleave<const SIZE: usize>(rows: &[&[u8]; LANES], offset: usize, out: &mut [u8]) {
    let vectors = out.as_chunks_mut::<SIZE>().0.as_chunks_mut::<LANES>().0;
    // A few vectors at a time, so that they stay in the first-level cache until they are full.
    for (index, vectors) in vectors.chunks_mut(128).enumerate() {
        for (lane, row) in rows.iter().enumerate() {
            for (vector, field) in vectors.iter_mut().zip(row[offset + index * 128 * SIZE..].as_chunks().0) {
                vector[lane] = *field;
            }
        }
    }
}

/// One block of a panel. Offsets are those of the field in a row's own block.
#[derive(Clone, Copy)]
pub struct PanelBlock<'a, S>(pub S, pub &'a [u8]);

impl<S: Simd> PanelBlock<'_, S> {
    #[inline(always)]
    pub fn word(self, offset: usize) -> S::Ints {
        pod_read_unaligned(&self.1[LANES * offset..][..4 * LANES])
    }

    #[inline(always)]
    pub fn short(self, offset: usize) -> S::Ints {
        self.0.widen_u16(pod_read_unaligned(&self.1[LANES * offset..][..2 * LANES]))
    }

    #[inline(always)]
    pub fn f16(self, offset: usize) -> S::Floats {
        self.0.widen_f16(pod_read_unaligned(&self.1[LANES * offset..][..2 * LANES]))
    }

    #[inline(always)]
    pub fn lone_byte(self, offset: usize) -> S::Ints {
        let bytes: [u8; LANES] = pod_read_unaligned(&self.1[LANES * offset..][..LANES]);
        cast(bytes.map(u32::from))
    }

    /// `(byte >> shift) & mask` for the byte at `index` in the run of words that starts at `offset`.
    #[inline(always)]
    pub fn byte(self, offset: usize, index: usize, shift: usize, mask: u32) -> S::Ints {
        self.0.bits(self.word(offset + index / 4 * 4), (index % 4 * 8 + shift) as u32, mask)
    }

    /// `(byte >> shift) & mask` for each of the four bytes of the word at `offset`.
    #[inline(always)]
    pub fn bytes(self, offset: usize, shift: usize, mask: u8) -> S::Ints {
        self.0.bits(self.word(offset), shift as u32, u32::from(mask) * 0x0101_0101)
    }
}
