//! The sizes that only a real card can choose between. `scripts/check-gpu` sweeps them.

use candle_core::{Result, bail};

use super::driver::Dialect;

const VARIABLE: &str = "RUMINATE_GPU_TILES";

pub struct Tuning {
    /// Blocks on each multiprocessor, past which a mat-vec gives a block more rows.
    pub matvec_blocks: usize,
    /// Blocks on each multiprocessor that attention is split into.
    pub attention_blocks: usize,
    /// The most tokens in a tile of a product.
    pub tile_tokens: usize,
}

impl Tuning {
    pub fn from_environment(dialect: Dialect) -> Result<Self> {
        Self::parse(&std::env::var(VARIABLE).unwrap_or_default(), dialect)
    }

    /// Such as `tile_tokens=32,attention_blocks=4`.
    fn parse(text: &str, dialect: Dialect) -> Result<Self> {
        let mut tuning = match dialect {
            Dialect::Cuda => Self { matvec_blocks: 8, attention_blocks: 1, tile_tokens: 64 },
            Dialect::Metal => Self { matvec_blocks: 16, attention_blocks: 4, tile_tokens: 32 },
        };
        for setting in text.split(',').map(str::trim).filter(|setting| !setting.is_empty()) {
            match setting.split_once('=').map(|(name, value)| (name.trim(), value.trim().parse())) {
                Some(("matvec_blocks", Ok(blocks @ 1..=64))) => tuning.matvec_blocks = blocks,
                Some(("attention_blocks", Ok(blocks @ 1..=64))) => tuning.attention_blocks = blocks,
                Some(("tile_tokens", Ok(tokens @ (32 | 64)))) => tuning.tile_tokens = tokens,
                _ => bail!(
                    "{VARIABLE} has `{setting}`; set matvec_blocks or attention_blocks from 1 to 64, or \
                     tile_tokens to 32 or 64"
                ),
            }
        }
        Ok(tuning)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_is_taken_or_refused_by_name() {
        let tuning = Tuning::parse(" tile_tokens = 32,attention_blocks=4,", Dialect::Cuda).unwrap();
        assert_eq!((tuning.tile_tokens, tuning.attention_blocks), (32, 4));
        for wrong in ["tile_tokens=48", "matvec_blocks=0", "tiles"] {
            assert!(Tuning::parse(wrong, Dialect::Cuda).err().unwrap().to_string().contains(wrong));
        }
    }
}
