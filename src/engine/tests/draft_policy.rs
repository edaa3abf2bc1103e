//! `--draft auto` on machines whose step times are given by a formula, so that nothing here depends on speed.

use std::time::Duration;

use fastrand::Rng;

use super::fake::FakeRequest;
use crate::engine::draft::{DecodeLoad, DraftPolicy, MtpDrafter, NgramDrafter, PromptIndex};
use crate::engine::job::Drafter;

/// In units of a plain step of one reply.
struct StepTimes {
    /// Each row after the first.
    row: f64,
    /// Each row beyond the fourth, in addition.
    crowded_row: f64,
    layer_token: f64,
}

const DENSE: StepTimes = StepTimes { row: 0.05, crowded_row: 0.6, layer_token: 0.02 };
const MIXTURE: StepTimes = StepTimes { row: 0.44, crowded_row: 0.0, layer_token: 0.13 };

impl StepTimes {
    fn step(&self, rows: usize) -> f64 {
        1.0 + self.row * (rows - 1) as f64 + self.crowded_row * rows.saturating_sub(4) as f64
    }

    /// The speed-up over plain decoding of `replies` like replies, if `accuracy(position)` of guesses are right.
    fn speedup(&self, policy: &mut DraftPolicy, replies: usize, accuracy: impl Fn(usize) -> f64) -> f64 {
        const TOKENS: usize = 2000;
        let mut rng = Rng::with_seed(1);
        let mut handler = FakeRequest::new(vec![0], 2 * TOKENS).job().0.handler;
        let mut drafters: Vec<Box<dyn Drafter>> = vec![Box::<MtpDrafter>::default()];
        let mut tokens = vec![0];
        let mut total = 0.0;
        while tokens.len() < TOKENS {
            let load = DecodeLoad { replies, context: replies * tokens.len() };
            let choice = policy.step_costs(load).choose(&mut drafters, &tokens, &mut *handler);
            let count = choice.map_or(0, |choice| choice.count);
            let guesses = (0..count).map(|_| u32::from(rng.f64() >= accuracy(tokens.len()))).collect();
            let draft = drafters[0].draft(count, guesses);
            let drafting = self.layer_token * (replies * count) as f64;
            let step = self.step(replies * (1 + count));
            total += drafting + step;
            // The clock is a little off, and now and then far off.
            let mut clock = |time| {
                let hiccup = if rng.u8(..30) == 0 { 5.0 } else { 1.0 };
                Duration::from_secs_f64(time * hiccup * (1.0 + 0.04 * rng.f64()))
            };
            if count > 0 {
                policy.cost_model.record_layer(load, replies * count, clock(drafting));
            }
            policy.cost_model.record_step(load, &vec![count; replies * count.min(1)], clock(step));
            tokens.extend(vec![0; 1 + draft.iter().take_while(|&&guess| guess == 0).count()]);
        }
        (tokens.len() - 1) as f64 * self.step(replies) / total
    }
}

#[test]
fn drafts_that_lose_are_given_up() {
    for (machine, accuracy) in [(MIXTURE, 0.0), (MIXTURE, 0.3), (DENSE, 0.0)] {
        let speedup = machine.speedup(&mut DraftPolicy::new(None), 1, |_| accuracy);
        assert!(speedup > 0.98, "{speedup} at {accuracy}");
    }
    // One draft that is always wrong makes a step 1.57 times as long.
    let fixed = MIXTURE.speedup(&mut DraftPolicy::new(Some(1)), 1, |_| 0.0);
    assert!((fixed - 1.0 / 1.57).abs() < 1e-6, "{fixed}");
}

#[test]
fn drafts_that_pay_come_near_the_best_length() {
    // The best are one draft, for 1.8 / 1.57 = 1.146, and three, for 2.952 / 1.21 = 2.44.
    for (machine, least) in [(MIXTURE, 1.11), (DENSE, 2.25)] {
        let speedup = machine.speedup(&mut DraftPolicy::new(None), 1, |_| 0.8);
        assert!(speedup > least, "{speedup}");
    }
}

#[test]
fn a_reply_that_gave_up_notices_when_drafts_pay_again() {
    // Three right drafts a step through all of the second half would give 1 / (1/2 + 1.21/8) = 1.535.
    let speedup = DENSE.speedup(&mut DraftPolicy::new(None), 1, |position| f64::from(position > 1000));
    assert!(speedup > 1.4, "{speedup}");
}

#[test]
fn what_pays_alone_is_not_done_in_a_batch_where_it_loses() {
    let mut policy = DraftPolicy::new(None);
    assert!(DENSE.speedup(&mut policy, 1, |_| 0.5) > 1.4);
    // Here a draft for each makes a step 2.4 times as long.
    assert!(DENSE.speedup(&mut policy, 8, |_| 0.5) > 0.98);
    assert!(DENSE.speedup(&mut policy, 1, |_| 0.5) > 1.4);
}

/// In a story, pairs of tokens recur and seldom go on alike. An earlier reply has found one more row to be free.
#[test]
fn a_free_first_row_does_not_make_long_lookups_seem_free() {
    const TOKENS: usize = 400;
    let step = |rows: usize| 1.0 + 0.3 * rows.saturating_sub(2) as f64;
    for seed in 0..20 {
        let mut policy = DraftPolicy::new(None);
        for drafts in [&[][..], &[1], &[1], &[1]] {
            policy.cost_model.record_step(
                DecodeLoad { replies: 1, context: 1 },
                drafts,
                Duration::from_secs(1),
            );
        }
        let mut rng = Rng::with_seed(seed);
        let story: Vec<u32> = (0..TOKENS).map(|_| rng.u32(..40)).collect();
        let mut handler = FakeRequest::new(vec![0], 2 * TOKENS).job().0.handler;
        let mut drafters: [Box<dyn Drafter>; 1] =
            [Box::new(NgramDrafter::new(PromptIndex::new(Vec::new()), 0))];
        let mut known = 1;
        let mut total = 0.0;
        while known < TOKENS {
            let load = DecodeLoad { replies: 1, context: known };
            let choice = policy.step_costs(load).choose(&mut drafters, &story[..known], &mut *handler);
            let count = choice.map_or(0, |choice| choice.count);
            let draft = drafters[0].draft(count, Vec::new());
            total += step(1 + count);
            policy.cost_model.record_step(
                load,
                &[count][..count.min(1)],
                Duration::from_secs_f64(step(1 + count)),
            );
            known +=
                1 + draft.iter().zip(&story[known..]).take_while(|(guess, token)| guess == token).count();
        }
        let speedup = (known - 1) as f64 / total;
        assert!(speedup > 0.99, "{speedup} with seed {seed}");
    }
}
