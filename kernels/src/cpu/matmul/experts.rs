//! Routed experts. A step's (token, expert) *pairs* are grouped by expert, so that each expert is read once.
//!
//! Invariant: a token's experts are added in the order of their indices, whatever else is in the step.

use bytemuck::cast;

use super::activations::{Activations, Rounding, round_group};
use super::panels::{BAND, Panels};
use super::tasks::{PRODUCTS, RowBlock, write_band};
use crate::cpu::context::{Cpu, TASK_VALUES};
use crate::cpu::pool::UninitVec;
use crate::cpu::simd::{Simd, with_simd};
use crate::cpu::view::View;

/// Pairs are taken in waves of about this many output values, which bounds the memory that they take.
const WAVE_VALUES: usize = 2 << 20;

/// The pairs of a step, in the order of their experts.
struct Pairs {
    tokens: Vec<u32>,
    weights: Vec<f32>,
    /// Each expert in use, with its run of pairs.
    experts: Vec<RowBlock>,
    /// `[token][its pairs, in order]`
    by_token: Vec<usize>,
}

impl Pairs {
    fn new(experts: &[u32], weights: &[f32], per_token: usize) -> Self {
        let mut order: Vec<usize> = (0..experts.len()).collect();
        order.sort_by_key(|&choice| experts[choice]);
        let mut end = 0;
        let runs = order.chunk_by(|&a, &b| experts[a] == experts[b]).map(|run| {
            end += run.len();
            RowBlock { matrix: experts[run[0]] as usize, rows: end - run.len()..end }
        });
        let tokens: Vec<u32> = order.iter().map(|choice| (choice / per_token) as u32).collect();
        let mut by_token = vec![0; order.len()];
        let mut next: Vec<usize> = (0..order.len()).step_by(per_token).collect();
        for (pair, &token) in tokens.iter().enumerate() {
            by_token[next[token as usize]] = pair;
            next[token as usize] += 1;
        }
        let weights = order.iter().map(|&choice| weights[choice]).collect();
        Self { experts: runs.collect(), tokens, weights, by_token }
    }
}

impl Cpu {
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
        let per_token = experts.len() / x.rows;
        let pairs = Pairs::new(experts, weights, per_token);
        let width = down.rows;
        let tokens_per_task = TASK_VALUES.div_ceil(width);
        let mut out = self.pool.fill(x.rows * width, tokens_per_task * width, |_, _| {});
        let rounding = Rounding::for_weights(gate.format).max(Rounding::for_weights(up.format));
        let x = Activations::new(self, x, rounding);

        let pairs_per_wave = experts.len().div_ceil((experts.len() * width).div_ceil(WAVE_VALUES));
        let wave_of = |block: &RowBlock| block.rows.start / pairs_per_wave;
        for blocks in
            self.split_blocks(gate, &pairs.experts).chunk_by(|one, next| wave_of(one) == wave_of(next))
        {
            let wave = blocks[0].rows.start..blocks[blocks.len() - 1].rows.end;
            let within = |block: &RowBlock| RowBlock {
                matrix: block.matrix,
                rows: block.rows.start - wave.start..block.rows.end - wave.start,
            };
            let blocks: Vec<RowBlock> = blocks.iter().map(within).collect();
            let results = self.run_pairs([gate, up, down], &x, &blocks, &pairs.tokens[wave.clone()], limit);
            self.pool.chunks(&mut out, tokens_per_task * width, |task, out| {
                let lists = pairs.by_token[task * tokens_per_task * per_token..].chunks(per_token);
                with_simd!(self.isa, _s => for (sums, list) in out.chunks_mut(width).zip(lists) {
                    for &pair in list.iter().filter(|pair| wave.contains(pair)) {
                        let weight = pairs.weights[pair];
                        for (sum, value) in sums.iter_mut().zip(&results[(pair - wave.start) * width..]) {
                            *sum += weight * value;
                        }
                    }
                });
            });
        }
        out
    }

    /// `down(silu(gate x) * up x)` for the pairs of these tokens, which the blocks must cover in order.
    fn run_pairs(
        &self,
        [gate, up, down]: [&Panels; 3],
        x: &Activations,
        blocks: &[RowBlock],
        tokens: &[u32],
        limit: f32,
    ) -> Vec<f32> {
        assert!(
            blocks.iter().flat_map(|block| block.rows.clone()).eq(0..tokens.len()),
            "blocks cover the pairs"
        );
        // A band of the hidden values is a group, so the task that computes it rounds it too.
        let rounding = Rounding::for_weights(down.format);
        let rounds = rounding != Rounding::None;
        let bands = gate.bands();
        let groups = UninitVec::new(if rounds { tokens.len() * bands } else { 0 });
        let floats = UninitVec::new(if rounds { 0 } else { tokens.len() * gate.rows });
        self.pool.grid(blocks.len(), bands, |block, band| {
            let RowBlock { matrix, rows: pairs } = blocks[block].clone();
            PRODUCTS.with_borrow_mut(|[gates, ups]| {
                self.multiply(gate, matrix, band, x, &tokens[pairs.clone()], gates);
                self.multiply(up, matrix, band, x, &tokens[pairs.clone()], ups);
                with_simd!(self.isa, s => for (index, pair) in pairs.enumerate() {
                    let hidden = swiglu(s, gates[index], ups[index], limit);
                    // SAFETY: each pair is in one block, as was asserted, so this task alone has this band of it.
                    unsafe {
                        if rounds {
                            groups.write(pair * bands + band, &[round_group(s, &hidden, rounding)]);
                        } else {
                            write_band(&floats, gate.rows, pair, band, &hidden);
                        }
                    }
                });
            });
        });
        // SAFETY: the tasks have written every band of every pair to the one of these that is not empty.
        let (groups, floats) = unsafe { (groups.finish(), floats.finish()) };
        let hidden = Activations::with_groups(View::new(&floats, gate.rows), groups);
        let rows: Vec<u32> = (0..tokens.len() as u32).collect();
        self.products(down, &self.split_blocks(down, blocks), &hidden, &rows)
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
