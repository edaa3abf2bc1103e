//! A pre-warm ends once it is of no use, and one that a client asks for is answered.

use std::sync::atomic::Ordering::Relaxed;

use super::fake::{FakeRequest, root};
use super::harness::{CONFIG, Harness, text};
use crate::engine::config::EngineConfig;

const BOTH: [EngineConfig; 2] = [CONFIG, EngineConfig { state_slots: 12, ..CONFIG }];

fn in_conversation(number: u8, prompt: Vec<u32>, max_tokens: usize) -> FakeRequest {
    FakeRequest { conversation: Some(number), ..FakeRequest::new(prompt, max_tokens) }
}

fn prewarmed(harness: &Harness) -> u64 {
    harness.metrics.prewarm_tokens.load(Relaxed)
}

#[test]
fn only_its_own_conversation_ends_a_prewarm_and_keeps_what_it_has_computed() {
    for config in BOTH {
        let mut harness = Harness::new(config);
        harness.serve(FakeRequest { prewarm: Some(text(1, 2000)), ..in_conversation(1, text(9, 5), 1) });
        harness.serve(in_conversation(2, text(2, 5), 4));
        assert_eq!(harness.scheduler.queue.prewarms(), 1);

        let before = prewarmed(&harness);
        assert!(before > 0);
        let next = harness.serve(in_conversation(1, text(1, 2010), 20));
        harness.drain();
        assert_eq!(prewarmed(&harness), before);
        assert_eq!(next.exact_stats().prefilled, 2010 - before as usize);
    }
}

#[test]
fn a_prewarm_that_is_overtaken_while_it_is_rendered_never_starts() {
    let mut harness = Harness::new(CONFIG);
    harness.submit(FakeRequest { prewarm: Some(text(1, 2000)), ..in_conversation(1, text(9, 5), 1) });
    let reply = harness.scheduler.step().remove(0);
    harness.serve(in_conversation(1, text(2, 5), 1));
    let render = reply.handler.finish(reply.result).unwrap();
    harness.scheduler.submit_prewarm(reply.id, render());
    harness.drain();
    assert_eq!(prewarmed(&harness), 0);
}

#[test]
fn a_prewarm_without_room_takes_the_pages_of_the_reply_that_it_replaces_and_no_others() {
    for prewarm_replaces_reply in [false, true] {
        let mut harness = Harness::new(EngineConfig { pages: 8, ..CONFIG });
        harness.serve(FakeRequest { will_be_continued: true, ..FakeRequest::new(text(1, 256), 1) });
        let request = FakeRequest { prewarm: Some(text(3, 256)), ..FakeRequest::new(text(2, 256), 1) };
        harness.serve(FakeRequest { prewarm_replaces_reply, will_be_continued: true, ..request });
        harness.drain();
        assert_eq!(prewarmed(&harness), if prewarm_replaces_reply { 256 } else { 0 });
        let pages = harness.scheduler.cache.tree.prefix_pages(&root(0), &text(1, 256));
        assert_eq!(pages.len(), 4);
    }
}

#[test]
fn a_requested_prewarm_outlasts_a_preemption_and_serves_the_same_prompt() {
    for config in BOTH {
        let mut harness = Harness::new(EngineConfig { pages: 10, ..config });
        let prewarm = harness.submit(FakeRequest { is_prewarm: true, ..FakeRequest::new(text(1, 500), 1) });
        harness.steps(3);
        harness.serve(FakeRequest::new(text(2, 400), 5)).exact_stats();
        assert!(!prewarm.has_ended());
        harness.drain();
        assert_eq!(prewarm.exact_stats().prefilled, 500);
        assert_eq!(harness.prefill(&text(1, 500)), 1);
    }
}
