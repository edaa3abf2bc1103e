//! The options for loading a model: its quantisation and placement, and whether it then fits.

use std::fmt;
use std::str::FromStr;

use ruminate_kernels::{Backend, Format, PAGE_TOKENS, StateShape, available_host_memory};

use crate::checkpoint::{LayerCacheSpec, MatrixRole, ModelSummary};
use crate::error::{Error, Result};
use crate::placement::{
    self, Advice, CardMemory, LayerSizes, MachineMemory, ModelSizes, Placement, PlacementOptions,
};

/// What to round a 16-bit or FP8 checkpoint to while it loads.
// ruminate re-exports this, so it is frozen: variants may be added, and nothing renamed or removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantize {
    /// 8.5 bits a weight.
    Q8_0,
    /// 4.5 bits a weight, and 6.6 in the output head.
    Q4K,
}

impl FromStr for Quantize {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.trim().to_lowercase().as_str() {
            "q8_0" => Ok(Self::Q8_0),
            "q4_k" => Ok(Self::Q4K),
            _ => Err(format!("cannot quantise to `{name}`; use q8_0 or q4_k")),
        }
    }
}

impl fmt::Display for Quantize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Q8_0 => "q8_0",
            Self::Q4K => "q4_k",
        })
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    pub quantize: Option<Quantize>,
    /// The routed experts of at least this many leading layers stay on the CPU.
    pub cpu_moe: usize,
    /// The placement leaves room for a cache of this many tokens; by default, enough for a coding agent.
    pub tokens: Option<usize>,
}

impl LoadOptions {
    /// Names the settings that decide the bytes of a KV page. Pages on disk are filed under these words, so
    /// changing one orphans them.
    pub fn kv_identity(&self, backend: &Backend) -> String {
        let quantize = match self.quantize {
            None => "None",
            Some(Quantize::Q8_0) => "Some(Q8_0)",
            Some(Quantize::Q4K) => "Some(Q4K)",
        };
        format!("{} {quantize}", backend.kv_identity())
    }

    /// The formats that a checkpoint's weights have once loaded.
    pub(super) fn formats(&self, summary: &ModelSummary) -> Vec<Format> {
        let loaded = summary
            .loaded_matrices()
            .map(|(role, matrix)| self.format(matrix.format, matrix.cols, role == MatrixRole::Head));
        // Routers and transposed projections are converted to F32 or F16.
        let used: Vec<_> = loaded.chain([Format::F32, Format::F16]).collect();
        Format::ALL.into_iter().filter(|format| used.contains(format)).collect()
    }

    pub(crate) fn format(&self, stored: Format, cols: usize, is_head: bool) -> Format {
        let candidates: &[Format] = match self.quantize {
            Some(_) if stored.is_quantized() => &[],
            Some(Quantize::Q4K) if is_head => &[Format::Q6_K, Format::Q8_0],
            Some(Quantize::Q4K) => &[Format::Q4_K, Format::Q5_0],
            Some(Quantize::Q8_0) => &[Format::Q8_0],
            None => &[],
        };
        candidates.iter().copied().find(|format| format.fits(cols)).unwrap_or(stored)
    }

    /// Places the model on the devices, or fails with advice on what would fit.
    pub fn place(
        &self,
        summary: &ModelSummary,
        backend: &Backend,
        machine: &MachineMemory,
    ) -> Result<Placement> {
        let is_quantized = summary.loaded_matrices().any(|(_, matrix)| matrix.format.is_quantized());
        if self.quantize.is_some() && is_quantized {
            return Err(Error::at(&summary.location, "it is quantised already; drop `--quantize`"));
        }
        let placement_options = self.for_placement(backend);
        let try_with =
            |options: &Self| placement::place(&options.sizes(summary, backend), machine, placement_options);
        try_with(self).map_err(|mut refusal| {
            let smallest = Self { quantize: Some(Quantize::Q4K), ..*self };
            if !matches!(refusal.advice, Advice::Tokens(_)) && !is_quantized && try_with(&smallest).is_ok() {
                refusal.advice = Advice::Quantize;
            }
            Error::DoesNotFit(refusal.to_string())
        })
    }

    pub(super) fn for_placement(&self, backend: &Backend) -> PlacementOptions {
        let tokens = self.tokens.map(|tokens| tokens as u64);
        PlacementOptions { cpu_moe: self.cpu_moe, tokens, uses_all_cards: backend.uses_all_devices() }
    }

    /// What the model takes once it is loaded on a device like `backend`.
    pub fn sizes(&self, summary: &ModelSummary, backend: &Backend) -> ModelSizes {
        let layer = |spec: LayerCacheSpec| {
            let page: usize = spec.rows.iter().map(|shape| shape.page_bytes(backend)).sum();
            LayerSizes {
                token_bytes: page.div_ceil(PAGE_TOKENS) as u64,
                state_bytes: spec.state_bytes.map_or(0, StateShape::slot_bytes) as u64,
                ..LayerSizes::default()
            }
        };
        let mut sizes = ModelSizes {
            layers: summary.cache_specs().into_iter().map(layer).collect(),
            head: 0,
            positions: summary.max_positions() as u64,
            is_converted: false,
        };
        for (role, matrix) in summary.loaded_matrices() {
            let format = self.format(matrix.format, matrix.cols, role == MatrixRole::Head);
            let part = match role {
                MatrixRole::Head => &mut sizes.head,
                MatrixRole::Expert { layer } => &mut sizes.layers[layer].experts,
                MatrixRole::Other { layer } => &mut sizes.layers[layer].attention,
            };
            *part += (matrix.rows * format.row_bytes(matrix.cols)) as u64;
            sizes.is_converted |= format != matrix.format || format == Format::Fp8;
        }
        sizes
    }
}

/// What is free now on this backend's cards, in their order, and on the host.
pub fn machine_memory(backend: &Backend) -> Result<MachineMemory> {
    let mut cards = Vec::new();
    for card in backend.devices().into_iter().filter(Backend::is_gpu) {
        let free = card.available_memory()? as u64;
        cards.push(CardMemory {
            name: card.to_string(),
            free,
            shares_host_memory: !card.has_dedicated_memory(),
        });
    }
    Ok(MachineMemory { cards, host: available_host_memory() as u64 })
}

#[cfg(test)]
mod tests {
    use ruminate_kernels::{BackendOptions, DeviceChoice, KvDtype, Op};

    use super::*;
    use crate::checkpoint::Checkpoint;

    fn cpu(kv_dtype: KvDtype) -> Backend {
        let mut options = BackendOptions::default();
        options.device = DeviceChoice::Cpu;
        options.kv_dtype = kv_dtype;
        Backend::new(&options).unwrap()
    }

    #[test]
    fn a_refusal_names_quantize_only_if_that_is_enough() {
        let demo = Checkpoint::open("demo").unwrap().summary();
        let backend = cpu(KvDtype::Auto);
        let options = |quantize| LoadOptions { quantize, cpu_moe: 0, tokens: Some(64) };
        // The demo's file holds 1.58 MB. Its 0.18 MB of embeddings stay there.
        let whole = options(None).sizes(&demo, &backend).weights();
        assert!((1_350_000..1_400_000).contains(&whole), "{whole}");

        let plan =
            |quantize, host| options(quantize).place(&demo, &backend, &MachineMemory { cards: vec![], host });
        let refusal = |host| plan(Some(Quantize::Q8_0), host).unwrap_err().to_string();
        assert!(refusal(700_000).contains("`--quantize q4_k`"), "{}", refusal(700_000));
        assert!(plan(Some(Quantize::Q4K), 700_000).is_ok());
        assert!(refusal(300_000).contains("a GGUF file"), "{}", refusal(300_000));
    }

    /// Version 1 of the disk cache files its pages under these words.
    #[test]
    fn the_identity_of_stored_pages_is_as_released() {
        let identity =
            |quantize, backend| LoadOptions { quantize, cpu_moe: 3, tokens: None }.kv_identity(&backend);
        assert_eq!(identity(None, cpu(KvDtype::Auto)), "Auto tensors=false None");
        assert_eq!(identity(None, cpu(KvDtype::Auto).with_portable(&Op::ALL)), "Auto tensors=true None");
        assert_eq!(identity(Some(Quantize::Q8_0), cpu(KvDtype::Q8)), "Q8 tensors=false Some(Q8_0)");
        assert_eq!(identity(Some(Quantize::Q4K), cpu(KvDtype::F32)), "F32 tensors=false Some(Q4K)");
    }
}
