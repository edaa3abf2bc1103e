//! No request holds up another for long, and none starves.

use std::sync::atomic::Ordering::Relaxed;

use ruminate_kernels::PAGE_TOKENS;

use super::fake::Ask;
use super::rig::{CONFIG, Rig, text};
use crate::engine::config::EngineConfig;

const ENDLESS: usize = 5000;

fn choices(prompt: &[u32], count: u64, max_tokens: usize) -> Vec<Ask> {
    (0..count).map(|seed| Ask { seed, ..Ask::new(prompt.to_vec(), max_tokens) }).collect()
}

#[test]
fn a_short_prompt_does_not_wait_for_a_long_one_that_starts_alike() {
    let mut rig = Rig::new(CONFIG);
    rig.submit(Ask::new(text(1, 5000), 1));
    rig.submit(Ask::new(text(2, 6000), 1));
    rig.step();
    let short = rig.submit(Ask::new([text(2, 5), text(3, 20)].concat(), 1));
    assert_eq!(rig.steps_to_first_token(&short), 1);
}

#[test]
fn the_oldest_prompt_advances_among_ever_new_shorter_ones() {
    let mut rig = Rig::new(CONFIG);
    let long = rig.submit(Ask::new(text(0, 10 * CONFIG.prefill_chunk), 1));
    let mut seed = 0;
    let steps = rig.step_until(|rig| {
        seed += 1;
        rig.submit(Ask::new(text(seed, CONFIG.prefill_chunk), 1));
        long.has_ended()
    });
    // Half of a chunk each step, or of a quarter of one when another has a single token left.
    assert!(steps <= 10 * 8, "{steps}");
}

#[test]
fn a_large_n_gives_up_slots_and_gets_them_back() {
    let mut rig = Rig::new(CONFIG);
    let many = rig.submit_all(choices(&text(1, 10), 128, 20));
    rig.steps(5);
    assert_eq!(rig.scheduler.queue.running_replies(), CONFIG.max_running);
    let short = rig.submit(Ask::new(text(2, 20), 5));
    assert_eq!(rig.steps_to_first_token(&short), 1);
    rig.step_until(|_| short.has_ended());
    rig.step();
    assert_eq!(rig.scheduler.queue.running_replies(), CONFIG.max_running);
    rig.drain();
    for reply in many {
        reply.exact_cost();
    }
}

#[test]
fn two_large_requests_share_the_slots_evenly() {
    let mut rig = Rig::new(CONFIG);
    let first = rig.submit_all(choices(&text(1, 10), 50, ENDLESS));
    rig.steps(5);
    let second = rig.submit_all(choices(&text(2, 10), 50, ENDLESS));
    rig.steps(5);
    for request in [first, second] {
        let before: usize = request.iter().map(|reply| reply.rows_seen()).sum();
        rig.step();
        let after: usize = request.iter().map(|reply| reply.rows_seen()).sum();
        assert_eq!(after - before, CONFIG.max_running / 2);
    }
}

#[test]
fn a_large_n_that_fills_the_cache_gives_up_pages() {
    let mut rig = Rig::new(EngineConfig { pages: 12, ..CONFIG });
    rig.submit_all(choices(&text(1, 10), 6, 700));
    rig.step_until(|rig| rig.scheduler.pages.tree.held_pages() == 12);
    let short = rig.submit(Ask::new(text(2, 20), 5));
    assert_eq!(rig.steps_to_first_token(&short), 1);
}

#[test]
fn a_prompt_that_does_not_fit_yet_is_passed_but_not_delayed() {
    let steps_to_large = |has_company: bool| {
        let mut rig = Rig::new(EngineConfig { pages: 20, ..CONFIG });
        let holder = rig.submit(Ask::new(text(1, 8 * PAGE_TOKENS), 100));
        rig.steps_to_first_token(&holder);
        let large = rig.submit(Ask::new(text(2, 19 * PAGE_TOKENS), 1));
        let mut steps = 0;
        while !holder.has_ended() {
            // They would outlast the holder, and leave the large one no room.
            if has_company && steps % 40 == 0 {
                let short = rig.submit(Ask::new(text(3 + steps as u32, 10), 1000));
                rig.step();
                assert_eq!(short.rows_seen(), 1);
            } else {
                rig.step();
            }
            steps += 1;
        }
        rig.steps_to_first_token(&large)
    };
    // Beside replies that are decoding, it prefills a quarter as much in a step.
    assert!(steps_to_large(true) <= 4 * steps_to_large(false));
}

#[test]
fn a_short_prompt_borrows_the_pages_that_a_long_one_will_need_later() {
    let mut rig = Rig::new(EngineConfig { pages: 40, ..CONFIG });
    let long = rig.submit(Ask::new(text(1, 40 * PAGE_TOKENS - 1), 1));
    rig.step();
    let short = rig.submit(Ask::new(text(2, 20), 200));
    assert_eq!(rig.steps_to_first_token(&short), 1);
    rig.drain();
    long.exact_cost();
    short.exact_cost();
}

#[test]
fn a_short_request_is_served_at_once_beside_all_of_these_together() {
    let mut rig = Rig::new(EngineConfig { pages: 200, ..CONFIG });
    for seed in 0..2 * CONFIG.max_running as u32 {
        rig.submit(Ask::new(text(seed, 1500), 1));
    }
    rig.submit(Ask::new(text(100, 199 * PAGE_TOKENS), 1));
    rig.submit_all(choices(&text(101, 10), 128, 50));
    rig.submit_all(choices(&text(102, 2000), 64, 50));
    for seed in 200..230 {
        rig.steps(7);
        let short = rig.submit(Ask::new(text(seed, 30), 1));
        // It has half of a quarter of a chunk each step, and may first wait for a shorter one.
        assert!(rig.steps_to_first_token(&short) <= 3);
    }
}

#[test]
fn a_stream_has_a_token_every_step_and_a_step_has_a_quarter_chunk_of_prefill() {
    let mut rig = Rig::new(CONFIG);
    rig.serve(Ask { prewarm: Some(text(9, 3000)), ..Ask::new(text(9, 5), 1) });
    let stream = rig.submit(Ask::new(text(1, 10), ENDLESS));
    rig.steps_to_first_token(&stream);
    rig.probe.passes.lock().clear();
    for seed in 2..5 {
        rig.submit(Ask::new(text(seed, 1000), 1));
    }
    rig.steps(150);
    assert_eq!(stream.rows_seen(), 151);
    let largest = rig.probe.passes.lock().iter().map(|chunks| chunks.iter().sum::<usize>()).max();
    assert_eq!(largest, Some(1 + CONFIG.prefill_chunk / 4));
}

#[test]
fn requests_that_arrive_together_compute_their_common_start_once() {
    let mut rig = Rig::new(CONFIG);
    for seed in 1..20 {
        rig.submit(Ask::new([text(0, 1000), text(seed, seed as usize + 5)].concat(), 2));
    }
    rig.drain();
    let own: u64 = (1..20).map(|seed| seed + 5).sum();
    assert_eq!(rig.metrics.request_prefill_tokens.load(Relaxed), 1000 + own);
}

#[test]
fn a_prewarm_runs_beside_a_stream_and_yields_to_any_prompt() {
    let mut rig = Rig::new(EngineConfig { max_running: 2, ..CONFIG });
    let prewarmed = |rig: &Rig| rig.metrics.prewarm_tokens.load(Relaxed);
    let stream = rig.submit(Ask::new(text(1, 10), ENDLESS));
    rig.serve(Ask { prewarm: Some(text(2, 500)), ..Ask::new(text(3, 5), 1) });
    rig.steps(2);
    let so_far = prewarmed(&rig);
    assert!(so_far > 0);

    rig.prefill(&text(4, 300));
    assert_eq!(prewarmed(&rig), so_far);
    rig.step_until(|rig| rig.scheduler.queue.prewarms() == 0);
    assert!(!stream.has_ended());
    assert_eq!(rig.prefill(&text(2, 510)), 10);
}

#[test]
fn a_prewarm_gives_its_pages_to_a_request() {
    let mut rig = Rig::new(EngineConfig { pages: 10, ..CONFIG });
    rig.serve(Ask { prewarm: Some(text(1, 9 * PAGE_TOKENS)), ..Ask::new(text(1, 5), 1) });
    rig.steps(7);
    let request = rig.submit(Ask::new(text(2, 4 * CONFIG.prefill_chunk), 1));
    assert_eq!(rig.steps_to_first_token(&request), 4);
    assert_eq!(rig.scheduler.queue.prewarms(), 0);
}
