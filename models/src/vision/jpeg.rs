//! What the decoder does not tell of a JPEG file.

use std::iter::successors;

const PROGRESSIVE_FRAME: u8 = 0xc2;
const END_OF_IMAGE: u8 = 0xd9;
const START_OF_SCAN: u8 = 0xda;

pub fn is_progressive(file: &[u8]) -> bool {
    segments(file).any(|rest| rest.starts_with(&[0xff, PROGRESSIVE_FRAME]))
}

/// Whether an end marker follows the first scan. The decoder would paint what is missing grey.
pub fn is_whole(file: &[u8]) -> bool {
    let scans = segments(file).find(|rest| rest.starts_with(&[0xff, START_OF_SCAN])).unwrap_or_default();
    scans.windows(2).rev().any(|pair| pair == [0xff, END_OF_IMAGE])
}

/// The file from each segment on, up to the first scan. Their contents are stepped over, as a thumbnail has markers too.
fn segments(file: &[u8]) -> impl Iterator<Item = &[u8]> {
    successors(file.get(2..), |rest| match **rest {
        [0xff, START_OF_SCAN, ..] => None,
        [0xff, 0xc0..=0xfe, high, low, ..] => rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..),
        _ => rest.get(1..),
    })
}
