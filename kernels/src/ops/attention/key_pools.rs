//! An indexer that chooses pools of neighbouring tokens, each by one key that is pooled from theirs.
//!
//! Invariant: the key row of a pool's last token holds the pool's key, and that of any other token its own. So a
//! pool is computed once, a row depends on no later token, and the indexer has no state but the KV cache.

use candle_core::{Device, Result, bail};

use super::indexer::{Selection, select_pools};
use crate::backend::{Backend, Implementation, Op};
use crate::cpu::{self, on_host};
use crate::gpu::DeviceKeyPools;
use crate::spec::{PAGE_TOKENS, RowShape};
use crate::storage::{KvRows, KvStore, StepMetadata, Tensor};

pub struct KeyPools {
    /// `[size, width]`
    position_bias: Vec<f32>,
    size: usize,
    width: usize,
    on_device: Option<DeviceKeyPools>,
}

impl KeyPools {
    /// `position_bias` is `[size, width]`: what is added to the gate of each of a pool's `size` tokens.
    pub fn new(backend: &Backend, position_bias: Vec<f32>, size: usize) -> Result<Self> {
        if !(1..=PAGE_TOKENS).contains(&size) {
            bail!("an indexer's pool has 1 to {PAGE_TOKENS} tokens, not {size}");
        }
        if position_bias.is_empty() || !position_bias.len().is_multiple_of(size) {
            bail!("pools of {size} tokens cannot have a position bias of {} values", position_bias.len());
        }
        let on_device = match backend.implementation(Op::Indexer) {
            Implementation::Gpu(gpu) => Some(DeviceKeyPools::new(gpu, &position_bias, size)?),
            Implementation::Cpu | Implementation::Portable => None,
        };
        Ok(Self { width: position_bias.len() / size, position_bias, size, on_device })
    }

    /// Stores the step's `keys` and `gates`, each `[tokens, 1, width]`, and pools those that are now complete:
    /// for each channel, the sum of the keys under a softmax of their gates.
    pub fn store(
        &self,
        keys: &Tensor,
        gates: &Tensor,
        [key_rows, gate_rows]: [&mut KvRows; 2],
        step: &StepMetadata,
    ) -> Result<()> {
        let shape = RowShape { heads: 1, width: self.width };
        if key_rows.shape != shape || gate_rows.shape != shape {
            bail!("pools of {shape:?} were given rows of {:?} and {:?}", key_rows.shape, gate_rows.shape);
        }
        // Pools are made from the rows as they are stored, so that it does not matter which step brought them.
        key_rows.write(keys, step)?;
        gate_rows.write(gates, step)?;
        let pooled = match (&self.on_device, &key_rows.store, &gate_rows.store) {
            (Some(pools), KvStore::Device(key_rows), KvStore::Device(gate_rows)) => {
                pools.forward(&keys.on_gpu(key_rows.gpu())?, key_rows, gate_rows, step.on_device()?)?.into()
            }
            _ => self.pool_on_host(keys, key_rows, gate_rows, step)?,
        };
        key_rows.write(&pooled, step)
    }

    /// Keeps, for each token, the `top_k / size` complete pools with the highest `Σ weight · relu(query · key)`,
    /// and the tokens after the last complete pool.
    ///
    /// `queries` is `[tokens, heads, width]` and `weights` is `[tokens, heads]`. Gives `None` while every token
    /// sees all earlier ones.
    pub fn select(
        &self,
        queries: &Tensor,
        weights: &Tensor,
        key_rows: &KvRows,
        step: &StepMetadata,
        top_k: usize,
    ) -> Result<Option<Selection>> {
        if top_k < self.size {
            bail!("an indexer that keeps {top_k} tokens has no room for a pool of {}", self.size);
        }
        select_pools(queries, weights, key_rows, step, top_k / self.size, self.size)
    }

    /// `keys`, with the key of its pool for each token that completes one.
    fn pool_on_host(
        &self,
        keys: &Tensor,
        key_rows: &KvRows,
        gate_rows: &KvRows,
        step: &StepMetadata,
    ) -> Result<Tensor> {
        let mut last_tokens = Vec::new();
        let mut pools: Vec<Vec<usize>> = Vec::new();
        for span in step.step.spans() {
            for token in span.rows.clone() {
                let end = span.position(token) + 1;
                if end.is_multiple_of(self.size) {
                    last_tokens.push(token);
                    pools.push((end - self.size..end).map(|position| span.slot(position)).collect());
                }
            }
        }
        // The cache's layout tells which implementation the backend chose.
        let pooled = match (&key_rows.store, &gate_rows.store) {
            (KvStore::Host(keys), KvStore::Host(gates)) => {
                cpu::pooled_keys(keys, gates, &self.position_bias, &pools)
            }
            _ => pools
                .iter()
                .map(|slots| self.portable(key_rows, gate_rows, slots))
                .collect::<Result<Vec<_>>>()?
                .concat(),
        };
        let mut values = keys.to_vec()?;
        for (token, pooled) in last_tokens.into_iter().zip(pooled.chunks(self.width)) {
            values[token * self.width..][..self.width].copy_from_slice(pooled);
        }
        Ok(on_host(values, keys.shape())?.into())
    }

    fn portable(&self, keys: &KvRows, gates: &KvRows, slots: &[usize]) -> Result<Vec<f32>> {
        let slots = candle_core::Tensor::from_iter(slots.iter().map(|&slot| slot as u32), &Device::Cpu)?;
        let bias = on_host(self.position_bias.clone(), (self.size, 1, self.width))?;
        let shares = candle_nn::ops::softmax(&(gates.read(&slots)? + bias)?, 0)?;
        (shares * keys.read(&slots)?)?.sum(0)?.flatten_all()?.to_vec1()
    }
}
