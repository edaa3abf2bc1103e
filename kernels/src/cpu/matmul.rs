//! Whole matrix products and routed experts, shared out among threads a band at a time.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::cast;

use super::activations::Activations;
use super::context::Cpu;
use super::panels::{BAND, Panels};
use super::pool::Disjoint;
use super::simd::{Simd, with_simd};
use super::view::View;
use super::{low_bit, tiles};

type Products = Vec<[f32; BAND]>;

thread_local!(static PRODUCTS: RefCell<[Products; 2]> = RefCell::default());

/// The (token, expert) pairs of a step, grouped by expert.
struct Assignments {
    tokens: Vec<u32>,
    weights: Vec<f32>,
    /// Each expert in use, with its run of pairs.
    experts: Vec<(usize, Range<usize>)>,
}

impl Assignments {
    fn new(experts: &[u32], weights: &[f32], per_token: usize) -> Self {
        let mut pairs: Vec<usize> = (0..experts.len()).collect();
        pairs.sort_by_key(|&pair| experts[pair]);
        let mut end = 0;
        let runs = pairs.chunk_by(|&a, &b| experts[a] == experts[b]).map(|run| {
            end += run.len();
            (experts[run[0]] as usize, end - run.len()..end)
        });
        Self {
            experts: runs.collect(),
            tokens: pairs.iter().map(|pair| (pair / per_token) as u32).collect(),
            weights: pairs.iter().map(|&pair| weights[pair]).collect(),
        }
    }
}

impl Cpu {
    /// Row `i` of `x` times matrix `i % count` of the stack.
    pub fn linear(&self, stack: &Panels, x: View) -> Vec<f32> {
        let tokens = x.rows / stack.count;
        let bands = stack.bands();
        let x = Activations::new(self, x, stack.format.is_quantized());
        let rows: Vec<u32> = (0..stack.count)
            .flat_map(|matrix| (0..tokens).map(move |t| (t * stack.count + matrix) as u32))
            .collect();
        let mut out = vec![0.0; rows.len() * stack.rows];
        let shared = Disjoint::new(&mut out);
        self.pool.run(stack.count * bands, |task| {
            let matrix = task / bands;
            let band = task % bands;
            let rows = &rows[matrix * tokens..][..tokens];
            PRODUCTS.with_borrow_mut(|[products, _]| {
                self.multiply(stack, matrix, band, &x, rows, products);
                for (&row, product) in rows.iter().zip(products.iter()) {
                    // SAFETY: this task alone has this band of this matrix's rows.
                    copy(unsafe { band_of(&shared, stack, row as usize, band) }, product);
                }
            });
        });
        out
    }

    /// For each token, the sum over its experts of `weight * down(silu(gate x) * up x)`.
    ///
    /// `gate x` is first capped at `limit`, and `up x` at that on both sides.
    pub fn experts(
        &self,
        [gate, up, down]: [&Panels; 3],
        x: View,
        experts: &[u32],
        weights: &[f32],
        limit: f32,
    ) -> Vec<f32> {
        let work = Assignments::new(experts, weights, experts.len() / x.rows);
        let mut out = vec![0.0; x.rows * down.rows];
        let x = Activations::new(self, x, gate.format.is_quantized() || up.format.is_quantized());

        let mut hidden = vec![0.0; work.tokens.len() * gate.rows];
        let shared = Disjoint::new(&mut hidden);
        self.pool.run(work.experts.len() * gate.bands(), |task| {
            let (expert, pairs) = &work.experts[task / gate.bands()];
            let band = task % gate.bands();
            PRODUCTS.with_borrow_mut(|[gates, ups]| {
                self.multiply(gate, *expert, band, &x, &work.tokens[pairs.clone()], gates);
                self.multiply(up, *expert, band, &x, &work.tokens[pairs.clone()], ups);
                with_simd!(self.isa, s => for (index, pair) in pairs.clone().enumerate() {
                    // SAFETY: this task alone has this band of this expert's pairs.
                    copy(unsafe { band_of(&shared, gate, pair, band) }, &swiglu(s, gates[index], ups[index], limit));
                });
            });
        });

        let hidden = Activations::new(self, View::new(&hidden, gate.rows), down.format.is_quantized());
        let rows: Vec<u32> = (0..work.tokens.len() as u32).collect();
        let shared = Disjoint::new(&mut out);
        // A task adds up every expert for some bands, so sums need no lock, and a token's experts are
        // added in the order of their indices, whatever else is in the step.
        let per_task = (down.bands() / (4 * self.pool.threads())).clamp(1, 4);
        self.pool.run(down.bands().div_ceil(per_task), |task| {
            PRODUCTS.with_borrow_mut(|[products, _]| {
                for (expert, pairs) in &work.experts {
                    for band in task * per_task..down.bands().min((task + 1) * per_task) {
                        self.multiply(down, *expert, band, &hidden, &rows[pairs.clone()], products);
                        for (pair, product) in pairs.clone().zip(products.iter()) {
                            // SAFETY: this task alone has this band, of every token.
                            let sums = unsafe { band_of(&shared, down, work.tokens[pair] as usize, band) };
                            let weight = work.weights[pair];
                            for (sum, value) in sums.iter_mut().zip(product) {
                                *sum += weight * value;
                            }
                        }
                    }
                }
            });
        });
        out
    }

    fn multiply(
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

/// One band of one row of a product with `stack`.
///
/// # Safety
/// No other task may use this band of this row.
#[allow(clippy::mut_from_ref, reason = "exclusivity is the caller's promise")]
#[inline(always)]
unsafe fn band_of<'a>(out: &'a Disjoint<f32>, stack: &Panels, row: usize, band: usize) -> &'a mut [f32] {
    // SAFETY: the caller has these elements to itself.
    unsafe { out.part(row * stack.rows + band * BAND, BAND.min(stack.rows - band * BAND)) }
}

#[inline(always)]
fn copy(target: &mut [f32], product: &[f32; BAND]) {
    match target.first_chunk_mut() {
        Some(whole) => *whole = *product,
        None => target.copy_from_slice(&product[..target.len()]),
    }
}

#[inline(always)]
fn swiglu<S: Simd>(s: S, gate: [f32; BAND], up: [f32; BAND], limit: f32) -> [f32; BAND] {
    let mut gate: [S::Floats; 2] = cast(gate);
    let mut up: [S::Floats; 2] = cast(up);
    for half in 0..2 {
        gate[half] = s.min(s.splat(limit), gate[half]);
        up[half] = s.min(s.splat(limit), s.max(s.splat(-limit), up[half]));
        let decay = s.exp2(s.mul(gate[half], s.splat(-std::f32::consts::LOG2_E)));
        gate[half] = s.div(s.mul(gate[half], up[half]), s.add(decay, s.splat(1.0)));
    }
    cast(gate)
}
