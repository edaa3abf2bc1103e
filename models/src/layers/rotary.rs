//! The frequencies of rotary position embedding, with YaRN (Peng et al., 2023) if the config asks.

use std::f64::consts::TAU;

use ruminate_kernels::Backend;
use ruminate_kernels::ops::{Axis, Rope, RotaryPair};

use crate::config::{Config, RopeParameters};

/// Which values of a head rotate.
pub struct Rotary {
    pub dims: usize,
    pub interleaved: bool,
}

impl Rotary {
    /// Rotates the leading values of each head: `default_fraction` of them, unless the config says how many.
    pub fn leading(config: &Config, default_fraction: f64, interleaved: bool) -> Self {
        let by_fraction =
            config.head_dim as f64 * config.rope_parameters.partial_rotary_factor.unwrap_or(default_fraction);
        Self {
            dims: if config.rotary_dim > 0 { config.rotary_dim } else { by_fraction as usize },
            interleaved,
        }
    }

    pub fn build(&self, config: &Config, backend: &Backend) -> Result<Rope, String> {
        if self.dims == 0
            || !self.dims.is_multiple_of(2)
            || self.dims > config.head_dim.max(config.qk_rope_head_dim)
        {
            return Err(format!("{} values of a head cannot be rotated", self.dims));
        }
        let rope = &config.rope_parameters;
        let dims = self.dims as f64;
        let theta = rope.rope_theta.unwrap_or(10_000.0);
        let mut frequencies: Vec<f64> =
            (0..self.dims / 2).map(|pair| theta.powf(-2.0 * pair as f64 / dims)).collect();
        let mut magnitude = 1.0;
        if rope.is_yarn() {
            let original =
                rope.original_max_position_embeddings.unwrap_or(config.max_position_embeddings as f64);
            let pair_with_turns = |turns: f64| dims * (original / (turns * TAU)).ln() / (2.0 * theta.ln());
            let mut low = pair_with_turns(rope.beta_fast.unwrap_or(32.0));
            let mut high = pair_with_turns(rope.beta_slow.unwrap_or(1.0));
            if rope.truncate != Some(false) {
                low = low.floor();
                high = high.ceil();
            }
            let low = low.max(0.0);
            let high = high.min(dims - 1.0);
            for (pair, frequency) in frequencies.iter_mut().enumerate() {
                let stretched = ((pair as f64 - low) / (high - low).max(1e-3)).clamp(0.0, 1.0);
                *frequency *= 1.0 - stretched + stretched / yarn_factor(config);
            }
            magnitude = rope.attention_factor.unwrap_or(match (rope.mscale, rope.mscale_all_dim) {
                (Some(one), Some(all)) if one != 0.0 && all != 0.0 => {
                    yarn_gain(config, one) / yarn_gain(config, all)
                }
                _ => yarn_gain(config, 1.0),
            });
        }
        let pair =
            |(index, frequency)| RotaryPair { frequency: frequency as f32, axis: axis_of(index, rope) };
        let pairs = frequencies.into_iter().enumerate().map(pair).collect();
        Rope::new(backend, pairs, magnitude as f32, self.interleaved).map_err(|error| error.to_string())
    }
}

/// Multimodal RoPE (Wang et al., 2024) shares the pairs out among three axes: in turns, or else in runs.
fn axis_of(pair: usize, rope: &RopeParameters) -> Axis {
    let [times, rows, columns, ..] = rope.mrope_section[..] else { return Axis::Time };
    let (is_row, is_column) = if rope.mrope_interleaved {
        (pair % 3 == 1 && pair / 3 < rows, pair % 3 == 2 && pair / 3 < columns)
    } else {
        (pair >= times && pair - times < rows, pair >= times)
    };
    match (is_row, is_column) {
        (true, _) => Axis::Row,
        (_, true) => Axis::Column,
        _ => Axis::Time,
    }
}

fn yarn_factor(config: &Config) -> f64 {
    let RopeParameters { factor, original_max_position_embeddings: original, .. } = config.rope_parameters;
    factor.or(original.map(|original| config.max_position_embeddings as f64 / original)).unwrap_or(1.0)
}

/// How much YaRN sharpens attention, for one of the config's `mscale` weights.
pub fn yarn_gain(config: &Config, weight: f64) -> f64 {
    if config.rope_parameters.is_yarn() {
        1.0 + 0.1 * weight * yarn_factor(config).max(1.0).ln()
    } else {
        1.0
    }
}
