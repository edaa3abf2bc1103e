//! Sizes the launch of a matmul.
//!
//! A few tokens take the mat-vec job (`source/matvec.h`), and more take tiles (`source/tiles.h`).

use candle_core::Result;

use super::rounding::{GROUP, INTEGER_GROUP_BYTES, with_rounded};
use super::weights::WeightStack;
use crate::format::Format;
use crate::gpu::args::{self, JobKind, MAX_SPLIT_TILES, MatmulMode, Precision};
use crate::gpu::driver::{FastPath, Kernel, LANES, THREADS};
use crate::gpu::queue::{DeviceBuffer, Gpu, KernelJob, address_of};
use crate::gpu::storage::{DeviceTensor, ProductInput};

/// The most tokens that a mat-vec takes at once.
pub(super) const FEW_TOKENS: usize = 8;
/// `COMMON_FORMATS` in `source/formats.h`.
const COMMON_FORMATS: [Format; 4] = [Format::Q4_K, Format::Q5_K, Format::Q6_K, Format::Q8_0];
/// The mat-vec's shared memory: its `Header`, and the most that it stages of its inputs.
const MATVEC_HEADER_BYTES: usize = 384;
const MATVEC_STAGE_BYTES: usize = 30 << 10;
/// Each block of a mat-vec repeats a norm, which for more values than this takes longer than the norm's own launch.
const MAX_NORMED_VALUES: usize = 8192;
/// The size of `FloatInputs` in `source/inputs.h`, which stages one group.
const FLOAT_GROUP_BYTES: usize = 144;
/// The size of `StagedRow` in `source/integer_tiles.cuh`, and the groups that it holds.
const INTEGER_TILE_ROW_BYTES: usize = 208;
const STAGE_GROUPS: usize = 4;
/// A group of f32, and padding.
const FLOAT_TILE_ROW_BYTES: usize = (GROUP + 4) * size_of::<f32>();
const TILE_ROWS: usize = 128;
const SMALL_TILE_TOKENS: usize = 32;
const LARGE_TILE_TOKENS: usize = 64;

/// `weights x`, or `silu(gate x) * (weights x)`, and whatever else `extras` asks for.
#[derive(Clone, Copy)]
pub(super) struct Matmul<'a> {
    pub weights: &'a WeightStack,
    pub gate: Option<&'a WeightStack>,
    /// Caps `gate x`, and `weights x` on both sides.
    pub limit: f32,
    pub x: &'a DeviceTensor,
    pub out: &'a DeviceTensor,
    pub mode: MatmulMode,
    pub tokens: usize,
    pub is_exact: bool,
    /// The arguments that only some matmuls have, and the scratch buffers that those name.
    pub extras: args::Matmul,
    pub extra_reads: [Option<&'a DeviceBuffer>; 4],
    pub extra_writes: [Option<&'a DeviceBuffer>; 2],
}

impl<'a> Matmul<'a> {
    /// Every token through each head's matrix.
    pub fn dense(
        weights: &'a WeightStack,
        x: &'a DeviceTensor,
        out: &'a DeviceTensor,
        is_exact: bool,
    ) -> Self {
        Self {
            weights,
            gate: None,
            limit: f32::MAX,
            x,
            out,
            mode: MatmulMode::Dense,
            tokens: x.by_head().0,
            is_exact,
            extras: args::Matmul::default(),
            extra_reads: [None; 4],
            extra_writes: [None; 2],
        }
    }

    /// # Safety
    ///
    /// `x`, `out` and the extras must have the shapes that `source/args.h` gives for the mode.
    pub unsafe fn launch(&self) -> Result<()> {
        if takes_tiles(self.gpu(), self.tokens) {
            // SAFETY: the caller vouches for the shapes.
            return unsafe { self.launch_tiles() };
        }
        if self.tokens <= FEW_TOKENS || self.mode != MatmulMode::Dense {
            // SAFETY: as above.
            unsafe { self.launch_matvec() };
            return Ok(());
        }
        for first in (0..self.tokens).step_by(FEW_TOKENS) {
            let tokens = FEW_TOKENS.min(self.tokens - first);
            let x = &self.x.narrow(0, first, tokens)?;
            let out = &self.out.narrow(0, first, tokens)?;
            // SAFETY: as above, for some of the tokens.
            unsafe { Matmul { x, out, tokens, ..*self }.launch_matvec() };
        }
        Ok(())
    }

    fn gpu(&self) -> &Gpu {
        self.weights.gpu()
    }

    fn stacks(&self) -> impl Iterator<Item = &WeightStack> {
        self.gate.into_iter().chain([self.weights])
    }

    fn precision(&self) -> Precision {
        if self.is_exact {
            Precision::Exact
        } else if self.stacks().all(takes_integers) {
            Precision::Integer
        } else {
            Precision::Float
        }
    }

    fn args(&self) -> args::Matmul {
        args::Matmul {
            weights: [self.gate.map(WeightStack::args).unwrap_or_default(), self.weights.args()],
            x: self.x.rows(),
            out: self.out.rows().address,
            codebooks: self.gpu().codebooks(),
            mode: self.mode as u32,
            precision: self.precision() as u32,
            tokens: self.tokens as u32,
            heads: if self.mode == MatmulMode::Dense { self.weights.count as u32 } else { 1 },
            rows: self.weights.rows as u32,
            cols: self.weights.cols as u32,
            limit: self.limit,
            ..self.extras
        }
    }

    /// # Safety
    ///
    /// As for [`Self::launch`]. The job may use these `inputs` and this `partial` buffer too.
    unsafe fn queue(
        &self,
        job: KernelJob<args::Matmul>,
        inputs: [Option<&DeviceBuffer>; 2],
        partial: Option<&DeviceBuffer>,
    ) {
        let weights = [Some(&self.weights.buffer), self.gate.map(|gate| &gate.buffer)];
        let reads = [&inputs[..], &weights, &self.extra_reads].concat();
        let writes = [[Some(self.out.buffer()), partial], self.extra_writes].concat();
        // SAFETY: the caller vouches for the shapes, and the grid covers just those.
        unsafe { self.gpu().job(job, &reads, &writes) };
    }

    /// # Safety
    ///
    /// As for [`Self::launch`].
    unsafe fn launch_matvec(&self) {
        let mut job = self.matvec();
        let mut inputs = [Some(self.x.buffer()), None];
        // A mat-vec that would wait for a norm takes the norm itself, and so shares its launch.
        if let Some(ProductInput::BeforeNorm { x, update, weight, eps }) = self.x.product_input()
            && self.mode == MatmulMode::Dense
            && self.x.shape().elem_count() <= MAX_NORMED_VALUES
            && job.args.window as usize * GROUP >= self.weights.cols
            && self.gpu().is_being_written(self.x.buffer())
        {
            job.args.x = x.rows();
            job.args.update = update.as_ref().map(DeviceTensor::rows).unwrap_or_default();
            job.args.norm = *weight;
            job.args.eps = *eps;
            inputs = [Some(x.buffer()), update.as_ref().map(DeviceTensor::buffer)];
        }
        // SAFETY: the caller vouches for `x`, and a norm's inputs and weight have its shape.
        unsafe { self.queue(job, inputs, None) };
    }

    fn matvec(&self) -> KernelJob<args::Matmul> {
        let gpu = self.gpu();
        let top_k = self.extras.route.top_k as usize;
        // A unit has blocks of its own, which stage all of its input vectors.
        let (units, vectors) = match self.mode {
            MatmulMode::Dense => (self.weights.count, self.tokens),
            MatmulMode::RoutedUp => (self.tokens * top_k, 1),
            MatmulMode::RoutedDown => (self.tokens, top_k),
        };
        let group_bytes =
            if self.precision() == Precision::Integer { INTEGER_GROUP_BYTES } else { FLOAT_GROUP_BYTES };
        let groups = self.weights.cols.div_ceil(GROUP);
        let room = MATVEC_STAGE_BYTES / (vectors * group_bytes);
        let lanes = groups.next_power_of_two().clamp(FEW_TOKENS, LANES).min(1 << room.ilog2());
        let window = if groups <= room { groups } else { room / lanes * lanes };

        // With blocks to spare, each takes more rows, and so shares the staging among them.
        let pass_rows = 2 * THREADS / lanes;
        let wanted_blocks = gpu.capabilities().multiprocessors * gpu.tuning().matvec_blocks;
        let passes = (units * self.weights.rows.div_ceil(pass_rows) / wanted_blocks).clamp(1, 8);
        let block_rows = pass_rows << passes.ilog2();
        let has_few_tokens = self.mode == MatmulMode::Dense && self.tokens > 1;
        let is_general = !self.has_common_formats() || (!has_few_tokens && window < groups);
        KernelJob {
            kernel: Kernel::for_jobs(has_few_tokens, is_general),
            kind: JobKind::Matmul,
            blocks: units * self.weights.rows.div_ceil(block_rows),
            shared_bytes: MATVEC_HEADER_BYTES + vectors * window * group_bytes,
            args: args::Matmul {
                lanes: lanes as u32,
                pass_rows: pass_rows as u32,
                block_rows: block_rows as u32,
                window: window as u32,
                ..self.args()
            },
        }
    }

    /// Whether the mat-vec's lean code takes these weights. Where there are integer products, it has no others for
    /// quantised ones.
    fn has_common_formats(&self) -> bool {
        let has_integers = self.gpu().capabilities().fast_paths.contains(&FastPath::Integers);
        let takes_quantized = !has_integers || self.precision() == Precision::Integer;
        let is_common =
            |format: Format| !format.is_quantized() || (takes_quantized && COMMON_FORMATS.contains(&format));
        self.stacks().all(|stack| is_common(stack.format))
    }

    /// # Safety
    ///
    /// As for [`Self::launch`].
    unsafe fn launch_tiles(&self) -> Result<()> {
        let gpu = self.gpu();
        let route = self.extras.route;
        let tile = tile_tokens(gpu, self.tokens);
        let token_tiles = match self.mode {
            MatmulMode::Dense => self.weights.count * self.tokens.div_ceil(tile),
            _ => max_tiles(self.tokens * route.top_k as usize, route.count as usize, tile),
        };
        let rows_in_tile = if self.gate.is_some() { TILE_ROWS / 2 } else { TILE_ROWS };
        let tiles = token_tiles * self.weights.rows.div_ceil(rows_in_tile);
        let window = self.split_groups(tiles);
        let splits = self.weights.cols.div_ceil(GROUP * window);

        let is_integer = self.precision() == Precision::Integer;
        let x = if is_integer { with_rounded(self.x)? } else { self.x.clone() };
        let partial =
            (splits > 1).then(|| gpu.scratch::<f32>(tiles * splits * tile * TILE_ROWS)).transpose()?;
        let row_bytes = if is_integer { INTEGER_TILE_ROW_BYTES } else { FLOAT_TILE_ROW_BYTES };
        let results_bytes = tile * (TILE_ROWS + 8) * size_of::<f32>();
        let job = KernelJob {
            kernel: if tile == LARGE_TILE_TOKENS { Kernel::LargeTiles } else { Kernel::SmallTiles },
            kind: JobKind::Matmul,
            blocks: tiles * splits,
            shared_bytes: ((TILE_ROWS + tile) * row_bytes).max(results_bytes),
            args: args::Matmul {
                rounded: address_of(x.rounded()),
                partial: address_of(partial.as_ref()),
                arrivals: gpu.arrivals(),
                window: window as u32,
                splits: splits as u32,
                ..self.args()
            },
        };
        // SAFETY: the caller vouches for `x`, and its rounded values and `partial` were made to fit.
        unsafe { self.queue(job, [Some(x.buffer()), x.rounded()], partial.as_ref()) };
        Ok(())
    }

    /// The groups of columns that one block takes: all, unless that leaves multiprocessors without a block.
    fn split_groups(&self, tiles: usize) -> usize {
        let gpu = self.gpu();
        let can_split =
            self.mode == MatmulMode::Dense && tiles <= MAX_SPLIT_TILES && gpu.uses(FastPath::ColumnSplits);
        let wanted_splits = if can_split { gpu.capabilities().multiprocessors.div_ceil(tiles) } else { 1 };
        let stages = self.weights.cols.div_ceil(GROUP * STAGE_GROUPS);
        (stages / wanted_splits).max(1) * STAGE_GROUPS
    }
}

/// Whether a step of this many tokens is multiplied in tiles.
pub(super) fn takes_tiles(gpu: &Gpu, tokens: usize) -> bool {
    tokens > FEW_TOKENS && gpu.uses(FastPath::Tiles)
}

pub(super) fn takes_integers(weights: &WeightStack) -> bool {
    weights.format.is_quantized() && weights.gpu().uses(FastPath::Integers)
}

/// The tokens in a tile, in a step of `tokens`.
pub(super) fn tile_tokens(gpu: &Gpu, tokens: usize) -> usize {
    if tokens <= SMALL_TILE_TOKENS {
        return SMALL_TILE_TOKENS;
    }
    gpu.tuning().tile_tokens.min(gpu.capabilities().max_tile_tokens)
}

/// The tiles that `pairs` of a token and an expert can need, however they are spread over the experts.
pub(super) fn max_tiles(pairs: usize, experts: usize, tile: usize) -> usize {
    pairs / tile + experts.min(pairs)
}
