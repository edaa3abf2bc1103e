//! A model's products at their real sizes, where a GPU gives a block several passes, or splits a tile's columns.
//!
//! Each runs three times on new inputs: launched directly, made into a graph, and replayed. The CPU kernels give the
//! expected values, as the portable ones would take seconds.

use candle_core::Result;
use fastrand::Rng;

use crate::backend::{Backend, Op};
use crate::check::case::Case;
use crate::check::random::{random_matrix, random_tensor};
use crate::format::Format;
use crate::ops::{Experts, Gating, Linear, Mixture, Router, RouterConfig};
use crate::storage::Tensor;
use crate::weights::Matrix;

/// One token for the mat-vec, and enough for a tile.
const TOKENS: [usize; 2] = [1, 16];
const RUNS: usize = 3;
/// More rows than this take no other path through a kernel.
const MAX_ROWS: usize = 40_000;
/// Quantising is slow, so a matrix repeats this many rows. The count is prime, so that no two tiles are alike.
const DISTINCT_ROWS: usize = 61;

#[derive(Clone, Copy, PartialEq)]
pub struct MatrixShape {
    pub format: Format,
    pub rows: usize,
    pub cols: usize,
}

#[derive(Clone, Copy)]
pub struct ExpertsShape {
    /// One expert's gate, whose format stands for that of all its matrices.
    pub gate: MatrixShape,
    pub top_k: usize,
}

pub fn matrix_case(shape: MatrixShape) -> Case {
    let MatrixShape { format, rows, cols } = shape;
    let run = move |backend: &Backend, rng: &mut Rng| {
        let linear = Linear::new(backend, repeating_matrix(format, rows.min(MAX_ROWS), cols, rng)?)?;
        run_repeatedly(backend, cols, rng, |x| linear.forward(x))
    };
    Case::new(Op::Linear, &format!("{format}, {rows} x {cols}"), run).against_cpu()
}

pub fn experts_case(shape: ExpertsShape) -> Case {
    let ExpertsShape { gate: MatrixShape { format, rows: hidden, cols: width }, top_k } = shape;
    let run = move |backend: &Backend, rng: &mut Rng| {
        let count = top_k + 2;
        let down_format = if format.fits(hidden) { format } else { Format::F16 };
        let mut stack = |format, rows, cols| -> Result<Vec<Matrix>> {
            Ok(repeating_matrix(format, count * rows, cols, rng)?.chunks(rows).collect())
        };
        let stacks = [
            stack(format, hidden, width)?,
            stack(format, hidden, width)?,
            stack(down_format, width, hidden)?,
        ];
        let config = RouterConfig { gating: Gating::Sigmoid, top_k, normalize: true, scale: 1.0 };
        let router = Router::new(backend, &random_matrix(Format::F32, count, width, rng)?, None, config)?;
        let mixture = Mixture::new(router, Experts::new(backend, stacks)?, None);
        run_repeatedly(backend, width, rng, |x| mixture.forward(x))
    };
    Case::new(Op::Experts, &format!("{format}, {top_k} of {hidden} x {width}"), run).against_cpu()
}

fn repeating_matrix(format: Format, rows: usize, cols: usize, rng: &mut Rng) -> Result<Matrix> {
    let mut bytes =
        random_matrix(format, DISTINCT_ROWS, cols, rng)?.bytes().repeat(rows.div_ceil(DISTINCT_ROWS));
    bytes.truncate(rows * format.row_bytes(cols));
    Matrix::new(format, rows, cols, bytes.into())
}

/// Gives each run's results at equal weight, so that a wrong token alone cannot hide among sixteen right ones.
fn run_repeatedly(
    backend: &Backend,
    width: usize,
    rng: &mut Rng,
    op: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<Vec<f32>> {
    let mut all = Vec::new();
    for tokens in TOKENS {
        for _ in 0..RUNS {
            let values = op(&random_tensor(backend, &[tokens, width], rng)?)?.to_vec()?;
            all.extend(values.iter().map(|value| value / (tokens as f32).sqrt()));
        }
    }
    Ok(all)
}
