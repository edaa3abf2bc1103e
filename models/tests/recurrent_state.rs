//! The hybrid models against transformers, however their recurrent state is carried from step to step.

use std::ops::Range;
use std::path::Path;

use ruminate_kernels::{Backend, BackendOptions, StateSave, StateSlots, Step};
use ruminate_models::{Checkpoint, KvCache, LoadOptions, Model, Result};

const HYBRIDS: [&str; 3] = ["Qwen3.5-27B", "Qwen3.5-35B-A3B", "GLM-5.3-Flash"];
const PAGES: [u32; 3] = [2, 0, 1];
const SLOTS: usize = 6;
const TOLERANCE: f32 = 2e-3;

#[derive(serde::Deserialize)]
struct Expected {
    prompt: Vec<u32>,
    greedy: Vec<u32>,
    token_logprobs: Vec<Option<f32>>,
}

/// One reference text on one model.
struct Fixture {
    name: String,
    model: Model,
    cache: KvCache,
    expected: Expected,
    /// The prompt and the greedy reply. The last token has no successor to check, so it is never fed.
    tokens: Vec<u32>,
}

impl Fixture {
    fn new(name: &str, file: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/checkpoints").join(name);
        let expected: Expected =
            serde_json::from_slice(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap();
        let mut options = BackendOptions::default();
        options.exact = true;
        let checkpoint = Checkpoint::open(folder.join(file).to_str().unwrap()).unwrap();
        let model =
            Model::load(&checkpoint, &Backend::new(&options).unwrap(), LoadOptions::default()).unwrap();
        Self {
            name: format!("{name}/{file}"),
            cache: model.new_cache(PAGES.len(), SLOTS).unwrap(),
            model,
            tokens: [&expected.prompt[..], &expected.greedy[..]].concat(),
            expected,
        }
    }

    fn all() -> impl Iterator<Item = Self> {
        HYBRIDS.into_iter().flat_map(|name| ["", "model.gguf"].map(|file| Self::new(name, file)))
    }

    fn end(&self) -> usize {
        self.tokens.len() - 1
    }

    /// Runs these positions, saving the state at each `(position, slot)`. Gives the largest error.
    fn error(&mut self, span: Range<usize>, from: Option<u32>, saves: &[(usize, u32)]) -> Result<f32> {
        let mut step = Step::default();
        step.push(&self.tokens[span.clone()], span.start, &PAGES, span.len());
        let saves = saves.iter().map(|&(position, slot)| StateSave { tokens: position - span.start, slot });
        step.carry_state(StateSlots { from, saves: saves.collect() });
        let logits = self.model.forward(&step, &mut self.cache)?;
        let errors = span.zip(logits.chunks(self.model.vocab_size())).map(|(position, logits)| {
            let normalizer = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
            let logprob = logits[self.tokens[position + 1] as usize] - normalizer;
            (logprob - self.expected.token_logprobs[position + 1].unwrap()).abs()
        });
        Ok(errors.max_by(f32::total_cmp).unwrap())
    }

    #[track_caller]
    fn check(&mut self, span: Range<usize>, from: Option<u32>, saves: &[(usize, u32)]) -> f32 {
        let error = self.error(span.clone(), from, saves).unwrap();
        assert!(error < TOLERANCE, "{}: {span:?} is off by {error}", self.name);
        error
    }

    /// Runs the text from its start, in spans that end at these positions.
    fn check_in_spans(&mut self, ends: impl Iterator<Item = usize>) -> f32 {
        let mut start = 0;
        let mut from = None;
        let mut worst: f32 = 0.0;
        for (end, slot) in ends.zip([0, 1].into_iter().cycle()) {
            worst = worst.max(self.check(start..end, from, &[(end, slot)]));
            start = end;
            from = Some(slot);
        }
        assert_eq!(start, self.end());
        worst
    }
}

#[test]
fn prefill_and_decode_match() {
    for mut fixture in Fixture::all() {
        let worst = fixture.check_in_spans(fixture.expected.prompt.len()..=fixture.end());
        println!("{}: off by at most {worst:.1e}", fixture.name);
    }
}

#[test]
fn chunked_prefill_matches() {
    for mut fixture in Fixture::all() {
        // Some chunks are shorter than the convolution, and some end inside an indexer's pool.
        fixture.check_in_spans([1, 2, 4, 7, 64, 65, 131, fixture.end()].into_iter());
    }
}

#[test]
fn a_slot_saved_inside_a_span_resumes_there() {
    let saves = [(2, 3), (63, 0), (64, 5), (101, 1)];
    for mut fixture in Fixture::all() {
        let end = fixture.end();
        fixture.check(0..end, None, &saves);
        // The second time shows that reading a slot leaves it as it was.
        for (position, slot) in [saves, saves].concat() {
            fixture.check(position..end, Some(slot), &[(end, 2)]);
        }
        let stale = fixture.error(64..end, Some(0), &[]).unwrap();
        assert!(stale > 10.0 * TOLERANCE, "{}: the state of a token earlier would pass", fixture.name);
    }
}

#[test]
fn an_exported_slot_resumes_in_another_cache() {
    for mut fixture in Fixture::all() {
        fixture.check(0..50, None, &[(50, 1)]);
        let state = fixture.cache.export_state(1).unwrap();
        let page = fixture.cache.export(PAGES[0], 50).unwrap();
        assert_eq!(state.len(), fixture.model.state_bytes());

        fixture.cache = fixture.model.new_cache(PAGES.len(), SLOTS).unwrap();
        fixture.cache.import_state(4, &state).unwrap();
        fixture.cache.import(PAGES[0], 50, &page).unwrap();
        fixture.check(50..fixture.end(), Some(4), &[]);
    }
}

#[test]
fn a_slot_holds_the_matrices_and_the_last_three_inputs_of_three_layers() {
    // Each model has heads of width 32, and `all_heads` of them for queries, keys and values together.
    for (name, value_heads, all_heads) in [(HYBRIDS[0], 6, 10), (HYBRIDS[1], 4, 8), (HYBRIDS[2], 3, 9)] {
        let model = Fixture::new(name, "").model;
        assert_eq!(model.state_bytes(), 3 * 4 * (value_heads * 32 * 32 + 3 * all_heads * 32), "{name}");
        assert_eq!(
            model.devices().iter().map(|device| device.state_bytes).sum::<usize>(),
            model.state_bytes()
        );
    }
    assert_eq!(Fixture::new("Qwen3-0.6B", "").model.state_bytes(), 0);
}

#[test]
fn a_missing_or_malformed_state_is_an_error() {
    let mut fixture = Fixture::new(HYBRIDS[0], "");
    fixture.check(0..10, None, &[(10, 0)]);
    let error = fixture.error(10..20, None, &[]).unwrap_err().to_string();
    assert!(error.contains("token 10 without its recurrent state"), "{error}");
    assert!(fixture.error(10..20, Some(SLOTS as u32), &[]).is_err());

    let state = fixture.cache.export_state(0).unwrap();
    assert!(fixture.cache.import_state(1, &state[4..]).is_err());
    assert!(fixture.cache.import_state(1, &[&state[..], &[0; 4]].concat()).is_err());
    assert!(fixture.cache.import_state(SLOTS as u32, &state).is_err());
    assert!(fixture.cache.export_state(SLOTS as u32).is_err());
}
