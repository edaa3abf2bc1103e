//! Token embeddings.

use candle_core::{Result, bail};

use crate::backend::Backend;
use crate::spec::Step;
use crate::storage::Tensor;
use crate::weights::Matrix;

/// A table that stays in its file: a step reads a few rows of it, so it is not worth device memory.
pub struct Embedding {
    table: Matrix,
    backend: Backend,
}

impl Embedding {
    pub fn new(backend: &Backend, table: Matrix) -> Self {
        Self { table, backend: backend.clone() }
    }

    /// `[tokens, width]`
    pub fn forward(&self, tokens: &[u32]) -> Result<Tensor> {
        Tensor::from_rows(&self.backend, self.rows(tokens)?, self.table.cols())
    }

    /// As [`Self::forward`] on the step's tokens, with its features in their places.
    pub fn forward_step(&self, step: &Step) -> Result<Tensor> {
        let width = self.table.cols();
        let mut values = self.rows(step.tokens())?;
        for (first, features) in step.features() {
            if features.cols() != width {
                bail!("features of {} values cannot replace embeddings of {width}", features.cols());
            }
            values[first * width..][..features.rows() * width].copy_from_slice(&features.values()?);
        }
        Tensor::from_rows(&self.backend, values, width)
    }

    fn rows(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(tokens.len() * self.table.cols());
        for token in tokens.iter().map(|&token| token as usize) {
            if token >= self.table.rows() {
                bail!("token {token} is outside the vocabulary of {}", self.table.rows());
            }
            values.extend(self.table.slice(token..token + 1).values()?);
        }
        Ok(values)
    }
}
