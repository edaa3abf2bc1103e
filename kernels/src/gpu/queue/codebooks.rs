//! The tables that some formats' codes are looked up in. `source/formats.h` has their offsets.

use crate::format::{FP4_DOUBLED, IQ4_VALUES, codebooks};

pub fn bytes() -> Vec<u8> {
    let tables = [
        IQ4_VALUES.to_vec(),
        FP4_DOUBLED.to_vec(),
        codebooks::IQ1_S.expanded().iter().map(|weight| weight + 1).collect(),
        codebooks::IQ2_XXS.expanded(),
        codebooks::IQ2_XS.expanded(),
        codebooks::IQ2_S.expanded(),
        codebooks::IQ3_XXS.expanded(),
        codebooks::IQ3_S.expanded(),
    ];
    bytemuck::cast_vec(tables.concat())
}
