//! Where ops run, and at what precision.

use std::fmt;
use std::sync::Arc;

use candle_core::Result;

use crate::cpu::simd::Isa;
use crate::cpu::{Cpu, Packing, Panels};
use crate::format::Format;
use crate::gpu::{self, DeviceHealth, Gpu};
use crate::host_memory::available_host_memory;
use crate::options::{DeviceChoice, KvDtype};
use crate::weights::Matrix;

/// The ops that have a tuned implementation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    Linear,
    Experts,
    Router,
    Norm,
    Rope,
    Attention,
    Indexer,
    Delta,
    Gate,
    Streams,
    Logits,
    /// Copies of rows and pages within a device. This op has no other implementation.
    Copy,
}

impl Op {
    pub const ALL: [Self; 12] = [
        Self::Linear,
        Self::Experts,
        Self::Router,
        Self::Norm,
        Self::Rope,
        Self::Attention,
        Self::Indexer,
        Self::Delta,
        Self::Gate,
        Self::Streams,
        Self::Logits,
        Self::Copy,
    ];

    /// Whether two ops share more than tensors, and so must use the same implementation: the KV cache's layout,
    /// or a routing.
    fn is_paired_with(self, other: Self) -> bool {
        let pairs = [[Self::Attention, Self::Indexer], [Self::Router, Self::Experts]];
        self == other || pairs.iter().any(|pair| pair.contains(&self) && pair.contains(&other))
    }
}

/// The code that runs an op.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Implementation<'a> {
    /// Our own SIMD kernels.
    Cpu,
    /// Our own CUDA or Metal kernels.
    Gpu(&'a Gpu),
    /// Stock candle ops on the CPU, which the other implementations are tested against.
    Portable,
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct BackendOptions {
    pub device: DeviceChoice,
    /// CUDA devices to spread a model over, after `device`.
    pub extra_gpus: Vec<usize>,
    /// The CPU's threads. The default is the physical performance cores, within the cgroup's quota.
    pub threads: Option<usize>,
    /// The instruction set. The default is the best that this CPU runs.
    pub isa: Option<Isa>,
    /// Keep activations and the KV cache in f32.
    pub exact: bool,
    pub kv_dtype: KvDtype,
}

/// A device and a precision, which together decide the implementation of each op.
#[derive(Clone)]
pub struct Backend {
    pub(crate) gpu: Option<Gpu>,
    /// The GPUs that a model may use besides `gpu`. No op looks at them; see [`Self::devices`].
    extra_gpus: Vec<Gpu>,
    /// Whether a model must use all the GPUs, as the user or a plan has chosen them.
    uses_all_devices: bool,
    /// Whether the choice of the device was left to us.
    pub(crate) is_automatic: bool,
    pub(crate) cpu: Arc<Cpu>,
    pub(crate) exact: bool,
    pub(crate) kv_dtype: KvDtype,
    /// Whether host weights are repacked at load, or read from their mapping at each use.
    repack: bool,
    portable: Vec<Op>,
    /// The ops that run on the CPU though there is a GPU.
    on_cpu: Vec<Op>,
}

impl Backend {
    pub fn new(options: &BackendOptions) -> Result<Self> {
        if options.kv_dtype == KvDtype::Q8 && options.exact {
            candle_core::bail!("`--kv-dtype q8` needs `--dtype auto`; drop one of the flags");
        }
        let gpu = gpu::open(options.device)?;
        let extra_gpus =
            options.extra_gpus.iter().map(|&ordinal| gpu::open_cuda(ordinal)).collect::<Result<_>>()?;
        Ok(Self {
            gpu,
            extra_gpus,
            uses_all_devices: !options.extra_gpus.is_empty(),
            is_automatic: options.device == DeviceChoice::Auto,
            cpu: Arc::new(Cpu::new(options.isa.unwrap_or_else(Isa::best), options.threads)?),
            exact: options.exact,
            kv_dtype: if options.exact { KvDtype::F32 } else { options.kv_dtype },
            repack: true,
            portable: Vec::new(),
            on_cpu: Vec::new(),
        })
    }

    /// The implementation of `op` on this backend. Every op asks this, and nothing else, to choose its code.
    pub(crate) fn implementation(&self, op: Op) -> Implementation<'_> {
        let is_among = |ops: &[Op]| ops.iter().any(|other| other.is_paired_with(op));
        match &self.gpu {
            _ if is_among(&self.portable) => Implementation::Portable,
            Some(gpu) if !is_among(&self.on_cpu) => Implementation::Gpu(gpu),
            _ => Implementation::Cpu,
        }
    }

    /// This backend with `ops` on their portable implementations.
    pub fn with_portable(&self, ops: &[Op]) -> Self {
        Self { portable: [&self.portable, ops].concat(), ..self.clone() }
    }

    /// This backend with `ops` on the CPU. Tensors then travel to and from the GPU around them.
    pub(crate) fn with_cpu_for(&self, ops: &[Op]) -> Self {
        Self { on_cpu: [&self.on_cpu, ops].concat(), ..self.clone() }
    }

    /// This backend, leaving weights in their mapped files: slower, but they need not fit in memory.
    pub fn without_repacking(&self) -> Self {
        Self { repack: false, ..self.clone() }
    }

    /// This backend with a cache of sixteen bits at least.
    pub fn without_q8_cache(&self) -> Self {
        let kv_dtype = if self.kv_dtype == KvDtype::Q8 { KvDtype::Auto } else { self.kv_dtype };
        Self { kv_dtype, ..self.clone() }
    }

    /// This backend without its GPUs.
    pub fn host(&self) -> Self {
        Self { gpu: None, extra_gpus: Vec::new(), ..self.clone() }
    }

    /// A backend for the first device alone, and one for each extra GPU. They share the CPU's threads.
    pub fn devices(&self) -> Vec<Self> {
        let gpus = [self.gpu.clone()].into_iter().chain(self.extra_gpus.iter().cloned().map(Some));
        gpus.map(|gpu| Self { gpu, ..self.host() }).collect()
    }

    /// This backend with every GPU that a model may use. On `auto`, all but the first are opened only here, as each
    /// then gives up memory to a context.
    pub fn with_every_gpu(&self) -> Self {
        match &self.gpu {
            Some(first) if self.is_automatic && !self.uses_all_devices && self.extra_gpus.is_empty() => {
                Self { extra_gpus: gpu::open_other_cards(first), ..self.clone() }
            }
            _ => self.clone(),
        }
    }

    /// This backend with just these of its [`Self::devices`], which a model is to use in this order.
    pub fn with_only(&self, devices: &[usize]) -> Self {
        let all = self.devices();
        let mut gpus = devices.iter().filter_map(|&device| all[device].gpu.clone());
        Self { gpu: gpus.next(), extra_gpus: gpus.collect(), uses_all_devices: true, ..self.clone() }
    }

    /// Whether a model is to use all of [`Self::devices`], or only those that it needs.
    pub fn uses_all_devices(&self) -> bool {
        self.uses_all_devices
    }

    pub fn is_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// Whether the device is a GPU with memory of its own, which the host does not share.
    pub fn has_dedicated_memory(&self) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| gpu.capabilities().has_dedicated_memory)
    }

    /// Whether the device is a GPU whose system ends work that keeps it busy for long.
    pub fn has_watchdog(&self) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| gpu.capabilities().has_watchdog)
    }

    /// The maker's name for the GPU.
    pub fn gpu_name(&self) -> Option<&str> {
        self.gpu.as_ref().map(Gpu::name)
    }

    /// Tells whether the GPU has been lost. The CPU never is.
    pub fn health(&self) -> DeviceHealth {
        self.gpu.as_ref().map(|gpu| gpu.health().clone()).unwrap_or_default()
    }

    /// How many launches the host has recorded for the GPU.
    #[doc(hidden)]
    pub fn launches_recorded(&self) -> usize {
        self.gpu.as_ref().map_or(0, Gpu::launches_recorded)
    }

    pub fn threads(&self) -> usize {
        self.cpu.pool.threads()
    }

    pub fn is_exact(&self) -> bool {
        self.exact
    }

    /// The bytes that weights and the KV cache can still take on this device.
    pub fn available_memory(&self) -> Result<usize> {
        self.gpu.as_ref().map_or_else(|| Ok(available_host_memory()), Gpu::available_memory)
    }

    /// Waits for the work that is queued on the device.
    pub fn synchronize(&self) -> Result<()> {
        self.gpu.as_ref().map_or(Ok(()), Gpu::synchronize)
    }

    /// Names everything here that decides the bytes of a KV page. Pages on disk are filed under these
    /// words, so changing one orphans them.
    pub fn kv_identity(&self) -> String {
        let dtype = match self.kv_dtype {
            KvDtype::Auto => "Auto",
            KvDtype::Q8 => "Q8",
            // Pages in f32 may still have been computed from rounded activations.
            KvDtype::F32 if self.exact => "F32 exact",
            KvDtype::F32 => "F32",
        };
        format!("{dtype} tensors={}", self.implementation(Op::Attention) != Implementation::Cpu)
    }

    /// Rounds a matrix to another format, a few rows at a time on every thread.
    pub fn convert(&self, matrix: &Matrix, format: Format) -> Result<Matrix> {
        let chunks: Vec<_> = matrix.chunks(64).collect();
        let parts = self.cpu.pool.map(chunks.len(), |index| {
            let values = chunks[index].values();
            chunks[index].bytes().release();
            format.encode(&values?)
        });
        matrix.bytes().release();
        let bytes = parts.into_iter().collect::<Result<Vec<_>>>()?.concat();
        Matrix::new(format, matrix.rows(), matrix.cols(), bytes.into())
    }

    /// A hash of the bytes, made on every thread. It does not depend on their number.
    pub fn checksum(&self, bytes: &[u8]) -> blake3::Hash {
        let pieces: Vec<_> = bytes.chunks(1 << 18).collect();
        let hashes = self.cpu.pool.map(pieces.len(), |index| *blake3::hash(pieces[index]).as_bytes());
        blake3::hash(hashes.as_flattened())
    }

    /// Packs weights into the layout that the CPU kernels read.
    pub(crate) fn panels(&self, stack: Vec<Matrix>) -> Result<Panels> {
        Panels::new(&self.cpu, stack, Packing { exact: self.exact, repack: self.repack })
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.gpu {
            Some(gpu) => f.write_str(gpu.id()),
            None => write!(f, "cpu ({}, {} threads)", self.cpu.isa, self.cpu.pool.threads()),
        }
    }
}
