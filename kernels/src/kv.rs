//! Paged storage for what a layer keeps per token: keys, values, a latent, or an indexer's key.

use candle_core::{DType, Device, Error, Result, Tensor, bail};

use crate::backend::Backend;
use crate::cpu::{HostRows, with_view};
use crate::options::KvDtype;
use crate::prepared::PreparedStep;
use crate::step::{PAGE_TOKENS, RowShape};

impl RowShape {
    pub fn page_bytes(self, backend: &Backend) -> usize {
        let row = if backend.kv_in_tensors() {
            self.width * tensor_dtype(backend).size_in_bytes()
        } else {
            HostRows::row_bytes(backend.kv_dtype, self.width)
        };
        PAGE_TOKENS * self.heads * row
    }
}

fn tensor_dtype(backend: &Backend) -> DType {
    if backend.kv_dtype == KvDtype::F32 { DType::F32 } else { DType::F16 }
}

pub(crate) enum Store {
    Host(HostRows),
    /// `[slots, heads * width]`
    Tensor(Tensor),
}

pub struct KvRows {
    pub(crate) shape: RowShape,
    pub(crate) store: Store,
}

impl KvRows {
    /// The rows are zero when this returns, so another thread may use them straight away.
    pub fn new(backend: &Backend, shape: RowShape, pages: usize) -> Result<Self> {
        let store = if backend.kv_in_tensors() {
            let dims = (pages * PAGE_TOKENS, shape.heads * shape.width);
            let zeros = Tensor::zeros(dims, tensor_dtype(backend), &backend.device)?;
            // Or the zeros could land on top of what another thread has written.
            backend.synchronize()?;
            Store::Tensor(zeros)
        } else {
            Store::Host(HostRows::new(backend.cpu.clone(), backend.kv_dtype, shape, pages)?)
        };
        Ok(Self { shape, store })
    }

    /// Stores `[tokens, heads, width]` in the step's slots.
    pub fn write(&mut self, rows: &Tensor, step: &PreparedStep) -> Result<()> {
        self.check_shape(rows.dims3()?, step)?;
        let heads = self.shape.heads;
        match &mut self.store {
            Store::Host(host) => with_view(rows, |rows| {
                host.write(step.slots(), |token, head, out| {
                    out.copy_from_slice(rows.row(token * heads + head))
                });
            }),
            Store::Tensor(store) => {
                let rows = rows.flatten_from(1)?.to_dtype(store.dtype())?.contiguous()?;
                for run in &step.runs {
                    store.slice_set(&rows.narrow(0, run.rows.start, run.rows.len())?, 0, run.first_slot)?;
                }
                Ok(())
            }
        }
    }

    pub(crate) fn check_shape(&self, dims: (usize, usize, usize), step: &PreparedStep) -> Result<()> {
        let expected = (step.step.tokens().len(), self.shape.heads, self.shape.width);
        if dims != expected {
            bail!("rows of shape {dims:?} cannot be stored where {expected:?} were declared");
        }
        Ok(())
    }

    /// The rows in these slots, as f32 `[slots, heads, width]`.
    pub(crate) fn read(&self, slots: &Tensor) -> Result<Tensor> {
        let dims = (slots.elem_count(), self.shape.heads, self.shape.width);
        match &self.store {
            Store::Host(host) => {
                let slots = slots.to_vec1::<u32>()?.into_iter().map(|slot| slot as usize);
                Tensor::from_vec(host.read(slots), dims, &Device::Cpu)
            }
            Store::Tensor(store) => store.index_select(slots, 0)?.to_dtype(DType::F32)?.reshape(dims),
        }
    }

    /// Copies the first `tokens` tokens of one page to another, without leaving the device.
    pub fn copy_page(&mut self, from: u32, to: u32, tokens: usize) -> Result<()> {
        if from == to || tokens == 0 {
            return Ok(());
        }
        let from = first_slot(from);
        let to = first_slot(to);
        match &mut self.store {
            Store::Host(host) => host.copy(from..from + tokens, to),
            // Through a copy, as candle does not write a tensor from its own storage.
            Store::Tensor(store) => {
                store.slice_set(&store.narrow(0, from, tokens)?.force_contiguous()?, 0, to)?
            }
        }
        Ok(())
    }

    /// Appends the stored form of a page's first `tokens` tokens.
    pub fn export(&self, page: u32, tokens: usize, out: &mut Vec<u8>) -> Result<()> {
        let first = first_slot(page);
        match &self.store {
            Store::Host(host) => out.extend_from_slice(host.bytes(first..first + tokens)),
            // Copied first, as a read-back takes a tensor's whole storage.
            Store::Tensor(store) => store.narrow(0, first, tokens)?.force_contiguous()?.write_bytes(out)?,
        }
        Ok(())
    }

    /// The reverse of [`Self::export`]; takes its share from the front of `bytes`.
    pub fn import(&mut self, page: u32, tokens: usize, bytes: &mut &[u8]) -> Result<()> {
        let first = first_slot(page);
        let mut take = |len| bytes.split_off(..len).ok_or_else(|| Error::msg("a KV page is cut short"));
        match &mut self.store {
            Store::Host(host) => {
                let target = host.bytes_mut(first..first + tokens);
                target.copy_from_slice(take(target.len())?);
                Ok(())
            }
            Store::Tensor(store) => {
                let width = store.dim(1)?;
                let bytes = take(tokens * width * store.dtype().size_in_bytes())?;
                let rows = Tensor::from_raw_buffer(bytes, store.dtype(), &[tokens, width], store.device())?;
                store.slice_set(&rows, 0, first)
            }
        }
    }
}

fn first_slot(page: u32) -> usize {
    page as usize * PAGE_TOKENS
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering;

    use super::*;
    use crate::backend::BackendOptions;

    const SHAPE: RowShape = RowShape { heads: 2, width: 32 };

    fn pages(rows: &KvRows, count: u32) -> Vec<Vec<u8>> {
        let page = |page| {
            let mut bytes = Vec::new();
            rows.export(page, PAGE_TOKENS, &mut bytes).unwrap();
            bytes
        };
        (0..count).map(page).collect()
    }

    #[test]
    fn a_cache_in_tensors_is_zeroed_before_it_is_handed_over() {
        let backend = Backend::new(&BackendOptions::default()).unwrap().with_gpu_ops();
        KvRows::new(&backend, SHAPE, 4).unwrap();
        assert_eq!(backend.waits.load(Ordering::Relaxed), 1);
    }

    #[test]
    fn a_page_copy_changes_just_the_tokens_named() {
        let device = Backend::new(&BackendOptions::default()).unwrap();
        for backend in [device.host(), device.with_gpu_ops()] {
            let mut rows = KvRows::new(&backend, SHAPE, 3).unwrap();
            let page_bytes = SHAPE.page_bytes(&backend);
            let mut rng = fastrand::Rng::with_seed(0);
            let mut expected = Vec::new();
            for page in 0..3 {
                // Small bytes, so that no value is a NaN.
                let bytes: Vec<u8> = (0..page_bytes).map(|_| rng.u8(8..100)).collect();
                rows.import(page, PAGE_TOKENS, &mut &bytes[..]).unwrap();
                expected.push(bytes);
            }
            for (from, to, tokens) in [(2, 0, 17), (1, 1, 30), (0, 2, 0), (0, 1, PAGE_TOKENS)] {
                rows.copy_page(from, to, tokens).unwrap();
                let copied = expected[from as usize][..page_bytes / PAGE_TOKENS * tokens].to_vec();
                expected[to as usize][..copied.len()].copy_from_slice(&copied);
                assert!(pages(&rows, 3) == expected, "{tokens} tokens from {from} to {to}");
            }
        }
    }
}
