//! Metal's calls on CUDA's driver, for tests. The program that `RUMINATE_METAL_COMPILER` names turns the source on
//! its input into PTX.

use std::ffi::{CString, OsString};
use std::io::Write;
use std::process::{Command, Stdio};

use candle_core::bail;
use cudarc::driver::{result as cu, sys};

use super::Metal;
use super::api::{CommandError, MetalApi, ResidencySet, Result};
use crate::gpu::driver::cuda::{Context, explain, find, launch_kernel};
use crate::gpu::driver::{DeviceAddress, DeviceInfo, KernelLaunch};
use crate::weights::Blob;

/// After a fault the emulator refuses all work, as macOS does with this `MTLCommandBufferError`.
const ACCESS_REVOKED: isize = 4;

pub struct Emulated {
    compiler: OsString,
    stream: sys::CUstream,
    max_shared_bytes: usize,
    memory: usize,
    context: Context,
}

/// One of the driver's handles.
pub struct Handle<T>(T);

// SAFETY: the driver's handles may be used on any thread whose context is theirs, and each call binds it first.
unsafe impl Send for Emulated {}
// SAFETY: as above.
unsafe impl<T> Send for Handle<T> {}

/// The emulator keeps all memory within reach, so its set only frees what leaves it.
pub struct EmulatedSet(Context);

// SAFETY: as above.
unsafe impl Send for EmulatedSet {}

pub fn open() -> Result<(DeviceInfo, Metal<Emulated>)> {
    let Some(compiler) = std::env::var_os("RUMINATE_METAL_COMPILER") else {
        bail!("this build has no Metal support but that of `scripts/emulate metal`; use `--device cpu`")
    };
    let (device, card) = find(0)?;
    let context = Context::retain(device).map_err(explain)?;
    context.bind().map_err(explain)?;
    let cores = card.capabilities.multiprocessors;
    let api = Emulated {
        compiler,
        stream: cu::stream::create(cu::stream::StreamKind::NonBlocking).map_err(explain)?,
        max_shared_bytes: super::capabilities(cores).max_shared_bytes,
        memory: cu::mem_get_info().map_err(explain)?.1,
        context,
    };
    Metal::new(api, EmulatedSet(Context::retain(device).map_err(explain)?), card.name, cores)
}

impl Emulated {
    fn call<T>(&self, call: impl FnOnce() -> Result<T, cu::DriverError>) -> Result<T> {
        self.context.bind().and_then(|()| call()).map_err(explain)
    }

    fn compile(&self, source: &str) -> Result<CString> {
        let mut compiler = Command::new(&self.compiler)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        compiler.stdin.take().expect("it is piped").write_all(source.as_bytes())?;
        let output = compiler.wait_with_output()?;
        if !output.status.success() {
            bail!("{}", String::from_utf8_lossy(&output.stderr));
        }
        CString::new(output.stdout).map_err(candle_core::Error::wrap)
    }
}

impl MetalApi for Emulated {
    type Buffer = DeviceAddress;
    type Library = Handle<sys::CUmodule>;
    type Pipeline = Handle<sys::CUfunction>;
    type CommandBuffer = Result<()>;
    type ResidencySet = EmulatedSet;

    fn new_library(&self, source: &str) -> Result<Self::Library, String> {
        // SAFETY: the text ends in a zero.
        let load = |ptx: CString| self.call(|| unsafe { cu::module::load_data(ptx.as_ptr().cast()) });
        self.compile(source).and_then(load).map(Handle).map_err(|error| error.to_string())
    }

    fn new_pipeline(&self, library: &Self::Library, name: &str) -> Result<Self::Pipeline, String> {
        let name = CString::new(name).expect("a kernel's name is an identifier");
        // SAFETY: a module is never unloaded.
        let function = self.call(|| unsafe { cu::module::get_function(library.0, name) });
        function.map(Handle).map_err(|error| error.to_string())
    }

    fn new_buffer(&self, bytes: usize) -> Option<(DeviceAddress, DeviceAddress)> {
        // SAFETY: the memory is not read before it is written.
        let address = self.call(|| unsafe { cu::malloc_sync(bytes) }).ok()?;
        Some((address, address))
    }

    fn map(&self, _: &Blob) -> Option<(DeviceAddress, DeviceAddress)> {
        None
    }

    unsafe fn write(&self, _: &DeviceAddress, to: DeviceAddress, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range, and the emulator copies at once.
        self.call(|| unsafe { cu::memcpy_htod_async(to, bytes, self.stream) })
    }

    unsafe fn read(&self, _: &DeviceAddress, from: DeviceAddress, out: &mut [u8]) -> Result<()> {
        // SAFETY: as above.
        self.call(|| unsafe { cu::memcpy_dtoh_async(out, from, self.stream) })
    }

    /// The emulator's report shows each commit as a `sync`.
    unsafe fn commit(&self, launches: &[(&Self::Pipeline, &KernelLaunch)]) -> Result<Result<()>> {
        if launches.iter().any(|(_, launch)| launch.shared_bytes > self.max_shared_bytes) {
            bail!("a launch asks for more threadgroup memory than Metal has");
        }
        // Concurrent launches run last to first, so that one which depends on another fails.
        let stages = launches.chunk_by(|_, (_, next)| next.is_concurrent);
        Ok(self.call(|| {
            for (pipeline, launch) in stages.flat_map(|stage| stage.iter().rev()) {
                // SAFETY: the caller vouches for the launch.
                unsafe { launch_kernel(pipeline.0, launch, self.stream) }?;
            }
            // SAFETY: the stream is ours.
            unsafe { cu::stream::synchronize(self.stream) }
        }))
    }

    fn wait(&self, outcome: Result<()>) -> Result<(), CommandError> {
        let description = |error: candle_core::Error| error.to_string().lines().take(1).collect();
        outcome.map_err(|error| CommandError { code: ACCESS_REVOKED, description: description(error) })
    }

    fn working_set_bytes(&self) -> usize {
        self.memory
    }
}

impl ResidencySet for EmulatedSet {
    type Buffer = DeviceAddress;

    fn add(&mut self, _: &DeviceAddress) {}

    fn remove(&mut self, &address: &DeviceAddress) {
        // SAFETY: a buffer leaves the set once, when no launch uses it any more.
        if let Err(error) = self.0.bind().and_then(|()| unsafe { cu::free_sync(address) }) {
            tracing::debug!("a buffer was not freed: {}", explain(error));
        }
    }

    fn commit(&mut self) {}

    fn request(&mut self) {}

    fn end(&mut self) {}
}
