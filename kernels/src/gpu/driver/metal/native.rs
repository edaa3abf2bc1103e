//! Forwards to Metal. A list of launches is one command buffer, and all memory is shared with the host.
//!
//! This is the only part of the Metal path that the emulator does not run.

use std::collections::{BTreeMap, HashMap};
use std::ptr::NonNull;

use candle_core::{Error, Result, bail};
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2_foundation::NSString;
use objc2_metal::*;

use super::capabilities;
use crate::gpu::driver::{
    DeviceAddress, DeviceHealth, DeviceInfo, Driver, Kernel, LANES, Submission, THREADS,
};
use crate::weights::Blob;

const SOURCE: &str = include_str!(concat!(env!("OUT_DIR"), "/kernels.metal"));
const PAGE: usize = 16 << 10;
/// Metal does not tell how many cores a GPU has. This is the count of a Max chip.
const CORES: usize = 32;

// Without CoreGraphics there is no default device.
#[link(name = "CoreGraphics", kind = "framework")]
unsafe extern "C" {}

type Object<T> = Retained<ProtocolObject<T>>;

pub struct Metal {
    device: Object<dyn MTLDevice>,
    queue: Object<dyn MTLCommandQueue>,
    /// The compiled source. A failure shows at the first launch, where the start-up check logs it and turns to
    /// the CPU.
    library: std::result::Result<Object<dyn MTLLibrary>, String>,
    pipelines: HashMap<Kernel, Object<dyn MTLComputePipelineState>>,
    /// The buffers by the address that was handed out, each with the mapped bytes that it lies on, if it does.
    buffers: BTreeMap<DeviceAddress, (Object<dyn MTLBuffer>, Option<Blob>)>,
    running: Vec<Object<dyn MTLCommandBuffer>>,
}

// SAFETY: Metal's objects may move between threads, and `&mut self` keeps two from using them at once.
unsafe impl Send for Metal {}

impl Metal {
    pub fn open() -> Result<(DeviceInfo, Self)> {
        autoreleasepool(|_| {
            let Some(device) = MTLCreateSystemDefaultDevice() else { bail!("this Mac has none") };
            // Apple7 brings SIMD-group matrices, and Metal 3 the addresses of buffers.
            if !device.supportsFamily(MTLGPUFamily::Apple7) || !device.supportsFamily(MTLGPUFamily::Metal3) {
                bail!("the kernels need Apple silicon and macOS 13, and this is {}", device.name());
            }
            let options = MTLCompileOptions::new();
            options.setLanguageVersion(MTLLanguageVersion::Version3_0);
            #[allow(deprecated, reason = "its successor needs macOS 15")]
            options.setFastMathEnabled(false);
            let library =
                device.newLibraryWithSource_options_error(&NSString::from_str(SOURCE), Some(&options));
            let info = DeviceInfo {
                id: "metal".into(),
                name: device.name().to_string(),
                capabilities: capabilities(CORES, device.maxThreadgroupMemoryLength()),
                health: DeviceHealth::default(),
            };
            let metal = Self {
                queue: device.newCommandQueue().ok_or_else(|| Error::msg("it has no command queue"))?,
                device,
                library: library.map_err(|error| error.to_string().replace('\n', " ")),
                pipelines: HashMap::new(),
                buffers: BTreeMap::new(),
                running: Vec::new(),
            };
            Ok((info, metal))
        })
    }

    fn compile(&mut self, kernel: Kernel) -> Result<()> {
        if self.pipelines.contains_key(&kernel) {
            return Ok(());
        }
        let name = kernel.name();
        let refused =
            |cause: &dyn std::fmt::Display| Error::msg(format!("Metal cannot compile {name}: {cause}"));
        let library = self.library.as_ref().map_err(|cause| refused(cause))?;
        let function = library
            .newFunctionWithName(&NSString::from_str(name))
            .ok_or_else(|| refused(&"it is missing"))?;
        let pipeline = self
            .device
            .newComputePipelineStateWithFunction_error(&function)
            .map_err(|cause| refused(&cause))?;
        if pipeline.threadExecutionWidth() != LANES || pipeline.maxTotalThreadsPerThreadgroup() < THREADS {
            return Err(refused(&"this GPU's threadgroups are of another size"));
        }
        self.pipelines.insert(kernel, pipeline);
        Ok(())
    }

    /// Where the host sees an address, once the GPU is done with it.
    fn on_host(&mut self, address: DeviceAddress) -> Result<*mut u8> {
        self.wait()?;
        let Some((_, (buffer, _))) = self.buffers.range(..=address).next_back() else {
            bail!("no buffer holds {address:#x}")
        };
        Ok(buffer.contents().as_ptr().cast::<u8>().wrapping_add((address - buffer.gpuAddress()) as usize))
    }
}

impl Driver for Metal {
    fn allocate(&mut self, bytes: usize) -> Result<DeviceAddress> {
        let Some(buffer) =
            self.device.newBufferWithLength_options(bytes, MTLResourceOptions::StorageModeShared)
        else {
            bail!(
                "Metal has no room for {bytes} bytes; lower `--cache-tokens`, or use a smaller quantisation"
            )
        };
        let address = buffer.gpuAddress();
        self.buffers.insert(address, (buffer, None));
        Ok(address)
    }

    fn map(&mut self, bytes: &Blob) -> Option<DeviceAddress> {
        let before = bytes.as_ptr().addr() % PAGE;
        let pages = NonNull::new(bytes.as_ptr().wrapping_sub(before).cast_mut().cast())?;
        let len = (before + bytes.len()).next_multiple_of(PAGE);
        let shared = MTLResourceOptions::StorageModeShared;
        // SAFETY: a file is mapped in whole pages, the clone below keeps it mapped, and no kernel writes weights.
        let buffer = unsafe {
            self.device.newBufferWithBytesNoCopy_length_options_deallocator(pages, len, shared, None)
        }?;
        let address = buffer.gpuAddress() + before as u64;
        // The same bytes twice could get one address, and then the first to be freed would take both.
        (!self.buffers.contains_key(&address)).then(|| {
            self.buffers.insert(address, (buffer, Some(bytes.clone())));
            address
        })
    }

    unsafe fn free(&mut self, address: DeviceAddress) -> Result<()> {
        let waited = self.wait();
        self.buffers.remove(&address);
        waited
    }

    unsafe fn upload(&mut self, to: DeviceAddress, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range, and the GPU is idle.
        unsafe { self.on_host(to)?.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    unsafe fn download(&mut self, from: DeviceAddress, out: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range, and the GPU is idle.
        unsafe { self.on_host(from)?.copy_to_nonoverlapping(out.as_mut_ptr(), out.len()) };
        Ok(())
    }

    unsafe fn run(&mut self, submission: &Submission) -> Result<()> {
        autoreleasepool(|_| {
            submission.launches().try_for_each(|launch| self.compile(launch.kernel))?;
            let commands =
                self.queue.commandBuffer().ok_or_else(|| Error::msg("Metal gave no command buffer"))?;
            // The encoder is serial: each dispatch sees all that the one before it wrote.
            let encoder =
                commands.computeCommandEncoder().ok_or_else(|| Error::msg("Metal gave no encoder"))?;
            // Kernels reach buffers by address, so Metal must be told of them.
            for (buffer, mapped) in self.buffers.values() {
                let writes =
                    if mapped.is_some() { MTLResourceUsage::empty() } else { MTLResourceUsage::Write };
                encoder
                    .useResource_usage(ProtocolObject::from_ref(&**buffer), MTLResourceUsage::Read | writes);
            }
            let along_x = |width| MTLSize { width, height: 1, depth: 1 };
            for launch in submission.launches() {
                encoder.setComputePipelineState(&self.pipelines[&launch.kernel]);
                // SAFETY: the arguments are copied, and every kernel has these two slots. The caller vouches
                // for the rest.
                unsafe {
                    encoder.setBytes_length_atIndex(
                        NonNull::from(&launch.args[..]).cast(),
                        launch.args.len(),
                        0,
                    );
                    // Every kernel declares the memory, so one that uses none must be given some too.
                    encoder.setThreadgroupMemoryLength_atIndex(
                        launch.shared_bytes.max(1).next_multiple_of(16),
                        0,
                    );
                }
                encoder.dispatchThreadgroups_threadsPerThreadgroup(along_x(launch.blocks), along_x(THREADS));
            }
            encoder.endEncoding();
            commands.commit();
            self.running.push(commands);
            Ok(())
        })
    }

    fn wait(&mut self) -> Result<()> {
        autoreleasepool(|_| {
            let mut outcome = Ok(());
            for commands in self.running.drain(..) {
                commands.waitUntilCompleted();
                if let Some(error) = commands.error() {
                    outcome = Err(Error::msg(format!("Metal failed: {error}")));
                }
            }
            outcome
        })
    }

    fn available_memory(&mut self) -> Result<usize> {
        let taken: usize = self.buffers.values().map(|(buffer, _)| buffer.length()).sum();
        Ok((self.device.recommendedMaxWorkingSetSize() as usize).saturating_sub(taken))
    }
}
