//! Launches rotary embedding, and the write to the KV cache that is fused with it (`source/rope.h`).

use candle_core::{Result, bail};

use crate::gpu::args::{self, Cache, JobKind, RowFormat};
use crate::gpu::driver::{LANES, WARPS};
use crate::gpu::queue::{DeviceBuffer, Gpu, KernelJob, address_of};
use crate::gpu::storage::{DeviceRows, DeviceStep, DeviceTensor};
use crate::spec::RotaryPair;

pub struct DeviceRope {
    frequencies: DeviceBuffer,
    axes: DeviceBuffer,
    pairs: usize,
    magnitude: f32,
    is_interleaved: bool,
}

impl DeviceRope {
    pub fn new(gpu: &Gpu, pairs: &[RotaryPair], magnitude: f32, is_interleaved: bool) -> Result<Self> {
        let frequencies: Vec<f32> = pairs.iter().map(|pair| pair.frequency).collect();
        let axes: Vec<u32> = pairs.iter().map(|pair| pair.axis as u32).collect();
        Ok(Self {
            frequencies: gpu.constant(&frequencies)?,
            axes: gpu.constant(&axes)?,
            pairs: pairs.len(),
            magnitude,
            is_interleaved,
        })
    }

    pub fn rotate(&self, x: &DeviceTensor, step: &DeviceStep) -> Result<DeviceTensor> {
        let (_, heads, width) = x.by_head();
        let out = DeviceTensor::empty(x.gpu(), x.shape())?;
        let rows = Cache {
            address: out.buffer().address(),
            format: RowFormat::F32 as u32,
            row_bytes: (width * size_of::<f32>()) as u32,
            heads: heads as u32,
            width: width as u32,
        };
        write_rows(
            Some(self),
            None,
            x,
            step,
            RowDestination { buffer: out.buffer(), rows, is_paged: false },
        )?;
        Ok(out)
    }
}

impl DeviceRows {
    /// Stores `plain` and then `x` in the step's slots, rotating `x` if there is a `rope`.
    pub fn store(
        &self,
        rope: Option<&DeviceRope>,
        plain: Option<&DeviceTensor>,
        x: &DeviceTensor,
        step: &DeviceStep,
    ) -> Result<()> {
        write_rows(
            rope,
            plain,
            x,
            step,
            RowDestination { buffer: self.buffer(), rows: self.args(step)?, is_paged: true },
        )
    }
}

struct RowDestination<'a> {
    buffer: &'a DeviceBuffer,
    rows: Cache,
    /// Whether a token's rows go to its slot, or follow the last token's.
    is_paged: bool,
}

fn write_rows(
    rope: Option<&DeviceRope>,
    plain: Option<&DeviceTensor>,
    x: &DeviceTensor,
    step: &DeviceStep,
    destination: RowDestination,
) -> Result<()> {
    let (tokens, heads, width) = x.by_head();
    let plain_width = plain.map_or(0, |plain| plain.by_head().2);
    let pairs = rope.map_or(0, |rope| rope.pairs);
    let fits = tokens == step.tokens()
        && heads == destination.rows.heads as usize
        && plain_width + width == destination.rows.width as usize
        && 2 * pairs <= width
        && plain.is_none_or(|plain| plain.by_head() == (tokens, heads, plain_width));
    if !fits {
        bail!("{:?} cannot be rotated into rows of {}", x.shape(), destination.rows.width);
    }
    let args = args::Rotate {
        plain: plain.map(DeviceTensor::rows).unwrap_or_default(),
        x: x.rows(),
        out: destination.rows,
        frequencies: address_of(rope.map(|rope| &rope.frequencies)),
        axes: address_of(rope.map(|rope| &rope.axes)),
        step: step.address(),
        rows: (tokens * heads) as u32,
        plain_width: plain_width as u32,
        pairs: pairs as u32,
        is_interleaved: rope.is_some_and(|rope| rope.is_interleaved).into(),
        is_paged: destination.is_paged.into(),
        magnitude: rope.map_or(1.0, |rope| rope.magnitude),
    };
    let warps = tokens * heads * (plain_width + width).div_ceil(LANES);
    let job = KernelJob::small(JobKind::Rotate, warps.div_ceil(WARPS), args);
    let reads = [Some(x.buffer()), plain.map(DeviceTensor::buffer), Some(step.buffer())];
    // SAFETY: the shapes were checked above, and the step's slots by `DeviceRows::args`.
    unsafe { x.gpu().job(job, &reads, &[Some(destination.buffer)]) };
    Ok(())
}
