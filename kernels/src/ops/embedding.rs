//! Token embeddings.

use candle_core::{Device, Result, Tensor, bail};

use crate::backend::Backend;
use crate::matrix::Matrix;

/// A table that stays in its file: a step reads a few rows of it, so it is not worth device memory.
pub struct Embedding {
    table: Matrix,
    device: Device,
}

impl Embedding {
    pub fn new(backend: &Backend, table: Matrix) -> Self {
        Self { table, device: backend.device.clone() }
    }

    /// `[tokens, width]`
    pub fn forward(&self, tokens: &[u32]) -> Result<Tensor> {
        let mut values = Vec::with_capacity(tokens.len() * self.table.cols());
        for token in tokens.iter().map(|&token| token as usize) {
            if token >= self.table.rows() {
                bail!("token {token} is outside the vocabulary of {}", self.table.rows());
            }
            values.extend(self.table.slice(token..token + 1).values()?);
        }
        Tensor::from_vec(values, (tokens.len(), self.table.cols()), &self.device)
    }
}
