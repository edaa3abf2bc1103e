//! Weights on a GPU, in their files' own formats, and the launch of a matmul with them.
//!
//! A few tokens take the mat-vec job (`source/matvec.h`), and more take tiles (`source/tiles.h`).

use candle_core::{Result, bail};

use super::norm::DeviceNorm;
use crate::format::Format;
use crate::gpu::args::{self, JobKind, MatmulMode, Precision};
use crate::gpu::driver::{Kernel, LANES, THREADS};
use crate::gpu::queue::{DeviceBuffer, Gpu, KernelJob, address_of};
use crate::gpu::storage::DeviceTensor;
use crate::weights::{Blob, Matrix};

/// The most tokens that a mat-vec takes at once.
pub(super) const FEW_TOKENS: usize = 8;
/// Columns that share a scale, and that one thread multiplies.
const GROUP: usize = 32;
/// The mat-vec's shared memory: its `Header`, and the most that it stages of its inputs.
const MATVEC_HEADER_BYTES: usize = 160;
const MATVEC_STAGE_BYTES: usize = 30 << 10;
/// The sizes of `IntegerInputs` and `FloatInputs` in `source/inputs.h`, which each stage one group.
const INTEGER_GROUP_BYTES: usize = 48;
const FLOAT_GROUP_BYTES: usize = 144;
/// The size of `StagedRow` in `source/integer_tiles.cuh`.
const INTEGER_TILE_ROW_BYTES: usize = 208;
/// A group of f32, and padding.
const FLOAT_TILE_ROW_BYTES: usize = (GROUP + 4) * size_of::<f32>();
const TILE_ROWS: usize = 128;
const SMALL_TILE_TOKENS: usize = 32;
const LARGE_TILE_TOKENS: usize = 64;
/// The kernels load whole vectors from a matrix's start.
const ALIGNMENT: usize = 16;

/// Matrices of one shape and format, one after another.
pub(super) struct WeightStack {
    buffer: DeviceBuffer,
    format: Format,
    pub count: usize,
    pub rows: usize,
    pub cols: usize,
}

impl WeightStack {
    pub fn new(gpu: &Gpu, stack: &[Matrix]) -> Result<Self> {
        let Some(first) = stack.first().filter(|first| stack.iter().all(|matrix| matrix.is_like(first)))
        else {
            bail!("the matrices of one stack differ in shape or format");
        };
        let whole = Blob::joined(stack.iter().map(Matrix::bytes));
        let aligned = whole.filter(|whole| whole.as_ptr().addr().is_multiple_of(ALIGNMENT));
        let buffer = match aligned.and_then(|whole| gpu.map(&whole)) {
            Some(mapped) => mapped,
            None => {
                let buffer = gpu.allocate(stack.len() * first.bytes().len())?;
                buffer.write_parts(stack.iter().map(|matrix| &matrix.bytes()[..]))?;
                for matrix in stack {
                    matrix.bytes().release();
                }
                buffer
            }
        };
        Ok(Self {
            buffer,
            format: first.format(),
            count: stack.len(),
            rows: first.rows(),
            cols: first.cols(),
        })
    }

    /// Uploads weights to scratch memory, for one step.
    pub fn in_scratch(gpu: &Gpu, format: Format, rows: usize, cols: usize, bytes: &[u8]) -> Result<Self> {
        let buffer = gpu.scratch::<u8>(bytes.len())?;
        buffer.write_parts([bytes])?;
        Ok(Self { buffer, format, count: bytes.len() / (rows * format.row_bytes(cols)), rows, cols })
    }

    pub fn gpu(&self) -> &Gpu {
        self.buffer.gpu()
    }

    fn args(&self) -> args::Weights {
        let row_bytes = self.format.row_bytes(self.cols) as u32;
        args::Weights { address: self.buffer.address(), format: self.format as u32, row_bytes }
    }
}

/// `weights x`, or `silu(gate x) * (weights x)`, and whatever else `extras` asks for.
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
    pub unsafe fn launch(&self) {
        let gpu = self.weights.gpu();
        let args = args::Matmul {
            weights: [self.gate.map(WeightStack::args).unwrap_or_default(), self.weights.args()],
            x: self.x.rows(),
            out: self.out.buffer().address(),
            codebooks: gpu.codebooks(),
            mode: self.mode as u32,
            precision: self.precision() as u32,
            tokens: self.tokens as u32,
            heads: if self.mode == MatmulMode::Dense { self.weights.count as u32 } else { 1 },
            rows: self.weights.rows as u32,
            cols: self.weights.cols as u32,
            limit: self.limit,
            ..self.extras
        };
        let job = if self.tokens <= FEW_TOKENS { self.matvec(args) } else { self.tiles(args) };
        let inputs = [self.x.buffer(), &self.weights.buffer].map(Some);
        let reads = [&inputs[..], &[self.gate.map(|gate| &gate.buffer)], &self.extra_reads].concat();
        let writes = [&[Some(self.out.buffer())], &self.extra_writes[..]].concat();
        // SAFETY: the caller vouches for the shapes, and the grid covers just those.
        unsafe { gpu.job(job, &reads, &writes) };
    }

    fn precision(&self) -> Precision {
        let is_quantized =
            self.gate.into_iter().chain([self.weights]).all(|stack| stack.format.is_quantized());
        if self.is_exact {
            Precision::Exact
        } else if is_quantized && self.weights.gpu().capabilities().has_integer_products {
            Precision::Integer
        } else {
            Precision::Float
        }
    }

    fn matvec(&self, args: args::Matmul) -> KernelJob<args::Matmul> {
        let gpu = self.weights.gpu();
        let top_k = args.route.top_k as usize;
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
        let rows_in_pass = 2 * THREADS / lanes;
        let wanted_blocks = gpu.capabilities().multiprocessors * gpu.tuning().matvec_blocks;
        let passes = (units * self.weights.rows.div_ceil(rows_in_pass) / wanted_blocks).clamp(1, 8);
        let has_one_token = self.mode != MatmulMode::Dense || self.tokens == 1;
        KernelJob {
            kernel: if has_one_token { Kernel::JobsOfOneToken } else { Kernel::JobsOfFewTokens },
            kind: JobKind::Matmul,
            blocks: units * self.weights.rows.div_ceil(rows_in_pass * passes),
            shared_bytes: MATVEC_HEADER_BYTES + vectors * window * group_bytes,
            args: args::Matmul { lanes: lanes as u32, passes: passes as u32, window: window as u32, ..args },
        }
    }

    fn tiles(&self, args: args::Matmul) -> KernelJob<args::Matmul> {
        let tile = tile_tokens(self.weights.gpu(), self.tokens);
        let token_tiles = match self.mode {
            MatmulMode::Dense => self.weights.count * self.tokens.div_ceil(tile),
            _ => max_tiles(self.tokens * args.route.top_k as usize, args.route.count as usize, tile),
        };
        let rows_in_tile = if self.gate.is_some() { TILE_ROWS / 2 } else { TILE_ROWS };
        let row_bytes = if self.precision() == Precision::Integer {
            INTEGER_TILE_ROW_BYTES
        } else {
            FLOAT_TILE_ROW_BYTES
        };
        let results_bytes = tile * (TILE_ROWS + 8) * size_of::<f32>();
        KernelJob {
            kernel: if tile == LARGE_TILE_TOKENS { Kernel::LargeTiles } else { Kernel::SmallTiles },
            kind: JobKind::Matmul,
            blocks: token_tiles * self.weights.rows.div_ceil(rows_in_tile),
            shared_bytes: ((TILE_ROWS + tile) * row_bytes).max(results_bytes),
            args,
        }
    }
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

pub struct DeviceLinear {
    weights: WeightStack,
    bias: Option<DeviceBuffer>,
    is_exact: bool,
}

impl DeviceLinear {
    /// `stack` has one matrix for each head.
    pub fn new(gpu: &Gpu, stack: &[Matrix], bias: Option<&[f32]>, is_exact: bool) -> Result<Self> {
        let weights = WeightStack::new(gpu, stack)?;
        let bias = bias.map(|bias| gpu.constant(&bias[..weights.rows])).transpose()?;
        Ok(Self { weights, bias, is_exact })
    }

    pub fn gpu(&self) -> &Gpu {
        self.weights.gpu()
    }

    /// Maps `[tokens, heads, cols]` to `[tokens, heads, rows]`, normalising first if there is a `norm`.
    pub fn forward(&self, x: &DeviceTensor, norm: Option<&DeviceNorm>) -> Result<DeviceTensor> {
        let (tokens, heads, cols) = x.by_head();
        if heads != self.weights.count
            || cols != self.weights.cols
            || norm.is_some_and(|norm| norm.width != cols)
        {
            bail!(
                "{} matrices of {} columns were given {:?}",
                self.weights.count,
                self.weights.cols,
                x.shape()
            );
        }
        // Only the mat-vec has a norm of its own.
        if let Some(norm) = norm.filter(|norm| tokens > FEW_TOKENS || norm.bias.is_some()) {
            return self.forward(&norm.forward(x)?, None);
        }
        let out = DeviceTensor::empty(self.gpu(), (tokens, heads, self.weights.rows))?;
        let extras = args::Matmul {
            norm: address_of(norm.map(|norm| &norm.weight)),
            eps: norm.map_or(0.0, |norm| norm.eps),
            bias: address_of(self.bias.as_ref()),
            ..Default::default()
        };
        // SAFETY: `x` and the norm were checked, and `out` and the bias were made to fit.
        unsafe { Matmul { extras, ..Matmul::dense(&self.weights, x, &out, self.is_exact) }.launch() };
        Ok(out)
    }
}
