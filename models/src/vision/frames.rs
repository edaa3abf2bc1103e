//! An image's pixels as the tower takes them: upright, resized, and padded or cut into tiles.

use fast_image_resize::FilterType;
use image::{DynamicImage, RgbImage, imageops};
use ruminate_kernels::Coordinates;

use super::config::{TowerConfig, TowerKind};
use super::image_file::{ImageFile, turned};
use super::plan::{ImagePlan, Size};
use super::resize::resized;

pub struct Frames {
    frames: Vec<RgbImage>,
    pub(super) plan: ImagePlan,
}

impl Frames {
    pub(super) fn new(config: &TowerConfig, file: &ImageFile, plan: ImagePlan) -> Result<Self, String> {
        let filter =
            if config.kind == TowerKind::SmolVlm { FilterType::Lanczos3 } else { FilterType::CatmullRom };
        // It is turned last, when it is small.
        let mut scaled =
            DynamicImage::from(resized(file.decode()?, turned(plan.scaled, file.orientation), filter));
        scaled.apply_orientation(file.orientation);
        let scaled = scaled.into_rgb8();
        let frames = match config.kind {
            TowerKind::SmolVlm => tiles_and_whole(scaled, plan.tiles, config.tile, filter),
            _ => vec![scaled],
        };
        Ok(Self { frames, plan })
    }

    /// The normalised pixels of some of a frame's patches, each by channel, row and column. Padding is black.
    pub(super) fn pixels(&self, config: &TowerConfig, frame: usize, patches: &[Coordinates]) -> Vec<f32> {
        let frame = &self.frames[frame];
        let side = config.patch as u32;
        let mut values = Vec::with_capacity(patches.len() * 3 * config.patch * config.patch);
        for &[_, row, column] in patches {
            for channel in 0..3 {
                let normalised =
                    |value: u8| (f32::from(value) / 255.0 - config.mean[channel]) / config.deviation[channel];
                for y in row * side..(row + 1) * side {
                    let value_at = |x| frame.get_pixel_checked(x, y).map_or(0, |pixel| pixel[channel]);
                    values.extend((column * side..(column + 1) * side).map(value_at).map(normalised));
                }
            }
        }
        values
    }
}

fn tiles_and_whole(
    mut image: RgbImage,
    tiles: Option<Size>,
    side: usize,
    filter: FilterType,
) -> Vec<RgbImage> {
    let mut frames = Vec::new();
    if let Some(tiles) = tiles {
        image = resized(image, tiles.map(|count| count * side), filter);
        for y in (0..image.height()).step_by(side) {
            for x in (0..image.width()).step_by(side) {
                frames.push(imageops::crop_imm(&image, x, y, side as u32, side as u32).to_image());
            }
        }
    }
    frames.push(resized(image, Size::square(side), filter));
    frames
}
