//! Sizes the launch of a product of a few tokens (`source/matvec.h`).

use super::{FEW_TOKENS, Matmul};
use crate::format::Format;
use crate::gpu::args::{self, JobKind, MatmulMode, Precision};
use crate::gpu::driver::{Kernel, LANES, ProductKernel, THREADS};
use crate::gpu::ops::rounding::{GROUP, INTEGER_GROUP_BYTES};
use crate::gpu::queue::KernelJob;
use crate::gpu::storage::{DeviceTensor, ProductInput};

/// `COMMON_FORMATS` in `source/formats.h`.
const COMMON_FORMATS: [Format; 4] = [Format::Q4_K, Format::Q5_K, Format::Q6_K, Format::Q8_0];
/// The mat-vec's shared memory: its `Header`, and the most that it stages of its inputs.
const MATVEC_HEADER_BYTES: usize = 384;
const MATVEC_STAGE_BYTES: usize = 30 << 10;
/// Each block of a mat-vec repeats a norm, which for more values than this takes longer than the norm's own launch.
const MAX_NORMED_VALUES: usize = 8192;
/// The size of `FloatInputs` in `source/inputs.h`, which stages one group.
const FLOAT_GROUP_BYTES: usize = 144;
/// The blocks whose registers fit in one of Apple's cores.
const RESIDENT_BLOCKS: usize = 2;

impl Matmul<'_> {
    /// # Safety
    ///
    /// As for [`Self::launch`].
    pub(super) unsafe fn launch_matvec(&self) {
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
        let widest = groups.next_power_of_two().clamp(FEW_TOKENS, LANES).min(1 << room.ilog2());
        let lanes = if gpu.capabilities().joins_jobs { widest } else { self.quickest_team(units, widest) };
        let window = if groups <= room { groups } else { room / lanes * lanes };

        // With blocks to spare, each takes more rows, and so shares the staging among them.
        let pass_rows = 2 * THREADS / lanes;
        let wanted_blocks = gpu.capabilities().multiprocessors * gpu.tuning().matvec_blocks;
        let passes = (units * self.weights.rows.div_ceil(pass_rows) / wanted_blocks).clamp(1, 8);
        let block_rows = pass_rows << passes.ilog2();
        let has_few_tokens = self.mode == MatmulMode::Dense && self.tokens > 1;
        let kernel = if gpu.capabilities().joins_jobs {
            let is_general = !self.has_common_formats() || (!has_few_tokens && window < groups);
            Kernel::for_jobs(has_few_tokens, is_general)
        } else if has_few_tokens {
            self.own_kernel(ProductKernel::MatvecOfFewTokens)
        } else {
            self.own_kernel(ProductKernel::MatvecOfOneToken)
        };
        KernelJob {
            kernel,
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

    /// The lanes of a team, up to `widest`, with which the cores are done soonest. A narrower team leaves fewer lanes
    /// idle and shares a block's staging among more rows, but gives fewer blocks.
    fn quickest_team(&self, units: usize, widest: usize) -> usize {
        let blocks_at_once = RESIDENT_BLOCKS * self.gpu().capabilities().multiprocessors;
        let time = |&lanes: &usize| {
            let blocks = units * self.weights.rows.div_ceil(2 * THREADS / lanes);
            // Staging the inputs and summing the lanes take about as long as one group.
            blocks.div_ceil(blocks_at_once) * (self.weights.cols.div_ceil(GROUP * lanes) + 1)
        };
        let teams = [LANES, LANES / 2, FEW_TOKENS].into_iter().filter(|&lanes| lanes <= widest);
        teams.min_by_key(time).unwrap_or(widest)
    }

    /// Whether CUDA's lean code takes these weights. It multiplies quantised ones in integers only.
    fn has_common_formats(&self) -> bool {
        let takes_quantized = self.precision() == Precision::Integer;
        let is_common =
            |format: Format| !format.is_quantized() || (takes_quantized && COMMON_FORMATS.contains(&format));
        self.stacks().all(|stack| is_common(stack.format))
    }
}
