//! Attention over the paged KV cache, and the indexers that make it sparse.

mod indexer;
mod key_pools;
mod portable;

use candle_core::Result;
pub(crate) use indexer::pool_scores;
pub use indexer::{Selection, select_tokens};
pub use key_pools::KeyPools;
use portable::PortableAttention;

use crate::cpu::{self, View, on_host, with_view, with_views};
use crate::gpu::{DeviceAttention, DeviceExpansion};
use crate::ops::linear::Linear;
use crate::storage::{KvRows, KvStore, StepMetadata, Tensor};

pub struct Attention<'a> {
    keys: &'a KvRows,
    values: &'a KvRows,
    value_width: usize,
    scale: f32,
    selection: Option<&'a Selection>,
}

impl<'a> Attention<'a> {
    /// Grouped-query attention: each KV head serves an equal number of query heads.
    pub fn grouped(keys: &'a KvRows, values: &'a KvRows, scale: f32) -> Self {
        Self { keys, values, value_width: values.shape.width, scale, selection: None }
    }

    /// Latent attention: all heads share one row per token. The key is the whole row, and the value its first
    /// `rank` entries.
    pub fn latent(rows: &'a KvRows, rank: usize, scale: f32, selection: Option<&'a Selection>) -> Self {
        Self { keys: rows, values: rows, value_width: rank, scale, selection }
    }

    /// A query is `front` and then `back`, each `[tokens, heads, _]`. Gives `[tokens, heads, value width]`.
    pub fn forward(&self, front: &Tensor, back: Option<&Tensor>, step: &StepMetadata) -> Result<Tensor> {
        let Self { keys, values, value_width, scale, .. } = *self;
        if let Some(attention) = self.on_device()? {
            let gpu = attention.keys.gpu();
            let back = back.map(|back| back.on_gpu(gpu)).transpose()?;
            return Ok(attention.forward(&front.on_gpu(gpu)?, back.as_ref(), step.on_device()?)?.into());
        }
        let selection = self.selection.map(Selection::on_host).transpose()?;
        let front = front.on_host()?;
        let back = back.map(Tensor::on_host).transpose()?;
        let (KvStore::Host(keys), KvStore::Host(values)) = (&keys.store, &values.store) else {
            let attention = PortableAttention { keys, values, value_width, scale, selection };
            return Ok(attention.forward(&front, back.as_ref(), step)?.into());
        };
        let (tokens, heads, _) = front.dims3()?;
        let run = |queries: &[View]| {
            cpu::AttentionProblem { queries, heads, keys, values, value_width, scale }
                .run(step.step, selection)
        };
        let mixed = match &back {
            Some(back) => with_views(&front, back, |front, back| run(&[front, back]))?,
            None => with_view(&front, |front| run(&[front]))?,
        };
        Ok(on_host(mixed, (tokens, heads, value_width))?.into())
    }

    /// Latent attention, from each head's own query to its own values. A query is `plain` and then `rotated`.
    /// `keys_up` is `W_UKᵀ` and `values_up` is `W_UV`, each with a matrix for each head.
    pub fn forward_projected(
        &self,
        [keys_up, values_up]: [&Linear; 2],
        plain: &Tensor,
        rotated: Option<&Tensor>,
        step: &StepMetadata,
    ) -> Result<Tensor> {
        if let (Some(latents), Some(keys_up), Some(values_up)) =
            (self.on_device()?, keys_up.on_device(), values_up.on_device())
        {
            let gpu = latents.keys.gpu();
            let plain = &plain.on_gpu(gpu)?;
            let rotated = rotated.map(|rotated| rotated.on_gpu(gpu)).transpose()?;
            let step = step.on_device()?;
            let expansion =
                DeviceExpansion { latents, keys_up, values_up, plain, rotated: rotated.as_ref(), step };
            if let Some(values) = expansion.forward()? {
                return Ok(values.into());
            }
        }
        // q · (W_UK c) = (W_UKᵀ q) · c, so the keys need not be expanded.
        values_up.forward(&self.forward(&keys_up.forward(plain)?, rotated, step)?)
    }

    /// The cache's layout tells which implementation the backend chose.
    fn on_device(&self) -> Result<Option<DeviceAttention<'a>>> {
        let (KvStore::Device(keys), KvStore::Device(values)) = (&self.keys.store, &self.values.store) else {
            return Ok(None);
        };
        let selection = self.selection.map(Selection::on_device).transpose()?;
        Ok(Some(DeviceAttention {
            keys,
            values,
            value_width: self.value_width,
            scale: self.scale,
            selection,
        }))
    }
}
