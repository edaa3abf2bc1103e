//! What a model's weights are rounded to and where they go, and whether they then fit.

use std::str::FromStr;

use ruminate_kernels::{Backend, Format, available_host_memory};

use crate::checkpoint::{Checkpoint, Role};
use crate::error::{Error, Result};

/// Room for activations and the driver's workspaces.
const HEADROOM: usize = 1 << 30;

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

#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    pub quantize: Option<Quantize>,
    /// The routed experts of this many leading layers stay on the CPU.
    pub cpu_moe: usize,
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
    pub fn formats(&self, checkpoint: &Checkpoint) -> Vec<Format> {
        let loaded = |(role, stored, _, cols)| self.format(stored, cols, role == Role::Head);
        // Routers and transposed projections are converted to these.
        let used: Vec<_> = checkpoint.matrices().map(loaded).chain([Format::F32, Format::F16]).collect();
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

    /// The backend to load with, or a refusal that says what would fit.
    pub(crate) fn fit(&self, checkpoint: &Checkpoint, backend: &Backend) -> Result<Backend> {
        if self.quantize.is_some() && checkpoint.matrices().any(|(_, format, ..)| format.is_quantized()) {
            return Err(Error::at(&checkpoint.place, "it is quantised already; drop `--quantize`"));
        }
        if backend.is_gpu() {
            self.check_fit(checkpoint, backend, backend.available_memory()?)?;
        }
        let footprint = self.footprint(checkpoint);
        let needed = footprint.host + if backend.is_gpu() { 0 } else { footprint.device };
        let available = available_host_memory();
        if needed <= available - available / 10 {
            return Ok(backend.clone());
        }
        let shortage = format!(
            "the weights need {} of host memory and {} is free",
            gigabytes(needed),
            gigabytes(available)
        );
        if footprint.copied {
            let fix = "use `--quantize q4_k`, or a GGUF file, which need not fit";
            return Err(Error::DoesNotFit(format!("{shortage}; {fix}")));
        }
        tracing::warn!("{shortage}, so they will be read from their files as needed, which is slow");
        Ok(backend.without_repacking())
    }

    /// Refuses a model that a GPU with `available` bytes cannot hold.
    fn check_fit(&self, checkpoint: &Checkpoint, backend: &Backend, available: usize) -> Result<()> {
        let needed = |cpu_moe| Self { cpu_moe, ..*self }.footprint(checkpoint).device + HEADROOM;
        if needed(self.cpu_moe) <= available {
            return Ok(());
        }
        let mut choices = self.cpu_moe..=checkpoint.config.num_hidden_layers;
        let fix = match choices.find(|&layers| needed(layers) <= available) {
            Some(layers) => format!("keep some experts in host memory with `--cpu-moe {layers}` or more"),
            None => "use a smaller quantisation, or `--device cpu`".to_owned(),
        };
        let needed = gigabytes(needed(self.cpu_moe));
        let available = gigabytes(available);
        Err(Error::DoesNotFit(format!(
            "the model needs {needed} on {backend}, which has {available} free; {fix}"
        )))
    }

    fn footprint(&self, checkpoint: &Checkpoint) -> Footprint {
        let mut total = Footprint::default();
        for (role, stored, rows, cols) in checkpoint.matrices() {
            let format = self.format(stored, cols, role == Role::Head);
            if matches!(role, Role::Expert { layer } if layer < self.cpu_moe) {
                total.host += rows * format.row_bytes(cols);
            } else {
                total.device += rows * format.row_bytes(cols);
            }
            total.copied |= format != stored || stored == Format::Fp8;
        }
        total
    }
}

#[derive(Default)]
struct Footprint {
    device: usize,
    host: usize,
    /// Whether some weights cannot be used straight from their file.
    copied: bool,
}

fn gigabytes(bytes: usize) -> String {
    format!("{:.1} GB", bytes as f64 / 1e9)
}

#[cfg(test)]
mod tests {
    use ruminate_kernels::{BackendOptions, DeviceChoice, KvDtype, Op};

    use super::*;

    fn cpu(kv_dtype: KvDtype) -> Backend {
        let mut options = BackendOptions::default();
        options.device = DeviceChoice::Cpu;
        options.kv_dtype = kv_dtype;
        Backend::new(&options).unwrap()
    }

    #[test]
    fn a_model_that_does_not_fit_names_the_flag_that_would_help() {
        let demo = Checkpoint::open("demo").unwrap();
        let backend = cpu(KvDtype::Auto);
        let refusal = |cpu_moe, available| {
            let fit = LoadOptions { quantize: None, cpu_moe }.check_fit(&demo, &backend, available);
            fit.err().map(|error| error.to_string())
        };
        let whole = LoadOptions::default().footprint(&demo).device;
        // The demo's file holds 1.58 MB. Its 0.18 MB of embeddings stay on the host.
        assert!((1_350_000..1_400_000).contains(&whole), "{whole}");
        assert_eq!(refusal(0, HEADROOM + whole), None);
        assert!(refusal(0, HEADROOM + whole - 1).unwrap().contains("`--cpu-moe 2`"));
        assert_eq!(refusal(2, HEADROOM + whole - 1), None);
        assert!(refusal(0, HEADROOM).unwrap().contains("`--device cpu`"));
    }

    /// Version 1 of the disk cache files its pages under these words.
    #[test]
    fn the_identity_of_stored_pages_is_as_released() {
        let identity = |quantize, backend| LoadOptions { quantize, cpu_moe: 3 }.kv_identity(&backend);
        assert_eq!(identity(None, cpu(KvDtype::Auto)), "Auto tensors=false None");
        assert_eq!(identity(None, cpu(KvDtype::Auto).with_portable(&Op::ALL)), "Auto tensors=true None");
        assert_eq!(identity(Some(Quantize::Q8_0), cpu(KvDtype::Q8)), "Q8 tensors=false Some(Q8_0)");
        assert_eq!(identity(Some(Quantize::Q4K), cpu(KvDtype::F32)), "F32 tensors=false Some(Q4K)");
    }
}
