//! An encoded image: its header, the limits on it, and its decoding. Each error completes "the image …".

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbImage, RgbaImage};

use super::plan::Size;

const MAX_FILE_BYTES: usize = 64_000_000;
/// A phone's largest usual photograph has 50.3 million.
const MAX_PIXELS: usize = 52_000_000;
const MAX_SIDE: usize = 65_535;
/// This halves the limit for colour in sixteen bits.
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
    /// Reads the header. The format is told by the bytes, as clients mislabel it.
    pub fn new(bytes: Vec<u8>) -> Result<Self, String> {
        if bytes.len() > MAX_FILE_BYTES {
            return Err(format!("is larger than {} MB; scale it down", MAX_FILE_BYTES / 1_000_000));
        }
        let format = image::guess_format(&bytes).ok().filter(|format| FORMATS.contains(format));
        let format = format.ok_or("is no PNG, JPEG, WebP or GIF image; convert it to one of those")?;
        let mut decoder = decoder(&bytes, format)?;
        let (width, height) = decoder.dimensions();
        let stored = Size { width: width as usize, height: height as usize };
        check_size(stored, decoder.total_bytes())?;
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
        if self.format == ImageFormat::Jpeg && !is_whole_jpeg(&self.bytes) {
            return Err("is a JPEG image that is cut short; send the whole file".into());
        }
        let image = DynamicImage::from_decoder(decoder(&self.bytes, self.format)?).map_err(damaged)?;
        Ok(if image.has_alpha() { on_white(image.into_rgba8()) } else { image.into_rgb8() })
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

fn check_size(size: Size, decoded_bytes: u64) -> Result<(), String> {
    let Size { width, height } = size;
    let problem = if width == 0 || height == 0 {
        "; send an image that has some".to_owned()
    } else if width.max(height) > MAX_SIDE || size.area() > MAX_PIXELS {
        format!(
            ", but the limit is {} megapixels, and {MAX_SIDE} a side; scale it down",
            MAX_PIXELS / 1_000_000
        )
    } else if decoded_bytes > MAX_DECODED_BYTES {
        format!(" of 16 bits, which take over {} MB; scale it down", MAX_DECODED_BYTES / 1_000_000)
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

/// Whether an end marker follows the first scan. The decoder would paint what is missing grey.
fn is_whole_jpeg(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const END_OF_IMAGE: u8 = 0xd9;
    // The segments before the scan are stepped over, as a thumbnail in one has markers of its own.
    let mut rest = &bytes[2..];
    loop {
        rest = match *rest {
            [0xff, START_OF_SCAN, ..] => {
                return rest.windows(2).rev().any(|pair| pair == [0xff, END_OF_IMAGE]);
            }
            [0xff, 0xc0..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, ..] => &rest[1..],
            [] => return false,
        };
    }
}
