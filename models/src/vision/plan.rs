//! The size that an image is given to the tower in, by each publisher's rule.

use std::ops::RangeInclusive;

use super::config::{TowerConfig, TowerKind};

/// In pixels, patches, tokens or tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    pub fn square(side: usize) -> Self {
        Self { width: side, height: side }
    }

    pub fn area(self) -> usize {
        self.width * self.height
    }

    pub fn map(self, change: impl Fn(usize) -> usize) -> Self {
        Self { width: change(self.width), height: change(self.height) }
    }
}

/// How one image becomes tokens. The tower takes each *frame* apart: the whole image, or one tile of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ImagePlan {
    /// The pixels that the image is resized to first.
    pub(super) scaled: Size,
    /// The tiles that come before the whole image, if it is cut into any.
    pub(super) tiles: Option<Size>,
    /// The tokens of each frame.
    pub grid: Size,
}

impl ImagePlan {
    /// The plan for an upright image of this size. It keeps to the top of `budget`, if one frame does.
    pub(super) fn new(config: &TowerConfig, image: Size, budget: RangeInclusive<usize>) -> Self {
        let side = config.token_side();
        match config.kind {
            TowerKind::SmolVlm => tiled(config, image, *budget.end()),
            TowerKind::Qwen => stretched(image, side, budget),
            TowerKind::Glm4 => {
                let enlargement = (side as f64 / image.width.min(image.height) as f64).max(1.0);
                stretched(image.map(|length| (length as f64 * enlargement) as usize), side, budget)
            }
            TowerKind::Glm5 => padded(image, side, budget),
        }
    }

    pub fn frames(&self) -> usize {
        self.tiles.map_or(0, Size::area) + 1
    }

    pub fn tokens(&self) -> usize {
        self.frames() * self.grid.area()
    }

    /// Names the plan in the keys of stored caches.
    pub(super) fn identity(&self) -> String {
        let sizes = [self.scaled, self.tiles.unwrap_or(Size::square(0)), self.grid];
        sizes.map(|size| format!("{}x{}", size.width, size.height)).join(" ")
    }
}

/// Qwen's and GLM-4's rule: each side is stretched to whole tokens.
fn stretched(image: Size, side: usize, budget: RangeInclusive<usize>) -> ImagePlan {
    let pixels = |tokens: usize| (tokens * side * side) as f64;
    let mut grid = image.map(|length| (length as f64 / side as f64).round_ties_even() as usize);
    if grid.area() > *budget.end() {
        let shrink = (image.area() as f64 / pixels(*budget.end())).sqrt();
        grid = image.map(|length| ((length as f64 / shrink / side as f64) as usize).max(1));
    } else if grid.area() < *budget.start() {
        let growth = (pixels(*budget.start()) / image.area() as f64).sqrt();
        grid = image.map(|length| (length as f64 * growth / side as f64).ceil() as usize);
    }
    // A thin strip is over the budget even so, and is squeezed. The publishers refuse it.
    grid.width = grid.width.min(budget.end() / grid.height).max(1);
    grid.height = grid.height.min(budget.end() / grid.width);
    ImagePlan { scaled: grid.map(|tokens| tokens * side), tiles: None, grid }
}

/// GLM-5.3's rule: the image keeps its shape, and is padded to whole tokens.
fn padded(image: Size, side: usize, budget: RangeInclusive<usize>) -> ImagePlan {
    let covering = |size: Size| size.map(|length| length.div_ceil(side));
    let fewest_pixels = budget.start() * side * side;
    let mut grid = covering(image);
    if grid.area() < *budget.start() {
        let growth = (fewest_pixels as f64 / image.area() as f64).sqrt();
        grid = covering(image.map(|length| (length as f64 * growth).ceil() as usize));
    }
    if grid.area() > *budget.end() {
        let at_height =
            |height: usize| covering(Size { width: (image.width * height / image.height).max(1), height });
        let fitting = (1..=image.height).map(at_height).take_while(|grid| grid.area() <= *budget.end());
        grid = fitting.last().unwrap_or(Size { width: *budget.end(), height: 1 });
    }
    let canvas = grid.map(|tokens| tokens * side);
    let mut scale =
        (canvas.width as f64 / image.width as f64).min(canvas.height as f64 / image.height as f64);
    if image.area() >= fewest_pixels {
        scale = scale.min(1.0);
    }
    ImagePlan { scaled: image.map(|length| ((length as f64 * scale) as usize).max(1)), tiles: None, grid }
}

/// SmolVLM's rule: tiles, and then the whole. A smaller budget takes fewer tiles, down to none.
fn tiled(config: &TowerConfig, image: Size, most_tokens: usize) -> ImagePlan {
    let grid = Size::square(config.tile / config.token_side());
    let scaled_to = |longest| with_longest_side(image, longest).map(|length| length.max(1));
    let with_tiles = |longest: usize| {
        let scaled = with_even_shorter_side(scaled_to(longest));
        let covered = with_longest_side(scaled, longest.next_multiple_of(config.tile));
        ImagePlan { scaled, tiles: Some(covered.map(|length| length.div_ceil(config.tile).max(1))), grid }
    };
    let whole =
        ImagePlan { scaled: with_even_shorter_side(scaled_to(config.longest_side)), tiles: None, grid };
    let longest_sides = (config.tile + 1..=config.longest_side).rev().step_by(config.tile);
    longest_sides.map(with_tiles).find(|plan| plan.tokens() <= most_tokens).unwrap_or(whole)
}

fn with_longest_side(size: Size, longest: usize) -> Size {
    let aspect = size.width as f64 / size.height as f64;
    if size.width >= size.height {
        Size { width: longest, height: (longest as f64 / aspect) as usize }
    } else {
        Size { width: (longest as f64 * aspect) as usize, height: longest }
    }
}

fn with_even_shorter_side(size: Size) -> Size {
    let longest = size.width.max(size.height);
    size.map(|length| if length < longest { length.next_multiple_of(2) } else { length })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const KINDS: [(&str, TowerKind, usize); 4] = [
        ("qwen", TowerKind::Qwen, 16),
        ("glm4", TowerKind::Glm4, 14),
        ("glm5", TowerKind::Glm5, 14),
        ("smolvlm", TowerKind::SmolVlm, 16),
    ];

    fn published(kind: TowerKind, patch: usize) -> TowerConfig {
        let tower =
            json!({"depth": 1, "hidden_size": 8, "num_heads": 1, "patch_size": patch, "image_size": 512});
        let merge = (kind == TowerKind::SmolVlm).then_some(4);
        let processor = json!({"min_pixels": (kind == TowerKind::Qwen).then_some(65_536)});
        TowerConfig::from_json(kind, &json!({"vision_config": tower, "scale_factor": merge}), processor)
            .unwrap()
    }

    #[test]
    fn images_take_the_tokens_that_transformers_gives_them() {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/images/sizes.json");
        let recorded: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        for (name, kind, patch) in KINDS {
            let config = published(kind, patch);
            let cases: Vec<[usize; 4]> = serde_json::from_value(recorded[name].clone()).unwrap();
            for [width, height, columns, rows] in cases {
                let plan = ImagePlan::new(&config, Size { width, height }, config.tokens.clone());
                let expected = Size { width: columns, height: rows };
                assert_eq!(plan.tiles.unwrap_or(plan.grid), expected, "{name}, {width} x {height}");
            }
        }
    }

    #[test]
    fn any_shape_keeps_to_any_budget() {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut number = |bits: u32| (rng.usize(1..1 << bits) >> rng.u32(..bits)).max(1);
        for _ in 0..500 {
            let image = Size { width: number(16), height: number(16) };
            let most = number(13);
            for (name, kind, patch) in KINDS {
                let config = published(kind, patch);
                let plan = ImagePlan::new(&config, image, most.min(16)..=most);
                let least_possible = if kind == TowerKind::SmolVlm { 64 } else { 1 };
                let is_within = (1..=most.max(least_possible)).contains(&plan.tokens());
                assert!(is_within && plan.scaled.area() > 0, "{name}, {image:?}, {most}: {plan:?}");
            }
        }
    }
}
