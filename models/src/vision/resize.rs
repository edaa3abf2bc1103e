//! Resizes an image as Pillow does, on which the publishers' processors stand.

use std::iter::zip;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::F32x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;

use super::plan::Size;

const STRIP_PIXELS: u32 = 32;

/// The width changes first, as in Pillow before version 13. Each pass rounds and clips, so the order shows.
pub fn resized(image: RgbImage, size: Size, filter: FilterType) -> RgbImage {
    let height = image.height();
    let narrowed = resized_once(image, size.width as u32, height, filter);
    resized_once(narrowed, size.width as u32, size.height as u32, filter)
}

/// Changes the width or the height. It works in floats, as the crate's integers are often a level off Pillow's.
fn resized_once(image: RgbImage, width: u32, height: u32, filter: FilterType) -> RgbImage {
    const FITS: &str = "a strip's buffer has its size";
    if image.dimensions() == (width, height) {
        return image;
    }
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
    let mut resizer = Resizer::new();
    let mut out = RgbImage::new(width, height);
    let mut values = Vec::new();
    let keeps_height = image.height() == height;
    for (from, to) in zip(strips(&image, keeps_height), strips(&out, keeps_height)) {
        values.clear();
        for row in from.rows() {
            values.extend(image.as_raw()[row].iter().copied().map(f32::from));
        }
        let source = TypedImageRef::<F32x3>::from_buffer(from.width, from.height, cast_slice(&values));
        let mut results = vec![0f32; 3 * (to.width * to.height) as usize];
        let target = TypedImage::<F32x3>::from_buffer(to.width, to.height, cast_slice_mut(&mut results));
        resizer.resize_typed(&source.expect(FITS), &mut target.expect(FITS), &options).expect(FITS);
        for (row, results) in zip(to.rows(), results.chunks(3 * to.width as usize)) {
            for (value, result) in zip(&mut (*out)[row], results) {
                *value = (result + 0.5) as u8;
            }
        }
    }
    out
}

/// A part of an image that is resized on its own. A whole photograph in floats would take 600 MB.
struct Strip {
    left: u32,
    top: u32,
    width: u32,
    height: u32,
    image_width: u32,
}

impl Strip {
    /// Where each row is among the image's values.
    fn rows(&self) -> impl Iterator<Item = Range<usize>> {
        let place = |x: u32, y: u32| 3 * (y * self.image_width + x) as usize;
        (self.top..self.top + self.height).map(move |y| place(self.left, y)..place(self.left + self.width, y))
    }
}

/// Cuts an image into strips of whole rows, or else of whole columns.
fn strips(image: &RgbImage, of_rows: bool) -> Vec<Strip> {
    let (width, height) = image.dimensions();
    let whole = Strip { left: 0, top: 0, width, height, image_width: width };
    let starts = |length: u32| (0..length).step_by(STRIP_PIXELS as usize);
    if of_rows {
        starts(height).map(|top| Strip { top, height: STRIP_PIXELS.min(height - top), ..whole }).collect()
    } else {
        starts(width).map(|left| Strip { left, width: STRIP_PIXELS.min(width - left), ..whole }).collect()
    }
}
