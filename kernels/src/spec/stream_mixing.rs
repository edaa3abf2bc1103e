//! How a hyper-connection turns a product with the residual streams into the shares in which they mix.

use candle_core::{Result, bail};

use crate::weights::Matrix;

/// The most streams that the tuned implementations have room for.
pub(crate) const MAX_STREAMS: usize = 4;
const MAX_ROUNDS: usize = 1000;

/// With `n` streams, a token has `n (n + 2)` *shares*: `n` with which a layer reads the streams, `n` with which
/// they take its update, and a matrix of `[from, to]` that mixes them.
#[derive(Clone, Debug)]
pub struct StreamMixing {
    pub streams: usize,
    /// The bias of each share's logit.
    pub base: Vec<f32>,
    /// The scale of the logits, for each of the three kinds of share.
    pub scale: Vec<f32>,
    pub sinkhorn_rounds: usize,
    /// The checkpoint's `hc_eps`.
    pub eps: f32,
    /// The epsilon of the RMS norm over all streams.
    pub norm_eps: f32,
}

impl StreamMixing {
    pub(crate) fn shares(&self) -> usize {
        self.streams * (self.streams + 2)
    }

    pub(crate) fn check(&self, projection: &Matrix) -> Result<()> {
        check_streams(self.streams)?;
        if projection.rows() != self.shares() {
            bail!("a hyper-connection has {} rows for {} shares", projection.rows(), self.shares());
        }
        if !(1..=MAX_ROUNDS).contains(&self.sinkhorn_rounds) {
            bail!("a hyper-connection takes 1 to {MAX_ROUNDS} Sinkhorn rounds, not {}", self.sinkhorn_rounds);
        }
        if self.base.len() != self.shares() || self.scale.len() != 3 {
            bail!(
                "a hyper-connection needs a base of {} values and a scale of 3, and has {} and {}",
                self.shares(),
                self.base.len(),
                self.scale.len()
            );
        }
        Ok(())
    }
}

pub(crate) fn check_streams(streams: usize) -> Result<()> {
    if !(1..=MAX_STREAMS).contains(&streams) {
        bail!("a model may have 1 to {MAX_STREAMS} residual streams, and this one has {streams}");
    }
    Ok(())
}
