//! Paged storage for what a layer keeps per token: keys, values, a latent, or an indexer's key.

use std::ops::Range;

use candle_core::{DType, Device, Result, bail};

use super::step_metadata::StepMetadata;
use super::tensor::Tensor;
use crate::backend::{Backend, Implementation, Op};
use crate::cpu::{HostRows, with_view};
use crate::gpu::DeviceRows;
use crate::options::KvDtype;
use crate::spec::{PAGE_TOKENS, RowShape};

impl RowShape {
    pub fn page_bytes(self, backend: &Backend) -> usize {
        let row = match backend.implementation(Op::Attention) {
            Implementation::Cpu => HostRows::row_bytes(backend.kv_dtype, self.width),
            Implementation::Gpu(_) => DeviceRows::row_bytes(backend.kv_dtype, self.width),
            Implementation::Portable => self.width * portable_dtype(backend).size_in_bytes(),
        };
        PAGE_TOKENS * self.heads * row
    }
}

fn portable_dtype(backend: &Backend) -> DType {
    if backend.kv_dtype == KvDtype::F32 { DType::F32 } else { DType::F16 }
}

/// The rows, in the layout that attention's implementation reads.
pub(crate) enum KvStore {
    Host(HostRows),
    Device(DeviceRows),
    /// `[slots, heads * width]`
    Portable(candle_core::Tensor),
}

/// One layer's pages of one kind of row, such as its keys.
pub struct KvRows {
    pub(crate) shape: RowShape,
    pub(crate) store: KvStore,
    slot_bytes: usize,
}

impl KvRows {
    pub fn new(backend: &Backend, shape: RowShape, pages: usize) -> Result<Self> {
        let store = match backend.implementation(Op::Attention) {
            Implementation::Cpu => {
                KvStore::Host(HostRows::new(backend.cpu.clone(), backend.kv_dtype, shape, pages)?)
            }
            Implementation::Gpu(gpu) => {
                KvStore::Device(DeviceRows::new(gpu, backend.kv_dtype, shape, pages)?)
            }
            Implementation::Portable => {
                let dims = (pages * PAGE_TOKENS, shape.heads * shape.width);
                KvStore::Portable(candle_core::Tensor::zeros(dims, portable_dtype(backend), &Device::Cpu)?)
            }
        };
        Ok(Self { shape, store, slot_bytes: shape.page_bytes(backend) / PAGE_TOKENS })
    }

    /// Stores `[tokens, heads, width]` in the step's slots.
    pub fn write(&mut self, rows: &Tensor, step: &StepMetadata) -> Result<()> {
        self.check_shape(rows.shape().dims3()?, step)?;
        let heads = self.shape.heads;
        match &mut self.store {
            KvStore::Host(host) => with_view(&rows.on_host()?, |rows| {
                host.write(step.slots(), |token, head, out| {
                    out.copy_from_slice(rows.row(token * heads + head))
                });
            }),
            KvStore::Device(device) => {
                device.store(None, None, &rows.on_gpu(device.gpu())?, step.on_device()?)
            }
            KvStore::Portable(store) => {
                let rows = rows.on_host()?.flatten_from(1)?.to_dtype(store.dtype())?.contiguous()?;
                for run in &step.runs {
                    store.slice_set(&rows.narrow(0, run.rows.start, run.rows.len())?, 0, run.first_slot)?;
                }
                Ok(())
            }
        }
    }

    pub(crate) fn check_shape(&self, dims: (usize, usize, usize), step: &StepMetadata) -> Result<()> {
        let expected = (step.step.tokens().len(), self.shape.heads, self.shape.width);
        if dims != expected {
            bail!("rows of shape {dims:?} cannot be stored where {expected:?} were declared");
        }
        Ok(())
    }

    /// The rows in these slots, as f32 `[slots, heads, width]`, for the portable implementations.
    pub(crate) fn read(&self, slots: &candle_core::Tensor) -> Result<candle_core::Tensor> {
        let KvStore::Portable(store) = &self.store else {
            bail!("a portable implementation was given a tuned implementation's cache")
        };
        let dims = (slots.elem_count(), self.shape.heads, self.shape.width);
        store.index_select(slots, 0)?.to_dtype(DType::F32)?.reshape(dims)
    }

    /// Copies the first `tokens` tokens of one page to another, without leaving the device.
    pub fn copy_page(&mut self, from: u32, to: u32, tokens: usize) -> Result<()> {
        if from == to || tokens == 0 {
            return Ok(());
        }
        let from = slots(from, tokens);
        let to = slots(to, tokens).start;
        match &mut self.store {
            KvStore::Host(host) => host.copy(from, to),
            KvStore::Device(device) => device.copy(from, to)?,
            // The rows go through a copy, as candle does not write a tensor from its own storage.
            KvStore::Portable(store) => {
                store.slice_set(&store.narrow(0, from.start, tokens)?.force_contiguous()?, 0, to)?
            }
        }
        Ok(())
    }

    /// The stored form of a page's first `tokens` tokens, in each of `all` in turn.
    pub fn export(all: &[Self], page: u32, tokens: usize) -> Result<Vec<u8>> {
        let slots = slots(page, tokens);
        let mut out = Vec::new();
        for run in all.chunk_by(Self::shares_gpu).filter(|_| tokens > 0) {
            match &run[0].store {
                KvStore::Host(host) => host.export(slots.clone(), &mut out),
                KvStore::Device(_) => out.extend(DeviceRows::export(&Self::on_device(run), slots.clone())?),
                KvStore::Portable(store) => store.narrow(0, slots.start, tokens)?.write_bytes(&mut out)?,
            }
        }
        Ok(out)
    }

    /// The reverse of [`Self::export`].
    pub fn import(all: &mut [Self], page: u32, tokens: usize, mut bytes: &[u8]) -> Result<()> {
        let slots = slots(page, tokens);
        for run in all.chunk_by_mut(Self::shares_gpu).filter(|_| tokens > 0) {
            let len = tokens * run.iter().map(|rows| rows.slot_bytes).sum::<usize>();
            let Some(bytes) = bytes.split_off(..len) else { bail!("a KV page is cut short") };
            match &mut run[0].store {
                KvStore::Host(host) => host.import(slots.clone(), bytes),
                KvStore::Device(_) => DeviceRows::import(&Self::on_device(run), slots.clone(), bytes)?,
                KvStore::Portable(store) => {
                    let dims = [tokens, store.dim(1)?];
                    let rows =
                        candle_core::Tensor::from_raw_buffer(bytes, store.dtype(), &dims, &Device::Cpu)?;
                    store.slice_set(&rows, 0, slots.start)?;
                }
            }
        }
        Ok(())
    }

    /// Rows on one GPU are exported and imported in one transfer.
    fn shares_gpu(&self, other: &Self) -> bool {
        matches!((&self.store, &other.store), (KvStore::Device(one), KvStore::Device(other)) if one.gpu() == other.gpu())
    }

    fn on_device(run: &[Self]) -> Vec<&DeviceRows> {
        run.iter()
            .filter_map(|rows| if let KvStore::Device(rows) = &rows.store { Some(rows) } else { None })
            .collect()
    }
}

fn slots(page: u32, tokens: usize) -> Range<usize> {
    let first = page as usize * PAGE_TOKENS;
    first..first + tokens
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::BackendOptions;

    const SHAPES: [RowShape; 2] = [RowShape { heads: 2, width: 32 }, RowShape { heads: 1, width: 7 }];

    #[test]
    fn a_page_copy_changes_just_the_tokens_named() {
        let device = Backend::new(&BackendOptions::default()).unwrap();
        for backend in [device.host(), device.with_portable(&Op::ALL), device] {
            let mut all = SHAPES.map(|shape| KvRows::new(&backend, shape, 3).unwrap());
            let page_bytes = SHAPES.map(|shape| shape.page_bytes(&backend));
            let mut rng = fastrand::Rng::with_seed(0);
            let mut expected = Vec::new();
            for page in 0..3 {
                // Small bytes, so that no value is a NaN.
                let bytes: Vec<u8> = (0..page_bytes.iter().sum()).map(|_| rng.u8(8..100)).collect();
                KvRows::import(&mut all, page, PAGE_TOKENS, &bytes).unwrap();
                expected.push(bytes);
            }
            for (from, to, tokens) in [(2, 0, 17), (1, 1, 30), (0, 2, 0), (0, 1, PAGE_TOKENS)] {
                all[0].copy_page(from, to, tokens).unwrap();
                let copied = expected[from as usize][..page_bytes[0] / PAGE_TOKENS * tokens].to_vec();
                expected[to as usize][..copied.len()].copy_from_slice(&copied);
                let pages: Vec<_> =
                    (0..3).map(|page| KvRows::export(&all, page, PAGE_TOKENS).unwrap()).collect();
                assert!(pages == expected, "{tokens} tokens from {from} to {to}");
            }
        }
    }
}
