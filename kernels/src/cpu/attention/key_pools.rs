//! Pools an indexer's cached keys.

use bytemuck::cast_slice;

use crate::cpu::kv_rows::{HostRows, padded};
use crate::options::KvDtype;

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
        let keys: Vec<_> = pools[pool].iter().map(|&slot| values(keys, slot)).collect();
        let gates: Vec<_> = pools[pool].iter().map(|&slot| values(gates, slot)).collect();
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

fn values(rows: &HostRows, slot: usize) -> Vec<f32> {
    let (scale, row) = rows.row(slot, 0);
    let mut values = vec![0.0; padded(rows.shape.width)];
    match rows.dtype {
        KvDtype::F32 => values.copy_from_slice(cast_slice(row)),
        KvDtype::Auto | KvDtype::Q8 => rows.expand(row, &mut values),
    }
    for value in &mut values {
        *value *= scale;
    }
    values
}
