//! No request holds up another for long, and none starves.

use std::sync::atomic::Ordering::Relaxed;

use ruminate_kernels::PAGE_TOKENS;

use super::fake::FakeRequest;
use super::harness::{CONFIG, Harness, text};
use crate::engine::config::EngineConfig;

const ENDLESS: usize = 5000;

fn choices(prompt: &[u32], count: u64, max_tokens: usize) -> Vec<FakeRequest> {
    (0..count).map(|seed| FakeRequest { seed, ..FakeRequest::new(prompt.to_vec(), max_tokens) }).collect()
}

#[test]
fn a_short_prompt_does_not_wait_for_a_long_one_that_starts_alike() {
    let mut harness = Harness::new(CONFIG);
    harness.submit(FakeRequest::new(text(1, 5000), 1));
    harness.submit(FakeRequest::new(text(2, 6000), 1));
    harness.step();
    let short = harness.submit(FakeRequest::new([text(2, 5), text(3, 20)].concat(), 1));
    assert_eq!(harness.steps_to_first_token(&short), 1);
}

#[test]
fn the_oldest_prompt_advances_among_ever_new_shorter_ones() {
    let mut harness = Harness::new(CONFIG);
    let long = harness.submit(FakeRequest::new(text(0, 10 * CONFIG.prefill_chunk), 1));
    let mut seed = 0;
    let steps = harness.step_until(|harness| {
        seed += 1;
        harness.submit(FakeRequest::new(text(seed, CONFIG.prefill_chunk), 1));
        long.has_ended()
    });
    // Half of a chunk each step, or of a quarter of one when another has a single token left.
    assert!(steps <= 10 * 8, "{steps}");
}

#[test]
fn a_large_n_gives_up_places_and_gets_them_back() {
    let mut harness = Harness::new(CONFIG);
    let many = harness.submit_all(choices(&text(1, 10), 128, 20));
    harness.steps(5);
    assert_eq!(harness.scheduler.queue.running_replies(), CONFIG.max_running);
    let short = harness.submit(FakeRequest::new(text(2, 20), 5));
    assert_eq!(harness.steps_to_first_token(&short), 1);
    harness.step_until(|_| short.has_ended());
    harness.step();
    assert_eq!(harness.scheduler.queue.running_replies(), CONFIG.max_running);
    harness.drain();
    for reply in many {
        reply.exact_stats();
    }
}

#[test]
fn two_large_requests_share_the_places_evenly() {
    let mut harness = Harness::new(CONFIG);
    let first = harness.submit_all(choices(&text(1, 10), 50, ENDLESS));
    harness.steps(5);
    let second = harness.submit_all(choices(&text(2, 10), 50, ENDLESS));
    harness.steps(5);
    for request in [first, second] {
        let before: usize = request.iter().map(|reply| reply.rows_seen()).sum();
        harness.step();
        let after: usize = request.iter().map(|reply| reply.rows_seen()).sum();
        assert_eq!(after - before, CONFIG.max_running / 2);
    }
}

#[test]
fn a_large_n_that_fills_the_cache_gives_up_pages() {
    let mut harness = Harness::new(EngineConfig { pages: 12, ..CONFIG });
    harness.submit_all(choices(&text(1, 10), 6, 700));
    harness.step_until(|harness| harness.scheduler.cache.tree.held_pages() == 12);
    let short = harness.submit(FakeRequest::new(text(2, 20), 5));
    assert_eq!(harness.steps_to_first_token(&short), 1);
}

#[test]
fn a_prompt_that_does_not_fit_yet_is_passed_but_not_delayed() {
    let steps_to_large = |has_company: bool| {
        let mut harness = Harness::new(EngineConfig { pages: 20, ..CONFIG });
        let holder = harness.submit(FakeRequest::new(text(1, 8 * PAGE_TOKENS), 100));
        harness.steps_to_first_token(&holder);
        let large = harness.submit(FakeRequest::new(text(2, 19 * PAGE_TOKENS), 1));
        let mut steps = 0;
        while !holder.has_ended() {
            // They would outlast the holder, and leave the large one no room.
            if has_company && steps % 40 == 0 {
                let short = harness.submit(FakeRequest::new(text(3 + steps as u32, 10), 1000));
                harness.step();
                assert_eq!(short.rows_seen(), 1);
            } else {
                harness.step();
            }
            steps += 1;
        }
        harness.steps_to_first_token(&large)
    };
    // Beside replies that are decoding, it prefills a quarter as much in a step.
    assert!(steps_to_large(true) <= 4 * steps_to_large(false));
}

#[test]
fn a_short_prompt_borrows_the_pages_that_a_long_one_will_need_later() {
    let mut harness = Harness::new(EngineConfig { pages: 40, ..CONFIG });
    let long = harness.submit(FakeRequest::new(text(1, 40 * PAGE_TOKENS - 1), 1));
    harness.step();
    let short = harness.submit(FakeRequest::new(text(2, 20), 200));
    assert_eq!(harness.steps_to_first_token(&short), 1);
    harness.drain();
    long.exact_stats();
    short.exact_stats();
}

#[test]
fn a_short_request_is_served_at_once_beside_all_of_these_together() {
    let mut harness = Harness::new(EngineConfig { pages: 200, ..CONFIG });
    for seed in 0..2 * CONFIG.max_running as u32 {
        harness.submit(FakeRequest::new(text(seed, 1500), 1));
    }
    harness.submit(FakeRequest::new(text(100, 199 * PAGE_TOKENS), 1));
    harness.submit_all(choices(&text(101, 10), 128, 50));
    harness.submit_all(choices(&text(102, 2000), 64, 50));
    for seed in 200..230 {
        harness.steps(7);
        let short = harness.submit(FakeRequest::new(text(seed, 30), 1));
        // It has half of a quarter of a chunk each step, and may first wait for a shorter one.
        assert!(harness.steps_to_first_token(&short) <= 3);
    }
}

#[test]
fn a_stream_has_a_token_every_step_and_a_step_has_a_quarter_chunk_of_prefill() {
    let mut harness = Harness::new(CONFIG);
    let stream = harness.submit(FakeRequest::new(text(1, 10), ENDLESS));
    harness.steps_to_first_token(&stream);
    harness.probe.passes.lock().clear();
    for seed in 2..5 {
        harness.submit(FakeRequest::new(text(seed, 1000), 1));
    }
    harness.steps(150);
    assert_eq!(stream.rows_seen(), 151);
    let largest = harness.probe.passes.lock().iter().map(|chunks| chunks.iter().sum::<usize>()).max();
    assert_eq!(largest, Some(1 + CONFIG.prefill_chunk / 4));
}

#[test]
fn requests_that_arrive_together_compute_their_common_start_once() {
    let mut harness = Harness::new(CONFIG);
    for seed in 1..20 {
        harness.submit(FakeRequest::new([text(0, 1000), text(seed, seed as usize + 5)].concat(), 2));
    }
    harness.drain();
    let own: u64 = (1..20).map(|seed| seed + 5).sum();
    assert_eq!(harness.metrics.request_prefill_tokens.load(Relaxed), 1000 + own);
}

#[test]
fn a_prewarm_runs_beside_a_stream_and_yields_to_any_prompt() {
    let mut harness = Harness::new(EngineConfig { max_running: 2, ..CONFIG });
    let prewarmed = |harness: &Harness| harness.metrics.prewarm_tokens.load(Relaxed);
    let stream = harness.submit(FakeRequest::new(text(1, 10), ENDLESS));
    harness.serve(FakeRequest { prewarm: Some(text(2, 500)), ..FakeRequest::new(text(3, 5), 1) });
    harness.steps(2);
    let so_far = prewarmed(&harness);
    assert!(so_far > 0);

    harness.prefill(&text(4, 300));
    assert_eq!(prewarmed(&harness), so_far);
    harness.step_until(|harness| harness.scheduler.queue.prewarms() == 0);
    assert!(!stream.has_ended());
    assert_eq!(harness.prefill(&text(2, 510)), 10);
}

#[test]
fn a_prewarm_gives_its_pages_to_a_request() {
    let mut harness = Harness::new(EngineConfig { pages: 10, ..CONFIG });
    harness.serve(FakeRequest { prewarm: Some(text(1, 9 * PAGE_TOKENS)), ..FakeRequest::new(text(1, 5), 1) });
    harness.steps(7);
    let request = harness.submit(FakeRequest::new(text(2, 4 * CONFIG.prefill_chunk), 1));
    assert_eq!(harness.steps_to_first_token(&request), 4);
    assert_eq!(harness.scheduler.queue.prewarms(), 0);
}
