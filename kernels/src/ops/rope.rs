//! Rotary position embedding.

use candle_core::{Result, Tensor};
use candle_nn::rotary_emb::{rope_i, rope_i_slow, rope_slow, rope_thd};

use crate::backend::{Backend, Body, Op};
use crate::cpu::{Rotation, View, on_host, with_view, with_views};
use crate::kv::{KvRows, Store};
use crate::prepared::PreparedStep;

/// Rotates the first `2 * frequencies.len()` values of each head.
pub struct Rope {
    frequencies: Vec<f32>,
    magnitude: f32,
    /// Whether a pair is two neighbours, or one value from each half.
    interleaved: bool,
    backend: Backend,
}

/// A step's rotations, computed once for all layers.
pub struct Angles<'a> {
    rope: &'a Rope,
    step: &'a PreparedStep<'a>,
    cos: Tensor,
    sin: Tensor,
}

impl Rope {
    pub fn new(backend: &Backend, frequencies: Vec<f32>, magnitude: f32, interleaved: bool) -> Self {
        Self { frequencies, magnitude, interleaved, backend: backend.clone() }
    }

    pub fn angles<'a>(&'a self, step: &'a PreparedStep<'a>) -> Result<Angles<'a>> {
        let mut cos = Vec::new();
        let mut sin = Vec::new();
        for position in step.step.positions() {
            for frequency in &self.frequencies {
                let (sine, cosine) = (position as f32 * frequency).sin_cos();
                cos.push(cosine * self.magnitude);
                sin.push(sine * self.magnitude);
            }
        }
        let dims = (step.step.tokens().len(), self.frequencies.len());
        let table = |values| Tensor::from_vec(values, dims, &self.backend.device);
        Ok(Angles { rope: self, step, cos: table(cos)?, sin: table(sin)? })
    }
}

impl Angles<'_> {
    /// Maps `[tokens, heads, width]` to the same.
    pub fn rotate(&self, x: &Tensor) -> Result<Tensor> {
        let backend = &self.rope.backend;
        let body = backend.body(Op::Rope);
        if body == Body::Cpu {
            let y = self.with_rotation(x, |rotation, x| backend.cpu.rope(x, rotation))?;
            return on_host(y, x.shape());
        }
        let rotated = 2 * self.cos.dim(1)?;
        let width = x.dim(2)?;
        let front = x.narrow(2, 0, rotated)?.unsqueeze(0)?;
        let by_head = |rotate: fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>| {
            rotate(&front.transpose(1, 2)?.contiguous()?, &self.cos, &self.sin)?.transpose(1, 2)
        };
        let front = match body {
            Body::Gpu if self.rope.interleaved => by_head(rope_i)?,
            Body::Gpu => rope_thd(&front.contiguous()?, &self.cos, &self.sin)?,
            _ if self.rope.interleaved => by_head(rope_i_slow)?,
            _ => by_head(rope_slow)?,
        };
        let front = front.squeeze(0)?;
        if rotated == width {
            return Ok(front);
        }
        Tensor::cat(&[front, x.narrow(2, rotated, width - rotated)?], 2)
    }

    /// Stores a row for each head in the step's slots: `plain` as it is, and then `x` rotated. Both are
    /// `[tokens, heads, _]`.
    pub fn rotate_and_store(&self, plain: Option<&Tensor>, x: &Tensor, rows: &mut KvRows) -> Result<()> {
        let (tokens, heads, width) = x.dims3()?;
        let plain_width = plain.map_or(Ok(0), |plain| plain.dim(2))?;
        rows.check_shape((tokens, heads, plain_width + width), self.step)?;
        if let Store::Host(host) = &mut rows.store
            && self.rope.backend.body(Op::Rope) == Body::Cpu
        {
            let mut store = |plain: Option<View>| {
                self.with_rotation(x, |rotation, x| {
                    host.write(self.step.slots(), |token, head, out| {
                        let row = token * heads + head;
                        if let Some(plain) = plain {
                            out[..plain_width].copy_from_slice(plain.row(row));
                        }
                        rotation.apply(token, x.row(row), &mut out[plain_width..]);
                    });
                })
            };
            return match plain {
                Some(plain) => with_view(plain, |plain| store(Some(plain)))?,
                None => store(None),
            };
        }
        let rotated = self.rotate(x)?;
        match plain {
            Some(plain) => rows.write(&Tensor::cat(&[plain, &rotated], 2)?, self.step),
            None => rows.write(&rotated, self.step),
        }
    }

    fn with_rotation<R>(&self, x: &Tensor, run: impl FnOnce(Rotation, View) -> R) -> Result<R> {
        let interleaved = self.rope.interleaved;
        with_views(&self.cos, &self.sin, |cos, sin| {
            with_view(x, |x| run(Rotation { cos, sin, interleaved }, x))
        })?
    }
}
