//! The inputs that each op is checked on.

use candle_core::{Device, Result, Tensor};
use fastrand::Rng;

use super::case::Case;
use super::random::{noise, random_matrix, random_stack, random_tensor};
use crate::backend::{Backend, Op};
use crate::format::Format;
use crate::kv::KvRows;
use crate::ops::{
    Attention, Experts, GatedMlp, Gating, Linear, Mixture, RmsNorm, Rope, Router, RouterConfig, Selection,
    index_scores,
};
use crate::prepared::PreparedStep;
use crate::step::{PAGE_TOKENS, RowShape, Step};

/// Every op, with weights in each of these formats.
pub fn cases(formats: &[Format]) -> Vec<Case> {
    let mut cases = Vec::new();
    for &format in formats {
        for (size, least, most) in [("few", 1, 7), ("many", 33, 49)] {
            let variant = format!("{format}, {size} tokens");
            cases.push(Case::new(Op::Linear, &variant, move |b, rng| {
                linear(b, format, rng.usize(least..=most), 1, rng)
            }));
            cases.push(Case::new(Op::Experts, &variant, move |b, rng| {
                mixture(b, format, rng.usize(least..=most), false, rng)
            }));
        }
    }
    cases.extend([
        Case::new(Op::Linear, "per head", |b, rng| linear(b, Format::Q8_0, rng.usize(1..20), 3, rng)),
        Case::new(Op::Experts, "dense", dense),
        Case::new(Op::Experts, "with a shared one", |b, rng| mixture(b, Format::Q8_0, 9, true, rng)),
        Case::new(Op::Router, "sigmoid", |b, rng| router(b, Gating::Sigmoid, rng)),
        Case::new(Op::Router, "softmax", |b, rng| router(b, Gating::Softmax, rng)),
        Case::new(Op::Norm, "rms", norm),
        Case::new(Op::Norm, "after adding", add_norm),
        Case::new(Op::Rope, "interleaved", |b, rng| rope(b, true, rng)),
        Case::new(Op::Rope, "halves", |b, rng| rope(b, false, rng)),
        // Filed under attention, whose body decides how the rows are stored and rounded.
        Case::new(Op::Attention, "storing keys", |b, rng| rotate_and_store(b, false, rng)),
        Case::new(Op::Attention, "storing latents", |b, rng| rotate_and_store(b, true, rng)),
        Case::new(Op::Attention, "grouped", grouped_attention),
        Case::new(Op::Attention, "latent", |b, rng| latent_attention(b, false, rng)),
        Case::new(Op::Attention, "sparse", |b, rng| latent_attention(b, true, rng)),
        Case::new(Op::Indexer, "scores", indexer),
    ]);
    cases
}

fn linear(backend: &Backend, format: Format, tokens: usize, heads: usize, rng: &mut Rng) -> Result<Tensor> {
    let rows = if rng.bool() { 8 * rng.usize(2..12) } else { rng.usize(16..100) };
    let cols = if format.is_quantized() { format.block_len() * rng.usize(1..6) } else { rng.usize(8..300) };
    let x = random_tensor(backend, &[tokens, heads, cols + 3], rng)?.narrow(2, 1, cols)?;
    Linear::per_head(backend, random_stack(format, heads, rows, cols, rng)?)?.forward(&x)
}

fn random_router(
    backend: &Backend,
    gating: Gating,
    experts: usize,
    width: usize,
    rng: &mut Rng,
) -> Result<Router> {
    let config = RouterConfig { gating, top_k: rng.usize(1..4), normalize: rng.bool(), scale: 1.8 };
    let bias = noise(experts, rng).iter().map(|bias| bias / 10.0).collect();
    Router::new(backend, &random_matrix(Format::F32, experts, width, rng)?, Some(bias), config)
}

/// With a format for each of its matrices.
fn random_mlp(backend: &Backend, width: usize, rng: &mut Rng) -> Result<GatedMlp> {
    let hidden = rng.usize(20..100);
    let gate = random_matrix(Format::Q8_0, hidden, width, rng)?;
    let up = random_matrix(Format::F16, hidden, width, rng)?;
    let down = random_matrix(Format::F32, width, hidden, rng)?;
    GatedMlp::new(backend, [gate, up, down])
}

pub(super) fn random_mixture(
    backend: &Backend,
    format: Format,
    width: usize,
    has_shared: bool,
    rng: &mut Rng,
) -> Result<Mixture> {
    const EXPERTS: usize = 4;
    let hidden = if format.is_quantized() { format.block_len().max(96) } else { 96 };
    let mut stack = |rows, cols| random_stack(format, EXPERTS, rows, cols, rng);
    let stacks = [stack(hidden, width)?, stack(hidden, width)?, stack(width, hidden)?];
    let router = random_router(backend, Gating::Sigmoid, EXPERTS, width, rng)?;
    let shared = has_shared.then(|| random_mlp(backend, width, rng)).transpose()?;
    Ok(Mixture::new(router, Experts::new(backend, stacks)?, shared))
}

pub(super) fn mixture(
    backend: &Backend,
    format: Format,
    tokens: usize,
    has_shared: bool,
    rng: &mut Rng,
) -> Result<Tensor> {
    let unit = if format.is_quantized() { format.block_len() } else { 32 };
    let width = unit * rng.usize(1..3);
    let x = random_tensor(backend, &[tokens, width], rng)?;
    random_mixture(backend, format, width, has_shared, rng)?.forward(&x)
}

fn dense(backend: &Backend, rng: &mut Rng) -> Result<Tensor> {
    let tokens = rng.usize(1..20);
    let width = 32 * rng.usize(1..4);
    random_mlp(backend, width, rng)?.forward(&random_tensor(backend, &[tokens, width], rng)?)
}

/// Each token's weight for every expert, as the order of the chosen ones is free.
fn router(backend: &Backend, gating: Gating, rng: &mut Rng) -> Result<Tensor> {
    let tokens = rng.usize(1..40);
    let count = rng.usize(4..70);
    let router = random_router(backend, gating, count, 48, rng)?;
    let (experts, weights) = router.forward(&random_tensor(backend, &[tokens, 48], rng)?)?.to_host()?;
    let top_k = experts.len() / tokens;
    let mut all = vec![0.0; tokens * count];
    for (pair, (&expert, weight)) in experts.iter().zip(weights).enumerate() {
        all[pair / top_k * count + expert as usize] += weight;
    }
    Tensor::new(all, &Device::Cpu)
}

pub(super) fn norm(backend: &Backend, rng: &mut Rng) -> Result<Tensor> {
    let dims = [rng.usize(1..90), 2, rng.usize(2..300)];
    RmsNorm::new(backend, noise(dims[2], rng), 1e-3)?.forward(&random_tensor(backend, &dims, rng)?)
}

fn add_norm(backend: &Backend, rng: &mut Rng) -> Result<Tensor> {
    let dims = [rng.usize(1..200), rng.usize(2..300)];
    let x = random_tensor(backend, &dims, rng)?;
    let update = random_tensor(backend, &dims, rng)?;
    let (sum, normed) = RmsNorm::new(backend, noise(dims[1], rng), 1e-3)?.add_norm(&x, &update)?;
    Tensor::cat(&[sum, normed], 0)
}

fn rope(backend: &Backend, interleaved: bool, rng: &mut Rng) -> Result<Tensor> {
    let tokens = rng.usize(1..40);
    let pairs = rng.usize(1..33);
    let mut step = Step::default();
    step.push(&vec![0; tokens], rng.usize(0..200), &[0; 4], 0);
    let x = random_tensor(backend, &[tokens, 3, 2 * pairs + 8 * rng.usize(0..2)], rng)?;
    let rope = Rope::new(backend, noise(pairs, rng), 1.1, interleaved);
    rope.angles(&PreparedStep::new(backend, &step)?)?.rotate(&x)
}

/// A decode, a resumed prefill and a fresh one, over shuffled pages.
struct Sequences {
    /// Every token of the three, for filling the cache.
    whole: Step,
    /// Their new tokens.
    step: Step,
    pages: usize,
}

impl Sequences {
    fn new(longest: usize, rng: &mut Rng) -> Self {
        let decode = rng.usize(1..longest);
        let resumed = rng.usize(1..200);
        let spans = [decode..decode + 1, resumed..resumed + rng.usize(2..150), 0..rng.usize(1..70)];
        let count = spans.iter().map(|span| span.end.div_ceil(PAGE_TOKENS)).sum();
        let mut pages: Vec<u32> = (0..count as u32).collect();
        rng.shuffle(&mut pages);
        let mut sequences = Self { whole: Step::default(), step: Step::default(), pages: count };
        for span in spans {
            let own = pages.split_off(pages.len() - span.end.div_ceil(PAGE_TOKENS));
            sequences.whole.push(&vec![0; span.end], 0, &own, 0);
            sequences.step.push(&vec![0; span.len()], span.start, &own, 0);
        }
        sequences
    }

    fn random_rows(&self, backend: &Backend, shape: RowShape, rng: &mut Rng) -> Result<KvRows> {
        let values = random_tensor(backend, &[self.whole.tokens().len(), shape.heads, shape.width], rng)?;
        let mut rows = KvRows::new(backend, shape, self.pages)?;
        rows.write(&values, &PreparedStep::new(backend, &self.whole)?)?;
        Ok(rows)
    }

    /// `[new tokens, heads, width]`
    fn random_heads(&self, backend: &Backend, heads: usize, width: usize, rng: &mut Rng) -> Result<Tensor> {
        random_tensor(backend, &[self.step.tokens().len(), heads, width], rng)
    }
}

/// The whole cache, so that a row in the wrong slot shows.
fn rotate_and_store(backend: &Backend, is_latent: bool, rng: &mut Rng) -> Result<Tensor> {
    let sequences = Sequences::new(200, rng);
    let heads = if is_latent { 1 } else { 3 };
    let plain_width = if is_latent { rng.usize(1..70) } else { 0 };
    let pairs = rng.usize(1..33);
    let width = 2 * pairs + 8 * rng.usize(0..2);
    let both = sequences.random_heads(backend, heads, plain_width + width, rng)?;
    let plain = is_latent.then(|| both.narrow(2, 0, plain_width)).transpose()?;

    let mut rows = KvRows::new(backend, RowShape { heads, width: plain_width + width }, sequences.pages)?;
    let rope = Rope::new(backend, noise(pairs, rng), 1.1, rng.bool());
    let step = PreparedStep::new(backend, &sequences.step)?;
    rope.angles(&step)?.rotate_and_store(plain.as_ref(), &both.narrow(2, plain_width, width)?, &mut rows)?;
    rows.read(&Tensor::arange(0, (sequences.pages * PAGE_TOKENS) as u32, backend.device())?)
}

fn grouped_attention(backend: &Backend, rng: &mut Rng) -> Result<Tensor> {
    let sequences = Sequences::new(5000, rng);
    let shape = RowShape { heads: 2, width: rng.usize(20..100) };
    let keys = sequences.random_rows(backend, shape, rng)?;
    let values = sequences.random_rows(backend, shape, rng)?;
    let queries = sequences.random_heads(backend, shape.heads * rng.usize(1..22), shape.width, rng)?;
    Attention::grouped(&keys, &values, 0.7).forward(
        &queries,
        None,
        &PreparedStep::new(backend, &sequences.step)?,
    )
}

fn latent_attention(backend: &Backend, is_sparse: bool, rng: &mut Rng) -> Result<Tensor> {
    const ROTATED: usize = 8;
    let sequences = Sequences::new(5000, rng);
    let rank = rng.usize(12..92);
    let rows = sequences.random_rows(backend, RowShape { heads: 1, width: rank + ROTATED }, rng)?;
    let queries = sequences.random_heads(backend, rng.usize(1..22), rank + ROTATED, rng)?;
    let choose = |position| {
        let some = || (0..=position as u32).filter(|&key| key == 9 || rng.bool()).collect();
        (is_sparse && position > 20).then(some)
    };
    let selection = Selection(sequences.step.positions().map(choose).collect());
    let front = queries.narrow(2, 0, rank)?;
    let back = queries.narrow(2, rank, ROTATED)?;
    let step = PreparedStep::new(backend, &sequences.step)?;
    Attention::latent(&rows, rank, 0.7, Some(&selection)).forward(&front, Some(&back), &step)
}

/// The scores and not the choice, which rounding may change.
fn indexer(backend: &Backend, rng: &mut Rng) -> Result<Tensor> {
    let sequences = Sequences::new(5000, rng);
    let heads = rng.usize(1..40);
    let width = rng.usize(20..100);
    let keys = sequences.random_rows(backend, RowShape { heads: 1, width }, rng)?;
    let queries = sequences.random_heads(backend, heads, width, rng)?;
    let weights = sequences.random_heads(backend, heads, 1, rng)?.squeeze(2)?;
    let step = PreparedStep::new(backend, &sequences.step)?;
    let mut all = Vec::new();
    index_scores(&queries, &weights, &keys, &step, 10, |_, scores| all.extend_from_slice(scores))?;
    Tensor::new(all, &Device::Cpu)
}
