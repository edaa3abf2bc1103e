//! Launches the jobs that treat each row alone: norms and rotations.

use candle_core::{Result, bail};

use super::args::{self, Cache, JobKind, RowFormat};
use super::driver::{LANES, THREADS, WARPS};
use super::kv::DeviceRows;
use super::queue::{Buffer, Gpu, address_of};
use super::recording::Job;
use super::step::DeviceStep;
use super::tensor::DeviceTensor;

/// A longer row is normalised by a whole block, and not by a warp.
const SHORT_ROW: usize = 512;

pub struct DeviceNorm {
    pub(super) weight: Buffer,
    /// With a bias it is a layer norm, which centres the values first.
    pub(super) bias: Option<Buffer>,
    pub(super) width: usize,
    pub(super) eps: f32,
}

impl DeviceNorm {
    pub fn new(gpu: &Gpu, weight: &[f32], bias: Option<&[f32]>, eps: f32) -> Result<Self> {
        let bias = bias.map(|bias| gpu.constant(&bias[..weight.len()])).transpose()?;
        Ok(Self { weight: gpu.constant(weight)?, bias, width: weight.len(), eps })
    }

    pub fn gpu(&self) -> &Gpu {
        self.weight.gpu()
    }

    pub fn forward(&self, x: &DeviceTensor) -> Result<DeviceTensor> {
        self.launch(x, None, None)
    }

    /// The sum, and its norm.
    pub fn add_norm(&self, x: &DeviceTensor, update: &DeviceTensor) -> Result<(DeviceTensor, DeviceTensor)> {
        let sum = DeviceTensor::empty(self.gpu(), x.shape())?;
        let normed = self.launch(x, Some(update), Some(&sum))?;
        Ok((sum, normed))
    }

    fn launch(
        &self,
        x: &DeviceTensor,
        update: Option<&DeviceTensor>,
        sum: Option<&DeviceTensor>,
    ) -> Result<DeviceTensor> {
        let (tokens, heads, width) = x.by_head();
        if width != self.width || update.is_some_and(|update| update.shape() != x.shape()) {
            bail!("a norm of {} values was given {:?}", self.width, x.shape());
        }
        let threads_per_row = if width <= SHORT_ROW || self.bias.is_some() { LANES } else { THREADS };
        let out = DeviceTensor::empty(self.gpu(), x.shape())?;
        let sum = sum.map(DeviceTensor::buffer);
        let args = args::Norm {
            x: x.rows(),
            update: update.map(DeviceTensor::rows).unwrap_or_default(),
            weight: self.weight.address(),
            bias: address_of(self.bias.as_ref()),
            sum: address_of(sum),
            out: out.buffer().address(),
            rows: (tokens * heads) as u32,
            heads: heads as u32,
            width: width as u32,
            threads_per_row: threads_per_row as u32,
            is_centred: self.bias.is_some().into(),
            eps: self.eps,
        };
        let job = Job::small(JobKind::Norm, (tokens * heads).div_ceil(THREADS / threads_per_row), args);
        let reads = [Some(x.buffer()), update.map(DeviceTensor::buffer)];
        // SAFETY: all four tensors have one shape, whose width is that of the weight and the bias.
        unsafe { self.gpu().job(job, &reads, &[Some(out.buffer()), sum]) };
        Ok(out)
    }
}

pub struct DeviceRope {
    frequencies: Buffer,
    pairs: usize,
    magnitude: f32,
    is_interleaved: bool,
}

impl DeviceRope {
    pub fn new(gpu: &Gpu, frequencies: &[f32], magnitude: f32, is_interleaved: bool) -> Result<Self> {
        Ok(Self {
            frequencies: gpu.constant(frequencies)?,
            pairs: frequencies.len(),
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
        write_rows(Some(self), None, x, step, Target { buffer: out.buffer(), rows, is_paged: false })?;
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
            Target { buffer: self.buffer(), rows: self.args(step)?, is_paged: true },
        )
    }
}

struct Target<'a> {
    buffer: &'a Buffer,
    rows: Cache,
    /// Whether a token's rows go to its slot, or follow the last token's.
    is_paged: bool,
}

fn write_rows(
    rope: Option<&DeviceRope>,
    plain: Option<&DeviceTensor>,
    x: &DeviceTensor,
    step: &DeviceStep,
    target: Target,
) -> Result<()> {
    let (tokens, heads, width) = x.by_head();
    let plain_width = plain.map_or(0, |plain| plain.by_head().2);
    let pairs = rope.map_or(0, |rope| rope.pairs);
    let fits = tokens == step.tokens()
        && heads == target.rows.heads as usize
        && plain_width + width == target.rows.width as usize
        && 2 * pairs <= width
        && plain.is_none_or(|plain| plain.by_head() == (tokens, heads, plain_width));
    if !fits {
        bail!("{:?} cannot be rotated into rows of {}", x.shape(), target.rows.width);
    }
    let args = args::Rotate {
        plain: plain.map(DeviceTensor::rows).unwrap_or_default(),
        x: x.rows(),
        out: target.rows,
        frequencies: address_of(rope.map(|rope| &rope.frequencies)),
        step: step.address(),
        rows: (tokens * heads) as u32,
        plain_width: plain_width as u32,
        pairs: pairs as u32,
        is_interleaved: rope.is_some_and(|rope| rope.is_interleaved).into(),
        is_paged: target.is_paged.into(),
        magnitude: rope.map_or(1.0, |rope| rope.magnitude),
    };
    let job = Job::small(JobKind::Rotate, (tokens * heads).div_ceil(WARPS), args);
    let reads = [Some(x.buffer()), plain.map(DeviceTensor::buffer), Some(step.buffer())];
    // SAFETY: the shapes were checked above, and the step's slots by `DeviceRows::args`.
    unsafe { x.gpu().job(job, &reads, &[Some(target.buffer)]) };
    Ok(())
}
