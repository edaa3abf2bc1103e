//! The inputs that each op is checked on. A new op needs a case here.

mod attention;
pub(super) mod delta;
mod layer;
pub(super) mod products;
pub(super) mod rows;
mod streams;

pub use attention::LatentShape;
pub use layer::{ExpertsShape, MatrixShape};

use super::case::Case;
use crate::backend::{Backend, Op};
use crate::format::Format;
use crate::gpu::{FastPath, MAX_CHOSEN};
use crate::options::KvDtype;
use crate::spec::{Activation, Decay, Gating, HeadOrder};

const STEP_SIZES: [(&str, usize); 3] = [("one token", 1), ("few tokens", 8), ("a small tile", 19)];

/// What a model asks of a device.
pub struct ModelNeeds {
    pub ops: Vec<Op>,
    pub formats: Vec<Format>,
    /// One matrix of each shape, apart from the experts.
    pub matrices: Vec<MatrixShape>,
    pub experts: Option<ExpertsShape>,
    pub latent: Option<LatentShape>,
    /// The width of a cached head, where there are no latents.
    pub head_width: usize,
}

pub(super) fn model_cases(backend: &Backend, needs: &ModelNeeds) -> Vec<Case> {
    let mut all = small_cases(&needs.formats);
    // A model without a router has only dense MLPs.
    let is_dense = !needs.ops.contains(&Op::Router);
    all.retain(|case| needs.ops.contains(&case.op) && !(is_dense && case.op == Op::Experts));
    if is_dense {
        all.extend(dense_cases());
    }
    all.extend(needs.matrices.iter().copied().map(layer::matrix_case));
    // Sizes that no kernel takes are refused with their own message, when the weights load.
    all.extend(
        needs.experts.filter(|shape| (1..=MAX_CHOSEN).contains(&shape.top_k)).map(layer::experts_case),
    );
    all.extend(needs.latent.and_then(|shape| expansion_case(backend, shape, Format::Q8_0)));
    all.extend(page_case(backend, needs));
    all
}

/// Every op that `backend` may run, with weights in each of these formats.
pub fn cases(backend: &Backend, formats: &[Format]) -> Vec<Case> {
    const NARROW: LatentShape = LatentShape { rank: 96, plain: 64, rotated: 16, values: 32 };
    const FLASH: LatentShape = LatentShape { rank: 512, plain: 192, rotated: 64, values: 256 };
    let mut all = small_cases(formats);
    all.extend(expansion_case(backend, NARROW, Format::F16));
    all.extend(expansion_case(backend, FLASH, Format::Q8_0));
    all
}

/// Only where the backend would expand such latents, as the case is a long one.
fn expansion_case(backend: &Backend, shape: LatentShape, format: Format) -> Option<Case> {
    let expands = backend.gpu.as_ref().is_some_and(|gpu| gpu.uses(FastPath::Expansion))
        && backend.kv_dtype != KvDtype::F32;
    let variant = format!("a long prefill, {format}, rank {}", shape.rank);
    let case =
        Case::new(Op::Attention, &variant, move |b, rng| attention::long_prefill(b, shape, format, rng));
    let case = if format.is_quantized() { case.with_rounded_inputs() } else { case };
    let widths = [shape.rank, shape.plain, shape.values];
    let is_expanded = widths.iter().all(|&width| (1..=512).contains(&width) && width.is_multiple_of(32));
    (expands && is_expanded && shape.rotated <= 128).then_some(case)
}

/// Attention by page is compiled for the model's own widths.
fn page_case(backend: &Backend, needs: &ModelNeeds) -> Option<Case> {
    let is_latent = needs.latent.is_some();
    let (front, back) = needs.latent.map_or((needs.head_width, 0), |shape| (shape.rank, shape.rotated));
    let has_kernel = backend.gpu.as_ref().is_some_and(|gpu| gpu.uses(FastPath::PageAttention))
        && backend.kv_dtype == KvDtype::Auto
        && (1..=if is_latent { 512 } else { 256 }).contains(&front)
        && back <= 128;
    let variant = format!("{} {front} + {back} wide", if is_latent { "latents" } else { "heads" });
    has_kernel.then(|| {
        Case::new(Op::Attention, &variant, move |b, rng| attention::of_width(b, front, back, is_latent, rng))
    })
}

fn small_cases(formats: &[Format]) -> Vec<Case> {
    [format_cases(formats), matmul_cases(), row_cases(), attention_cases(), other_cases()]
        .into_iter()
        .flatten()
        .collect()
}

fn format_cases(formats: &[Format]) -> Vec<Case> {
    let mut cases = Vec::new();
    for &format in formats {
        // On Metal, each of the three sizes has a kernel for each format.
        cases.push(Case::new(Op::Linear, &format!("{format}, one token"), move |b, rng| {
            products::linear(b, format, 1, 1, rng)
        }));
        for (size, min, max) in [("few", 2, 7), ("many", 33, 49)] {
            let variant = format!("{format}, {size} tokens");
            cases.push(Case::new(Op::Linear, &variant, move |b, rng| {
                products::linear(b, format, rng.usize(min..=max), 1, rng)
            }));
            cases.push(Case::new(Op::Experts, &variant, move |b, rng| {
                products::mixture(b, format, rng.usize(min..=max), false, rng)
            }));
        }
    }
    cases
}

fn dense_cases() -> [Case; 3] {
    STEP_SIZES.map(|(size, tokens)| {
        Case::new(Op::Experts, &format!("dense, {size}"), move |b, rng| products::dense(b, tokens, rng))
    })
}

fn matmul_cases() -> Vec<Case> {
    let mut cases = Vec::from(dense_cases());
    for (size, tokens) in STEP_SIZES {
        let variant = |name: &str| format!("{name}, {size}");
        cases.extend([
            Case::new(Op::Linear, &variant("per head"), move |b, rng| {
                products::linear(b, Format::Q8_0, tokens, 3, rng)
            }),
            Case::new(Op::Linear, &variant("long normed rows"), move |b, rng| {
                products::normed(b, tokens, rng)
            }),
            Case::new(Op::Linear, &variant("after adding and a norm"), move |b, rng| {
                products::after_add_norm(b, tokens, rng)
            }),
            Case::new(Op::Experts, &variant("with a shared one"), move |b, rng| {
                products::mixture(b, Format::Q8_0, tokens, true, rng)
            }),
        ]);
    }
    cases.extend([
        Case::new(Op::Linear, "a tile of huge and tiny inputs", products::wide_range),
        Case::new(Op::Experts, "in host memory", products::offloaded),
        Case::new(Op::Experts, "limited and gated, few tokens", |b, rng| products::limited(b, 3, rng)),
        Case::new(Op::Experts, "limited and gated, a tile", |b, rng| products::limited(b, 9, rng)),
        Case::new(Op::Router, "sigmoid", |b, rng| products::router(b, Gating::Sigmoid, rng)),
        Case::new(Op::Router, "softmax", |b, rng| products::router(b, Gating::Softmax, rng)),
    ]);
    cases
}

fn row_cases() -> Vec<Case> {
    vec![
        Case::new(Op::Norm, "rms", rows::norm),
        Case::new(Op::Norm, "after adding", rows::add_norm),
        Case::new(Op::Norm, "layer", rows::layer_norm),
        Case::new(Op::Rope, "interleaved", |b, rng| rows::rope(b, true, rng)),
        Case::new(Op::Rope, "halves", |b, rng| rows::rope(b, false, rng)),
    ]
}

fn attention_cases() -> Vec<Case> {
    vec![
        // Storing is filed under attention, whose implementation decides how the rows are laid out and rounded.
        Case::new(Op::Attention, "storing keys", |b, rng| attention::rotate_and_store(b, false, rng)),
        Case::new(Op::Attention, "storing latents", |b, rng| attention::rotate_and_store(b, true, rng)),
        Case::new(Op::Attention, "grouped", attention::grouped),
        Case::new(Op::Attention, "unmasked", attention::unmasked),
        Case::new(Op::Attention, "wide heads", attention::wide_grouped),
        Case::new(Op::Attention, "latent", |b, rng| attention::latent(b, false, rng)),
        Case::new(Op::Attention, "sparse", |b, rng| attention::latent(b, true, rng)),
        Case::new(Op::Attention, "a deep decode", |b, rng| attention::decode(b, 4500, 3, 24, rng)),
        Case::new(Op::Attention, "a wide decode", |b, rng| attention::decode(b, 200, 20, 512, rng)),
        Case::new(Op::Attention, "a decode with the widest heads", attention::widest_grouped),
        Case::new(Op::Attention, "every length of the last page", attention::last_pages),
        Case::new(Op::Attention, "many streams", attention::many_streams),
        Case::new(Op::Indexer, "scores", attention::indexer_scores),
        Case::new(Op::Indexer, "choice", |b, rng| attention::indexer_choice(b, 300, 24, 35, rng)),
        // A GPU narrows this many keys down in three rounds.
        Case::new(Op::Indexer, "a deep choice", |b, rng| attention::indexer_choice(b, 33_000, 2048, 2, rng)),
        Case::new(Op::Indexer, "pooled scores", attention::pooled_scores),
        Case::new(Op::Indexer, "pooled choice", attention::pooled_choice),
    ]
}

fn other_cases() -> Vec<Case> {
    vec![
        Case::new(Op::Delta, "a decay for each head", |b, rng| {
            delta::ragged(b, Decay::PerHead, HeadOrder::Grouped, rng)
        }),
        Case::new(Op::Delta, "a decay for each channel", |b, rng| {
            delta::ragged(b, Decay::PerChannel { lower_bound: -5.0 }, HeadOrder::Tiled, rng)
        }),
        Case::new(Op::Delta, "a wide head", delta::wide),
        Case::new(Op::Gate, "sigmoid", |b, rng| rows::gate(b, Activation::Sigmoid, rng)),
        Case::new(Op::Gate, "limited SiLU", |b, rng| rows::gate(b, Activation::Silu { limit: 0.7 }, rng)),
        Case::new(Op::Gate, "GELU", |b, rng| rows::gate(b, Activation::Gelu, rng)),
        Case::new(Op::Gate, "GELU by tanh", |b, rng| rows::gate(b, Activation::GeluTanh, rng)),
        Case::new(Op::Streams, "four", |b, rng| streams::residual(b, 4, 9, rng)),
        Case::new(Op::Streams, "three", |b, rng| streams::residual(b, 3, 2, rng)),
        Case::new(Op::Logits, "the best", |b, rng| rows::top_logits(b, 300, rng)),
        Case::new(Op::Logits, "the best of many", |b, rng| rows::top_logits(b, 16_000, rng)),
        Case::new(Op::Copy, "rows", rows::copies),
    ]
}
