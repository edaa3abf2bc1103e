//! The draft layer against `expected.json`, which a PyTorch implementation without any cache wrote.

use std::path::{Path, PathBuf};

use ruminate_kernels::{Backend, BackendOptions, Step, Tensor};
use ruminate_models::{Checkpoint, DraftChunk, DraftLayerUse, KvCache, LoadOptions, Model};
use serde_json::Value;

const PAGES: [u32; 4] = [2, 0, 3, 1];
const TOLERANCE: f64 = 2e-3;

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/checkpoints").join(name)
}

/// A checkpoint's answers, and the tokens that they are for.
fn expected(name: &str) -> (Value, Vec<u32>) {
    let expected: Value =
        serde_json::from_slice(&std::fs::read(folder(name).join("expected.json")).unwrap()).unwrap();
    let tokens = [list(&expected["prompt"]), list(&expected["greedy"])].concat();
    (expected, tokens)
}

fn list<T: serde::de::DeserializeOwned>(value: &Value) -> Vec<T> {
    serde_json::from_value(value.clone()).unwrap()
}

fn logprob(logits: &[f32], token: u32) -> f64 {
    f64::from(logits[token as usize]) - logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln()
}

struct ComputedText {
    model: Model,
    cache: KvCache,
    tokens: Vec<u32>,
    hidden_states: Vec<Tensor>,
    /// How many rows the draft layer has stored.
    stored: usize,
}

impl ComputedText {
    fn new(name: &str, file: &str, tokens: Vec<u32>) -> Self {
        let mut options = BackendOptions::default();
        options.exact = true;
        let mut checkpoint = Checkpoint::open(folder(name).join(file).to_str().unwrap()).unwrap();
        checkpoint.use_draft_layer(DraftLayerUse::Required).unwrap();
        let model =
            Model::load(&checkpoint, &Backend::new(&options).unwrap(), LoadOptions::default()).unwrap();
        let mut cache = model.new_cache(PAGES.len(), 0).unwrap();
        let mut step = Step::default();
        step.push(&tokens, 0, &PAGES, 0);
        let hidden_states = vec![model.run(&step, &[], &mut cache).unwrap().1.unwrap()];
        Self { model, cache, tokens, hidden_states, stored: 0 }
    }

    /// The greedy drafts after the first `known` tokens, and the logits of each.
    fn chain(&mut self, known: usize, chain: usize) -> (Vec<u32>, Vec<Vec<f32>>) {
        let start = std::mem::replace(&mut self.stored, known - 1);
        let chunk = DraftChunk {
            first_row: start,
            next_tokens: self.tokens[start + 1..known].to_vec(),
            start,
            coordinates: (start..known + chain).map(|position| [position as u32; 3]).collect(),
            pages: &PAGES,
            sequence: &[],
            chain,
        };
        let mut rows = Vec::new();
        let choose = |logits: &[f32]| {
            rows.push(logits.to_vec());
            (0..).zip(logits).max_by(|a, b| a.1.total_cmp(b.1)).unwrap().0
        };
        let tokens =
            self.model.draft(&self.hidden_states, &[chunk], &mut self.cache, choose).unwrap().remove(0);
        (tokens, rows)
    }
}

#[test]
fn log_probabilities_match_from_both_formats() {
    for name in ["demo-mtp", "Qwen3.5-27B", "Qwen3.5-35B-A3B", "GLM-5.3-Flash"] {
        let (expected, tokens) = expected(name);
        for file in ["", "model.gguf"] {
            let mut text = ComputedText::new(name, file, tokens.clone());
            let mut worst: f64 = 0.0;
            for (known, &token) in tokens.iter().enumerate().skip(2) {
                // The rest of a chain leaves rows behind, which may complete an indexer's pool.
                let ours = logprob(&text.chain(known, 3).1[0], token);
                let error = (ours - expected["draft_logprobs"][known].as_f64().unwrap()).abs();
                assert!(error < TOLERANCE, "{name}/{file}: token {known} is off by {error}");
                worst = worst.max(error);
            }
            println!("{name}/{file}: the drafts are off by at most {worst:.1e}");
        }
    }
}

#[test]
fn chains_match_from_both_formats() {
    let (expected, tokens) = expected("demo-mtp");
    for file in ["", "model.gguf"] {
        // Each chain leaves rows behind, which the next must replace.
        let mut text = ComputedText::new("demo-mtp", file, tokens.clone());
        for chain in expected["chains"].as_array().unwrap() {
            let known = chain["known"].as_u64().unwrap() as usize;
            let (drafted, rows) = text.chain(known, 3);
            assert_eq!(drafted, list::<u32>(&chain["tokens"]), "{file}: after {known}");
            for (depth, theirs) in list::<f64>(&chain["logprobs"]).into_iter().enumerate() {
                let error = (logprob(&rows[depth], drafted[depth]) - theirs).abs();
                assert!(error < TOLERANCE, "{file}: draft {depth} after {known} is off by {error}");
            }
        }
    }
}

#[test]
fn a_chunk_finds_its_hidden_states_among_other_rows_and_passes() {
    const KNOWN: usize = 6;
    let (_, tokens) = expected("demo-mtp");
    let texts = [&tokens[..9], &tokens[2..10], &tokens[5..12]];
    let alone =
        texts.map(|text| ComputedText::new("demo-mtp", "", text.to_vec()).chain(KNOWN, 1).1.remove(0));

    let ComputedText { model, mut cache, .. } = ComputedText::new("demo-mtp", "", tokens.clone());
    for texts_per_pass in [3, 2, 1] {
        let mut hidden_states = Vec::new();
        for pass in [0, 1, 2].chunks(texts_per_pass) {
            let mut step = Step::default();
            for &index in pass {
                step.push(texts[index], 0, &PAGES[index..=index], 0);
            }
            hidden_states.extend(model.run(&step, &[], &mut cache).unwrap().1);
        }
        // The last rows of each text are left out, as those of a rejected draft are.
        let chunk = |index: usize| DraftChunk {
            first_row: texts[..index].iter().map(|text| text.len()).sum(),
            next_tokens: texts[index][1..KNOWN].to_vec(),
            start: 0,
            coordinates: (0..KNOWN as u32).map(|position| [position; 3]).collect(),
            pages: &PAGES[index..=index],
            sequence: &[],
            chain: 1,
        };
        let mut together = Vec::new();
        let choose = |logits: &[f32]| {
            together.extend_from_slice(logits);
            0
        };
        model.draft(&hidden_states, &[0, 1, 2].map(chunk), &mut cache, choose).unwrap();
        assert_eq!(together.len(), alone.concat().len());
        for (ours, theirs) in together.into_iter().zip(alone.concat()) {
            assert!(f64::from(ours - theirs).abs() < TOLERANCE, "{ours} against {theirs}");
        }
    }
}
