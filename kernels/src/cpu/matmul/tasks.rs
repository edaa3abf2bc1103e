//! Matrix products, shared out among threads. A task is one band of weights times a block of tokens.

use std::cell::RefCell;
use std::ops::Range;

use super::activations::{Activations, Rounding};
use super::panels::{BAND, Panels};
use super::{low_bit, tiles};
use crate::cpu::context::Cpu;
use crate::cpu::pool::UninitVec;
use crate::cpu::view::View;

/// A block's activations stay in the second-level cache while its bands go by.
const BLOCK_VALUES: usize = 256 << 10;
/// Blocks are multiples of every tile's tokens.
const BLOCK_STEP: usize = 12;
/// Fewer tokens than this would not pay for unpacking a band again.
const SMALLEST_BLOCK: usize = 4 * BLOCK_STEP;
const TASKS_PER_THREAD: usize = 8;

pub type Products = Vec<[f32; BAND]>;

thread_local!(pub static PRODUCTS: RefCell<[Products; 2]> = RefCell::default());

/// One matrix of a stack, and the run of a list of rows that it multiplies.
#[derive(Clone)]
pub struct RowBlock {
    pub matrix: usize,
    pub rows: Range<usize>,
}

impl Cpu {
    /// Row `i` of `x` times matrix `i % count` of the stack.
    pub fn linear(&self, stack: &Panels, x: View) -> Vec<f32> {
        let tokens = x.rows / stack.count;
        let x = Activations::new(self, x, Rounding::for_weights(stack.format));
        let mut rows = Vec::with_capacity(tokens * stack.count);
        let mut whole = Vec::new();
        for matrix in 0..stack.count {
            whole.push(RowBlock { matrix, rows: rows.len()..rows.len() + tokens });
            rows.extend((0..tokens).map(|token| (token * stack.count + matrix) as u32));
        }
        self.products(stack, &self.split_blocks(stack, &whole), &x, &rows)
    }

    /// Each row of `x` times the bands of one matrix that hold its `wanted` outputs. The others are minus infinity.
    pub fn linear_outputs(&self, stack: &Panels, x: View, wanted: &[Vec<Range<usize>>]) -> Vec<f32> {
        let mut rows_of_band: Vec<Vec<u32>> = vec![Vec::new(); stack.bands()];
        for (row, runs) in (0..).zip(wanted) {
            for run in runs {
                for rows in &mut rows_of_band[run.start / BAND..run.end.div_ceil(BAND)] {
                    if rows.last() != Some(&row) {
                        rows.push(row);
                    }
                }
            }
        }
        let is_wanted = |(_, rows): &(usize, Vec<u32>)| !rows.is_empty();
        let with_products = |(band, rows)| (band, rows, Products::new());
        let mut tasks: Vec<_> =
            rows_of_band.into_iter().enumerate().filter(is_wanted).map(with_products).collect();

        let mut out = vec![f32::NEG_INFINITY; x.rows * stack.rows];
        let x = Activations::new(self, x, Rounding::for_weights(stack.format));
        self.pool.chunks(&mut tasks, 1, |_, tasks| {
            let (band, rows, products) = &mut tasks[0];
            self.multiply(stack, 0, *band, &x, rows, products);
        });
        for (band, rows, products) in tasks {
            let outputs = band * BAND..stack.rows.min((band + 1) * BAND);
            for (row, product) in rows.into_iter().zip(products) {
                out[row as usize * stack.rows..][outputs.clone()].copy_from_slice(&product[..outputs.len()]);
            }
        }
        out
    }

    /// Cuts blocks until their activations fit in the cache, and there are tasks for every thread.
    pub(super) fn split_blocks(&self, stack: &Panels, blocks: &[RowBlock]) -> Vec<RowBlock> {
        let rows: usize = blocks.iter().map(|block| block.rows.len()).sum();
        let for_threads = (rows * stack.bands()).div_ceil(TASKS_PER_THREAD * self.pool.threads());
        // Floats are never unpacked.
        let smallest = if stack.format.is_quantized() { SMALLEST_BLOCK } else { BLOCK_STEP };
        let most = for_threads.min(BLOCK_VALUES / stack.cols).max(smallest);
        let mut parts = Vec::with_capacity(blocks.len());
        for RowBlock { matrix, rows } in blocks.iter().filter(|block| !block.rows.is_empty()) {
            let len = rows.len().div_ceil(rows.len().div_ceil(most)).next_multiple_of(BLOCK_STEP);
            let part = |start| RowBlock { matrix: *matrix, rows: start..rows.end.min(start + len) };
            parts.extend(rows.clone().step_by(len).map(part));
        }
        parts
    }

    /// Each row of `x` times its block's matrix. `rows` must name each row once, and the blocks cover it in order.
    pub(super) fn products(
        &self,
        stack: &Panels,
        blocks: &[RowBlock],
        x: &Activations,
        rows: &[u32],
    ) -> Vec<f32> {
        assert!(
            blocks.iter().flat_map(|block| block.rows.clone()).eq(0..rows.len()),
            "blocks cover the rows"
        );
        let mut is_named = vec![false; rows.len()];
        assert!(rows.iter().all(|&row| !std::mem::replace(&mut is_named[row as usize], true)), "rows differ");

        let out = UninitVec::new(rows.len() * stack.rows);
        self.pool.grid(blocks.len(), stack.bands(), |block, band| {
            let block = &blocks[block];
            let rows = &rows[block.rows.clone()];
            PRODUCTS.with_borrow_mut(|[products, _]| {
                self.multiply(stack, block.matrix, band, x, rows, products);
                for (&row, product) in rows.iter().zip(products.iter()) {
                    // SAFETY: each row is in one block, as was asserted, so this task alone has this band of it.
                    unsafe { write_band(&out, stack.rows, row as usize, band, product) };
                }
            });
        });
        // SAFETY: the tasks have written every band of every row.
        unsafe { out.finish() }
    }

    pub(super) fn multiply(
        &self,
        stack: &Panels,
        matrix: usize,
        band: usize,
        x: &Activations,
        rows: &[u32],
        out: &mut Products,
    ) {
        assert_eq!(x.floats.cols, stack.cols, "the input is as wide as the weights");
        out.resize(out.len().max(rows.len()), [0.0; BAND]);
        let multiply = if stack.format.is_low_bit() { low_bit::multiply } else { tiles::multiply };
        stack.with_band(matrix, band, |band| multiply(self.isa, stack.format, band, x, rows, out));
    }
}

/// Writes one band of one row of a product whose rows have `width` values.
///
/// # Safety
/// No other task may use this band of this row.
#[inline(always)]
pub unsafe fn write_band(out: &UninitVec<f32>, width: usize, row: usize, band: usize, values: &[f32; BAND]) {
    let start = row * width + band * BAND;
    // SAFETY: the caller has these elements to itself.
    unsafe {
        match width - band * BAND {
            BAND.. => out.write(start, values),
            len => out.write(start, &values[..len]),
        }
    }
}
