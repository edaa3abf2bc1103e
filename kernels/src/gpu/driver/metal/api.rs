//! The calls into Metal. They decide nothing, as they are the only part that runs on a Mac alone.

use crate::gpu::driver::{DeviceAddress, KernelLaunch};
use crate::weights::Blob;

pub type Result<T, E = candle_core::Error> = std::result::Result<T, E>;

/// Why a command buffer failed.
#[derive(Clone, Debug)]
pub struct CommandError {
    /// An `MTLCommandBufferError`.
    pub code: isize,
    pub description: String,
}

pub trait MetalApi: Send + 'static {
    type Buffer: Send;
    type Library: Send;
    type Pipeline: Send;
    type CommandBuffer: Send;
    type ResidencySet: ResidencySet<Buffer = Self::Buffer>;

    /// The errors here are the compiler's words.
    fn new_library(&self, source: &str) -> Result<Self::Library, String>;

    fn new_pipeline(&self, library: &Self::Library, name: &str) -> Result<Self::Pipeline, String>;

    fn new_buffer(&self, bytes: usize) -> Option<(DeviceAddress, Self::Buffer)>;

    /// A buffer that lies on these bytes, and keeps them mapped. The address is that of the first.
    fn map(&self, bytes: &Blob) -> Option<(DeviceAddress, Self::Buffer)>;

    /// # Safety
    ///
    /// The range must lie within the buffer, and the GPU must be idle.
    unsafe fn write(&self, buffer: &Self::Buffer, to: DeviceAddress, bytes: &[u8]) -> Result<()>;

    /// # Safety
    ///
    /// As for [`Self::write`].
    unsafe fn read(&self, buffer: &Self::Buffer, from: DeviceAddress, out: &mut [u8]) -> Result<()>;

    /// Starts one command buffer, which runs after all earlier ones.
    ///
    /// # Safety
    ///
    /// The launches must stay within buffers that are resident, and that live until it is done.
    unsafe fn commit(&self, launches: &[(&Self::Pipeline, &KernelLaunch)]) -> Result<Self::CommandBuffer>;

    fn wait(&self, commands: Self::CommandBuffer) -> Result<(), CommandError>;

    /// The most memory that Metal recommends using.
    fn working_set_bytes(&self) -> usize;
}

/// The buffers that kernels may reach by their addresses. It is attached to the command queue.
pub trait ResidencySet: Send + 'static {
    type Buffer;

    fn add(&mut self, buffer: &Self::Buffer);

    fn remove(&mut self, buffer: &Self::Buffer);

    /// Additions and removals count only after this.
    fn commit(&mut self);

    /// Wires the buffers, for about a second.
    fn request(&mut self);

    fn end(&mut self);
}
