//! Forwards to CUDA's driver, on one stream. A submission that keeps coming is replayed as a graph.
//!
//! Invariant: graphs only ever save time. When one cannot be made, or memory runs out, they are destroyed, and the
//! kernels are launched directly.

mod context;
mod device;
mod error;
mod module;

use candle_core::{Error, Result};
pub(super) use context::Context;
use cudarc::driver::result::{self as cu, DriverError};
use cudarc::driver::sys;
pub use device::count;
pub(super) use device::find;
pub(super) use error::explain;
use error::{DriverResult, is_out_of_memory};
use module::KernelModule;

use super::graph_cache::{GraphCache, GraphUse};
use super::launch::LaunchDigest;
use super::{DeviceAddress, DeviceHealth, DeviceInfo, Driver, KernelLaunch, Submission, THREADS};
use crate::host_memory::available_host_memory;

pub struct Cuda {
    id: String,
    health: DeviceHealth,
    has_dedicated_memory: bool,
    stream: sys::CUstream,
    module: KernelModule,
    graphs: GraphCache<LaunchDigest, sys::CUgraphExec>,
    context: Context,
}

// SAFETY: the driver's handles may be used on any thread whose context is theirs, and each method binds it first.
unsafe impl Send for Cuda {}

impl Cuda {
    pub fn open(ordinal: usize) -> Result<(DeviceInfo, Self)> {
        let (device, info) = find(ordinal)?;
        let context = Context::retain(device).map_err(explain)?;
        context.bind().map_err(explain)?;
        let cuda = Self {
            id: info.id.clone(),
            health: info.health.clone(),
            has_dedicated_memory: info.capabilities.has_dedicated_memory,
            module: KernelModule::load(info.capabilities.max_shared_bytes)?,
            stream: cu::stream::create(cu::stream::StreamKind::NonBlocking).map_err(explain)?,
            graphs: GraphCache::new(),
            context,
        };
        Ok((info, cuda))
    }

    /// Makes calls in the card's context.
    fn call<T>(&mut self, calls: impl FnOnce(&mut Self) -> DriverResult<T>) -> Result<T> {
        self.context.bind().and_then(|()| calls(self)).map_err(|error| self.diagnose(error))
    }

    /// After an illegal address or a reset of the card, every call fails until the process ends. So an error is
    /// taken to be of that kind if waiting for the card fails too.
    fn diagnose(&self, error: DriverError) -> Error {
        if self.context.bind().and_then(|()| self.synchronize()).is_ok() {
            return explain(error);
        }
        let cause = format!(
            "{} has failed ({:?}), and only a new process can use it; restart ruminate. If it fails again, please \
             report the output of `ruminate doctor`, and any Xid lines in `dmesg`",
            self.id, error.0
        );
        Error::Msg(self.health.fail(cause).to_owned())
    }

    fn synchronize(&self) -> DriverResult<()> {
        // SAFETY: the stream is ours.
        unsafe { cu::stream::synchronize(self.stream) }
    }

    /// # Safety
    ///
    /// As for [`Driver::run`].
    unsafe fn launch_each(&mut self, submission: &Submission) -> DriverResult<()> {
        for launch in submission.launches() {
            let function = self.module.function(launch.kernel)?;
            // SAFETY: the caller vouches for the launch.
            unsafe { launch_kernel(function, launch, self.stream) }?;
        }
        Ok(())
    }

    /// Runs nothing.
    fn make_graph(&mut self, submission: &Submission) -> DriverResult<sys::CUgraphExec> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is ours, and leaves its capture even if a launch fails. The graph is destroyed once.
        unsafe {
            cu::stream::begin_capture(self.stream, mode)?;
            let launched = self.launch_each(submission);
            let graph = cu::stream::end_capture(self.stream)?;
            let executable =
                launched.and_then(|()| cu::graph::instantiate(graph, sys::CUgraphInstantiate_flags(0)));
            cu::graph::destroy(graph)?;
            executable
        }
    }

    /// The submission's graph, if it has one or has earned one.
    fn graph_for(&mut self, submission: &Submission) -> DriverResult<Option<sys::CUgraphExec>> {
        let digests: Vec<u8> = submission.lists.iter().flat_map(|list| *list.digest().as_bytes()).collect();
        let key = blake3::hash(&digests);
        match self.graphs.plan(key) {
            GraphUse::Replay(graph) => return Ok(Some(graph)),
            GraphUse::LaunchDirectly => return Ok(None),
            GraphUse::Make { replaced } => destroy_graphs(replaced)?,
        }
        match self.make_graph(submission) {
            Ok(graph) => {
                self.graphs.insert(key, graph);
                Ok(Some(graph))
            }
            Err(error) => self.keep_fewer_graphs(error).map(|()| None),
        }
    }

    /// Fails if the cause lies with the card, and not with the graphs.
    fn keep_fewer_graphs(&mut self, cause: DriverError) -> DriverResult<()> {
        self.synchronize()?;
        tracing::warn!(
            "{} will keep fewer CUDA graphs after {:?}, so decoding may be slower",
            self.id,
            cause.0
        );
        destroy_graphs(self.graphs.shrink())
    }
}

/// # Safety
///
/// As for [`Driver::run`]. The function must be the launch's kernel.
pub(super) unsafe fn launch_kernel(
    function: sys::CUfunction,
    launch: &KernelLaunch,
    stream: sys::CUstream,
) -> DriverResult<()> {
    let grid = (launch.blocks as u32, 1, 1);
    let block = (THREADS as u32, 1, 1);
    let parameters = &mut [launch.args.as_ptr().cast_mut().cast()];
    // SAFETY: the kernel takes one struct, which the driver only copies. The caller vouches for the rest.
    unsafe { cu::launch_kernel(function, grid, block, launch.shared_bytes as u32, stream, parameters) }
}

/// The graphs must have left their cache.
fn destroy_graphs(graphs: impl IntoIterator<Item = sys::CUgraphExec>) -> DriverResult<()> {
    // SAFETY: each is ours and is destroyed once. The driver lets one that is running finish.
    graphs.into_iter().try_for_each(|graph| unsafe { cu::graph::exec_destroy(graph) })
}

impl Driver for Cuda {
    fn allocate(&mut self, bytes: usize) -> Result<DeviceAddress> {
        // SAFETY: the memory is not read before it is written.
        let allocate = || unsafe { cu::malloc_sync(bytes) };
        self.call(|cuda| match allocate() {
            Err(error) if is_out_of_memory(&error) && !cuda.graphs.is_empty() => {
                cuda.keep_fewer_graphs(error)?;
                allocate()
            }
            allocated => allocated,
        })
    }

    unsafe fn free(&mut self, address: DeviceAddress) -> Result<()> {
        self.call(|cuda| {
            cuda.synchronize()?;
            destroy_graphs(cuda.graphs.clear())?;
            // SAFETY: the caller gives up an allocation, which no running work or graph uses any more.
            unsafe { cu::free_sync(address) }
        })
    }

    unsafe fn upload(&mut self, to: DeviceAddress, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range. From memory that is not pinned, the driver has taken the
        // bytes when it returns.
        self.call(|cuda| unsafe { cu::memcpy_htod_async(to, bytes, cuda.stream) })
    }

    unsafe fn download(&mut self, from: DeviceAddress, out: &mut [u8]) -> Result<()> {
        self.call(|cuda| {
            // SAFETY: the caller vouches for the range, and `out` stays borrowed until the copy is done.
            unsafe { cu::memcpy_dtoh_async(out, from, cuda.stream) }?;
            cuda.synchronize()
        })
    }

    unsafe fn run(&mut self, submission: &Submission) -> Result<()> {
        self.call(|cuda| {
            let graph = if submission.may_become_graph { cuda.graph_for(submission)? } else { None };
            if let Some(graph) = graph {
                // SAFETY: the graph is these very launches, for which the caller vouches.
                match unsafe { cu::graph::launch(graph, cuda.stream) } {
                    // A graph is uploaded at its first launch, before any of it runs.
                    Err(error) if is_out_of_memory(&error) => cuda.keep_fewer_graphs(error)?,
                    launched => return launched,
                }
            }
            // SAFETY: the caller vouches for the launches.
            unsafe { cuda.launch_each(submission) }
        })
    }

    fn wait(&mut self) -> Result<()> {
        self.call(|cuda| cuda.synchronize())
    }

    fn available_memory(&mut self) -> Result<usize> {
        // Where the memory is the host's, the driver counts the page cache as taken.
        if !self.has_dedicated_memory {
            return Ok(available_host_memory());
        }
        Ok(self.call(|_| cu::mem_get_info())?.0)
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        let closed = self.call(|cuda| {
            cuda.synchronize()?;
            destroy_graphs(cuda.graphs.clear())?;
            // SAFETY: nothing is running, and nothing uses either after this.
            unsafe { cuda.module.unload().and(cu::stream::destroy(cuda.stream)) }
        });
        if let Err(error) = closed {
            tracing::debug!("the CUDA device did not close cleanly: {error}");
        }
    }
}
