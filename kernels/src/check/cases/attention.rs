//! Inputs for the ops that read and write the cache.

use std::ops::Range;

use candle_core::Result;
use fastrand::Rng;

use crate::backend::Backend;
use crate::check::random::{noise, random_pairs, random_stack, random_tensor};
use crate::format::Format;
use crate::ops::{Attention, KeyPools, Linear, Rope, Selection, pool_scores, select_tokens};
use crate::spec::{PAGE_TOKENS, RowShape, Step};
use crate::storage::{KvRows, StepMetadata, Tensor};

/// Sequences over shuffled pages.
struct TestSequences {
    /// Every token of the sequences, for filling the cache.
    whole: Step,
    /// The sequences' new tokens.
    step: Step,
    pages: usize,
}

impl TestSequences {
    /// A decode, a resumed prefill and a fresh one.
    fn mixed(rng: &mut Rng) -> Self {
        let decode = rng.usize(1..1300);
        let resumed = rng.usize(1..140);
        Self::new([decode..decode + 1, resumed..resumed + rng.usize(2..70), 0..rng.usize(1..30)], rng)
    }

    /// `spans` has the positions of each sequence's new tokens.
    fn new(spans: impl IntoIterator<Item = Range<usize>>, rng: &mut Rng) -> Self {
        let spans: Vec<_> = spans.into_iter().collect();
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
        self.rows(
            backend,
            &random_tensor(backend, &[self.whole.tokens().len(), shape.heads, shape.width], rng)?,
        )
    }

    fn rows(&self, backend: &Backend, values: &Tensor) -> Result<KvRows> {
        let (_, heads, width) = values.shape().dims3()?;
        let mut rows = KvRows::new(backend, RowShape { heads, width }, self.pages)?;
        rows.write(values, &StepMetadata::new(backend, &self.whole)?)?;
        Ok(rows)
    }

    /// `[new tokens, heads, width]`
    fn random_heads(&self, backend: &Backend, heads: usize, width: usize, rng: &mut Rng) -> Result<Tensor> {
        random_tensor(backend, &[self.step.tokens().len(), heads, width], rng)
    }
}

/// Some of an image's patches attend to all of them, with the heads of Qwen's tower.
pub fn unmasked(backend: &Backend, rng: &mut Rng) -> Result<Vec<f32>> {
    const SHAPE: RowShape = RowShape { heads: 2, width: 72 };
    let patches = rng.usize(130..200);
    let start = rng.usize(..70);
    let mut sequences = TestSequences { whole: Step::default(), step: Step::default(), pages: 4 };
    let pages = [2, 0, 3, 1];
    sequences.whole.push(&vec![0; patches], 0, &pages, 0);
    sequences.step.push(&vec![0; rng.usize(1..40)], start, &pages, 0);
    sequences.step.unmask(patches);
    let keys = sequences.random_rows(backend, SHAPE, rng)?;
    let values = sequences.random_rows(backend, SHAPE, rng)?;
    let queries = sequences.random_heads(backend, SHAPE.heads, SHAPE.width, rng)?;
    let step = StepMetadata::new(backend, &sequences.step)?;
    Attention::grouped(&keys, &values, 0.4).forward(&queries, None, &step)?.to_vec()
}

/// Stores rotated rows. Attention then reads them among older ones, so that a row in the wrong slot shows.
pub fn rotate_and_store(backend: &Backend, is_latent: bool, rng: &mut Rng) -> Result<Vec<f32>> {
    let sequences = TestSequences::new([70..71, 60..66, 0..9], rng);
    let heads = if is_latent { 1 } else { 3 };
    let plain_width = if is_latent { rng.usize(1..70) } else { 0 };
    let pairs = rng.usize(1..33);
    let width = 2 * pairs + 8 * rng.usize(0..2);
    let both = sequences.random_heads(backend, heads, plain_width + width, rng)?;
    let plain = is_latent.then(|| both.narrow(2, 0, plain_width)).transpose()?;

    let mut rows = sequences.random_rows(backend, RowShape { heads, width: plain_width + width }, rng)?;
    let rope = Rope::new(backend, random_pairs(pairs, rng), 1.1, rng.bool())?;
    let step = StepMetadata::new(backend, &sequences.step)?;
    rope.angles(&step).rotate_and_store(plain.as_ref(), &both.narrow(2, plain_width, width)?, &mut rows)?;
    Attention::grouped(&rows, &rows, 0.3).forward(&both, None, &step)?.to_vec()
}

pub fn grouped(backend: &Backend, rng: &mut Rng) -> Result<Vec<f32>> {
    let sequences = TestSequences::mixed(rng);
    let shape =
        RowShape { heads: 2, width: if rng.bool() { 8 * rng.usize(3..12) } else { rng.usize(20..100) } };
    let keys = sequences.random_rows(backend, shape, rng)?;
    let values = sequences.random_rows(backend, shape, rng)?;
    let queries = sequences.random_heads(backend, shape.heads * rng.usize(1..22), shape.width, rng)?;
    let step = StepMetadata::new(backend, &sequences.step)?;
    Attention::grouped(&keys, &values, 0.7).forward(&queries, None, &step)?.to_vec()
}

pub fn latent(backend: &Backend, is_sparse: bool, rng: &mut Rng) -> Result<Vec<f32>> {
    let sequences = TestSequences::mixed(rng);
    let heads = rng.usize(1..22);
    let rank = rng.usize(12..92);
    attend_to_latents(backend, &sequences, heads, rank, is_sparse, rng)
}

/// One token, whose keys are split among threads or blocks.
pub fn decode(backend: &Backend, depth: usize, heads: usize, rank: usize, rng: &mut Rng) -> Result<Vec<f32>> {
    let position = rng.usize(depth..depth + depth / 4);
    let sequences = TestSequences::new(std::iter::once(position..position + 1), rng);
    attend_to_latents(backend, &sequences, heads, rank, false, rng)
}

/// More streams than a warp has lanes to look for them with.
pub fn many_streams(backend: &Backend, rng: &mut Rng) -> Result<Vec<f32>> {
    let spans: Vec<_> = (0..35).map(|start| start..start + rng.usize(1..4)).collect();
    attend_to_latents(backend, &TestSequences::new(spans, rng), 3, 24, false, rng)
}

/// A decode and a short prefill. The queries are in two parts, and the values are as wide as the `front` one.
pub fn of_width(
    backend: &Backend,
    front: usize,
    back: usize,
    is_latent: bool,
    rng: &mut Rng,
) -> Result<Vec<f32>> {
    const HEADS: usize = 10;
    let sequences = TestSequences::new([138..139, 62..66], rng);
    let shape = RowShape { heads: 1, width: front + back };
    let keys = sequences.random_rows(backend, shape, rng)?;
    let values = (!is_latent).then(|| sequences.random_rows(backend, shape, rng)).transpose()?;
    let queries = sequences.random_heads(backend, HEADS, shape.width, rng)?;
    let step = StepMetadata::new(backend, &sequences.step)?;
    let scale = 4.0 / (shape.width as f32).sqrt();
    let attention = match &values {
        Some(values) => Attention::grouped(&keys, values, scale),
        None => Attention::latent(&keys, front, scale, None),
    };
    let rotated = (back > 0).then(|| queries.narrow(2, front, back)).transpose()?;
    attention.forward(&queries.narrow(2, 0, front)?, rotated.as_ref(), &step)?.to_vec()
}

/// Decodes whose keys end at each slot of a page. The slots after those were never written.
pub fn last_pages(backend: &Backend, rng: &mut Rng) -> Result<Vec<f32>> {
    let spans = (PAGE_TOKENS / 2..3 * PAGE_TOKENS / 2).map(|position| position..position + 1);
    attend_to_latents(backend, &TestSequences::new(spans, rng), 3, 24, false, rng)
}

/// The widths of latent attention: the latent's, the two parts of a query's, and a value's.
#[derive(Clone, Copy)]
pub struct LatentShape {
    pub rank: usize,
    pub plain: usize,
    pub rotated: usize,
    pub values: usize,
}

/// A span whose latents a GPU expands, between two that attend to the latents themselves.
pub fn long_prefill(
    backend: &Backend,
    shape: LatentShape,
    format: Format,
    rng: &mut Rng,
) -> Result<Vec<f32>> {
    const HEADS: usize = 3;
    let LatentShape { rank, plain, rotated, values } = shape;
    let start = rng.usize(1..70);
    let sequences = TestSequences::new([70..71, start..start + rng.usize(1024..1060), 0..5], rng);
    let rows = sequences.random_rows(backend, RowShape { heads: 1, width: rank + rotated }, rng)?;
    let queries = sequences.random_heads(backend, HEADS, plain + rotated, rng)?;
    let keys_up = Linear::per_head(backend, random_stack(format, HEADS, rank, plain, rng)?)?;
    let values_up = Linear::per_head(backend, random_stack(format, HEADS, values, rank, rng)?)?;
    let step = StepMetadata::new(backend, &sequences.step)?;
    let front = queries.narrow(2, 0, plain)?;
    let back = (rotated > 0).then(|| queries.narrow(2, plain, rotated)).transpose()?;
    let attention = Attention::latent(&rows, rank, 4.0 / (rank as f32).sqrt(), None);
    attention.forward_projected([&keys_up, &values_up], &front, back.as_ref(), &step)?.to_vec()
}

/// Keys and values so wide that a GPU's shared memory holds one tile of them, and not two.
pub fn widest_grouped(backend: &Backend, rng: &mut Rng) -> Result<Vec<f32>> {
    const SHAPE: RowShape = RowShape { heads: 1, width: 384 };
    let sequences = TestSequences::new(std::iter::once(150..151), rng);
    let keys = sequences.random_rows(backend, SHAPE, rng)?;
    let values = sequences.random_rows(backend, SHAPE, rng)?;
    let queries = sequences.random_heads(backend, 3, SHAPE.width, rng)?;
    let step = StepMetadata::new(backend, &sequences.step)?;
    Attention::grouped(&keys, &values, 0.2).forward(&queries, None, &step)?.to_vec()
}

fn attend_to_latents(
    backend: &Backend,
    sequences: &TestSequences,
    heads: usize,
    rank: usize,
    is_sparse: bool,
    rng: &mut Rng,
) -> Result<Vec<f32>> {
    let rotated = 8 * rank.div_ceil(64);
    let rows = sequences.random_rows(backend, RowShape { heads: 1, width: rank + rotated }, rng)?;
    let queries = sequences.random_heads(backend, heads, rank + rotated, rng)?;
    let step = StepMetadata::new(backend, &sequences.step)?;
    let choose = |position| {
        (position > 20).then(|| (0..=position as u32).filter(|&key| key == 9 || rng.bool()).collect())
    };
    let chosen = is_sparse.then(|| sequences.step.positions().map(choose).collect());
    let selection = chosen.map(|chosen| Selection::new(chosen, &rows, &step)).transpose()?;
    let front = queries.narrow(2, 0, rank)?;
    let back = queries.narrow(2, rank, rotated)?;
    let scale = 5.0 / ((rank + rotated) as f32).sqrt();
    Attention::latent(&rows, rank, scale, selection.as_ref()).forward(&front, Some(&back), &step)?.to_vec()
}

pub fn indexer_scores(backend: &Backend, rng: &mut Rng) -> Result<Vec<f32>> {
    let sequences = TestSequences::mixed(rng);
    let heads = rng.usize(1..40);
    let width = rng.usize(20..100);
    let keys = sequences.random_rows(backend, RowShape { heads: 1, width }, rng)?;
    let queries = sequences.random_heads(backend, heads, width, rng)?;
    let weights = sequences.random_heads(backend, heads, 1, rng)?.join_heads()?;
    let step = StepMetadata::new(backend, &sequences.step)?;
    let mut all = Vec::new();
    pool_scores(&queries, &weights, &keys, &step, 10, 1, |_, scores| all.extend_from_slice(scores))?;
    Ok(all)
}

/// The keys that must be chosen score far above the others, so that no rounding changes the choice.
pub fn indexer_choice(
    backend: &Backend,
    depth: usize,
    top_k: usize,
    heads: usize,
    rng: &mut Rng,
) -> Result<Vec<f32>> {
    const WIDTH: usize = 8;
    let position = depth + rng.usize(..400);
    let sequences = TestSequences::new([position..position + 1, 0..3], rng);
    let mut sizes: Vec<f32> =
        (0..position + 1).map(|key| rng.f32() + if key < top_k { 2.0 } else { 0.0 }).collect();
    rng.shuffle(&mut sizes);
    sizes.extend([1.0; 3]);
    let keys = Tensor::new(backend, sizes.iter().flat_map(|&size| [size; WIDTH]).collect(), ((), 1, WIDTH))?;
    let rows = sequences.rows(backend, &keys)?;
    let queries = Tensor::new(backend, vec![1.0; 4 * heads * WIDTH], (4, heads, WIDTH))?;
    let weights = Tensor::new(backend, vec![1.0; 4 * heads], (4, heads))?;
    let step = StepMetadata::new(backend, &sequences.step)?;
    let selection = select_tokens(&queries, &weights, &rows, &step, top_k)?;
    let choices = selection.map(|selection| selection.choices(&step)).transpose()?.unwrap_or_default();
    Ok(choices.concat().into_iter().map(|position| (position % 10) as f32).collect())
}

/// Pools begin in one step and end in the next. Their keys show in their scores.
pub fn pooled_scores(backend: &Backend, rng: &mut Rng) -> Result<Vec<f32>> {
    const SIZE: usize = 4;
    const HEADS: usize = 5;
    let sequences = TestSequences::new([67..68, 61..70, 0..9, 0..2], rng);
    let shape = RowShape { heads: 1, width: rng.usize(20..70) };
    let pools = KeyPools::new(backend, noise(SIZE * shape.width, rng), SIZE)?;
    let mut keys = KvRows::new(backend, shape, sequences.pages)?;
    let mut gates = KvRows::new(backend, shape, sequences.pages)?;
    for step in [&sequences.whole, &sequences.step] {
        let both = random_tensor(backend, &[step.tokens().len(), 2, shape.width], rng)?;
        let step = StepMetadata::new(backend, step)?;
        pools.store(&both.narrow(1, 0, 1)?, &both.narrow(1, 1, 1)?, [&mut keys, &mut gates], &step)?;
    }
    let queries = sequences.random_heads(backend, HEADS, shape.width, rng)?;
    let weights = sequences.random_heads(backend, HEADS, 1, rng)?.join_heads()?;
    let step = StepMetadata::new(backend, &sequences.step)?;
    let mut all = Vec::new();
    pool_scores(&queries, &weights, &keys, &step, SIZE - 1, SIZE, |_, scores| all.extend_from_slice(scores))?;
    Ok(all)
}

/// The pools' scores are far apart, so that no rounding changes the choice. Attention over latents with no rotated
/// part then shows what each token was given, with every length of tail.
pub fn pooled_choice(backend: &Backend, rng: &mut Rng) -> Result<Vec<f32>> {
    const SIZE: usize = 4;
    const WIDTH: usize = 8;
    const RANK: usize = 24;
    let sequences = TestSequences::new([74..79, 0..18], rng);
    let mut keys = Vec::new();
    for span in sequences.whole.spans() {
        let mut sizes: Vec<f32> = (1..=span.end().div_ceil(SIZE)).map(|rank| rank as f32).collect();
        rng.shuffle(&mut sizes);
        keys.extend((0..span.end()).flat_map(|position| [sizes[position / SIZE]; WIDTH]));
    }
    let keys = sequences.rows(backend, &Tensor::new(backend, keys, ((), 1, WIDTH))?)?;
    let tokens = sequences.step.tokens().len();
    let ones = Tensor::new(backend, vec![1.0; tokens * WIDTH], (tokens, 1, WIDTH))?;
    let step = StepMetadata::new(backend, &sequences.step)?;
    let pools = KeyPools::new(backend, vec![0.0; SIZE * WIDTH], SIZE)?;
    let selection = pools.select(&ones, &ones.narrow(2, 0, 1)?.join_heads()?, &keys, &step, 3 * SIZE + 1)?;

    let rows = sequences.random_rows(backend, RowShape { heads: 1, width: RANK }, rng)?;
    let queries = sequences.random_heads(backend, 2, RANK, rng)?;
    Attention::latent(&rows, RANK, 0.5, selection.as_ref()).forward(&queries, None, &step)?.to_vec()
}

/// Qwen3.5's heads: 256 wide, a quarter of that rotated, and each query beside its gate.
pub fn wide_grouped(backend: &Backend, rng: &mut Rng) -> Result<Vec<f32>> {
    const SHAPE: RowShape = RowShape { heads: 2, width: 256 };
    let sequences = TestSequences::new([40..41, 0..3], rng);
    let mut keys = sequences.random_rows(backend, SHAPE, rng)?;
    let values = sequences.random_rows(backend, SHAPE, rng)?;
    let rope = Rope::new(backend, random_pairs(SHAPE.width / 8, rng), 1.0, false)?;
    let step = StepMetadata::new(backend, &sequences.step)?;
    let angles = rope.angles(&step);
    angles.rotate_and_store(
        None,
        &sequences.random_heads(backend, SHAPE.heads, SHAPE.width, rng)?,
        &mut keys,
    )?;
    let queries = sequences.random_heads(backend, 4 * SHAPE.heads, 2 * SHAPE.width, rng)?;
    let queries = angles.rotate(&queries.narrow(2, 0, SHAPE.width)?)?;
    Attention::grouped(&keys, &values, 0.25).forward(&queries, None, &step)?.to_vec()
}
