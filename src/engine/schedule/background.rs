//! Decides whether a step serves the replies, or a pre-warm.
//!
//! A pre-warm has steps of its own, so that their cost is measured and not guessed. Beside replies, it earns each step
//! before it takes it. So they are slowed by its share at most, however soon they end.

use std::time::{Duration, Instant};

use crate::engine::sequence::Sequence;

/// A pre-warm's time, for each second that replies have decoded.
const SHARE: f64 = 0.08;
/// A pre-warm's step is this many times smaller than a request's, as a new request waits for its end.
const CHUNK_SHRINK: usize = 16;

/// Whom a step serves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lane {
    Replies,
    Prewarm,
}

/// What the running sequences want of a step.
#[derive(Clone, Copy)]
pub struct Demand {
    pub is_decoding: bool,
    /// Whether a reply has a prompt to compute.
    pub is_prefilling: bool,
    pub has_prewarm: bool,
}

impl Demand {
    pub fn of(sequences: &[Sequence]) -> Self {
        let mut replies = sequences.iter().filter(|sequence| !sequence.is_prewarm());
        Self {
            is_decoding: sequences.iter().any(Sequence::is_decoding),
            is_prefilling: replies.any(Sequence::is_prefilling),
            has_prewarm: sequences.last().is_some_and(Sequence::is_prewarm),
        }
    }
}

pub struct BackgroundShare {
    pub share: f64,
    /// The tokens of a pre-warm's step.
    pub chunk: usize,
    /// The seconds that pre-warms have earned and not spent.
    credit: f64,
    /// The seconds of the last step that computed a whole chunk.
    chunk_time: Option<f64>,
    decode_time: f64,
    /// When the last step ended, if it was a pre-warm's and nobody has been charged for waiting.
    unpaid_until: Option<Instant>,
}

impl BackgroundShare {
    pub fn new(prefill_chunk: usize) -> Self {
        let chunk = prefill_chunk.div_ceil(CHUNK_SHRINK);
        Self { share: SHARE, chunk, credit: 0.0, chunk_time: None, decode_time: 0.0, unpaid_until: None }
    }

    pub fn choose(&self, demand: Demand) -> Lane {
        // Until a chunk has been timed, each of its tokens is taken to cost a decoding step.
        let cost = self.chunk_time.unwrap_or(self.decode_time * self.chunk as f64);
        let is_earned = self.credit > cost;
        if demand.has_prewarm && !demand.is_prefilling && (is_earned || !demand.is_decoding) {
            Lane::Prewarm
        } else {
            Lane::Replies
        }
    }

    /// Accounts for a step that has computed `tokens` in `time`.
    pub fn record(&mut self, demand: Demand, lane: Lane, tokens: usize, time: Duration) {
        let seconds = time.as_secs_f64();
        self.unpaid_until = None;
        match lane {
            Lane::Replies if !demand.has_prewarm => self.credit = 0.0,
            Lane::Replies if demand.is_prefilling => {}
            Lane::Replies => {
                self.decode_time = seconds;
                self.credit += self.share * seconds;
            }
            Lane::Prewarm if demand.is_decoding => self.credit = (self.credit - seconds).min(0.0),
            Lane::Prewarm => {
                self.credit = 0.0;
                self.unpaid_until = Some(Instant::now());
            }
        }
        if lane == Lane::Prewarm && tokens == self.chunk {
            self.chunk_time = Some(seconds);
        }
    }

    /// Charges the time for which a new request has waited for a pre-warm's step.
    pub fn charge_wait(&mut self, arrived: Instant) {
        if let Some(ended) = self.unpaid_until.take() {
            self.credit -= ended.saturating_duration_since(arrived).as_secs_f64();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BESIDE_A_REPLY: Demand = Demand { is_decoding: true, is_prefilling: false, has_prewarm: true };
    const DECODE_STEP: Duration = Duration::from_millis(10);

    /// The time of each step here is made up, so that none is measured.
    #[test]
    fn a_reply_is_at_no_token_slowed_by_more_than_the_share_and_the_share_is_used() {
        for decode_steps_per_chunk in [1, 7, 32] {
            let mut background = BackgroundShare::new(512);
            let mut decoding = Duration::ZERO;
            let mut prewarming = Duration::ZERO;
            for _ in 0..10_000 {
                let lane = background.choose(BESIDE_A_REPLY);
                let (total, time) = match lane {
                    Lane::Replies => (&mut decoding, DECODE_STEP),
                    Lane::Prewarm => (&mut prewarming, DECODE_STEP * decode_steps_per_chunk),
                };
                *total += time;
                background.record(BESIDE_A_REPLY, lane, background.chunk, time);
                assert!(prewarming <= decoding.mul_f64(SHARE));
            }
            assert!(prewarming > decoding.mul_f64(0.8 * SHARE));
        }
    }

    #[test]
    fn the_step_that_a_request_waited_for_is_paid_back_first() {
        let steps_to_the_next_chunk = |waited: Duration| {
            let mut background = BackgroundShare::new(512);
            let alone = Demand { is_decoding: false, ..BESIDE_A_REPLY };
            background.record(alone, Lane::Prewarm, background.chunk, 10 * DECODE_STEP);
            background.charge_wait(background.unpaid_until.unwrap() - waited);
            let mut steps = 0;
            while background.choose(BESIDE_A_REPLY) == Lane::Replies {
                background.record(BESIDE_A_REPLY, Lane::Replies, 1, DECODE_STEP);
                steps += 1;
            }
            steps
        };
        assert!((125..=126).contains(&steps_to_the_next_chunk(Duration::ZERO)));
        assert!((250..=251).contains(&steps_to_the_next_chunk(10 * DECODE_STEP)));
    }
}
