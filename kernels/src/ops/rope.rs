//! Rotary position embedding.

use std::cell::OnceCell;

use candle_core::Result;
use candle_nn::rotary_emb::{rope_i_slow, rope_slow};

use crate::backend::{Backend, Implementation, Op};
use crate::cpu::{Rotation, View, on_host, with_view};
use crate::gpu::DeviceRope;
use crate::spec::RotaryPair;
use crate::storage::{KvRows, KvStore, StepMetadata, Tensor};

/// Rotates the first `2 * pairs.len()` values of each head.
pub struct Rope {
    pairs: Vec<RotaryPair>,
    magnitude: f32,
    /// Whether a pair is two neighbours, or one value from each half.
    interleaved: bool,
    backend: Backend,
    on_device: Option<DeviceRope>,
}

/// A step's rotations. The host computes them once for all layers; a GPU computes them where it uses them.
pub struct Angles<'a> {
    rope: &'a Rope,
    step: &'a StepMetadata<'a>,
    cos_and_sin: OnceCell<[Vec<f32>; 2]>,
}

impl Rope {
    pub fn new(backend: &Backend, pairs: Vec<RotaryPair>, magnitude: f32, interleaved: bool) -> Result<Self> {
        let on_device = match backend.implementation(Op::Rope) {
            Implementation::Gpu(gpu) => Some(DeviceRope::new(gpu, &pairs, magnitude, interleaved)?),
            Implementation::Cpu | Implementation::Portable => None,
        };
        Ok(Self { pairs, magnitude, interleaved, backend: backend.clone(), on_device })
    }

    pub fn angles<'a>(&'a self, step: &'a StepMetadata<'a>) -> Angles<'a> {
        Angles { rope: self, step, cos_and_sin: OnceCell::new() }
    }
}

impl Angles<'_> {
    /// Maps `[tokens, heads, width]` to the same.
    pub fn rotate(&self, x: &Tensor) -> Result<Tensor> {
        if let Some(rope) = &self.rope.on_device {
            let step = self.step.on_device()?;
            return Ok(rope.rotate(&x.on_gpu(step.gpu())?, step)?.into());
        }
        let x = x.on_host()?;
        if self.rope.backend.implementation(Op::Rope) == Implementation::Portable {
            return Ok(self.portable(&x)?.into());
        }
        let y = with_view(&x, |x| self.rope.backend.cpu.rope(x, self.rotation()))?;
        Ok(on_host(y, x.shape())?.into())
    }

    /// Stores a row for each head in the step's slots: `plain` as it is, and then `x` rotated. Both are
    /// `[tokens, heads, _]`.
    pub fn rotate_and_store(&self, plain: Option<&Tensor>, x: &Tensor, rows: &mut KvRows) -> Result<()> {
        let (tokens, heads, width) = x.shape().dims3()?;
        let plain_width = plain.map_or(Ok(0), |plain| plain.dim(2))?;
        rows.check_shape((tokens, heads, plain_width + width), self.step)?;
        match (&mut rows.store, self.rope.backend.implementation(Op::Rope)) {
            (KvStore::Device(device), Implementation::Gpu(gpu)) => {
                let plain = plain.map(|plain| plain.on_gpu(gpu)).transpose()?;
                device.store(
                    self.rope.on_device.as_ref(),
                    plain.as_ref(),
                    &x.on_gpu(gpu)?,
                    self.step.on_device()?,
                )
            }
            (KvStore::Host(host), Implementation::Cpu) => {
                let rotation = self.rotation();
                let x = x.on_host()?;
                let mut store = |plain: Option<View>| {
                    with_view(&x, |x| {
                        host.write(self.step.slots(), |token, head, out| {
                            let row = token * heads + head;
                            if let Some(plain) = plain {
                                out[..plain_width].copy_from_slice(plain.row(row));
                            }
                            rotation.apply(token, x.row(row), &mut out[plain_width..]);
                        });
                    })
                };
                match plain {
                    Some(plain) => with_view(&plain.on_host()?, |plain| store(Some(plain)))?,
                    None => store(None),
                }
            }
            _ => {
                let mut whole = self.rotate(x)?.on_host()?;
                if let Some(plain) = plain {
                    whole = candle_core::Tensor::cat(&[plain.on_host()?, whole], 2)?;
                }
                rows.write(&whole.into(), self.step)
            }
        }
    }

    fn portable(&self, x: &candle_core::Tensor) -> Result<candle_core::Tensor> {
        let pairs = self.rope.pairs.len();
        let (tokens, _, width) = x.dims3()?;
        let [cos, sin] = self.cos_and_sin().clone().map(|values| on_host(values, (tokens, pairs)));
        let rotate = if self.rope.interleaved { rope_i_slow } else { rope_slow };
        let front = x.narrow(2, 0, 2 * pairs)?.transpose(0, 1)?.unsqueeze(0)?.contiguous()?;
        let front = rotate(&front, &cos?, &sin?)?.squeeze(0)?.transpose(0, 1)?;
        if 2 * pairs == width {
            return Ok(front);
        }
        candle_core::Tensor::cat(&[front, x.narrow(2, 2 * pairs, width - 2 * pairs)?], 2)
    }

    fn rotation(&self) -> Rotation<'_> {
        let [cos, sin] = self.cos_and_sin().each_ref().map(|values| View::new(values, self.rope.pairs.len()));
        Rotation { cos, sin, interleaved: self.rope.interleaved }
    }

    fn cos_and_sin(&self) -> &[Vec<f32>; 2] {
        self.cos_and_sin.get_or_init(|| {
            let mut cos = Vec::new();
            let mut sin = Vec::new();
            for coordinates in self.step.step.coordinates() {
                for pair in &self.rope.pairs {
                    let (sine, cosine) = (coordinates[pair.axis as usize] as f32 * pair.frequency).sin_cos();
                    cos.push(cosine * self.rope.magnitude);
                    sin.push(sine * self.rope.magnitude);
                }
            }
            [cos, sin]
        })
    }
}
