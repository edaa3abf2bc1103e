//! Rotary position embeddings.

use crate::cpu::context::Cpu;
use crate::cpu::view::View;

/// A step's angles, with a row for each token.
#[derive(Clone, Copy)]
pub struct Rotation<'a> {
    pub cos: View<'a>,
    pub sin: View<'a>,
    pub interleaved: bool,
}

impl Rotation<'_> {
    /// Copies one head, with its leading pairs rotated by its token's angles.
    pub fn apply(&self, token: usize, head: &[f32], out: &mut [f32]) {
        out.copy_from_slice(head);
        for (pair, (cos, sin)) in self.cos.row(token).iter().zip(self.sin.row(token)).enumerate() {
            let first = if self.interleaved { 2 * pair } else { pair };
            let second = first + if self.interleaved { 1 } else { self.cos.cols };
            out[first] = head[first] * cos - head[second] * sin;
            out[second] = head[first] * sin + head[second] * cos;
        }
    }
}

impl Cpu {
    /// The rows of `x` are tokens times heads.
    pub fn rope(&self, x: View, rotation: Rotation) -> Vec<f32> {
        let heads = x.rows / rotation.cos.rows;
        self.map_rows(x, |index, head, out| rotation.apply(index / heads, head, out))
    }
}
