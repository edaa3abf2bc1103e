//! The tables that some formats' codes are looked up in. `source/formats.h` has their offsets.

use bytemuck::cast_slice;

use crate::format::{FP4_DOUBLED, IQ4_VALUES};

pub fn bytes() -> Vec<u8> {
    let tables: [&[u8]; 2] = [cast_slice(&IQ4_VALUES), cast_slice(&FP4_DOUBLED)];
    tables.concat()
}
