//! What drafts do to a step. `simulation.rs` mixes them with everything else.

use super::fake::{FakeDrafts, FakeRequest, NAN_TOKEN, PANIC_TOKEN};
use super::harness::{CONFIG, Harness, text};
use crate::engine::config::EngineConfig;

const THREE_DRAFTS: EngineConfig = EngineConfig { draft_tokens: Some(3), ..CONFIG };

fn request(prompt: Vec<u32>, max_tokens: usize, drafts: FakeDrafts) -> FakeRequest {
    FakeRequest { drafts: Some(drafts), ..FakeRequest::new(prompt, max_tokens) }
}

#[test]
fn right_drafts_save_steps_and_stop_short_of_the_last_token() {
    let mut harness = Harness::new(THREE_DRAFTS);
    let stats = harness.serve(request(text(1, 60), 11, FakeDrafts::Right(1.0))).exact_stats();
    assert_eq!(*harness.probe.passes.lock(), [[60], [4], [4], [2]]);
    assert_eq!((stats.draft_tokens, stats.accepted_draft_tokens, stats.decoded_tokens), (7, 7, 10));
}

#[test]
fn the_cache_gets_the_accepted_tokens_and_no_rejected_one() {
    for accuracy in [0.0, 1.0] {
        let mut harness = Harness::new(THREE_DRAFTS);
        let first = request(text(1, 60), 20, FakeDrafts::Right(accuracy));
        let mut tokens = first.reference().tokens;
        harness.serve(first).exact_stats();
        assert_eq!(harness.prefill(&[&tokens[..], &[5]].concat()), 2);
        // What the wrong drafter guessed for the second token of the reply.
        tokens[61] ^= 1;
        assert_eq!(harness.prefill(&tokens[..63]), 2);
    }
}

#[test]
fn a_draft_that_breaks_the_model_does_not_fail_its_reply() {
    for token in [NAN_TOKEN, PANIC_TOKEN] {
        let mut harness = Harness::new(THREE_DRAFTS);
        let replies = [FakeDrafts::Always(token), FakeDrafts::Right(1.0)]
            .map(|drafts| harness.submit(request(text(1, 9), 30, drafts)));
        harness.drain();
        assert_eq!(replies[0].exact_stats().accepted_draft_tokens, 0);
        assert!(replies[1].exact_stats().accepted_draft_tokens > 20);
    }
}

#[test]
fn a_draft_that_has_no_page_is_dropped_and_preempts_nobody() {
    let mut harness = Harness::new(EngineConfig { pages: 3, ..THREE_DRAFTS });
    let drafting = harness.submit(request(text(1, 60), 20, FakeDrafts::Right(0.0)));
    let growing = harness.submit(FakeRequest::new(text(2, 64), 4));
    harness.drain();
    // Once the second has taken the spare page, the first has room for a draft only within its own.
    assert_eq!(harness.probe.passes.lock()[..4], [[60, 64], [4, 1], [1, 1], [1, 1]]);
    assert_eq!(harness.scheduler.queue.preemptions, 0);
    assert!(drafting.exact_stats().draft_tokens > 3);
    growing.exact_stats();
}
