//! Chooses a token from a row of logits, without sorting the row.

use std::collections::HashMap;

use ruminate_models::GenerationConfig;

use crate::{Error, Result, Sampling};

/// Tokens less likely than the best by this factor, as a natural log, are together below rounding.
const NEGLIGIBLE: f32 = 24.0;
const MAX_ALTERNATIVES: usize = 20;
const MAX_BIASES: usize = 32_768;
const MAX_STOPS: usize = 1024;
const MAX_STOP_BYTES: usize = 64 << 10;

pub struct Sampler {
    temperature: f32,
    top_p: f32,
    top_k: usize,
    min_p: f32,
    repetition_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    logit_bias: Vec<(u32, f32)>,
    /// How often each token is in the reply. Zero for those in the prompt only.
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
        let model_temperature = if model.do_sample == Some(false) { Some(0.0) } else { model.temperature };
        let temperature = asked.temperature.or(model_temperature).unwrap_or(1.0);
        let top_k = asked.top_k.or(model.top_k.and_then(|k| k.try_into().ok()));
        let repetition_penalty = asked.repetition_penalty.or(model.repetition_penalty).unwrap_or(1.0);
        let penalised = if repetition_penalty == 1.0 { &[] } else { prompt };
        let mut counts = HashMap::new();
        // One by one, as collecting would reserve room for the whole prompt.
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
    pub fn adjust(&self, logits: &mut [f32]) {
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
    }

    /// Forbidden tokens have a logit of minus infinity.
    pub fn sample(&mut self, logits: &[f32]) -> u32 {
        let best = maximum(logits);
        if self.temperature < 1e-5 {
            return logits.iter().position(|&logit| logit == best).unwrap_or(0) as u32;
        }
        let floor = best + self.temperature * self.min_p.ln().max(-NEGLIGIBLE);
        // Not kept between tokens: each of a request's replies would hold a vocabulary's worth.
        let mut candidates = Vec::with_capacity(logits.len());
        candidates.extend((0..).zip(logits.iter().copied()).filter(|&(_, logit)| logit >= floor));
        if self.top_k < candidates.len() {
            bring_forward(&mut candidates, self.top_k);
            candidates.truncate(self.top_k);
        }
        for (_, logit) in &mut candidates {
            *logit = ((*logit - best) / self.temperature).exp();
        }
        if self.top_p < 1.0 {
            keep_nucleus(&mut candidates, self.top_p);
        }
        let mut draw = self.rng.f64() * mass(&candidates);
        for &(token, weight) in &candidates {
            draw -= f64::from(weight);
            if draw < 0.0 {
                return token;
            }
        }
        candidates[0].0
    }
}

fn within(param: &str, value: f32, low: f32, high: f32) -> Result<f32> {
    if !(low..=high).contains(&value) {
        return Err(Error::invalid(param, format_args!("is {value}; it must be from {low} to {high}")));
    }
    Ok(value)
}

/// Each reply of a request holds these lists, and walks them for every token.
fn check_lists(asked: &Sampling, vocab_size: usize) -> Result<()> {
    let stop_bytes: usize = asked.stop.iter().map(String::len).sum();
    if asked.stop.len() > MAX_STOPS || stop_bytes > MAX_STOP_BYTES {
        let problem =
            format!("is too long; send at most {MAX_STOPS} strings, of {MAX_STOP_BYTES} bytes in all");
        return Err(Error::invalid("stop", problem));
    }
    if asked.logit_bias.len() > MAX_BIASES {
        return Err(Error::invalid(
            "logit_bias",
            format_args!("is too long; name at most {MAX_BIASES} tokens"),
        ));
    }
    for &(token, bias) in &asked.logit_bias {
        if token as usize >= vocab_size {
            let problem = format!("names token {token}, but the ids end at {}", vocab_size - 1);
            return Err(Error::invalid("logit_bias", problem));
        }
        within("logit_bias", bias, -1e6, 1e6)?;
    }
    Ok(())
}

/// Sorts only as many as it takes to reach the mass.
fn keep_nucleus(candidates: &mut Vec<(u32, f32)>, top_p: f32) {
    let wanted = f64::from(top_p) * mass(candidates);
    let mut count = 32;
    while mass(bring_forward(candidates, count)) < wanted && count < candidates.len() {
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

/// In lanes, so that it is vectorised.
fn maximum(logits: &[f32]) -> f32 {
    let mut lanes = [f32::NEG_INFINITY; 16];
    let (blocks, tail) = logits.as_chunks::<16>();
    for block in blocks {
        lanes = std::array::from_fn(|lane| if block[lane] > lanes[lane] { block[lane] } else { lanes[lane] });
    }
    lanes.iter().chain(tail).copied().fold(f32::NEG_INFINITY, f32::max)
}

/// Moves the `count` highest to the front, in order, and returns them.
fn bring_forward(candidates: &mut [(u32, f32)], count: usize) -> &[(u32, f32)] {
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
    (logits[token as usize] - total, bring_forward(&mut all, count).to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 4] = [0.1, 0.4, 0.2, 0.3];

    fn assert_draws(set: impl Fn(&mut Sampling), reply: &[u32], expected: [f32; 4]) {
        let mut sampling = Sampling { seed: Some(1), ..Sampling::default() };
        set(&mut sampling);
        let mut sampler = Sampler::new(&sampling, &GenerationConfig::default(), &[1], 4, 0).unwrap();
        for &token in reply {
            sampler.observe(token);
        }
        let mut logits = PROBABILITIES.map(f32::ln);
        sampler.adjust(&mut logits);
        let mut shares = [0.0; 4];
        for _ in 0..20_000 {
            shares[sampler.sample(&logits) as usize] += 5e-5;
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
}
