//! The kernels' arguments. `source/args.h` and `source/jobs.cuh` declare the same structs, and say what each field
//! means.

use bytemuck::{Pod, Zeroable};

use super::driver::DeviceAddress;
pub use super::driver::JobKind;

macro_rules! arguments {
    ($($name:ident { $($field:ident: $type:ty),+ $(,)? })+) => {$(
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),+ }
    )+};
}

/// The most jobs that share one launch.
pub const MAX_JOBS: usize = 4;
/// The most tiles of a job whose columns are split.
pub const MAX_SPLIT_TILES: usize = 256;

arguments! {
    Rows { address: DeviceAddress, token_stride: u32, head_stride: u32 }
    Weights { address: DeviceAddress, format: u32, row_bytes: u32 }
    Cache { address: DeviceAddress, format: u32, row_bytes: u32, heads: u32, width: u32 }
    Route {
        logits: DeviceAddress, bias: DeviceAddress, experts: DeviceAddress, weights: DeviceAddress,
        tokens: u32, count: u32, top_k: u32, is_softmax: u32, normalizes: u32, scale: f32,
    }
    Matmul {
        weights: [Weights; 2], x: Rows, update: Rows, route: Route, norm: DeviceAddress, bias: DeviceAddress,
        addend: DeviceAddress, out: DeviceAddress, groups: DeviceAddress, rounded: DeviceAddress,
        partial: DeviceAddress, arrivals: DeviceAddress, codebooks: DeviceAddress,
        mode: u32, precision: u32, tokens: u32, heads: u32, rows: u32, cols: u32, lanes: u32, pass_rows: u32,
        block_rows: u32, window: u32, splits: u32, first_expert: u32, experts: u32, eps: f32, limit: f32,
        unused: u32,
    }
    Round { x: Rows, out: DeviceAddress, rows: u32, heads: u32, width: u32, unused: u32 }
    Norm {
        x: Rows, update: Rows, weight: DeviceAddress, bias: DeviceAddress, sum: DeviceAddress,
        out: DeviceAddress, rounded: DeviceAddress,
        rows: u32, heads: u32, width: u32, threads_per_row: u32, is_centred: u32, eps: f32,
    }
    Rotate {
        plain: Rows, x: Rows, out: Cache, frequencies: DeviceAddress, axes: DeviceAddress, step: DeviceAddress,
        rows: u32, plain_width: u32, pairs: u32, is_interleaved: u32, is_paged: u32, magnitude: f32,
    }
    WeightedSum {
        x: DeviceAddress, weights: DeviceAddress, addend: DeviceAddress, out: DeviceAddress,
        top_k: u32, width: u32,
    }
    Gather {
        from: DeviceAddress, indexes: DeviceAddress, to: DeviceAddress,
        from_stride: u32, to_stride: u32, rows: u32, row_bytes: u32,
    }
    Gate {
        x: Rows, gate: Rows, out: DeviceAddress,
        tokens: u32, heads: u32, width: u32, is_per_value: u32, activation: u32, limit: f32,
    }
    PackedJob { kind: u32, blocks: u32, args: Matmul }
    Jobs { jobs: [PackedJob; MAX_JOBS] }
    Grouping {
        experts: DeviceAddress, groups: DeviceAddress,
        pairs: u32, count: u32, tile: u32, max_tiles: u32,
    }
    Attend {
        front: Rows, back: Rows, out: Rows, keys: Cache, values: Cache, step: DeviceAddress,
        spans: DeviceAddress, selection: DeviceAddress, partial: DeviceAddress,
        heads: u32, front_width: u32, selection_stride: u32, splits: u32, value_width: u32, block_rows: u32,
        span_count: u32, is_paged: u32, buffers: u32, merge_teams: u32, scale: f32, row_blocks: u32,
    }
    Expand {
        keys_up: Weights, values_up: Weights, latents: Cache, keys: Cache, values: Cache,
        step: DeviceAddress, codebooks: DeviceAddress,
        token: u32, first_head: u32, rank: u32, plain_width: u32, splits: u32, unused: u32,
    }
    Index {
        queries: Rows, weights: Rows, keys: Cache, step: DeviceAddress, scores: DeviceAddress,
        first_token: u32, heads: u32, splits: u32, stride: u32, pool: u32, unused: u32,
    }
    Select {
        values: DeviceAddress, indexes: DeviceAddress, step: DeviceAddress, temperatures: DeviceAddress,
        masses: DeviceAddress, out: DeviceAddress, out_indexes: DeviceAddress,
        first_token: u32, length: u32, stride: u32, top_k: u32, out_stride: u32, pool: u32,
        earlier_rounds: u32, parts: u32, first_mass: u32, mass_stride: u32,
    }
    Pools {
        own_keys: Rows, keys: Cache, gates: Cache, bias: DeviceAddress, step: DeviceAddress,
        out: DeviceAddress,
        tokens: u32, size: u32,
    }
    Delta {
        parts: [Rows; 3], decay: Rows, beta: Rows, convolution: DeviceAddress, rates: DeviceAddress,
        bias: DeviceAddress, step: DeviceAddress, spans: DeviceAddress, states: DeviceAddress,
        slot_bytes: u64, records: DeviceAddress, out: DeviceAddress,
        tokens: u32, key_heads: u32, value_heads: u32, key_width: u32, value_width: u32, taps: u32,
        is_tiled: u32, is_per_channel: u32, lower_bound: f32, unit_eps: f32,
    }
    Shares {
        x: Rows, products: DeviceAddress, base: DeviceAddress, scale: DeviceAddress, out: DeviceAddress,
        tokens: u32, width: u32, streams: u32, rounds: u32, eps: f32, norm_eps: f32,
    }
    Mix {
        x: Rows, update: Rows, shares: Rows, out: DeviceAddress,
        tokens: u32, streams: u32, sums: u32, width: u32,
    }
}

/// `Matmul::mode`
#[derive(Clone, Copy, PartialEq)]
pub enum MatmulMode {
    Dense,
    RoutedUp,
    RoutedDown,
}

/// `Matmul::precision`
#[derive(Clone, Copy, PartialEq)]
pub enum Precision {
    Integer,
    Float,
    Exact,
}

/// `Cache::format`
#[derive(Clone, Copy, PartialEq)]
pub enum RowFormat {
    F32,
    F16,
    Q8,
}
