//! Where ops run, and at what precision.

use std::fmt;
use std::sync::{Arc, Mutex};

use candle_core::{Device, Result};

use crate::cpu::simd::Isa;
use crate::cpu::{Cpu, Packing, Panels};
use crate::device;
use crate::format::Format;
use crate::matrix::Matrix;
use crate::options::{DeviceChoice, KvDtype};

/// The ops that have a tuned body.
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
}

impl Op {
    pub const ALL: [Self; 7] =
        [Self::Linear, Self::Experts, Self::Router, Self::Norm, Self::Rope, Self::Attention, Self::Indexer];
}

/// The code that runs an op.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// Our own SIMD kernels.
    Cpu,
    /// candle's fused or quantised kernels.
    Gpu,
    /// Stock candle ops, which run on every device and which the other bodies are tested against.
    Portable,
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct BackendOptions {
    pub device: DeviceChoice,
    /// By default the physical cores, within the cgroup's quota.
    pub threads: Option<usize>,
    /// By default the best that this CPU runs.
    pub isa: Option<Isa>,
    /// Keep activations and the KV cache in f32.
    pub exact: bool,
    pub kv_dtype: KvDtype,
}

#[derive(Clone)]
pub struct Backend {
    pub(crate) device: Device,
    pub(crate) cpu: Arc<Cpu>,
    pub(crate) exact: bool,
    pub(crate) kv_dtype: KvDtype,
    /// Whether host weights are repacked at load, or read from their mapping at each use.
    repack: bool,
    /// Whether the GPU wrappers are in use. The tests turn them on for the CPU.
    pub(crate) gpu_ops: bool,
    portable: Vec<Op>,
    conversions: Arc<Mutex<Vec<(Format, Format)>>>,
    /// Calls of [`Self::synchronize`], which has no effect that a test without a GPU could see.
    #[cfg(test)]
    pub(crate) waits: Arc<std::sync::atomic::AtomicUsize>,
}

impl Backend {
    pub fn new(options: &BackendOptions) -> Result<Self> {
        let device = device::open(options.device)?;
        let cores = || num_cpus::get_physical().min(num_cpus::get());
        let threads = options.threads.unwrap_or_else(cores).max(1);
        if options.kv_dtype == KvDtype::Q8 && (options.exact || !device.is_cpu()) {
            candle_core::bail!(
                "`--kv-dtype q8` needs `--device cpu` and `--dtype auto`; drop one of the flags"
            );
        }
        Ok(Self {
            gpu_ops: !device.is_cpu(),
            device,
            cpu: Arc::new(Cpu::new(options.isa.unwrap_or_else(Isa::best), threads)?),
            exact: options.exact,
            kv_dtype: if options.exact { KvDtype::F32 } else { options.kv_dtype },
            repack: true,
            portable: Vec::new(),
            conversions: Arc::default(),
            #[cfg(test)]
            waits: Arc::default(),
        })
    }

    /// Which body an op has here. Every op asks this, and nothing else, to choose its code.
    pub fn body(&self, op: Op) -> Body {
        let is_replaced = |op| self.portable.contains(&op);
        match op {
            _ if is_replaced(op) => Body::Portable,
            // Both read the KV cache, and a CPU body needs it in another form than a portable one.
            Op::Attention | Op::Indexer if is_replaced(Op::Attention) || is_replaced(Op::Indexer) => {
                Body::Portable
            }
            _ if !self.gpu_ops => Body::Cpu,
            // The GPU's expert kernels take quantised weights only.
            Op::Experts if self.exact => Body::Portable,
            Op::Linear | Op::Experts | Op::Norm | Op::Rope => Body::Gpu,
            Op::Router | Op::Attention | Op::Indexer => Body::Portable,
        }
    }

    /// The same, with these ops on their portable bodies.
    pub fn with_portable(&self, ops: &[Op]) -> Self {
        Self { portable: [&self.portable, ops].concat(), ..self.clone() }
    }

    /// The same, running the code that a GPU runs, on whatever device this is.
    pub fn with_gpu_ops(&self) -> Self {
        Self { gpu_ops: true, ..self.clone() }
    }

    /// The same, leaving weights in their mapped files: slower, but they need not fit in memory.
    pub fn without_repacking(&self) -> Self {
        Self { repack: false, ..self.clone() }
    }

    /// The CPU beside this device.
    pub fn host(&self) -> Self {
        Self { device: Device::Cpu, gpu_ops: false, ..self.clone() }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn is_gpu(&self) -> bool {
        !self.device.is_cpu()
    }

    pub fn is_exact(&self) -> bool {
        self.exact
    }

    /// The bytes that weights and the KV cache can still take on this device.
    pub fn available_memory(&self) -> Result<usize> {
        Ok(device::available_memory(&self.device)?.unwrap_or_else(available_host_memory))
    }

    /// Waits for the work that this thread has queued on the device.
    ///
    /// CUDA has a stream for each thread, and nothing orders two streams. So whatever one thread makes for
    /// another must be waited for before it is handed over.
    pub fn synchronize(&self) -> Result<()> {
        #[cfg(test)]
        self.waits.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        self.device.synchronize()
    }

    /// Names everything here that decides the bytes of a KV page. Pages on disk are filed under these
    /// words, so changing one orphans them.
    pub fn kv_identity(&self) -> String {
        let dtype = match self.kv_dtype {
            KvDtype::Auto => "Auto",
            KvDtype::Q8 => "Q8",
            KvDtype::F32 => "F32",
        };
        format!("{dtype} tensors={}", self.kv_in_tensors())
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

    pub(crate) fn log_conversion(&self, from: Format, to: Format) {
        let mut logged = self.conversions.lock().expect("nothing panics under this lock");
        if !logged.contains(&(from, to)) {
            logged.push((from, to));
            tracing::info!("this device has no kernel for some {from} weights; converting them to {to}");
        }
    }

    /// Weights as the CPU kernels read them.
    pub(crate) fn panels(&self, stack: Vec<Matrix>) -> Result<Panels> {
        Panels::new(&self.cpu, stack, Packing { exact: self.exact, repack: self.repack })
    }

    pub(crate) fn kv_in_tensors(&self) -> bool {
        self.body(Op::Attention) != Body::Cpu
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.device.location() {
            candle_core::DeviceLocation::Cpu => {
                write!(f, "cpu ({}, {} threads)", self.cpu.isa, self.cpu.pool.threads())
            }
            candle_core::DeviceLocation::Cuda { gpu_id } => write!(f, "cuda:{gpu_id}"),
            candle_core::DeviceLocation::Metal { .. } => write!(f, "metal"),
        }
    }
}

/// Host memory that can be had without swapping, within the cgroup's limit.
pub fn available_host_memory() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // The cgroup's own "free" counts the page cache as taken, so go by what is really resident.
    let allowed =
        system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(allowed) as usize
}
