//! Inputs for the ops that multiply by weights.

use candle_core::Result;
use fastrand::Rng;

use crate::backend::Backend;
use crate::check::random::{noise, random_matrix, random_stack, random_tensor};
use crate::format::Format;
use crate::ops::{Experts, GatedMlp, Gating, Linear, Mixture, Norm, Router, RouterConfig};
use crate::storage::Tensor;

/// A limit below the size of a typical product.
const LIMIT: f32 = 0.3;

pub fn linear(
    backend: &Backend,
    format: Format,
    tokens: usize,
    heads: usize,
    rng: &mut Rng,
) -> Result<Vec<f32>> {
    let rows = if rng.bool() { 8 * rng.usize(2..12) } else { rng.usize(16..100) };
    let cols = if format.is_quantized() { format.block_len() * rng.usize(1..6) } else { rng.usize(8..300) };
    let x = random_tensor(backend, &[tokens, heads, cols + 3], rng)?.narrow(2, 1, cols)?;
    Linear::per_head(backend, random_stack(format, heads, rows, cols, rng)?)?.forward(&x)?.to_vec()
}

/// A normed product with a bias, and more columns than a GPU's mat-vec holds of eight tokens at once.
pub fn normed(backend: &Backend, tokens: usize, rng: &mut Rng) -> Result<Vec<f32>> {
    const ROWS: usize = 21;
    let cols = 32 * rng.usize(81..100);
    let norm = Norm::rms(backend, noise(cols, rng), 1e-3)?;
    let weight = random_matrix(Format::Q8_0, ROWS, cols, rng)?;
    let linear = Linear::with_bias(backend, vec![weight], Some(&noise(ROWS, rng)))?;
    linear.forward(&norm.forward(&random_tensor(backend, &[tokens, cols], rng)?)?)?.to_vec()
}

/// Two products of one norm, which a GPU's mat-vecs take themselves, and the sum that the norm leaves.
pub fn after_add_norm(backend: &Backend, tokens: usize, rng: &mut Rng) -> Result<Vec<f32>> {
    let cols = 32 * rng.usize(1..24);
    let norm = Norm::rms(backend, noise(cols, rng), 1e-3)?;
    let quantized = Linear::new(backend, random_matrix(Format::Q8_0, 70, cols, rng)?)?;
    let float = Linear::new(backend, random_matrix(Format::F32, 50, cols, rng)?)?;
    let x = random_tensor(backend, &[tokens, cols], rng)?;
    let (sum, normed) = norm.add_norm(&x, &random_tensor(backend, &[tokens, cols], rng)?)?;
    let products = quantized.forward(&normed)?.join_columns(&float.forward(&normed)?)?;
    products.join_columns(&sum.narrow(1, 0, 32)?)?.to_vec()
}

/// Tokens whose inputs are far above and below what half can hold. Each result is scaled back.
pub fn wide_range(backend: &Backend, rng: &mut Rng) -> Result<Vec<f32>> {
    const SIZES: [f32; 3] = [1e-12, 1.0, 1e12];
    const TOKENS: usize = 12;
    const WIDTH: usize = 64;
    let size_at = |index: usize| SIZES[index / WIDTH % SIZES.len()];
    let values = noise(TOKENS * WIDTH, rng).iter().enumerate().map(|(index, x)| x * size_at(index)).collect();
    let linear = Linear::new(backend, random_matrix(Format::Q8_0, WIDTH, WIDTH, rng)?)?;
    let products = linear.forward(&Tensor::from_rows(backend, values, WIDTH)?)?.to_vec()?;
    Ok(products.iter().enumerate().map(|(index, product)| product / size_at(index)).collect())
}

fn random_router(
    backend: &Backend,
    gating: Gating,
    experts: usize,
    width: usize,
    rng: &mut Rng,
) -> Result<Router> {
    let config = RouterConfig { gating, top_k: rng.usize(1..4), normalize: rng.bool(), scale: 1.8 };
    let bias = noise(experts, rng).iter().map(|bias| bias / 10.0).collect();
    Router::new(backend, &random_matrix(Format::F32, experts, width, rng)?, Some(bias), config)
}

/// An MLP with a different format for each of its matrices.
fn random_mlp(backend: &Backend, width: usize, rng: &mut Rng) -> Result<GatedMlp> {
    let hidden = rng.usize(20..100);
    let gate = random_matrix(Format::Q8_0, hidden, width, rng)?;
    let up = random_matrix(Format::F16, hidden, width, rng)?;
    let down = random_matrix(Format::F32, width, hidden, rng)?;
    GatedMlp::new(backend, [gate, up, down])
}

pub fn random_mixture(
    backend: &Backend,
    format: Format,
    width: usize,
    has_shared: bool,
    rng: &mut Rng,
) -> Result<Mixture> {
    const EXPERTS: usize = 4;
    let hidden = if format.is_quantized() { format.block_len().max(96) } else { 96 };
    let mut stack = |rows, cols| random_stack(format, EXPERTS, rows, cols, rng);
    let stacks = [stack(hidden, width)?, stack(hidden, width)?, stack(width, hidden)?];
    let router = random_router(backend, Gating::Sigmoid, EXPERTS, width, rng)?;
    let shared = has_shared.then(|| random_mlp(backend, width, rng)).transpose()?;
    Ok(Mixture::new(router, Experts::new(backend, stacks)?, shared))
}

pub fn mixture(
    backend: &Backend,
    format: Format,
    tokens: usize,
    has_shared: bool,
    rng: &mut Rng,
) -> Result<Vec<f32>> {
    let unit = if format.is_quantized() { format.block_len() } else { 32 };
    let width = unit * rng.usize(1..3);
    let x = random_tensor(backend, &[tokens, width], rng)?;
    random_mixture(backend, format, width, has_shared, rng)?.forward(&x)?.to_vec()
}

/// A mixture with a limit that many products exceed, and a gate on the shared expert.
pub fn limited(backend: &Backend, tokens: usize, rng: &mut Rng) -> Result<Vec<f32>> {
    const EXPERTS: usize = 4;
    const WIDTH: usize = 32;
    let mut stack = || random_stack(Format::F16, EXPERTS, WIDTH, WIDTH, rng);
    let experts = Experts::new(backend, [stack()?, stack()?, stack()?])?.with_limit(Some(LIMIT));
    let gate = random_matrix(Format::BF16, 1, WIDTH, rng)?;
    let shared =
        random_mlp(backend, WIDTH, rng)?.with_limit(Some(2.0 * LIMIT)).with_output_gate(backend, &gate)?;
    let router = random_router(backend, Gating::Softmax, EXPERTS, WIDTH, rng)?;
    Mixture::new(router, experts, Some(shared))
        .forward(&random_tensor(backend, &[tokens, WIDTH], rng)?)?
        .to_vec()
}

/// A step that is long enough to bring the experts to a GPU, and one that is not.
pub fn offloaded(backend: &Backend, rng: &mut Rng) -> Result<Vec<f32>> {
    const EXPERTS: usize = 3;
    const WIDTH: usize = 64;
    let mut stack = |format, rows, cols| random_stack(format, EXPERTS, rows, cols, rng);
    let stacks =
        [stack(Format::Q5_0, 32, WIDTH)?, stack(Format::MXFP4, 32, WIDTH)?, stack(Format::F16, WIDTH, 32)?];
    let router = random_router(backend, Gating::Sigmoid, EXPERTS, WIDTH, rng)?;
    let experts = Experts::offloaded(backend, stacks)?.with_limit(Some(LIMIT));
    let mixture = Mixture::new(router, experts, Some(random_mlp(backend, WIDTH, rng)?));
    let mut run = |tokens| mixture.forward(&random_tensor(backend, &[tokens, WIDTH], rng)?)?.to_vec();
    Ok([run(100)?, run(5)?].concat())
}

pub fn dense(backend: &Backend, tokens: usize, rng: &mut Rng) -> Result<Vec<f32>> {
    let width = 32 * rng.usize(1..4);
    random_mlp(backend, width, rng)?.forward(&random_tensor(backend, &[tokens, width], rng)?)?.to_vec()
}

/// Each token's weight for every expert, as the order of the chosen ones is free.
pub fn router(backend: &Backend, gating: Gating, rng: &mut Rng) -> Result<Vec<f32>> {
    let tokens = rng.usize(1..40);
    let count = rng.usize(4..300);
    let router = random_router(backend, gating, count, 48, rng)?;
    let (experts, weights) = router.forward(&random_tensor(backend, &[tokens, 48], rng)?)?.into_host()?;
    let top_k = experts.len() / tokens;
    let mut all = vec![0.0; tokens * count];
    for (pair, (&expert, weight)) in experts.iter().zip(weights).enumerate() {
        all[pair / top_k * count + expert as usize] += weight;
    }
    Ok(all)
}
