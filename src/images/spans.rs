//! Where a prompt's images are, and what that makes of its tokens' keys and coordinates.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use ruminate_kernels::Coordinates;
use ruminate_models::vision::Size;

use super::image::Image;
use super::planner::{ImagePlanner, PlannedImage};
use crate::cache::Hash;
use crate::error::{Error, Result};

/// No vocabulary reaches this bit, so no text has the keys of an image.
const KEY_BIT: u32 = 1 << 31;

pub fn is_image_key(token: u32) -> bool {
    token & KEY_BIT != 0
}

/// The placeholders of one frame of an image.
#[derive(Clone)]
pub struct ImageSpan {
    pub tokens: Range<usize>,
    pub image: Arc<PlannedImage>,
    /// The row of the image's features that stands for the first token.
    pub first_feature: usize,
    /// The first token's position, which is behind its index once an image has taken fewer positions than tokens.
    position: usize,
    /// The tokens' rows and columns, if the model gives them any.
    grid: Option<Size>,
}

impl ImageSpan {
    /// The coordinates of a token that is in this span, or in the text after it.
    fn coordinates(&self, index: usize) -> Coordinates {
        let offset = index - self.tokens.start;
        let offsets = match self.grid {
            Some(grid) if index < self.tokens.end => [0, offset / grid.width, offset % grid.width],
            Some(grid) => [grid.width.max(grid.height) + index - self.tokens.end; 3],
            None => [offset; 3],
        };
        offsets.map(|offset| (self.position + offset) as u32)
    }
}

#[derive(Clone, Default)]
pub struct ImageSpans {
    /// In the prompt's order.
    spans: Vec<ImageSpan>,
    placeholder: u32,
}

impl ImageSpans {
    /// Gives a raw prompt's runs of placeholders to these images, in order.
    pub fn in_raw_prompt(
        planner: &ImagePlanner,
        tokens: &[u32],
        images: &[Image],
        root: &Hash,
    ) -> Result<Self> {
        let runs = planner.placeholder_runs(tokens);
        let mut spans = Self::default();
        for image in images {
            let left = &runs[spans.spans.len()..];
            let planned = planner.plan_for_runs(image, left, root)?;
            for (frame, run) in left.iter().take(planned.plan.frames()).enumerate() {
                spans.push(planner, run.start, &planned, frame);
            }
        }
        if let Some(run) = runs.get(spans.spans.len()) {
            let problem =
                format!("has placeholders at token {} that no image is left for; add one", run.start);
            return Err(Error::invalid("prompt", problem));
        }
        Ok(spans)
    }

    /// Adds a frame whose placeholders start at token `start`, after all earlier ones.
    pub fn push(&mut self, planner: &ImagePlanner, start: usize, image: &Arc<PlannedImage>, frame: usize) {
        let grid = image.plan.grid;
        self.placeholder = planner.vision.placeholder;
        self.spans.push(ImageSpan {
            tokens: start..start + grid.area(),
            image: image.clone(),
            first_feature: frame * grid.area(),
            position: self.coordinates_of(start)[0] as usize,
            grid: planner.vision.has_grid_positions().then_some(grid),
        });
    }

    pub fn images(&self) -> impl Iterator<Item = &PlannedImage> {
        self.spans.iter().filter(|span| span.first_feature == 0).map(|span| &*span.image)
    }

    /// The spans that have any of these tokens.
    pub fn within(&self, tokens: Range<usize>) -> impl Iterator<Item = &ImageSpan> {
        let first = self.spans.partition_point(|span| span.tokens.end <= tokens.start);
        self.spans[first..].iter().take_while(move |span| span.tokens.start < tokens.end)
    }

    /// The tokens as the cache knows them. Each placeholder becomes 31 further bits of its image's hash.
    pub fn keyed(&self, tokens: &[u32]) -> Vec<u32> {
        let mut keyed = tokens.to_vec();
        for span in self.within(0..tokens.len()) {
            let mut bits = blake3::Hasher::new_keyed(span.image.key.as_bytes()).finalize_xof();
            bits.set_position((span.first_feature * size_of::<u32>()) as u64);
            let keys = &mut keyed[span.tokens.start..span.tokens.end.min(tokens.len())];
            bits.fill(bytemuck::cast_slice_mut(keys));
            for key in keys {
                *key |= KEY_BIT;
            }
        }
        keyed
    }

    /// The reverse of [`Self::keyed`], for one token.
    pub fn token_id(&self, token: u32) -> u32 {
        if is_image_key(token) { self.placeholder } else { token }
    }

    /// The tokens without their placeholders, which are not to be drafted or penalised.
    pub fn text_of<'a>(&self, tokens: &'a [u32]) -> Cow<'a, [u32]> {
        if self.spans.is_empty() {
            return tokens.into();
        }
        tokens.iter().copied().filter(|&token| token != self.placeholder).collect()
    }

    pub fn coordinates(&self, tokens: Range<usize>) -> Vec<Coordinates> {
        tokens.map(|index| self.coordinates_of(index)).collect()
    }

    fn coordinates_of(&self, index: usize) -> Coordinates {
        let begun = &self.spans[..self.spans.partition_point(|span| span.tokens.start <= index)];
        begun.last().map_or([index as u32; 3], |span| span.coordinates(index))
    }
}

impl fmt::Debug for ImageSpans {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.spans.iter().map(|span| &span.tokens)).finish()
    }
}
