//! A row of logits, of which a GPU sends the host only the best unless more are asked for.

use candle_core::Result;

use crate::gpu::top_logits;
use crate::spec::{TOP_LOGITS, TopLogits};
use crate::storage::{StepMetadata, Tensor};

pub struct Logits {
    /// The whole row, which is empty while the row is on the device.
    values: Vec<f32>,
    on_device: Option<(TopLogits, Tensor)>,
}

impl From<Vec<f32>> for Logits {
    fn from(values: Vec<f32>) -> Self {
        Self { values, on_device: None }
    }
}

impl Logits {
    /// Splits `[outputs, vocabulary]` into rows. Only their top logits are read back if they are on the step's
    /// GPU and the step has their temperatures.
    pub fn rows(all: &Tensor, step: &StepMetadata) -> Result<Vec<Self>> {
        let rows = 0..all.dim(0)?;
        match (all.as_device(), &step.device) {
            (Some(on_gpu), Some(step)) if step.has_temperatures() && on_gpu.gpu() == step.gpu() => {
                let keep = |(row, reduced)| Ok(Self::with_top(reduced, all.narrow(0, row, 1)?));
                rows.zip(top_logits(on_gpu, TOP_LOGITS, step)?).map(keep).collect()
            }
            _ => {
                let all = Tensor::from(all.on_host()?);
                rows.map(|row| Ok(all.narrow(0, row, 1)?.to_vec()?.into())).collect()
            }
        }
    }

    /// Logits whose `row` is read only if [`Self::whole`] is called.
    pub fn with_top(reduced: TopLogits, row: Tensor) -> Self {
        Self { values: Vec::new(), on_device: Some((reduced, row)) }
    }

    /// The top logits, or `None` once the whole row is on the host.
    pub fn top(&self) -> Option<&TopLogits> {
        self.on_device.as_ref().map(|(reduced, _)| reduced)
    }

    pub fn whole(&mut self) -> Result<&mut [f32]> {
        if let Some((_, row)) = &self.on_device {
            self.values = row.to_vec()?;
            self.on_device = None;
        }
        Ok(&mut self.values)
    }

    pub fn is_finite(&self) -> bool {
        match self.top() {
            Some(TopLogits { best, rest }) => {
                rest.is_finite() && best.iter().all(|(_, logit)| logit.is_finite())
            }
            // The fold has no early exit, so that it is vectorised.
            None => self.values.iter().fold(true, |finite, logit| finite & logit.is_finite()),
        }
    }
}
