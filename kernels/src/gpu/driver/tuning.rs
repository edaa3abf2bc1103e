//! The launch sizes that only a real GPU can choose between. `scripts/check-gpu` sweeps them.

use candle_core::{Result, bail};

const VARIABLE: &str = "RUMINATE_GPU_TILES";

#[derive(Clone, Copy)]
pub struct Tuning {
    /// Blocks on each multiprocessor, past which a mat-vec gives a block more rows.
    pub matvec_blocks: usize,
    /// Blocks on each multiprocessor that attention is split into.
    pub attention_blocks: usize,
    /// The most tokens in a tile of a product.
    pub tile_tokens: usize,
    /// The fewest tokens of a span whose latents are expanded.
    pub expansion_tokens: usize,
}

impl Tuning {
    /// These defaults, with whatever the environment overrides.
    pub fn with_environment(self) -> Result<Self> {
        self.with_overrides(&std::env::var(VARIABLE).unwrap_or_default())
    }

    /// `text` is such as `tile_tokens=32,attention_blocks=4`.
    fn with_overrides(self, text: &str) -> Result<Self> {
        let mut tuning = self;
        for setting in text.split(',').map(str::trim).filter(|setting| !setting.is_empty()) {
            match setting.split_once('=').map(|(name, value)| (name.trim(), value.trim().parse())) {
                Some(("matvec_blocks", Ok(blocks @ 1..=64))) => tuning.matvec_blocks = blocks,
                Some(("attention_blocks", Ok(blocks @ 1..=64))) => tuning.attention_blocks = blocks,
                Some(("tile_tokens", Ok(tokens @ (32 | 64)))) => tuning.tile_tokens = tokens,
                Some(("expansion_tokens", Ok(tokens @ 64..))) => tuning.expansion_tokens = tokens,
                _ => bail!(
                    "{VARIABLE} has `{setting}`; set matvec_blocks or attention_blocks from 1 to 64, \
                     tile_tokens to 32 or 64, or expansion_tokens to 64 or more"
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
        let defaults =
            Tuning { matvec_blocks: 8, attention_blocks: 1, tile_tokens: 64, expansion_tokens: 1024 };
        let tuning = defaults.with_overrides(" tile_tokens = 32,attention_blocks=4,").unwrap();
        assert_eq!((tuning.tile_tokens, tuning.attention_blocks), (32, 4));
        for wrong in ["tile_tokens=48", "matvec_blocks=0", "expansion_tokens=8", "tiles"] {
            assert!(defaults.with_overrides(wrong).err().unwrap().to_string().contains(wrong));
        }
    }
}
