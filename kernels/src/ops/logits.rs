//! A step's logits, of which a GPU sends the host only the best unless more are asked for.

use candle_core::Result;

use crate::gpu::best_logits;
use crate::prepared::PreparedStep;
use crate::reduced::{BEST_LOGITS, Reduced};
use crate::tensor::Tensor;

/// `[outputs, vocabulary]`
pub struct Logits {
    all: Tensor,
    reduced: Vec<Reduced>,
}

impl Logits {
    /// Waits for the device. The rows are reduced if the step has their temperatures and they are on its GPU.
    pub fn new(all: Tensor, step: &PreparedStep) -> Result<Self> {
        match (all.as_device(), &step.device) {
            (Some(rows), Some(step)) if step.has_temperatures() && rows.gpu() == step.gpu() => {
                Ok(Self { reduced: best_logits(rows, BEST_LOGITS, step)?, all })
            }
            _ => Ok(Self { all: all.on_host()?.into(), reduced: Vec::new() }),
        }
    }

    /// `None` where the whole row is on the host already.
    pub fn reduced(&self, row: usize) -> Option<&Reduced> {
        self.reduced.get(row)
    }

    pub fn whole(&self, row: usize) -> Result<Vec<f32>> {
        self.all.narrow(0, row, 1)?.to_vec()
    }
}
