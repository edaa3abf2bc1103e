//! The start of a tower: a product with each patch's pixels, and the learned embedding of its place.

use ruminate_kernels::ops::{Linear, Norm};
use ruminate_kernels::{Backend, Coordinates, Format, Matrix, Tensor};

use super::config::TowerKind;
use super::plan::Size;
use super::tensors::{StoredLinear, StoredNorm, TowerWeights};
use crate::error::Result;

const KERNEL: &str = "v.patch_embd";
/// GGUF keeps the kernel of a video's second frame apart.
const SECOND_KERNEL: &str = "v.patch_embd.weight.1";
const POSITIONS: &str = "v.position_embd";
/// The sharpness of PyTorch's bicubic filter.
const CUBIC_A: f32 = -0.75;

pub struct StoredEmbedding {
    projection: StoredLinear,
    second_kernel: Option<Matrix>,
    /// The frames that the first kernel covers. A still image fills them all.
    frames: usize,
    patch_pixels: usize,
    norm: Option<StoredNorm>,
    positions: Option<Matrix>,
    is_bicubic: bool,
}

pub struct PatchEmbedding {
    projection: Linear,
    norm: Option<Norm>,
    pub positions: Option<PositionTable>,
}

impl StoredEmbedding {
    pub fn find(w: &TowerWeights) -> Result<Self> {
        let (kind, width, patch) = (w.config.kind, w.config.width, w.config.patch);
        let has_second = w.tensors.contains(SECOND_KERNEL);
        let frames = if kind == TowerKind::SmolVlm || has_second { 1 } else { 2 };
        let kernel = w.weight(KERNEL, &[width, 3, frames, patch, patch])?;
        let places = w.rows(POSITIONS).isqrt().pow(2);
        Ok(Self {
            projection: w.with_bias(KERNEL, kernel, width)?,
            second_kernel: has_second
                .then(|| w.tensors.matrix(SECOND_KERNEL, &[width, 3, patch, patch]))
                .transpose()?,
            frames,
            patch_pixels: patch * patch,
            norm: (kind == TowerKind::Glm4).then(|| w.norm("v.norm_embd", width)).transpose()?,
            positions: (kind != TowerKind::Glm5)
                .then(|| w.weight(POSITIONS, &[places, width]))
                .transpose()?,
            is_bicubic: kind == TowerKind::Glm4,
        })
    }

    pub fn load(&self, backend: &Backend) -> Result<PatchEmbedding> {
        let table = |table: &Matrix| -> Result<_> {
            let (side, width) = (table.rows().isqrt(), table.cols());
            Ok(PositionTable { values: table.values()?, side, width, is_bicubic: self.is_bicubic })
        };
        Ok(PatchEmbedding {
            projection: self.projection.load_as(self.still_kernel()?, backend)?,
            norm: self.norm.as_ref().map(|norm| norm.load(backend)).transpose()?,
            positions: self.positions.as_ref().map(table).transpose()?,
        })
    }

    /// The sum of the frames' kernels.
    fn still_kernel(&self) -> Result<Matrix> {
        let pixels = self.patch_pixels;
        let mut sums: Vec<f32> = Vec::new();
        for channel in self.projection.weight.values()?.chunks(self.frames * pixels) {
            sums.extend((0..pixels).map(|pixel| channel[pixel..].iter().step_by(pixels).sum::<f32>()));
        }
        if let Some(second) = &self.second_kernel {
            for (sum, value) in sums.iter_mut().zip(second.values()?) {
                *sum += value;
            }
        }
        Ok(Matrix::from_values(Format::F32, 3 * pixels, &sums)?)
    }
}

impl PatchEmbedding {
    pub fn forward(&self, pixels: &Tensor) -> Result<Tensor> {
        let embedded = self.projection.forward(pixels)?;
        Ok(match &self.norm {
            Some(norm) => norm.forward(&embedded)?,
            None => embedded,
        })
    }
}

/// The embeddings of a square of places, which is stretched over an image's patches.
pub struct PositionTable {
    values: Vec<f32>,
    side: usize,
    width: usize,
    is_bicubic: bool,
}

impl PositionTable {
    /// A row for each of these patches, in a frame of `grid` patches.
    pub fn rows(&self, patches: &[Coordinates], grid: Size) -> Vec<f32> {
        let mut rows = vec![0.0; patches.len() * self.width];
        for (out, &[_, row, column]) in rows.chunks_mut(self.width).zip(patches) {
            let columns = self.taps(column, grid.width);
            for (table_row, row_weight) in self.taps(row, grid.height) {
                for &(table_column, column_weight) in &columns {
                    let place = &self.values[(table_row * self.side + table_column) * self.width..];
                    for (out, value) in out.iter_mut().zip(place) {
                        *out += row_weight * column_weight * value;
                    }
                }
            }
        }
        rows
    }

    /// The places on one axis that make up patch `index` of `count`, each with its weight.
    fn taps(&self, index: u32, count: usize) -> Vec<(usize, f32)> {
        let last = self.side as f32 - 1.0;
        // The bicubic table lines up with the frame's edges, and the bilinear one with its outermost patches.
        let (centre, reach) = match self.is_bicubic {
            true => ((index as f32 + 0.5) * self.side as f32 / count as f32 - 0.5, -1..=2),
            false => (index as f32 * last / (count as f32 - 1.0).max(1.0), 0..=1),
        };
        let tap = |offset: i8| {
            let place = centre.floor() + f32::from(offset);
            let distance = (place - centre).abs();
            (place.clamp(0.0, last) as usize, if self.is_bicubic { cubic(distance) } else { 1.0 - distance })
        };
        reach.map(tap).filter(|&(_, weight)| weight != 0.0).collect()
    }
}

/// The cubic convolution kernel (Keys, 1981), up to a distance of two.
fn cubic(distance: f32) -> f32 {
    if distance <= 1.0 {
        ((CUBIC_A + 2.0) * distance - (CUBIC_A + 3.0)) * distance * distance + 1.0
    } else {
        CUBIC_A * (((distance - 5.0) * distance + 8.0) * distance - 4.0)
    }
}
