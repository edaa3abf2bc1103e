//! The choice of the tokens that sparse attention may see.

use std::ops::Range;

use candle_core::{Result, bail};

use crate::cpu::{self, with_views};
use crate::gpu::{DeviceIndexer, DeviceRows, DeviceSelection};
use crate::spec::HostSelection;
use crate::storage::{KvRows, KvStore, StepMetadata, Tensor};

/// The most products of a head and a key that are held at once.
const MAX_PRODUCTS: usize = 8 << 20;

/// The positions that each token of a step attends to, kept on the same device as the cache.
pub struct Selection(SelectionData);

enum SelectionData {
    Host(HostSelection),
    Device(DeviceSelection),
}

impl Selection {
    /// A selection for attention over `rows`. `None` stands for every position up to the token's own.
    pub(crate) fn new(chosen: Vec<Option<Vec<u32>>>, rows: &KvRows, step: &StepMetadata) -> Result<Self> {
        let KvStore::Device(rows) = &rows.store else {
            return Ok(Self(SelectionData::Host(HostSelection(chosen))));
        };
        let all = |position: usize| (0..=position as u32).collect();
        let lists = chosen.into_iter().zip(step.step.positions());
        let lists: Vec<_> = lists.map(|(chosen, position)| chosen.unwrap_or_else(|| all(position))).collect();
        Ok(Self(SelectionData::Device(DeviceSelection::upload(rows.gpu(), &lists)?)))
    }

    /// Copies the selection to the GPU that `step` is on.
    pub fn moved_to(self, step: &StepMetadata) -> Result<Self> {
        let SelectionData::Device(selection) = &self.0 else { return Ok(self) };
        Ok(Self(SelectionData::Device(DeviceSelection::upload(
            step.on_device()?.gpu(),
            &selection.download()?,
        )?)))
    }

    /// The chosen positions of each token that does not see all earlier ones.
    pub(crate) fn choices(&self, step: &StepMetadata) -> Result<Vec<Vec<u32>>> {
        Ok(match &self.0 {
            SelectionData::Host(selection) => selection.0.iter().flatten().cloned().collect(),
            SelectionData::Device(selection) => {
                let lists = selection.download()?.into_iter().zip(step.step.positions());
                lists.filter(|(list, position)| list.len() <= *position).map(|(list, _)| list).collect()
            }
        })
    }

    pub(super) fn on_host(&self) -> Result<&HostSelection> {
        let SelectionData::Host(selection) = &self.0 else {
            bail!("a GPU's selection came to attention on the host")
        };
        Ok(selection)
    }

    pub(super) fn on_device(&self) -> Result<&DeviceSelection> {
        let SelectionData::Device(selection) = &self.0 else {
            bail!("the host's selection came to attention on a GPU")
        };
        Ok(selection)
    }
}

/// Keeps, for each token, the `top_k` up to itself with the highest `Σ weight · relu(query · key)`.
///
/// `queries` is `[tokens, heads, width]` and `weights` is `[tokens, heads]`. Gives `None` while every token
/// sees all earlier ones.
pub fn select_tokens(
    queries: &Tensor,
    weights: &Tensor,
    keys: &KvRows,
    step: &StepMetadata,
    top_k: usize,
) -> Result<Option<Selection>> {
    select_pools(queries, weights, keys, step, top_k, 1)
}

/// As [`select_tokens`], for the best `budget` pools of `pool` tokens, each scored by its last token's key. The
/// tokens after the last complete pool are always kept.
pub(super) fn select_pools(
    queries: &Tensor,
    weights: &Tensor,
    keys: &KvRows,
    step: &StepMetadata,
    budget: usize,
    pool: usize,
) -> Result<Option<Selection>> {
    // The position that completes one pool too many.
    let first_choice = budget.saturating_add(1).saturating_mul(pool) - 1;
    if step.fits_context(first_choice) {
        return Ok(None);
    }
    if let KvStore::Device(keys) = &keys.store {
        return Ok(Some(Selection(SelectionData::Device(
            on_device(queries, weights, keys, step, pool)?.select(budget)?,
        ))));
    }
    let positions: Vec<usize> = step.step.positions().collect();
    let mut chosen = vec![None; positions.len()];
    pool_scores(queries, weights, keys, step, first_choice, pool, |token, scores| {
        let mut best: Vec<u32> = (0..scores.len() as u32).collect();
        best.select_nth_unstable_by(budget, |&a, &b| scores[b as usize].total_cmp(&scores[a as usize]));
        best.truncate(budget);
        best.sort_unstable();
        let size = pool as u32;
        let tail = scores.len() as u32 * size..positions[token] as u32 + 1;
        chosen[token] =
            Some(best.iter().flat_map(|best| best * size..(best + 1) * size).chain(tail).collect());
    })?;
    Selection::new(chosen, keys, step).map(Some)
}

fn on_device<'a>(
    queries: &Tensor,
    weights: &Tensor,
    keys: &'a DeviceRows,
    step: &'a StepMetadata,
    pool: usize,
) -> Result<DeviceIndexer<'a>> {
    let queries = queries.on_gpu(keys.gpu())?;
    let weights = weights.on_gpu(keys.gpu())?;
    Ok(DeviceIndexer { queries, weights, keys, step: step.on_device()?, pool })
}

/// Gives `visit` each token at position `from` or later, with the scores of the pools that are complete by then.
/// `from` is no earlier than the first pool's end.
pub(crate) fn pool_scores(
    queries: &Tensor,
    weights: &Tensor,
    keys: &KvRows,
    step: &StepMetadata,
    from: usize,
    pool: usize,
    mut visit: impl FnMut(usize, &[f32]),
) -> Result<()> {
    if let KvStore::Device(keys) = &keys.store {
        let scores = on_device(queries, weights, keys, step, pool)?.scores(0..queries.dim(0)?)?;
        for (token, position) in step.step.positions().enumerate().filter(|&(_, position)| position >= from) {
            visit(token, &scores.narrow(0, token, 1)?.narrow(1, 0, (position + 1) / pool)?.download()?);
        }
        return Ok(());
    }
    let queries = &queries.on_host()?;
    let weights = &weights.on_host()?;
    let heads = queries.dim(1)?;
    for (index, span) in step.step.spans().iter().enumerate().filter(|(_, span)| span.end() > from) {
        // The cache's layout tells which implementation the backend chose.
        let score: &dyn Fn(Range<usize>) -> Result<Vec<Vec<f32>>> = match &keys.store {
            KvStore::Host(keys) => &move |tokens| {
                with_views(queries, weights, |queries, weights| {
                    cpu::index_scores(queries, weights, keys, span, tokens, pool)
                })
            },
            _ => {
                let slots = step.contexts[index].slots.narrow(0, 0, span.end() / pool * pool)?;
                let last_slots =
                    slots.reshape(((), pool))?.narrow(1, pool - 1, 1)?.flatten_all()?.contiguous()?;
                let keys = keys.read(&last_slots)?.squeeze(1)?;
                &move |tokens| portable(queries, weights, &keys, tokens)
            }
        };
        let per_chunk = (MAX_PRODUCTS * pool / (heads * span.end())).max(1);
        let first = span.rows.start + from.saturating_sub(span.start);
        for start in (first..span.rows.end).step_by(per_chunk) {
            let tokens = start..span.rows.end.min(start + per_chunk);
            for (token, scores) in tokens.clone().zip(score(tokens)?) {
                visit(token, &scores[..(span.position(token) + 1) / pool]);
            }
        }
    }
    Ok(())
}

fn portable(
    queries: &candle_core::Tensor,
    weights: &candle_core::Tensor,
    keys: &candle_core::Tensor,
    tokens: Range<usize>,
) -> Result<Vec<Vec<f32>>> {
    let count = tokens.len();
    let matches = queries.narrow(0, tokens.start, count)?.flatten_to(1)?.matmul(&keys.t()?)?.relu()?;
    let weights = weights.narrow(0, tokens.start, count)?.unsqueeze(1)?.contiguous()?;
    weights.matmul(&matches.reshape((count, queries.dim(1)?, ()))?)?.squeeze(1)?.to_vec2()
}
