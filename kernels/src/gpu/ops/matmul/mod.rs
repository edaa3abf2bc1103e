//! Sizes the launch of a matmul.
//!
//! A few tokens take the mat-vec job (`source/matvec.h`), and more take tiles (`source/tiles.h`).

mod matvec;
mod tiles;

use candle_core::Result;
pub(super) use tiles::{max_tiles, tile_tokens};

use super::weights::WeightStack;
use crate::gpu::args::{self, MatmulMode, Precision};
use crate::gpu::driver::{FastPath, Kernel, ProductKernel};
use crate::gpu::queue::{DeviceBuffer, Gpu, KernelJob};
use crate::gpu::storage::DeviceTensor;

/// The most tokens that a mat-vec takes at once.
pub(super) const FEW_TOKENS: usize = 8;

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

    /// This product's own kernel, on a device that does not join jobs.
    fn own_kernel(&self, kind: ProductKernel) -> Kernel {
        let formats = [self.gate.unwrap_or(self.weights).format, self.weights.format];
        Kernel::Product(kind, self.gpu().uses(FastPath::FormatKernels).then_some(formats))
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
}

/// Whether a step of this many tokens is multiplied in tiles.
pub(super) fn takes_tiles(gpu: &Gpu, tokens: usize) -> bool {
    tokens > FEW_TOKENS && gpu.uses(FastPath::Tiles)
}

pub(super) fn takes_integers(weights: &WeightStack) -> bool {
    weights.format.is_quantized() && weights.gpu().uses(FastPath::Integers)
}
