//! One image's way through the tower, in slices between which other work can run.
//!
//! A slice takes some of a frame's patches through one *stage*: from attention in one block up to attention in the
//! next. So each stage reads the keys and values that the last one stored, and two sets of them take turns.
//!
//! The patches are ordered token by token, so that merging them only reshapes their rows.

use std::collections::VecDeque;
use std::ops::Range;

use ruminate_kernels::{
    Coordinates, Format, KvRows, Matrix, PAGE_TOKENS, RowShape, Step, StepMetadata, Tensor,
};

use super::frames::Frames;
use super::plan::Size;
use super::tower::Tower;
use crate::error::{Error, Result};

pub struct TowerRun {
    frames: Frames,
    /// The patches of each frame.
    grid: Size,
    slice_patches: usize,
    frame: usize,
    stage: usize,
    next_patch: usize,
    /// The residual stream and the queries of each slice, the next one's first.
    waiting: VecDeque<(Tensor, Tensor)>,
    /// The keys and values that this stage reads.
    stored: [KvRows; 2],
    /// Those that it writes.
    storing: [KvRows; 2],
    features: Vec<f32>,
}

impl TowerRun {
    /// A slice has about `slice_patches` patches. The tower must be loaded whole.
    pub fn new(tower: &Tower, frames: Frames, slice_patches: usize) -> Result<Self> {
        let config = tower.config();
        let grid = frames.plan.grid.map(|tokens| tokens * config.merge);
        let shape = RowShape { heads: config.heads, width: config.head_width() };
        let rows = || KvRows::new(&tower.backend, shape, grid.area().div_ceil(PAGE_TOKENS));
        let slices = grid.area().div_ceil(slice_patches);
        Ok(Self {
            frames,
            grid,
            slice_patches: grid.area().div_ceil(slices).next_multiple_of(config.patches_per_token()),
            frame: 0,
            stage: 0,
            next_patch: 0,
            waiting: VecDeque::new(),
            stored: [rows()?, rows()?],
            storing: [rows()?, rows()?],
            features: Vec::new(),
        })
    }

    /// Runs the next slice. After the last, gives a row of features for each of the image's tokens.
    pub fn advance(&mut self, tower: &Tower) -> Result<Option<Matrix>> {
        let patches = self.next_patch..self.grid.area().min(self.next_patch + self.slice_patches);
        self.run_slice(tower, patches.clone())?;
        tower.backend.synchronize()?;
        self.next_patch = patches.end % self.grid.area();
        if self.next_patch == 0 {
            std::mem::swap(&mut self.stored, &mut self.storing);
            self.stage = (self.stage + 1) % (tower.blocks.len() + 1);
            self.frame += usize::from(self.stage == 0);
        }
        (self.frame == self.frames.plan.frames()).then(|| self.rounded_features(tower)).transpose()
    }

    fn run_slice(&mut self, tower: &Tower, patches: Range<usize>) -> Result<()> {
        let config = tower.config();
        let coordinates: Vec<_> =
            patches.clone().map(|patch| self.coordinates(patch, config.merge)).collect();
        let pages: Vec<u32> = (0..self.grid.area().div_ceil(PAGE_TOKENS) as u32).collect();
        let mut step = Step::default();
        step.push(&vec![0; patches.len()], patches.start, &pages, 0);
        step.set_coordinates(&coordinates);
        step.unmask(self.grid.area());
        let step = StepMetadata::new(&tower.backend, &step)?;

        let (residual, update) = if self.stage == 0 {
            self.embed(tower, &coordinates)?
        } else {
            let (residual, queries) = self.waiting.pop_front().expect("the last stage left each slice");
            let (residual, update) =
                tower.blocks[self.stage - 1].attend(&residual, &queries, &self.stored, &step)?;
            (residual, Some(update))
        };
        let next_block = tower.blocks.get(self.stage);
        let norm = next_block.map_or(&tower.last_norm, |block| &block.attention_norm);
        let (residual, normed) = match update {
            Some(update) => norm.add_norm(&residual, &update)?,
            None => (residual.clone(), norm.forward(&residual)?),
        };
        if let Some(block) = next_block {
            let angles = tower.rope.as_ref().map(|rope| rope.angles(&step));
            let queries = block.project(&normed, angles.as_ref(), &mut self.storing, &step)?;
            self.waiting.push_back((residual, queries));
        } else {
            let joined = normed.reshape(((), config.width * config.patches_per_token()))?;
            self.features.extend(tower.merger.forward(&joined)?.to_vec()?);
        }
        Ok(())
    }

    /// The patches' embeddings, and those of their places if the tower has learned any.
    fn embed(&self, tower: &Tower, patches: &[Coordinates]) -> Result<(Tensor, Option<Tensor>)> {
        let by_patch = |values| Tensor::new(&tower.backend, values, (patches.len(), ()));
        let places = tower.embedding.positions.as_ref().map(|table| by_patch(table.rows(patches, self.grid)));
        let pixels = by_patch(self.frames.pixels(tower.config(), self.frame, patches))?;
        Ok((tower.embedding.forward(&pixels)?, places.transpose()?))
    }

    fn coordinates(&self, patch: usize, merge: usize) -> Coordinates {
        let token = patch / (merge * merge);
        let within = patch % (merge * merge);
        let tokens_in_row = self.grid.width / merge;
        let row = token / tokens_in_row * merge + within / merge;
        let column = token % tokens_in_row * merge + within % merge;
        [0, row as u32, column as u32]
    }

    /// Features are used as they are cached, so that a cached image gives the same reply as a new one.
    fn rounded_features(&self, tower: &Tower) -> Result<Matrix> {
        if !self.features.iter().all(|value| value.is_finite()) {
            let fix = "its weights may be damaged; `ruminate doctor` checks the device";
            return Err(Error::Compute(format!("the vision tower gave NaN or infinite features; {fix}")));
        }
        let fits_f16 = self.features.iter().all(|value| value.abs() < 65_504.0);
        let format = if fits_f16 && !tower.backend.is_exact() { Format::F16 } else { Format::F32 };
        Ok(Matrix::from_values(format, tower.vision.weights.out_width, &self.features)?)
    }
}
