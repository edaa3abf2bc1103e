//! Inputs for the ops that treat each row alone.

use candle_core::Result;
use fastrand::Rng;

use crate::backend::Backend;
use crate::check::random::{noise, random_pairs, random_tensor};
use crate::ops::{Activation, Gate, Logits, Norm, Rope};
use crate::spec::{PAGE_TOKENS, Step, TOP_LOGITS, TopLogits};
use crate::storage::{StepMetadata, Tensor};

pub fn norm(backend: &Backend, rng: &mut Rng) -> Result<Vec<f32>> {
    let dims = [rng.usize(1..90), 2, rng.usize(2..300)];
    Norm::rms(backend, noise(dims[2], rng), 1e-3)?.forward(&random_tensor(backend, &dims, rng)?)?.to_vec()
}

pub fn add_norm(backend: &Backend, rng: &mut Rng) -> Result<Vec<f32>> {
    let dims = [rng.usize(1..40), rng.usize(513..1500)];
    let x = random_tensor(backend, &dims, rng)?;
    let update = random_tensor(backend, &dims, rng)?;
    let (sum, normed) = Norm::rms(backend, noise(dims[1], rng), 1e-3)?.add_norm(&x, &update)?;
    sum.join_columns(&normed)?.to_vec()
}

pub fn layer_norm(backend: &Backend, rng: &mut Rng) -> Result<Vec<f32>> {
    let dims = [rng.usize(1..20), rng.usize(8..200)];
    let norm = Norm::layer(backend, noise(dims[1], rng), noise(dims[1], rng), 1e-3)?;
    let x = norm.forward(&random_tensor(backend, &dims, rng)?)?;
    let (sum, normed) = norm.add_norm(&random_tensor(backend, &dims, rng)?, &x)?;
    sum.join_columns(&normed)?.to_vec()
}

/// Rotates at positions deep in a context, where an angle is many turns.
pub fn rope(backend: &Backend, interleaved: bool, rng: &mut Rng) -> Result<Vec<f32>> {
    let tokens = rng.usize(1..40);
    let pairs = rng.usize(1..33);
    let start = rng.usize(0..200_000);
    let mut step = Step::default();
    step.push(&vec![0; tokens], start, &vec![0; (start + tokens).div_ceil(PAGE_TOKENS)], 0);
    let coordinates =
        |token| [start + token, start + rng.usize(..100), start + rng.usize(..100)].map(|at| at as u32);
    step.set_coordinates(&Vec::from_iter((0..tokens).map(coordinates)));
    let x = random_tensor(backend, &[tokens, 3, 2 * pairs + 8 * rng.usize(0..2)], rng)?;
    let rope = Rope::new(backend, random_pairs(pairs, rng), 1.1, interleaved)?;
    rope.angles(&StepMetadata::new(backend, &step)?).rotate(&x)?.to_vec()
}

/// The gate is the second half of each head of a wider tensor, and reaches where the sigmoid saturates.
pub fn gate(backend: &Backend, activation: Activation, rng: &mut Rng) -> Result<Vec<f32>> {
    let tokens = rng.usize(1..20);
    let width = rng.usize(2..100);
    let x = random_tensor(backend, &[tokens, 3, width], rng)?;
    let gates = noise(tokens * 3 * 2 * width, rng).iter().map(|gate| 100.0 * gate.powi(5)).collect();
    let gates = Tensor::new(backend, gates, (tokens, 3, 2 * width))?.narrow(2, width, width)?;
    Gate::new(backend, activation).forward(&x, &gates)?.to_vec()
}

/// The logits are multiples of an eighth, so that the last places are tied.
pub fn top_logits(backend: &Backend, least_vocabulary: usize, rng: &mut Rng) -> Result<Vec<f32>> {
    const TEMPERATURES: [f32; 3] = [0.6, 1.0, 2.5];
    let vocabulary = least_vocabulary + rng.usize(..2700);
    let values =
        noise(TEMPERATURES.len() * vocabulary, rng).iter().map(|x| (32.0 * x).round() / 8.0).collect();
    let mut step = Step::default();
    step.push(&[0; TEMPERATURES.len()], 0, &[0], TEMPERATURES.len());
    let step = StepMetadata::with_temperatures(backend, &step, &TEMPERATURES)?;
    let rows = Logits::rows(&Tensor::from_rows(backend, values, vocabulary)?, &step)?;
    let mut all = Vec::new();
    for (mut row, temperature) in rows.into_iter().zip(TEMPERATURES) {
        let reduced = match row.top() {
            Some(reduced) => reduced.clone(),
            None => TopLogits::of(row.whole()?, TOP_LOGITS, temperature),
        };
        all.extend(reduced.best.iter().flat_map(|&(token, logit)| [(token % 10) as f32, logit]));
        all.push(reduced.rest);
    }
    Ok(all)
}

pub fn copies(backend: &Backend, rng: &mut Rng) -> Result<Vec<f32>> {
    let width = rng.usize(600..1500);
    let x = random_tensor(backend, &[5, 2, width + 3], rng)?.narrow(2, 1, width)?.join_heads()?;
    x.select_rows(&[4, 0, 3])?.join_columns(&x.narrow(0, 1, 3)?.narrow(1, 2, 9)?)?.to_vec()
}
