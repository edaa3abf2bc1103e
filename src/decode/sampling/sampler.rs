//! Chooses a token from a row of logits, without sorting the row.

use std::collections::HashMap;

use ruminate_kernels::TopLogits;
use ruminate_kernels::ops::Logits;
use ruminate_models::GenerationConfig;

use super::limits::{check_lists, within};
use crate::{Error, Result, Sampling};

/// Tokens less likely than the best by this factor, as a natural log, are together below rounding.
const NEGLIGIBLE: f32 = 24.0;
/// Below this temperature the best token is taken.
const GREEDY: f32 = 1e-5;
const MAX_ALTERNATIVES: usize = 20;

pub struct Sampler {
    temperature: f32,
    top_p: f32,
    top_k: usize,
    min_p: f32,
    repetition_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    logit_bias: Vec<(u32, f32)>,
    /// How often each token is in the reply. A token that is only in the prompt has zero.
    counts: HashMap<u32, u32>,
    rng: fastrand::Rng,
}

impl Sampler {
    /// `choice` tells apart the replies to one request.
    pub fn new(
        asked: &Sampling,
        model: &GenerationConfig,
        prompt: &[u32],
        vocab_size: usize,
        choice: usize,
    ) -> Result<Self> {
        check_lists(asked, vocab_size)?;
        within("top_logprobs", asked.logprobs.unwrap_or(0) as f32, 0.0, MAX_ALTERNATIVES as f32)?;
        let temperature = asked.temperature.or(model.temperature).unwrap_or(1.0);
        let top_k = asked.top_k.or(model.top_k.and_then(|k| k.try_into().ok()));
        let repetition_penalty = asked.repetition_penalty.or(model.repetition_penalty).unwrap_or(1.0);
        let penalised = if repetition_penalty == 1.0 { &[] } else { prompt };
        let mut counts = HashMap::new();
        // Tokens are inserted one by one, as collecting would reserve room for the whole prompt.
        for &token in penalised {
            counts.insert(token, 0);
        }
        let seed = asked.seed.map(|seed| fastrand::Rng::with_seed(seed).u64(..).wrapping_add(choice as u64));
        Ok(Self {
            temperature: within("temperature", temperature, 0.0, 100.0)?,
            top_p: within("top_p", asked.top_p.or(model.top_p).unwrap_or(1.0), 0.0, 1.0)?,
            top_k: top_k.filter(|&k| k > 0).unwrap_or(usize::MAX),
            min_p: within("min_p", asked.min_p.or(model.min_p).unwrap_or(0.0), 0.0, 1.0)?,
            repetition_penalty: within("repetition_penalty", repetition_penalty, 0.01, 100.0)?,
            presence_penalty: within("presence_penalty", asked.presence_penalty, -2.0, 2.0)?,
            frequency_penalty: within("frequency_penalty", asked.frequency_penalty, -2.0, 2.0)?,
            logit_bias: asked.logit_bias.clone(),
            counts,
            rng: seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
        })
    }

    pub fn observe(&mut self, token: u32) {
        if self.repetition_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0 {
            *self.counts.entry(token).or_default() += 1;
        }
    }

    /// Applies the penalties and biases, once for each row of logits.
    pub fn adjust(&self, logits: &mut Logits) -> Result<()> {
        if self.counts.is_empty() && self.logit_bias.is_empty() {
            return Ok(());
        }
        let logits = whole_row(logits)?;
        for (&token, &count) in &self.counts {
            let logit = &mut logits[token as usize];
            if *logit > 0.0 {
                *logit /= self.repetition_penalty;
            } else {
                *logit *= self.repetition_penalty;
            }
            *logit -= count.min(1) as f32 * self.presence_penalty + count as f32 * self.frequency_penalty;
        }
        for &(token, bias) in &self.logit_bias {
            logits[token as usize] += bias;
        }
        Ok(())
    }

    pub fn temperature(&self) -> f32 {
        self.temperature.max(GREEDY)
    }

    /// Forbidden tokens have a logit of minus infinity. A reduced row is fetched only if its best cannot decide.
    pub fn sample(&mut self, logits: &mut Logits) -> Result<u32> {
        let shortlist = logits.top().and_then(|reduced| self.shortlist(reduced));
        let Some((candidates, rest)) = shortlist else { return Ok(self.sample_whole(whole_row(logits)?)) };
        if rest == 0.0 || self.rng.f64() * (mass(&candidates) + rest) < mass(&candidates) {
            return Ok(self.draw(&candidates));
        }
        // The draw fell among the others. Only a row that nothing truncates comes here.
        let mut others = whole_row(logits)?.to_vec();
        for (token, _) in candidates {
            others[token as usize] = f32::NEG_INFINITY;
        }
        Ok(self.sample_whole(&others))
    }

    fn sample_whole(&mut self, logits: &[f32]) -> u32 {
        let best = maximum(logits);
        if self.temperature < GREEDY {
            return logits.iter().position(|&logit| logit == best).unwrap_or(0) as u32;
        }
        // The list is not kept between tokens: each of a request's replies would hold a vocabulary's worth.
        let mut candidates = Vec::with_capacity(logits.len());
        let floor = self.floor(best);
        candidates.extend((0..).zip(logits.iter().copied()).filter(|&(_, logit)| logit >= floor));
        self.weigh(&mut candidates, best);
        if self.top_p < 1.0 {
            let wanted = f64::from(self.top_p) * mass(&candidates);
            keep_nucleus(&mut candidates, wanted);
        }
        self.draw(&candidates)
    }

    /// The candidates among a row's best, and the weight of those among the others. `None` if a setting cuts
    /// somewhere among the others.
    fn shortlist(&self, reduced: &TopLogits) -> Option<(Vec<(u32, f32)>, f64)> {
        let mut candidates = reduced.best.clone();
        let (first, best) = *sort_top(&mut candidates, 1).first()?;
        if self.temperature < GREEDY {
            return Some((vec![(first, 1.0)], 0.0));
        }
        candidates.retain(|&(_, logit)| logit >= self.floor(best));
        let others_may_win = candidates.len() == reduced.best.len() && self.top_k > candidates.len();
        if others_may_win && (self.min_p > 0.0 || self.top_k < usize::MAX) {
            return None;
        }
        let rest = if others_may_win { f64::from(reduced.rest) } else { 0.0 };
        self.weigh(&mut candidates, best);
        if self.top_p == 1.0 {
            return Some((candidates, rest));
        }
        let wanted = f64::from(self.top_p) * (mass(&candidates) + rest);
        (wanted <= mass(&candidates)).then(|| {
            keep_nucleus(&mut candidates, wanted);
            (candidates, 0.0)
        })
    }

    /// The lowest logit that may be drawn.
    fn floor(&self, best: f32) -> f32 {
        best + self.temperature * self.min_p.ln().max(-NEGLIGIBLE)
    }

    /// Keeps the `top_k` best, and turns their logits into weights.
    fn weigh(&self, candidates: &mut Vec<(u32, f32)>, best: f32) {
        if self.top_k < candidates.len() {
            sort_top(candidates, self.top_k);
            candidates.truncate(self.top_k);
        }
        for (_, logit) in candidates {
            *logit = ((*logit - best) / self.temperature).exp();
        }
    }

    fn draw(&mut self, candidates: &[(u32, f32)]) -> u32 {
        let mut draw = self.rng.f64() * mass(candidates);
        for &(token, weight) in candidates {
            draw -= f64::from(weight);
            if draw < 0.0 {
                return token;
            }
        }
        candidates[0].0
    }
}

/// Fetches the row from the device, if it is still there.
pub fn whole_row(logits: &mut Logits) -> Result<&mut [f32]> {
    logits.whole().map_err(Error::compute)
}

/// Cuts the candidates to the best ones that reach the `wanted` mass, and sorts only as many as that takes.
fn keep_nucleus(candidates: &mut Vec<(u32, f32)>, wanted: f64) {
    let mut count = 32;
    while mass(sort_top(candidates, count)) < wanted && count < candidates.len() {
        count *= 8;
    }
    let mut sum = 0.0;
    let last = candidates.iter().position(|&(_, weight)| {
        sum += f64::from(weight);
        sum >= wanted
    });
    if let Some(last) = last {
        candidates.truncate(last + 1);
    }
}

fn mass(candidates: &[(u32, f32)]) -> f64 {
    candidates.iter().map(|&(_, weight)| f64::from(weight)).sum()
}

/// The highest logit, found in lanes so that the loop is vectorised.
fn maximum(logits: &[f32]) -> f32 {
    let mut lanes = [f32::NEG_INFINITY; 16];
    let (blocks, tail) = logits.as_chunks::<16>();
    for block in blocks {
        lanes = std::array::from_fn(|lane| if block[lane] > lanes[lane] { block[lane] } else { lanes[lane] });
    }
    lanes.iter().chain(tail).copied().fold(f32::NEG_INFINITY, f32::max)
}

/// Moves the `count` highest to the front, in order, and returns them.
fn sort_top(candidates: &mut [(u32, f32)], count: usize) -> &[(u32, f32)] {
    let count = count.min(candidates.len());
    let order = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, order);
    }
    candidates[..count].sort_unstable_by(order);
    &candidates[..count]
}

/// The log-probability of `token`, and the `count` likeliest tokens with theirs.
pub fn logprobs(logits: &[f32], token: u32, count: usize) -> (f32, Vec<(u32, f32)>) {
    let best = maximum(logits);
    let total = best + logits.iter().map(|logit| f64::from((logit - best).exp())).sum::<f64>().ln() as f32;
    let ranked = if count == 0 { &[] } else { logits };
    let mut all: Vec<_> = (0..).zip(ranked).map(|(token, logit)| (token, logit - total)).collect();
    (logits[token as usize] - total, sort_top(&mut all, count).to_vec())
}

#[cfg(test)]
mod tests {
    use ruminate_kernels::{Backend, BackendOptions, DeviceChoice, Tensor};

    use super::*;

    const PROBABILITIES: [f32; 4] = [0.1, 0.4, 0.2, 0.3];

    fn assert_draws(set: impl Fn(&mut Sampling), reply: &[u32], expected: [f32; 4]) {
        let mut sampling = Sampling { seed: Some(1), ..Sampling::default() };
        set(&mut sampling);
        let mut sampler = Sampler::new(&sampling, &GenerationConfig::default(), &[1], 4, 0).unwrap();
        for &token in reply {
            sampler.observe(token);
        }
        let mut logits = Logits::from(PROBABILITIES.map(f32::ln).to_vec());
        sampler.adjust(&mut logits).unwrap();
        let mut shares = [0.0; 4];
        for _ in 0..20_000 {
            shares[sampler.sample(&mut logits).unwrap() as usize] += 5e-5;
        }
        for (share, weight) in shares.into_iter().zip(expected) {
            let wanted = weight / expected.iter().sum::<f32>();
            assert!(
                (share - wanted).abs() < 0.012 && (share == 0.0) == (weight == 0.0),
                "{sampling:?}: {shares:?}"
            );
        }
    }

    #[test]
    fn each_setting_gives_the_distribution_that_defines_it() {
        assert_draws(|_| {}, &[], PROBABILITIES);
        assert_draws(|s| s.temperature = Some(0.0), &[], [0.0, 1.0, 0.0, 0.0]);
        assert_draws(|s| s.temperature = Some(0.5), &[], [0.01, 0.16, 0.04, 0.09]);
        assert_draws(|s| s.top_k = Some(2), &[], [0.0, 0.4, 0.0, 0.3]);
        assert_draws(|s| s.top_p = Some(0.75), &[], [0.0, 0.4, 0.2, 0.3]);
        assert_draws(|s| s.top_p = Some(0.0), &[], [0.0, 1.0, 0.0, 0.0]);
        assert_draws(|s| s.min_p = Some(0.6), &[], [0.0, 0.4, 0.0, 0.3]);
        assert_draws(|s| s.logit_bias = vec![(0, 3f32.ln()), (1, -100.0)], &[], [0.3, 0.0, 0.2, 0.3]);
        assert_draws(|s| s.presence_penalty = 2f32.ln(), &[3, 3], [0.1, 0.4, 0.2, 0.15]);
        assert_draws(|s| s.frequency_penalty = 2f32.ln(), &[3, 3], [0.1, 0.4, 0.2, 0.075]);
        assert_draws(|s| s.repetition_penalty = Some(2.0), &[3], [0.1, 0.16, 0.2, 0.09]);
    }

    /// At a temperature of two, the tokens weigh 1, 8, 2, 16, 4 and 1. The best three are sent.
    #[test]
    fn a_reduced_row_is_sampled_by_the_weights_of_the_whole() {
        const DRAWS: usize = 20_000;
        let row = [1.0f32, 8.0, 2.0, 16.0, 4.0, 1.0].map(|weight| 2.0 * weight.ln());
        let mut options = BackendOptions::default();
        options.device = DeviceChoice::Cpu;
        let tensor = Tensor::from_rows(&Backend::new(&options).unwrap(), row.to_vec(), row.len()).unwrap();
        let plain = Sampling { temperature: Some(2.0), seed: Some(0), ..Sampling::default() };
        // The settings, the weights that they leave, and how often the row must be fetched.
        for (asked, weights, fetches) in [
            (plain.clone(), [1, 8, 2, 16, 4, 1], 0.125),
            (Sampling { temperature: Some(0.0), ..plain.clone() }, [0, 0, 0, 1, 0, 0], 0.0),
            (Sampling { top_k: Some(2), ..plain.clone() }, [0, 8, 0, 16, 0, 0], 0.0),
            (Sampling { top_k: Some(4), ..plain.clone() }, [0, 8, 2, 16, 4, 0], 1.0),
            (Sampling { top_p: Some(0.8), ..plain.clone() }, [0, 8, 0, 16, 4, 0], 0.0),
            (Sampling { top_p: Some(0.9), ..plain.clone() }, [0, 8, 2, 16, 4, 0], 1.0),
            (Sampling { min_p: Some(0.3), ..plain.clone() }, [0, 8, 0, 16, 0, 0], 0.0),
            (Sampling { min_p: Some(0.1), ..plain.clone() }, [0, 8, 2, 16, 4, 0], 1.0),
        ] {
            let mut sampler = Sampler::new(&asked, &GenerationConfig::default(), &[], row.len(), 0).unwrap();
            let mut shares = [0.0; 6];
            let mut fetched = 0.0;
            for _ in 0..DRAWS {
                let mut logits =
                    Logits::with_top(TopLogits::of(&row, 3, sampler.temperature()), tensor.clone());
                shares[sampler.sample(&mut logits).unwrap() as usize] += 1.0 / DRAWS as f64;
                fetched += f64::from(logits.top().is_none()) / DRAWS as f64;
            }
            let total: u32 = weights.iter().sum();
            for (share, weight) in shares.iter().zip(weights) {
                assert!(
                    (share - f64::from(weight) / f64::from(total)).abs() < 0.012,
                    "{asked:?}: {shares:?}"
                );
            }
            assert!((fetched - fetches).abs() < 0.012, "{asked:?}: {fetched}");
        }
    }
}
