//! Launches the choice of each row's highest values (`source/select.h`): an indexer's keys, or the best logits.

use candle_core::{Result, bail};

use crate::gpu::args;
use crate::gpu::driver::{Kernel, THREADS, WARPS};
use crate::gpu::queue::{DeviceBuffer, Gpu, address_of};
use crate::gpu::storage::{DeviceStep, DeviceTensor};
use crate::spec::TopLogits;

/// The words of `SelectCounts` in `source/select.h`.
const COUNT_WORDS: usize = THREADS + 4 * WARPS + 2;
/// The values that one block holds.
const PART_VALUES: usize = 32 * THREADS;

/// For each token, a count and then that many positions, in rising order.
pub struct DeviceSelection {
    words: DeviceBuffer,
    tokens: usize,
    top_k: usize,
}

impl DeviceSelection {
    pub(super) fn empty(gpu: &Gpu, tokens: usize, top_k: usize) -> Result<Self> {
        Ok(Self { words: gpu.scratch::<u32>(tokens * (top_k + 1))?, tokens, top_k })
    }

    /// No token's positions may be past its own.
    pub fn upload(gpu: &Gpu, chosen: &[Vec<u32>]) -> Result<Self> {
        let top_k = chosen.iter().map(Vec::len).max().unwrap_or(0);
        let mut words = vec![0; chosen.len() * (top_k + 1)];
        for (words, chosen) in words.chunks_mut(top_k + 1).zip(chosen) {
            words[0] = chosen.len() as u32;
            words[1..=chosen.len()].copy_from_slice(chosen);
        }
        Ok(Self { words: gpu.upload(&words)?, tokens: chosen.len(), top_k })
    }

    pub fn download(&self) -> Result<Vec<Vec<u32>>> {
        let words: Vec<u32> = self.words.read(0, self.tokens * self.stride())?;
        Ok(words.chunks(self.stride()).map(|words| words[1..=words[0] as usize].to_vec()).collect())
    }

    pub fn gpu(&self) -> &Gpu {
        self.words.gpu()
    }

    /// Fills in the tokens from `first` on, from a row for each with the scores of its pools of `pool` tokens.
    pub(super) fn choose(
        &self,
        scores: &DeviceTensor,
        first: usize,
        pool: usize,
        step: &DeviceStep,
    ) -> Result<()> {
        let (tokens, stride) = scores.shape().dims2()?;
        let row_bytes = self.stride() * size_of::<u32>();
        if !step.fits_context((stride + 1) * pool - 1)
            || !self.stride().is_multiple_of(pool)
            || self.tokens != step.tokens()
        {
            bail!("scores of {:?} do not fit the step", scores.shape());
        }
        let args = args::Select {
            values: scores.rows().address,
            step: step.address(),
            out: self.words.range(first * row_bytes, tokens * row_bytes)?,
            first_token: first as u32,
            stride: scores.rows().token_stride,
            top_k: (self.top_k / pool) as u32,
            pool: pool as u32,
            out_stride: self.stride() as u32,
            ..Default::default()
        };
        // SAFETY: a row of scores has room for the pools of any context. The rows written were checked, and each
        // has room for a count, the pools that are kept, and one that is incomplete.
        unsafe { launch_rounds(self.gpu(), tokens, stride, args) }
    }

    pub(super) fn buffer(&self) -> &DeviceBuffer {
        &self.words
    }

    pub(super) fn tokens(&self) -> usize {
        self.tokens
    }

    pub(super) fn stride(&self) -> usize {
        self.top_k + 1
    }
}

/// Reads back the `count` best of each row of `logits`, which has a temperature for each row.
pub fn top_logits(logits: &DeviceTensor, count: usize, step: &DeviceStep) -> Result<Vec<TopLogits>> {
    let logits = logits.contiguous()?;
    let (rows, vocabulary) = logits.shape().dims2()?;
    let count = count.min(vocabulary);
    let out_stride = 1 + 2 * count + 1;
    let out = logits.gpu().scratch::<u32>(rows * out_stride)?;
    let args = args::Select {
        values: logits.rows().address,
        temperatures: step.temperatures(rows)?,
        out: out.address(),
        length: vocabulary as u32,
        stride: vocabulary as u32,
        top_k: count as u32,
        pool: 1,
        out_stride: out_stride as u32,
        ..Default::default()
    };
    // SAFETY: the logits are contiguous, the step has a temperature for each row, and `out` was made to fit.
    unsafe { launch_rounds(logits.gpu(), rows, vocabulary, args)? };
    let words: Vec<u32> = out.read(0, rows * out_stride)?;
    let reduced = words.chunks(out_stride).map(|words| {
        let (tokens, floats) = words[1..].split_at(count);
        let floats: &[f32] = bytemuck::cast_slice(floats);
        TopLogits { best: tokens.iter().copied().zip(floats.iter().copied()).collect(), rest: floats[count] }
    });
    Ok(reduced.collect())
}

/// Narrows rows of up to `length` values down in rounds, until one block holds each.
///
/// # Safety
///
/// `whole` must describe the values and the output, as for a selection in one round.
unsafe fn launch_rounds(gpu: &Gpu, rows: usize, length: usize, whole: args::Select) -> Result<()> {
    let top_k = whole.top_k as usize;
    if 2 * top_k > PART_VALUES {
        bail!(
            "a GPU chooses up to {} keys for a token, and this model {top_k}; use `--device cpu`",
            PART_VALUES / 2
        );
    }
    let fewer = |&parts: &usize| (parts > 1).then(|| (parts * top_k).div_ceil(PART_VALUES));
    let rounds: Vec<usize> = std::iter::successors(Some(length.div_ceil(PART_VALUES)), fewer).collect();
    let mass_stride = rounds.iter().sum::<usize>() - 1;
    let has_masses = whole.temperatures != 0 && mass_stride > 0;
    if has_masses && mass_stride > THREADS {
        bail!("a vocabulary of {length} is too large for a GPU; use `--device cpu`");
    }
    let masses = has_masses.then(|| gpu.scratch::<[f32; 2]>(rows * mass_stride)).transpose()?;
    let shared_bytes = (COUNT_WORDS + top_k) * size_of::<u32>();

    let mut args =
        args::Select { masses: address_of(masses.as_ref()), mass_stride: mass_stride as u32, ..whole };
    let mut buffers = Vec::new();
    for parts in rounds {
        let mut round = args::Select { parts: parts as u32, ..args };
        if parts > 1 {
            let values = gpu.scratch::<f32>(rows * parts * top_k)?;
            let indexes = gpu.scratch::<u32>(rows * parts * top_k)?;
            round.out = values.address();
            round.out_indexes = indexes.address();
            round.out_stride = (parts * top_k) as u32;
            buffers.extend([values, indexes]);
        }
        // SAFETY: the caller vouches for the first round's values and the last one's output. The buffers between
        // them have room for all that the parts keep.
        unsafe { gpu.launch(Kernel::SelectBest, rows * parts, shared_bytes, round) };
        args.values = round.out;
        args.indexes = round.out_indexes;
        args.stride = round.out_stride;
        args.earlier_rounds += 1;
        args.first_mass += round.parts;
    }
    Ok(())
}
