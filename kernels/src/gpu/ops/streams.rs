//! Launches hyper-connections (`source/streams.h`).

use candle_core::{Result, bail};

use super::linear::DeviceLinear;
use crate::gpu::args;
use crate::gpu::driver::{Kernel, THREADS, WARPS};
use crate::gpu::queue::{DeviceBuffer, Gpu};
use crate::gpu::storage::DeviceTensor;
use crate::spec::StreamMixing;
use crate::weights::Matrix;

pub struct DeviceHyperConnection {
    projection: DeviceLinear,
    base: DeviceBuffer,
    scale: DeviceBuffer,
    mixing: StreamMixing,
}

impl DeviceHyperConnection {
    pub fn new(gpu: &Gpu, projection: Matrix, mixing: &StreamMixing) -> Result<Self> {
        mixing.check(&projection)?;
        Ok(Self {
            projection: DeviceLinear::new(gpu, &[projection], None, true)?,
            base: gpu.constant(&mixing.base)?,
            scale: gpu.constant(&mixing.scale)?,
            mixing: mixing.clone(),
        })
    }

    pub fn gpu(&self) -> &Gpu {
        self.projection.gpu()
    }

    /// Maps `[tokens, streams * width]` to `[tokens, shares]`.
    pub fn forward(&self, x: &DeviceTensor) -> Result<DeviceTensor> {
        let (tokens, width) = x.shape().dims2()?;
        let products = self.projection.forward(x)?;
        let out = DeviceTensor::empty(self.gpu(), (tokens, self.mixing.shares()))?;
        let args = args::Shares {
            x: x.rows(),
            products: products.buffer().address(),
            base: self.base.address(),
            scale: self.scale.address(),
            out: out.buffer().address(),
            tokens: tokens as u32,
            width: width as u32,
            streams: self.mixing.streams as u32,
            rounds: self.mixing.sinkhorn_rounds as u32,
            eps: self.mixing.eps,
            norm_eps: self.mixing.norm_eps,
        };
        // SAFETY: `new` checked that the products, the base and `out` have a value for each share.
        unsafe { self.gpu().launch(Kernel::StreamShares, tokens.div_ceil(WARPS), 0, args) };
        Ok(out)
    }
}

/// Weighted sums of each token's rows, as `[tokens, sums, width]`. A token's rows are its `update`, if any, and
/// then its streams. A row of `shares` is `[rows, sums]`, and a lone one serves every token.
pub fn mix_streams(
    streams: &DeviceTensor,
    update: Option<&DeviceTensor>,
    shares: &DeviceTensor,
) -> Result<DeviceTensor> {
    let (tokens, count, width) = streams.shape().dims3()?;
    let (share_rows, share_count) = shares.shape().dims2()?;
    let sums = share_count / (count + usize::from(update.is_some()));
    if ![1, tokens].contains(&share_rows)
        || update.is_some_and(|update| update.by_head() != (tokens, 1, width))
    {
        bail!("streams of {:?} do not fit their update or their shares", streams.shape());
    }
    let out = DeviceTensor::empty(streams.gpu(), (tokens, sums, width))?;
    let token_stride = if share_rows == 1 { 0 } else { shares.rows().token_stride };
    let args = args::Mix {
        x: streams.rows(),
        update: update.map(DeviceTensor::rows).unwrap_or_default(),
        shares: args::Rows { token_stride, ..shares.rows() },
        out: out.buffer().address(),
        tokens: tokens as u32,
        streams: count as u32,
        sums: sums as u32,
        width: width as u32,
    };
    // SAFETY: the shapes were checked, and `out` was made to fit.
    unsafe { streams.gpu().launch(Kernel::MixStreams, (tokens * width).div_ceil(THREADS), 0, args) };
    Ok(out)
}
