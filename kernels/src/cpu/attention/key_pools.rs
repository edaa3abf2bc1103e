//! Pools an indexer's cached keys.

use crate::cpu::kv_rows::HostRows;

/// For each pool, given as its tokens' slots, the sum of the keys under a softmax of `gate + bias` in each channel.
pub fn pooled_keys(
    keys: &HostRows,
    gates: &HostRows,
    position_bias: &[f32],
    pools: &[Vec<usize>],
) -> Vec<f32> {
    let width = keys.shape.width;
    let mut out = vec![0.0; pools.len() * width];
    keys.cpu.pool.chunks(&mut out, width, |pool, out| {
        let keys: Vec<_> = pools[pool].iter().map(|&slot| keys.values(slot, 0)).collect();
        let gates: Vec<_> = pools[pool].iter().map(|&slot| gates.values(slot, 0)).collect();
        for (channel, out) in out.iter_mut().enumerate() {
            let logit = |token: usize| gates[token][channel] + position_bias[token * width + channel];
            let max = (0..keys.len()).map(logit).fold(f32::MIN, f32::max);
            let mut total = 0.0;
            for (token, key) in keys.iter().enumerate() {
                let share = (logit(token) - max).exp();
                total += share;
                *out += share * key[channel];
            }
            *out /= total;
        }
    });
    out
}
