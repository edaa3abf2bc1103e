//! Launches the choice of each token's experts, and the grouping of tokens by expert (`source/routing.h`).

use std::sync::Arc;

use candle_core::{Result, bail};

use super::linear::DeviceLinear;
use super::matmul::{max_tiles, takes_tiles, tile_tokens};
use crate::gpu::args::{self, JobKind};
use crate::gpu::driver::{Kernel, WARPS};
use crate::gpu::queue::{DeviceBuffer, Gpu, KernelJob};
use crate::gpu::storage::DeviceTensor;
use crate::spec::{Gating, RouterConfig};
use crate::weights::Matrix;

/// The experts whose scores fit in a warp's registers.
const MAX_EXPERTS: usize = 512;
/// The chosen experts that fit in the mat-vec's `Header`.
pub const MAX_CHOSEN: usize = 16;

pub struct DeviceRouter {
    gate: DeviceLinear,
    bias: Arc<DeviceBuffer>,
    count: usize,
    config: RouterConfig,
}

/// The router's logits, and room for the choice that follows from them.
pub struct DeviceRouting {
    pub(super) logits: DeviceTensor,
    _bias: Arc<DeviceBuffer>,
    pub(super) experts: DeviceBuffer,
    pub(super) weights: DeviceBuffer,
    pub(super) args: args::Route,
}

impl DeviceRouter {
    pub fn new(gpu: &Gpu, gate: Matrix, bias: &[f32], config: RouterConfig) -> Result<Self> {
        let count = gate.rows();
        if count > MAX_EXPERTS || !(1..=MAX_CHOSEN.min(count)).contains(&config.top_k) {
            bail!(
                "a GPU chooses up to {MAX_CHOSEN} of {MAX_EXPERTS} experts, and this model {} of {count}; use \
                 `--device cpu`",
                config.top_k
            );
        }
        let gate = DeviceLinear::new(gpu, &[gate], None, true)?;
        Ok(Self { gate, bias: Arc::new(gpu.constant(&bias[..count])?), count, config })
    }

    pub fn gpu(&self) -> &Gpu {
        self.gate.gpu()
    }

    pub fn forward(&self, x: &DeviceTensor) -> Result<DeviceRouting> {
        let logits = self.gate.forward(x)?;
        let (tokens, ..) = x.by_head();
        let experts = self.gpu().scratch::<u32>(tokens * self.config.top_k)?;
        let weights = self.gpu().scratch::<f32>(tokens * self.config.top_k)?;
        let args = args::Route {
            logits: logits.buffer().address(),
            bias: self.bias.address(),
            experts: experts.address(),
            weights: weights.address(),
            tokens: tokens as u32,
            count: self.count as u32,
            top_k: self.config.top_k as u32,
            is_softmax: (self.config.gating == Gating::Softmax).into(),
            normalizes: self.config.normalize.into(),
            scale: self.config.scale,
        };
        Ok(DeviceRouting { logits, _bias: self.bias.clone(), experts, weights, args })
    }
}

impl DeviceRouting {
    /// Each token's experts and their weights.
    pub fn download(&self) -> Result<(Vec<u32>, Vec<f32>)> {
        self.choose();
        Ok((self.experts.read(0, self.pairs())?, self.weights.read(0, self.pairs())?))
    }

    pub fn gpu(&self) -> &Gpu {
        self.logits.gpu()
    }

    /// Whether the pairs are grouped by expert, as experts that come from host memory need.
    pub fn is_grouped(&self) -> bool {
        takes_tiles(self.gpu(), self.tokens())
    }

    pub(super) fn tokens(&self) -> usize {
        self.args.tokens as usize
    }

    /// The number of pairs of a token and one of its experts.
    pub fn pairs(&self) -> usize {
        self.tokens() * self.args.top_k as usize
    }

    pub(super) fn choice(&self) -> [Option<&DeviceBuffer>; 2] {
        [Some(&self.experts), Some(&self.weights)]
    }

    pub(super) fn choose(&self) {
        let job = KernelJob::small(JobKind::Route, self.tokens().div_ceil(WARPS), self.args);
        // SAFETY: `DeviceRouter::forward` made the buffers to fit these arguments.
        unsafe { self.gpu().job(job, &[Some(self.logits.buffer())], &self.choice()) };
    }

    /// Sorts the pairs by expert and cuts them into tiles, as `Grouping` in `source/args.h` describes.
    pub(super) fn group_by_expert(&self) -> Result<DeviceBuffer> {
        self.choose();
        let count = self.args.count as usize;
        let tile = tile_tokens(self.gpu(), self.tokens());
        let tiles = max_tiles(self.pairs(), count, tile);
        let groups = self.gpu().scratch::<u32>(self.pairs() + 3 * tiles)?;
        let args = args::Grouping {
            experts: self.experts.address(),
            groups: groups.address(),
            pairs: self.pairs() as u32,
            count: count as u32,
            tile: tile as u32,
            max_tiles: tiles as u32,
        };
        // SAFETY: the choice names experts below `count`, and they need at most `tiles` tiles.
        unsafe { self.gpu().launch(Kernel::GroupByExpert, 1, count * size_of::<u32>(), args) };
        Ok(groups)
    }
}
