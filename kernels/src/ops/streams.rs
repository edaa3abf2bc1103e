//! Hyper-connections: a residual of several streams, `[tokens, streams, width]`, which each layer mixes anew.

use candle_core::{D, Device, Result, bail};
use candle_nn::ops::{sigmoid, softmax_last_dim};

use super::linear::product;
use crate::backend::{Backend, Implementation, Op};
use crate::cpu::{on_host, with_view, with_views};
use crate::format::Format;
use crate::gpu::{self, DeviceHyperConnection};
use crate::spec::{StreamMixing, check_streams};
use crate::storage::Tensor;
use crate::weights::Matrix;

/// The start and the end of the residual: one stream spread into several, and their mean.
pub struct Streams {
    backend: Backend,
    /// `ones` and `even_shares` are both `[1, streams]`.
    ones: Tensor,
    even_shares: Tensor,
}

impl Streams {
    pub fn new(backend: &Backend, streams: usize) -> Result<Self> {
        check_streams(streams)?;
        Ok(Self {
            backend: backend.clone(),
            ones: Tensor::from_rows(backend, vec![1.0; streams], streams)?,
            even_shares: Tensor::from_rows(backend, vec![1.0 / streams as f32; streams], streams)?,
        })
    }

    /// Maps `[tokens, width]` to streams that are each a copy of it.
    pub fn spread(&self, x: &Tensor) -> Result<Tensor> {
        let (tokens, width) = x.shape().dims2()?;
        mix(&self.backend, &x.reshape((tokens, 1, width))?, None, &self.ones)
    }

    /// Maps the streams to `[tokens, width]`.
    pub fn mean(&self, streams: &Tensor) -> Result<Tensor> {
        if streams.dim(1)? != self.even_shares.dim(1)? {
            bail!("a residual of {} streams was given {:?}", self.even_shares.dim(1)?, streams.shape());
        }
        mix(&self.backend, streams, None, &self.even_shares)?.join_heads()
    }
}

/// The projection is always f32, as its results scale every value of the residual.
enum ProjectionImpl {
    Cpu(Vec<f32>),
    Gpu(DeviceHyperConnection),
    Portable(Matrix),
}

/// Wraps a sublayer (attention or the MLP), in place of `x + sublayer(x)`.
pub struct HyperConnection {
    backend: Backend,
    projection: ProjectionImpl,
    /// The width of all streams together.
    width: usize,
    mixing: StreamMixing,
}

/// The streams as a sublayer found them, waiting for its update.
pub struct PendingResidual {
    backend: Backend,
    streams: Tensor,
    /// The shares for the update, and then the mixing matrix.
    shares: Tensor,
}

impl HyperConnection {
    /// `projection` is the checkpoint's `fn`, with a row for each share and `streams * width` columns.
    pub fn new(backend: &Backend, projection: &Matrix, mixing: StreamMixing) -> Result<Self> {
        mixing.check(projection)?;
        let width = projection.cols();
        let projection = match backend.implementation(Op::Streams) {
            Implementation::Cpu => ProjectionImpl::Cpu(projection.values()?),
            Implementation::Gpu(gpu) => ProjectionImpl::Gpu(DeviceHyperConnection::new(
                gpu,
                backend.convert(projection, Format::F32)?,
                &mixing,
            )?),
            Implementation::Portable => ProjectionImpl::Portable(projection.clone()),
        };
        Ok(Self { backend: backend.clone(), projection, width, mixing })
    }

    /// Gives the sublayer's input, `[tokens, width]` before its norm, and the residual that takes its output.
    pub fn open(&self, streams: &Tensor) -> Result<(Tensor, PendingResidual)> {
        let (_, count, width) = streams.shape().dims3()?;
        if count != self.mixing.streams || count * width != self.width {
            bail!(
                "a hyper-connection of {} streams, {} wide in all, was given {:?}",
                self.mixing.streams,
                self.width,
                streams.shape()
            );
        }
        let shares = self.shares(&streams.join_heads()?)?;
        let input = mix(&self.backend, streams, None, &shares.narrow(1, 0, count)?)?.join_heads()?;
        let shares = shares.narrow(1, count, self.mixing.shares() - count)?;
        Ok((input, PendingResidual { backend: self.backend.clone(), streams: streams.clone(), shares }))
    }

    /// Maps `[tokens, streams * width]` to `[tokens, shares]`.
    fn shares(&self, x: &Tensor) -> Result<Tensor> {
        Ok(match &self.projection {
            ProjectionImpl::Cpu(rows) => {
                let shares =
                    with_view(&x.on_host()?, |x| self.backend.cpu.stream_shares(&self.mixing, rows, x))?;
                on_host(shares, (x.dim(0)?, self.mixing.shares()))?.into()
            }
            ProjectionImpl::Gpu(shares) => shares.forward(&x.on_gpu(shares.gpu())?)?.into(),
            ProjectionImpl::Portable(matrix) => portable_shares(&self.mixing, matrix, &x.on_host()?)?.into(),
        })
    }
}

impl PendingResidual {
    /// The streams after the sublayer, whose output `update` is `[tokens, width]`.
    pub fn close(&self, update: &Tensor) -> Result<Tensor> {
        let (tokens, _, width) = self.streams.shape().dims3()?;
        if update.dims() != [tokens, width] {
            bail!("{:?} cannot be added to streams of {:?}", update.shape(), self.streams.shape());
        }
        mix(&self.backend, &self.streams, Some(update), &self.shares)
    }
}

/// Weighted sums of a token's rows, which are its `update`, if any, and then its streams.
///
/// A row of `shares` is `[rows, sums]`, and a lone one serves every token. Gives `[tokens, sums, width]`.
fn mix(backend: &Backend, streams: &Tensor, update: Option<&Tensor>, shares: &Tensor) -> Result<Tensor> {
    let (tokens, count, width) = streams.shape().dims3()?;
    let sums = shares.dim(1)? / (count + usize::from(update.is_some()));
    match backend.implementation(Op::Streams) {
        Implementation::Cpu => {
            let update = update.map(Tensor::on_host).transpose()?;
            let mixed =
                with_views(&streams.on_host()?, &shares.on_host()?, |streams, shares| match &update {
                    Some(update) => with_view(update, |update| {
                        backend.cpu.mix_streams(streams, Some(update), shares, tokens)
                    }),
                    None => Ok(backend.cpu.mix_streams(streams, None, shares, tokens)),
                })??;
            Ok(on_host(mixed, (tokens, sums, width))?.into())
        }
        Implementation::Gpu(gpu) => {
            let update = update.map(|update| update.on_gpu(gpu)).transpose()?;
            Ok(gpu::mix_streams(&streams.on_gpu(gpu)?, update.as_ref(), &shares.on_gpu(gpu)?)?.into())
        }
        Implementation::Portable => {
            let mut rows = streams.on_host()?;
            if let Some(update) = update {
                rows = candle_core::Tensor::cat(&[update.on_host()?.unsqueeze(1)?, rows], 1)?;
            }
            let shares = shares.on_host()?.reshape((shares.dim(0)?, (), sums, 1))?;
            Ok(shares.broadcast_mul(&rows.unsqueeze(2)?)?.sum(1)?.into())
        }
    }
}

fn portable_shares(
    mixing: &StreamMixing,
    projection: &Matrix,
    streams: &candle_core::Tensor,
) -> Result<candle_core::Tensor> {
    let count = mixing.streams;
    let eps = f64::from(mixing.eps);
    let rms = (streams.sqr()?.mean_keepdim(1)? + f64::from(mixing.norm_eps))?.sqrt()?;
    let products = product(&streams.broadcast_div(&rms)?, projection)?;
    let logits = |kind: usize, len: usize| {
        let base = candle_core::Tensor::new(&mixing.base[kind * count..][..len], &Device::Cpu)?;
        (products.narrow(1, kind * count, len)? * f64::from(mixing.scale[kind]))?.broadcast_add(&base)
    };
    let reading = (sigmoid(&logits(0, count)?)? + eps)?;
    let writing = (sigmoid(&logits(1, count)?)? * 2.0)?;
    let mut matrix = (softmax_last_dim(&logits(2, count * count)?.reshape(((), count, count))?)? + eps)?;
    for round in 0..mixing.sinkhorn_rounds {
        if round > 0 {
            matrix = matrix.broadcast_div(&(matrix.sum_keepdim(D::Minus1)? + eps)?)?;
        }
        matrix = matrix.broadcast_div(&(matrix.sum_keepdim(D::Minus2)? + eps)?)?;
    }
    candle_core::Tensor::cat(&[reading, writing, matrix.flatten_from(1)?], 1)
}
