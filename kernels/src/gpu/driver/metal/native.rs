//! Forwards to Metal. This is the only part of the Metal path that no test runs.

use std::ptr::NonNull;

use candle_core::{Error, bail};
use objc2::available;
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2_core_foundation::{CFNumber, CFRetained, CFString};
use objc2_foundation::NSString;
use objc2_io_kit::{
    IOObjectRelease, IORegistryEntryCreateCFProperty, IOServiceGetMatchingService, IOServiceMatching,
};
use objc2_metal::*;

use super::Metal;
use super::api::{CommandError, MetalApi, ResidencySet, Result};
use crate::gpu::driver::{DeviceAddress, DeviceInfo, KernelLaunch, LANES, THREADS};
use crate::weights::Blob;

const PAGE: usize = 16 << 10;
/// A Pro chip's cores, for a GPU that does not tell its own.
const USUAL_CORES: usize = 16;
/// Makes the GPU's driver give a busy kernel longer to yield to the display, before it ends the command buffer.
const RELAXED_WATCHDOG: &str = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT";

// Without CoreGraphics there is no default device.
#[link(name = "CoreGraphics", kind = "framework")]
unsafe extern "C" {}

type Object<T> = Retained<ProtocolObject<T>>;

/// A Metal object that one thread uses at a time.
pub struct Movable<T: ?Sized>(Object<T>);

// SAFETY: Metal's objects may move between threads. This is not `Sync`, so two never use one at once.
unsafe impl<T: ?Sized> Send for Movable<T> {}

pub struct Native {
    device: Object<dyn MTLDevice>,
    queue: Object<dyn MTLCommandQueue>,
    /// Metal sees no hazards between buffers that are reached by address, so this orders the command buffers.
    fence: Object<dyn MTLFence>,
}

pub struct Buffer {
    object: Movable<dyn MTLBuffer>,
    _mapped: Option<Blob>,
}

pub fn open() -> Result<(DeviceInfo, Metal<Native>)> {
    if !available!(macos = 15.0) {
        bail!("it needs macOS 15 or later");
    }
    if std::env::var_os(RELAXED_WATCHDOG).is_none() {
        // SAFETY: macOS's C library takes a lock in both `getenv` and `setenv`.
        unsafe { std::env::set_var(RELAXED_WATCHDOG, "1") };
    }
    autoreleasepool(|_| {
        let Some(device) = MTLCreateSystemDefaultDevice() else { bail!("this Mac has none") };
        // Apple7 brings SIMD-group matrices, and Metal 3 the addresses of buffers.
        if !device.supportsFamily(MTLGPUFamily::Apple7) || !device.supportsFamily(MTLGPUFamily::Metal3) {
            bail!("the kernels need Apple silicon, and this is {}", device.name());
        }
        let Some(queue) = device.newCommandQueue() else { bail!("it has no command queue") };
        let Some(fence) = device.newFence() else { bail!("it has no fence") };
        let set = device
            .newResidencySetWithDescriptor_error(&MTLResidencySetDescriptor::new())
            .map_err(Error::msg)?;
        queue.addResidencySet(&set);
        let name = device.name().to_string();
        Metal::new(Native { device, queue, fence }, Movable(set), name, gpu_cores().unwrap_or(USUAL_CORES))
    })
}

fn gpu_cores() -> Option<usize> {
    let key = CFString::from_static_str("gpu-core-count");
    // SAFETY: the name ends in a zero, a mutable dictionary is a dictionary, and port zero is the main one. Where no
    // service matches, its handle is zero, which both later calls refuse.
    let cores = unsafe {
        let matching = CFRetained::cast_unchecked(IOServiceMatching(c"AGXAccelerator".as_ptr())?);
        let service = IOServiceGetMatchingService(0, Some(matching));
        let cores = IORegistryEntryCreateCFProperty(service, Some(&key), None, 0);
        IOObjectRelease(service);
        cores?
    };
    usize::try_from(cores.downcast_ref::<CFNumber>()?.as_i64()?).ok().filter(|&cores| cores > 0)
}

impl Buffer {
    fn on_host(&self, address: DeviceAddress) -> *mut u8 {
        let Movable(buffer) = &self.object;
        buffer.contents().as_ptr().cast::<u8>().wrapping_add((address - buffer.gpuAddress()) as usize)
    }
}

impl MetalApi for Native {
    type Buffer = Buffer;
    type Library = Object<dyn MTLLibrary>;
    type Pipeline = Object<dyn MTLComputePipelineState>;
    type CommandBuffer = Movable<dyn MTLCommandBuffer>;
    type ResidencySet = Movable<dyn MTLResidencySet>;

    fn new_library(&self, source: &str) -> Result<Self::Library, String> {
        autoreleasepool(|_| {
            let options = MTLCompileOptions::new();
            options.setLanguageVersion(MTLLanguageVersion::Version3_0);
            options.setMathMode(MTLMathMode::Safe);
            options.setMathFloatingPointFunctions(MTLMathFloatingPointFunctions::Precise);
            let library =
                self.device.newLibraryWithSource_options_error(&NSString::from_str(source), Some(&options));
            library.map_err(|error| error.to_string())
        })
    }

    fn new_pipeline(&self, library: &Self::Library, name: &str) -> Result<Self::Pipeline, String> {
        autoreleasepool(|_| {
            let function = library.newFunctionWithName(&NSString::from_str(name)).ok_or("it is missing")?;
            let pipeline = self
                .device
                .newComputePipelineStateWithFunction_error(&function)
                .map_err(|error| error.to_string())?;
            if pipeline.threadExecutionWidth() != LANES || pipeline.maxTotalThreadsPerThreadgroup() < THREADS
            {
                return Err("this GPU's threadgroups are of another size".into());
            }
            Ok(pipeline)
        })
    }

    fn new_buffer(&self, bytes: usize) -> Option<(DeviceAddress, Buffer)> {
        let buffer = self.device.newBufferWithLength_options(bytes, MTLResourceOptions::StorageModeShared)?;
        Some((buffer.gpuAddress(), Buffer { object: Movable(buffer), _mapped: None }))
    }

    fn map(&self, bytes: &Blob) -> Option<(DeviceAddress, Buffer)> {
        let before = bytes.as_ptr().addr() % PAGE;
        let pages = NonNull::new(bytes.as_ptr().wrapping_sub(before).cast_mut().cast())?;
        let len = (before + bytes.len()).next_multiple_of(PAGE);
        let shared = MTLResourceOptions::StorageModeShared;
        // SAFETY: a file is mapped in whole pages, the clone below keeps it mapped, and no kernel writes weights.
        let buffer = unsafe {
            self.device.newBufferWithBytesNoCopy_length_options_deallocator(pages, len, shared, None)
        }?;
        Some((
            buffer.gpuAddress() + before as u64,
            Buffer { object: Movable(buffer), _mapped: Some(bytes.clone()) },
        ))
    }

    unsafe fn write(&self, buffer: &Buffer, to: DeviceAddress, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range, and that the GPU is idle.
        unsafe { buffer.on_host(to).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    unsafe fn read(&self, buffer: &Buffer, from: DeviceAddress, out: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range, and that the GPU is idle.
        unsafe { buffer.on_host(from).copy_to_nonoverlapping(out.as_mut_ptr(), out.len()) };
        Ok(())
    }

    unsafe fn commit(&self, launches: &[(&Self::Pipeline, &KernelLaunch)]) -> Result<Self::CommandBuffer> {
        autoreleasepool(|_| {
            let Some(commands) = self.queue.commandBuffer() else { bail!("Metal gave no command buffer") };
            let Some(encoder) = commands.computeCommandEncoderWithDispatchType(MTLDispatchType::Concurrent)
            else {
                bail!("Metal gave no encoder")
            };
            encoder.waitForFence(&self.fence);
            let along_x = |width| MTLSize { width, height: 1, depth: 1 };
            for (pipeline, launch) in launches {
                if !launch.is_concurrent {
                    encoder.memoryBarrierWithScope(MTLBarrierScope::Buffers);
                }
                encoder.setComputePipelineState(pipeline);
                // SAFETY: the arguments are copied, and every kernel has these two slots. The caller vouches for the
                // rest.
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
            encoder.updateFence(&self.fence);
            encoder.endEncoding();
            commands.commit();
            Ok(Movable(commands))
        })
    }

    fn wait(&self, Movable(commands): Self::CommandBuffer) -> Result<(), CommandError> {
        autoreleasepool(|_| {
            commands.waitUntilCompleted();
            let Some(error) = commands.error() else { return Ok(()) };
            Err(CommandError { code: error.code(), description: error.to_string() })
        })
    }

    fn working_set_bytes(&self) -> usize {
        self.device.recommendedMaxWorkingSetSize() as usize
    }
}

impl ResidencySet for Movable<dyn MTLResidencySet> {
    type Buffer = Buffer;

    fn add(&mut self, buffer: &Buffer) {
        self.0.addAllocation(ProtocolObject::from_ref(&*buffer.object.0));
    }

    fn remove(&mut self, buffer: &Buffer) {
        self.0.removeAllocation(ProtocolObject::from_ref(&*buffer.object.0));
    }

    fn commit(&mut self) {
        autoreleasepool(|_| self.0.commit());
    }

    fn request(&mut self) {
        autoreleasepool(|_| self.0.requestResidency());
    }

    fn end(&mut self) {
        autoreleasepool(|_| self.0.endResidency());
    }
}
