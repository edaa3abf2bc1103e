//! The residual stream.
//!
//! A norm follows every addition to it, so an addition waits for that norm and the two are one op.

use candle_core::Result;
use ruminate_kernels::Tensor;
use ruminate_kernels::ops::{HyperConnection, Norm, Streams};

/// `[tokens, width]`, or `[tokens, streams, width]` between `spread` and `merge`.
pub struct Residual {
    sum: Tensor,
    /// The last layer's output, which is not yet added to `sum`.
    pending: Option<Tensor>,
}

impl Residual {
    pub fn new(embeddings: Tensor) -> Self {
        Self { sum: embeddings, pending: None }
    }

    /// `x += layer(norm(x))`
    pub fn add(&mut self, norm: &Norm, layer: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<()> {
        self.pending = Some(layer(&self.normed(norm)?)?);
        Ok(())
    }

    /// With hyper-connections: the layer reads a mix of the streams, and each takes its own share of the result.
    pub fn mix(
        &mut self,
        connection: &HyperConnection,
        norm: &Norm,
        layer: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<()> {
        let (x, streams) = connection.open(&self.sum)?;
        self.sum = streams.close(&layer(&norm.forward(&x)?)?)?;
        Ok(())
    }

    /// Copies the one stream into several.
    pub fn spread(&mut self, streams: &Streams) -> Result<()> {
        self.sum = streams.spread(&self.sum)?;
        Ok(())
    }

    /// Replaces the streams with their mean.
    pub fn merge(&mut self, streams: &Streams) -> Result<()> {
        self.sum = streams.mean(&self.sum)?;
        Ok(())
    }

    pub fn normed(&mut self, norm: &Norm) -> Result<Tensor> {
        let Some(update) = self.pending.take() else { return norm.forward(&self.sum) };
        let (sum, normed) = norm.add_norm(&self.sum, &update)?;
        self.sum = sum;
        Ok(normed)
    }

    /// The stream of just these tokens.
    pub fn select(&self, tokens: &[u32]) -> Result<Self> {
        let select = |x: &Tensor| x.select_rows(tokens);
        Ok(Self { sum: select(&self.sum)?, pending: self.pending.as_ref().map(select).transpose()? })
    }
}
