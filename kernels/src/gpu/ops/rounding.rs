//! Launches the rounding of a product's input to eight bits (`source/inputs.h`). Integer tiles all read it from there.

use candle_core::Result;

use crate::gpu::args::{self, JobKind};
use crate::gpu::driver::THREADS;
use crate::gpu::queue::{DeviceBuffer, KernelJob};
use crate::gpu::storage::{DeviceTensor, ProductInput};

/// Columns that share a scale, and that one thread multiplies.
pub(super) const GROUP: usize = 32;
/// The size of `IntegerInputs`, which holds one group.
pub(super) const INTEGER_GROUP_BYTES: usize = 48;

/// Room for `x` rounded. Its width is a whole number of groups.
pub(super) fn rounded_buffer(x: &DeviceTensor) -> Result<DeviceBuffer> {
    x.gpu().scratch::<u8>(x.shape().elem_count() / GROUP * INTEGER_GROUP_BYTES)
}

/// `x` with its rounded values, which are computed unless it has them. Its width is a whole number of groups.
pub(super) fn with_rounded(x: &DeviceTensor) -> Result<DeviceTensor> {
    if x.rounded().is_some() {
        return Ok(x.clone());
    }
    let (tokens, heads, width) = x.by_head();
    let rounded = rounded_buffer(x)?;
    let args = args::Round {
        x: x.rows(),
        out: rounded.address(),
        rows: (tokens * heads) as u32,
        heads: heads as u32,
        width: width as u32,
        unused: 0,
    };
    let job = KernelJob::small(JobKind::Round, x.shape().elem_count().div_ceil(4 * THREADS), args);
    // SAFETY: the buffer was made to fit.
    unsafe { x.gpu().job(job, &[Some(x.buffer())], &[Some(&rounded)]) };
    Ok(x.with_product_input(Some(ProductInput::Rounded(rounded))))
}
