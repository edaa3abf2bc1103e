//! Inputs for hyper-connections.

use candle_core::Result;
use fastrand::Rng;

use crate::backend::Backend;
use crate::check::random::{noise, random_matrix, random_tensor};
use crate::format::Format;
use crate::ops::{HyperConnection, StreamMixing, Streams};

/// Two sublayers, so that the second finds streams that differ. Few Sinkhorn rounds, so that each one shows.
pub fn residual(backend: &Backend, count: usize, tokens: usize, rng: &mut Rng) -> Result<Vec<f32>> {
    let width = rng.usize(20..90);
    let shares = count * (count + 2);
    let ends = Streams::new(backend, count)?;
    let mut streams = ends.spread(&random_tensor(backend, &[tokens, width], rng)?)?;
    let mut all = Vec::new();
    for sinkhorn_rounds in [1, 3] {
        let mixing = StreamMixing {
            streams: count,
            base: noise(shares, rng),
            scale: vec![0.7, 1.3, 2.1],
            sinkhorn_rounds,
            eps: 1e-2,
            norm_eps: 1e-2,
        };
        let projection = random_matrix(Format::BF16, shares, count * width, rng)?;
        let (input, open) = HyperConnection::new(backend, &projection, mixing)?.open(&streams)?;
        streams = open.close(&random_tensor(backend, &[tokens, width], rng)?)?;
        all.extend(input.to_vec()?);
    }
    Ok([all, streams.to_vec()?, ends.mean(&streams)?.to_vec()?].concat())
}
