//! An encoded image: its header, the limits on it, and its decoding. Each error completes "the image …".

use std::io::Cursor;

use image::buffer::ConvertBuffer;
use image::metadata::Orientation;
use image::{
    ColorType, DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbImage, RgbaImage,
};

use super::jpeg;
use super::plan::Size;

/// A phone's largest usual photograph has 50.3 million.
const MAX_PIXELS: usize = 52_000_000;
/// For the kinds that take twice the memory or time to decode.
const MAX_COSTLY_PIXELS: usize = MAX_PIXELS / 2;
const MAX_SIDE: usize = 65_535;
const MAX_DECODED_BYTES: u64 = 4 * MAX_PIXELS as u64;
/// A PNG's header may hold a compressed colour profile, which is inflated up to this size.
const MAX_PNG_METADATA_BYTES: u64 = 16 << 20;
const FORMATS: [ImageFormat; 4] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif];

pub struct ImageFile {
    bytes: Vec<u8>,
    format: ImageFormat,
    pub(super) orientation: Orientation,
    /// The size once the image is turned upright.
    pub size: Size,
    pub hash: blake3::Hash,
}

impl ImageFile {
    pub const MAX_BYTES: usize = 64_000_000;

    /// Reads the header. The format is told by the bytes, as clients mislabel it.
    pub fn new(bytes: Vec<u8>) -> Result<Self, String> {
        if bytes.len() > Self::MAX_BYTES {
            return Err(format!("is larger than {} MB; scale it down", Self::MAX_BYTES / 1_000_000));
        }
        let format = image::guess_format(&bytes).ok().filter(|format| FORMATS.contains(format));
        let format = format.ok_or("is no PNG, JPEG, WebP or GIF image; convert it to one of those")?;
        let mut decoder = decoder(&bytes, format)?;
        let (width, height) = decoder.dimensions();
        let stored = Size { width: width as usize, height: height as usize };
        let is_costly = match format {
            ImageFormat::Jpeg => jpeg::is_progressive(&bytes),
            ImageFormat::Png => {
                !matches!(decoder.color_type(), ColorType::L8 | ColorType::Rgb8 | ColorType::Rgba8)
            }
            _ => true,
        };
        check_size(stored, if is_costly { MAX_COSTLY_PIXELS } else { MAX_PIXELS })?;
        // Viewers show a picture whose EXIF data is damaged as it is stored.
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        drop(decoder);
        let hash = blake3::hash(&bytes);
        Ok(Self { bytes, format, orientation, size: turned(stored, orientation), hash })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn media_type(&self) -> &'static str {
        self.format.to_mime_type()
    }

    /// The pixels as they are stored, not yet upright, on white. Of an animation, the first frame.
    pub(super) fn decode(&self) -> Result<RgbImage, String> {
        if self.format == ImageFormat::Jpeg && !jpeg::is_whole(&self.bytes) {
            return Err("is a JPEG image that is cut short; send the whole file".into());
        }
        let image = DynamicImage::from_decoder(decoder(&self.bytes, self.format)?).map_err(damaged)?;
        Ok(match image {
            // `into_rgb8` goes through floats, and takes half a second for a scanned page.
            DynamicImage::ImageLuma8(grey) => grey.convert(),
            image if image.has_alpha() => on_white(image.into_rgba8()),
            image => image.into_rgb8(),
        })
    }
}

fn decoder(bytes: &[u8], format: ImageFormat) -> Result<impl ImageDecoder, String> {
    let mut limits = Limits::default();
    limits.max_alloc =
        Some(if format == ImageFormat::Png { MAX_PNG_METADATA_BYTES } else { MAX_DECODED_BYTES });
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(limits);
    reader.into_decoder().map_err(damaged)
}

fn damaged(error: ImageError) -> String {
    format!("is a damaged image ({}); send the whole file, or save it again", error.to_string().trim())
}

fn check_size(size: Size, most_pixels: usize) -> Result<(), String> {
    let Size { width, height } = size;
    let problem = if width == 0 || height == 0 {
        "; send an image that has some".to_owned()
    } else if width.max(height) > MAX_SIDE || size.area() > most_pixels {
        let megapixels = most_pixels / 1_000_000;
        format!(", but its kind may have {megapixels} megapixels, and {MAX_SIDE} a side; scale it down")
    } else {
        return Ok(());
    };
    Err(format!("has {width} x {height} pixels{problem}"))
}

/// The size after turning, which is also the size before it.
pub(super) fn turned(size: Size, orientation: Orientation) -> Size {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    match orientation {
        Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => {
            Size { width: size.height, height: size.width }
        }
        _ => size,
    }
}

/// Works in place, as the picture may take 200 MB.
fn on_white(image: RgbaImage) -> RgbImage {
    let (width, height) = image.dimensions();
    let mut values = image.into_raw();
    let pixels = values.len() / 4;
    for pixel in 0..pixels {
        let [red, green, blue, alpha] = values.as_chunks().0[pixel];
        let blend = |value: u8| 255 - ((u16::from(255 - value) * u16::from(alpha) + 127) / 255) as u8;
        values.as_chunks_mut().0[pixel] = [blend(red), blend(green), blend(blue)];
    }
    values.truncate(3 * pixels);
    RgbImage::from_raw(width, height, values).expect("three values for each pixel")
}
