//! What drafts do to a step. `simulation.rs` mixes them with everything else.

use super::fake::{Ask, BREAKER, Guesses, POISON};
use super::rig::{CONFIG, Rig, text};
use crate::engine::config::EngineConfig;

const THREE: EngineConfig = EngineConfig { draft_tokens: Some(3), ..CONFIG };

fn ask(prompt: Vec<u32>, max_tokens: usize, guesses: Guesses) -> Ask {
    Ask { guesses: Some(guesses), ..Ask::new(prompt, max_tokens) }
}

#[test]
fn right_drafts_save_steps_and_stop_short_of_the_last_token() {
    let mut rig = Rig::new(THREE);
    let cost = rig.serve(ask(text(1, 60), 11, Guesses::Right(1.0))).exact_cost();
    assert_eq!(*rig.probe.passes.lock(), [[60], [4], [4], [2]]);
    assert_eq!((cost.draft_tokens, cost.accepted_draft_tokens, cost.decoded_tokens), (7, 7, 10));
}

#[test]
fn the_cache_gets_the_accepted_tokens_and_no_rejected_one() {
    for accuracy in [0.0, 1.0] {
        let mut rig = Rig::new(THREE);
        let first = ask(text(1, 60), 20, Guesses::Right(accuracy));
        let mut tokens = first.reference().tokens;
        rig.serve(first).exact_cost();
        assert_eq!(rig.prefill(&[&tokens[..], &[5]].concat()), 2);
        // What the wrong drafter guessed for the second token of the reply.
        tokens[61] ^= 1;
        assert_eq!(rig.prefill(&tokens[..63]), 2);
    }
}

#[test]
fn a_draft_that_breaks_the_model_does_not_fail_its_reply() {
    for token in [POISON, BREAKER] {
        let mut rig = Rig::new(THREE);
        let replies = [Guesses::Always(token), Guesses::Right(1.0)]
            .map(|guesses| rig.submit(ask(text(1, 9), 30, guesses)));
        rig.drain();
        assert_eq!(replies[0].exact_cost().accepted_draft_tokens, 0);
        assert!(replies[1].exact_cost().accepted_draft_tokens > 20);
    }
}

#[test]
fn a_draft_that_has_no_page_is_dropped_and_preempts_nobody() {
    let mut rig = Rig::new(EngineConfig { pages: 3, ..THREE });
    let drafting = rig.submit(ask(text(1, 60), 20, Guesses::Right(0.0)));
    let growing = rig.submit(Ask::new(text(2, 64), 4));
    rig.drain();
    // Once the second has taken the spare page, the first has room for a draft only within its own.
    assert_eq!(rig.probe.passes.lock()[..4], [[60, 64], [4, 1], [1, 1], [1, 1]]);
    assert_eq!(rig.scheduler.queue.preemptions, 0);
    assert!(drafting.exact_cost().draft_tokens > 3);
    growing.exact_cost();
}
