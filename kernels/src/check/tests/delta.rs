use candle_core::Result;
use fastrand::Rng;

use super::{bits, cpu_backend};
use crate::backend::Backend;
use crate::check::cases::delta::{DeltaLayer, SpanSpec, random_rule};
use crate::cpu::simd::Isa;
use crate::ops::GatedDelta;
use crate::options::KvDtype;
use crate::spec::{Decay, DeltaRule, HeadOrder, StateShape};
use crate::storage::RecurrentStates;

const TOKENS: usize = 75;
const SHAPE: StateShape =
    StateShape { key_heads: 2, value_heads: 4, key_width: 24, value_width: 40, taps: 4 };

fn rule(decay: Decay) -> DeltaRule {
    random_rule(SHAPE, decay, HeadOrder::Grouped, &mut Rng::with_seed(0))
}

fn layer(backend: &Backend, decay: Decay) -> Result<DeltaLayer> {
    DeltaLayer::new(backend, rule(decay), TOKENS, 4, &mut Rng::with_seed(1))
}

fn default_backend() -> Backend {
    cpu_backend(2, Isa::best(), KvDtype::Auto)
}

#[test]
fn on_every_instruction_set_the_recurrence_has_the_same_bits_in_any_chunks() -> Result<()> {
    for isa in Isa::available() {
        for decay in [Decay::PerHead, Decay::PerChannel { lower_bound: -5.0 }] {
            let mut whole = layer(&cpu_backend(1, isa, KvDtype::Auto), decay)?;
            let expected = bits(whole.run(0, &[(TOKENS, None, &[(TOKENS, 0)])])?);
            for chunk in [1, 2, 3, 7, 32, 33] {
                let mut chunked = layer(&cpu_backend(3, isa, KvDtype::Auto), decay)?;
                let mut outputs = Vec::new();
                let mut from = None;
                for (first, slot) in (0..TOKENS).step_by(chunk).zip([0, 1].into_iter().cycle()) {
                    let tokens = chunk.min(TOKENS - first);
                    outputs.extend(chunked.run(first, &[(tokens, from, &[(tokens, slot)])])?);
                    from = Some(slot);
                }
                assert!(bits(outputs) == expected, "{decay:?} in chunks of {chunk} on {isa}");
                let state = RecurrentStates::export(&chunked.states, from.unwrap())?;
                assert!(
                    state == RecurrentStates::export(&whole.states, 0)?,
                    "{decay:?} in chunks of {chunk} on {isa}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn a_snapshot_from_mid_span_resumes_with_the_same_bits_in_another_store_and_batch() -> Result<()> {
    let width = SHAPE.value_heads * SHAPE.value_width;
    let mut first = layer(&default_backend(), Decay::PerHead)?;
    let expected = bits(first.run(0, &[(TOKENS, None, &[])])?);
    for cut in [1, 2, 40, TOKENS - 1] {
        assert!(bits(first.run(0, &[(TOKENS, None, &[(cut, 3)])])?) == expected, "a save after {cut}");
        let mut second = layer(&default_backend(), Decay::PerHead)?;
        RecurrentStates::import(&mut second.states, 1, &RecurrentStates::export(&first.states, 3)?)?;
        let outputs = second.run(0, &[(cut, Some(1), &[(cut, 0)]), (TOKENS - cut, Some(1), &[])])?;
        assert!(bits(outputs)[cut * width..] == expected[cut * width..], "resumed after {cut}");
    }
    Ok(())
}

#[test]
fn slots_that_are_missing_or_in_other_use_are_refused() -> Result<()> {
    let mut layer = layer(&default_backend(), Decay::PerHead)?;
    let steps: [(&[SpanSpec], &str); 4] = [
        (&[(1, Some(4), &[])], "no slot 4"),
        (&[(2, None, &[(1, 9), (2, 0)])], "no slot 9"),
        (&[(1, Some(0), &[]), (1, None, &[(1, 0)])], "slot 0, which it also reads"),
        (&[(1, None, &[(1, 2)]), (1, None, &[(1, 2)])], "two recurrent states to slot 2"),
    ];
    for (spans, cause) in steps {
        let error = layer.run(0, spans).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert!(RecurrentStates::export(&layer.states, 4).is_err());
    assert!(RecurrentStates::import(&mut layer.states, 0, &vec![0; SHAPE.slot_bytes() - 4]).is_err());
    Ok(())
}

#[test]
fn a_rule_whose_sizes_disagree_is_refused() {
    let right = rule(Decay::PerHead);
    let wrong = [
        DeltaRule { shape: StateShape { key_heads: 3, ..SHAPE }, ..right.clone() },
        DeltaRule { shape: StateShape { taps: 0, ..SHAPE }, ..right.clone() },
        DeltaRule { shape: StateShape { value_width: usize::MAX, ..SHAPE }, ..right.clone() },
        DeltaRule { decay: Decay::PerChannel { lower_bound: -5.0 }, ..right },
    ];
    for rule in wrong {
        assert!(GatedDelta::new(&default_backend(), rule).is_err());
    }
}
