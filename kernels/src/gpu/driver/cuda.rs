//! Forwards to CUDA's driver, on one stream. A list of launches that comes again is replayed as a graph.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, CString};
use std::hash::BuildHasher;

use candle_core::{Error, Result, bail};
use cudarc::driver::result::{self as cu, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute::*};

use super::capabilities::{AttentionTiles, Capabilities, TileShape};
use super::{DeviceAddress, DeviceInfo, Driver, Kernel, KernelLaunch, THREADS, Tuning};

const PTX: &str = include_str!(concat!(env!("OUT_DIR"), "/cuda.ptx"));
/// Past this many lists of launches, all are forgotten. A model needs one or two for each size of batch.
const MAX_LISTS: usize = 2048;

/// The sizes are those of `source/cuda.cu`.
fn capabilities(multiprocessors: usize, max_shared_bytes: usize) -> Capabilities {
    Capabilities {
        has_dedicated_memory: true,
        has_integer_products: true,
        multiprocessors,
        max_shared_bytes,
        max_tile_tokens: 64,
        matrix_rows: 16,
        attention_tiles: AttentionTiles {
            narrow: TileShape { rows: 64, keys: 64 },
            wide: TileShape { rows: 32, keys: 32 },
            exact: TileShape { rows: 16, keys: 16 },
        },
        default_tuning: Tuning { matvec_blocks: 8, attention_blocks: 1, tile_tokens: 64 },
    }
}

pub struct Cuda {
    device: sys::CUdevice,
    context: sys::CUcontext,
    stream: sys::CUstream,
    module: sys::CUmodule,
    /// The kernels, in the order of [`Kernel::ALL`].
    functions: Vec<sys::CUfunction>,
    /// The hashes of the lists of launches that have run.
    seen: HashSet<u64>,
    graphs: HashMap<Vec<KernelLaunch>, sys::CUgraphExec>,
}

// SAFETY: the driver's handles may be used on any thread whose context is theirs, and each method binds it first.
unsafe impl Send for Cuda {}

trait ExplainError<T> {
    fn explained(self) -> Result<T>;
}

impl<T> ExplainError<T> for std::result::Result<T, DriverError> {
    fn explained(self) -> Result<T> {
        let cause = |error: DriverError| match error.0 {
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                "the card is out of memory; lower `--cache-tokens` or `--prefill-chunk`, or raise `--cpu-moe`"
                    .into()
            }
            sys::CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
                "the driver is older than this build's CUDA toolkit; update it, or build with an older one"
                    .into()
            }
            code => format!("{code:?}"),
        };
        self.map_err(|error| Error::Msg(cause(error)))
    }
}

impl Cuda {
    pub fn open(ordinal: usize) -> Result<(DeviceInfo, Self)> {
        Self::open_with(ordinal, &CString::new(PTX).map_err(Error::wrap)?)
    }

    pub(super) fn open_with(ordinal: usize, ptx: &CStr) -> Result<(DeviceInfo, Self)> {
        // SAFETY: loading NVIDIA's library runs nothing but its own initialisation.
        if !unsafe { sys::is_culib_present() } {
            bail!("NVIDIA's driver is not installed");
        }
        cu::init().explained()?;
        let device = cu::device::get(ordinal.try_into()?).explained()?;
        // SAFETY: `device` came from the driver.
        let attribute = |which| unsafe { cu::device::get_attribute(device, which) }.explained();
        let name = cu::device::get_name(device).explained()?;
        if attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? < 8 {
            bail!("the {name} is older than Ampere, which the kernels need");
        }
        let shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let capabilities = capabilities(multiprocessors as usize, shared_bytes as usize);
        let info = DeviceInfo { id: format!("cuda:{ordinal}"), name, capabilities };
        let mut cuda = Self {
            device,
            // SAFETY: `device` came from the driver, and `drop` releases the context.
            context: unsafe { cu::primary_ctx::retain(device) }.explained()?,
            stream: std::ptr::null_mut(),
            module: std::ptr::null_mut(),
            functions: Vec::new(),
            seen: HashSet::new(),
            graphs: HashMap::new(),
        };
        cuda.bind()?;
        cuda.stream = cu::stream::create(cu::stream::StreamKind::NonBlocking).explained()?;
        // SAFETY: the text ends in a zero, and the context is bound.
        cuda.module = unsafe { cu::module::load_data(ptx.as_ptr().cast()) }.explained()?;
        for (_, name) in Kernel::ALL {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the module is loaded, and the function is one of its own.
            unsafe {
                let function =
                    cu::module::get_function(cuda.module, CString::new(name).map_err(Error::wrap)?)
                        .explained()?;
                cu::function::set_function_attribute(function, limit, shared_bytes).explained()?;
                cuda.functions.push(function);
            }
        }
        Ok((info, cuda))
    }

    fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained until `drop`.
        unsafe { cu::ctx::set_current(self.context) }.explained()
    }

    /// # Safety
    ///
    /// As for [`Driver::run`].
    unsafe fn launch_each(&self, launches: &[KernelLaunch]) -> Result<()> {
        for launch in launches {
            let function = self.functions[launch.kernel as usize];
            let grid = (launch.blocks.try_into()?, 1, 1);
            let block = (THREADS as u32, 1, 1);
            let parameters = &mut [launch.args.as_ptr().cast_mut().cast()];
            // SAFETY: the kernel takes one struct, which the driver only copies. The caller vouches for the rest.
            unsafe {
                cu::launch_kernel(function, grid, block, launch.shared_bytes as u32, self.stream, parameters)
            }
            .explained()?;
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Driver::run`].
    unsafe fn capture(&self, launches: &[KernelLaunch]) -> Result<sys::CUgraphExec> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is ours, and leaves its capture even if a launch fails. The graph is destroyed once.
        unsafe {
            cu::stream::begin_capture(self.stream, mode).explained()?;
            let launched = self.launch_each(launches);
            let graph = cu::stream::end_capture(self.stream).explained()?;
            let executable = launched
                .and_then(|()| cu::graph::instantiate(graph, sys::CUgraphInstantiate_flags(0)).explained());
            cu::graph::destroy(graph).explained()?;
            executable
        }
    }

    fn forget_graphs(&mut self) -> Result<()> {
        self.seen.clear();
        // SAFETY: each is ours and is destroyed once. The driver lets one that is running finish.
        self.graphs.drain().try_for_each(|(_, graph)| unsafe { cu::graph::exec_destroy(graph) }.explained())
    }

    fn close(&mut self) -> Result<()> {
        self.wait()?;
        self.forget_graphs()?;
        // SAFETY: nothing is running, and nothing uses either after this.
        unsafe { cu::module::unload(self.module).and(cu::stream::destroy(self.stream)) }.explained()
    }
}

impl Driver for Cuda {
    fn allocate(&mut self, bytes: usize) -> Result<DeviceAddress> {
        self.bind()?;
        // SAFETY: the memory is not read before it is written.
        unsafe { cu::malloc_sync(bytes) }.explained()
    }

    unsafe fn free(&mut self, address: DeviceAddress) -> Result<()> {
        self.wait()?;
        self.forget_graphs()?;
        // SAFETY: the caller gives up an allocation, which no running work or graph uses any more.
        unsafe { cu::free_sync(address) }.explained()
    }

    unsafe fn upload(&mut self, to: DeviceAddress, bytes: &[u8]) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for the range. From memory that is not pinned, the driver has taken the
        // bytes when it returns.
        unsafe { cu::memcpy_htod_async(to, bytes, self.stream) }.explained()
    }

    unsafe fn download(&mut self, from: DeviceAddress, out: &mut [u8]) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for the range, and `out` stays borrowed until the copy is done.
        unsafe { cu::memcpy_dtoh_async(out, from, self.stream) }.explained()?;
        self.wait()
    }

    unsafe fn run(&mut self, launches: Vec<KernelLaunch>) -> Result<()> {
        self.bind()?;
        if self.seen.len() >= MAX_LISTS {
            self.forget_graphs()?;
        }
        let graph = match self.graphs.get(&launches) {
            Some(&graph) => graph,
            None if self.seen.insert(self.graphs.hasher().hash_one(&launches)) => {
                // SAFETY: the caller vouches for the launches.
                return unsafe { self.launch_each(&launches) };
            }
            None => {
                // SAFETY: as above.
                let graph = unsafe { self.capture(&launches)? };
                *self.graphs.entry(launches).or_insert(graph)
            }
        };
        // SAFETY: the graph is these very launches.
        unsafe { cu::graph::launch(graph, self.stream) }.explained()
    }

    fn wait(&mut self) -> Result<()> {
        self.bind()?;
        // SAFETY: the stream is ours.
        unsafe { cu::stream::synchronize(self.stream) }.explained()
    }

    fn available_memory(&mut self) -> Result<usize> {
        self.bind()?;
        Ok(cu::mem_get_info().explained()?.0)
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        let closed = self.close();
        // SAFETY: `open_with` retained the context once.
        let released = unsafe { cu::primary_ctx::release(self.device) }.explained();
        if let Err(error) = closed.and(released) {
            tracing::debug!("the CUDA device did not close cleanly: {error}");
        }
    }
}
