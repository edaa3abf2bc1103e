//! The kernels' arguments. `source/args.h` declares the same structs, and says what each field means.

use bytemuck::{Pod, Zeroable};

use super::driver::Address;

macro_rules! arguments {
    ($($name:ident { $($field:ident: $type:ty),+ $(,)? })+) => {$(
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),+ }
    )+};
}

/// Jobs in one launch.
pub const JOBS: usize = 4;

arguments! {
    Rows { address: Address, token_stride: u32, head_stride: u32 }
    Weights { address: Address, format: u32, row_bytes: u32 }
    Cache { address: Address, format: u32, row_bytes: u32, heads: u32, width: u32 }
    Route {
        logits: Address, bias: Address, experts: Address, weights: Address,
        tokens: u32, count: u32, top_k: u32, is_softmax: u32, normalizes: u32, scale: f32,
    }
    Product {
        weights: [Weights; 2], x: Rows, route: Route,
        norm: Address, bias: Address, addend: Address, out: Address, groups: Address, codebooks: Address,
        mode: u32, precision: u32, tokens: u32, heads: u32, rows: u32, cols: u32,
        lanes: u32, passes: u32, window: u32, first_expert: u32, experts: u32, eps: f32, limit: f32, unused: u32,
    }
    Norm {
        x: Rows, update: Rows, weight: Address, bias: Address, sum: Address, out: Address,
        rows: u32, heads: u32, width: u32, threads_per_row: u32, is_centred: u32, eps: f32,
    }
    Rotate {
        plain: Rows, x: Rows, out: Cache, frequencies: Address, step: Address,
        rows: u32, plain_width: u32, pairs: u32, is_interleaved: u32, is_paged: u32, magnitude: f32,
    }
    WeightedSum { x: Address, weights: Address, addend: Address, out: Address, top_k: u32, width: u32 }
    Gather {
        from: Address, indexes: Address, to: Address,
        from_stride: u32, to_stride: u32, rows: u32, row_bytes: u32,
    }
    Gate {
        x: Rows, gate: Rows, out: Address,
        tokens: u32, heads: u32, width: u32, is_per_value: u32, is_silu: u32, unused: u32,
    }
    Job { kind: u32, blocks: u32, args: [u64; size_of::<Product>() / 8] }
    Jobs { jobs: [Job; JOBS] }
    Grouping { experts: Address, groups: Address, pairs: u32, count: u32, tile: u32, most_tiles: u32 }
    Attend {
        front: Rows, back: Rows, keys: Cache, values: Cache,
        step: Address, spans: Address, selection: Address, partial: Address, out: Address,
        heads: u32, front_width: u32, selection_stride: u32, splits: u32,
        value_width: u32, block_rows: u32, scale: f32, unused: u32,
    }
    Index {
        queries: Rows, weights: Rows, keys: Cache, step: Address, scores: Address,
        first_token: u32, heads: u32, splits: u32, stride: u32, pool: u32, unused: u32,
    }
    Select {
        values: Address, step: Address, temperatures: Address, out: Address,
        first_token: u32, stride: u32, top_k: u32, out_stride: u32, pool: u32, unused: u32,
    }
    Pools {
        own_keys: Rows, keys: Cache, gates: Cache, bias: Address, step: Address, out: Address,
        tokens: u32, size: u32,
    }
    Delta {
        parts: [Rows; 3], decay: Rows, beta: Rows, convolution: Address, rates: Address, bias: Address,
        step: Address, spans: Address, states: Address, slot_bytes: u64, records: Address, out: Address,
        tokens: u32, key_heads: u32, value_heads: u32, key_width: u32, value_width: u32, taps: u32,
        is_tiled: u32, is_per_channel: u32, lower_bound: f32, unit_eps: f32,
    }
    Shares {
        x: Rows, products: Address, base: Address, scale: Address, out: Address,
        tokens: u32, width: u32, streams: u32, rounds: u32, eps: f32, norm_eps: f32,
    }
    Mix { x: Rows, update: Rows, shares: Rows, out: Address, tokens: u32, streams: u32, sums: u32, width: u32 }
}

/// `Job::kind`
#[derive(Clone, Copy, PartialEq)]
pub enum JobKind {
    Product,
    Norm,
    Rotate,
    Route,
    WeightedSum,
    Gather,
    Gate,
}

/// `Product::mode`
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Dense,
    RoutedUp,
    RoutedDown,
}

/// `Product::precision`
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
