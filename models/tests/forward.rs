//! Whole models, below the engine: the same bits under any batching, and every op's portable implementation.

use std::path::{Path, PathBuf};

use fastrand::Rng;
use ruminate_kernels::{Backend, BackendOptions, DeviceChoice, Op, PAGE_TOKENS, StateSave, StateSlots, Step};
use ruminate_models::{Checkpoint, KvCache, LoadOptions, Model, Quantize};

fn checkpoints() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/checkpoints")
}

fn cpu(threads: usize, exact: bool) -> Backend {
    let mut options = BackendOptions::default();
    options.device = DeviceChoice::Cpu;
    options.threads = Some(threads);
    options.exact = exact;
    Backend::new(&options).unwrap()
}

fn load(folder: &Path, backend: &Backend, options: LoadOptions) -> Model {
    Model::load(&Checkpoint::open(folder.to_str().unwrap()).unwrap(), backend, options).unwrap()
}

fn quantized(quantize: Quantize) -> LoadOptions {
    let mut options = LoadOptions::default();
    options.quantize = Some(quantize);
    options
}

struct Sequence {
    tokens: Vec<u32>,
    pages: Vec<u32>,
    /// The slot that holds the recurrent state, and the slot that the next step writes.
    slots: [u32; 2],
    /// A row of logits for each token that has been run.
    logits: Vec<Vec<f32>>,
}

/// Sequences that share a cache, in which their pages are shuffled.
struct Batch<'a> {
    model: &'a Model,
    cache: KvCache,
    sequences: Vec<Sequence>,
    spare_page: u32,
}

impl<'a> Batch<'a> {
    fn new(model: &'a Model, prompts: &[Vec<u32>], rng: &mut Rng) -> Self {
        let count: usize = prompts.iter().map(|tokens| tokens.len().div_ceil(PAGE_TOKENS)).sum();
        let mut free: Vec<u32> = (0..=count as u32).collect();
        rng.shuffle(&mut free);
        let mut sequences = Vec::new();
        for tokens in prompts {
            let pages = free.split_off(free.len() - tokens.len().div_ceil(PAGE_TOKENS));
            let first_slot = 2 * sequences.len() as u32;
            let slots = [first_slot, first_slot + 1];
            sequences.push(Sequence { tokens: tokens.clone(), pages, slots, logits: Vec::new() });
        }
        // A slot that has not been written may hold anything, so every one starts as NaNs.
        let mut cache = model.new_cache(count + 1, 2 * prompts.len()).unwrap();
        for page in 0..=count as u32 {
            cache.import(page, PAGE_TOKENS, &vec![0xff; model.page_bytes()]).unwrap();
        }
        for slot in sequences.iter().flat_map(|sequence| sequence.slots) {
            cache.import_state(slot, &vec![0xff; model.state_bytes()]).unwrap();
        }
        Self { model, cache, sequences, spare_page: free[0] }
    }

    fn is_done(&self) -> bool {
        self.sequences.iter().all(|sequence| sequence.logits.len() == sequence.tokens.len())
    }

    /// Runs up to `chunk()` more tokens of each sequence, in one step.
    fn step(&mut self, mut chunk: impl FnMut() -> usize) {
        let mut step = Step::default();
        let mut owners = Vec::new();
        for (index, sequence) in self.sequences.iter_mut().enumerate() {
            let start = sequence.logits.len();
            let len = chunk().min(sequence.tokens.len() - start);
            if len > 0 {
                step.push(&sequence.tokens[start..start + len], start, &sequence.pages, len);
                let [from, slot] = sequence.slots;
                let saves = vec![StateSave { tokens: len, slot }];
                step.carry_state(StateSlots { from: (start > 0).then_some(from), saves });
                sequence.slots.reverse();
                owners.extend(std::iter::repeat_n(index, len));
            }
        }
        if owners.is_empty() {
            return;
        }
        let logits = self.model.forward(&step, &mut self.cache).unwrap();
        for (owner, row) in owners.into_iter().zip(logits.chunks(self.model.vocab_size())) {
            self.sequences[owner].logits.push(row.to_vec());
        }
    }

    /// Moves some page to another place, as a cache hit or a restore from disk does.
    fn move_a_page(&mut self, rng: &mut Rng) {
        let index = rng.usize(..self.sequences.len());
        let sequence = &mut self.sequences[index];
        let Some(last) = sequence.logits.len().checked_sub(1) else { return };
        let depth = rng.usize(..=last / PAGE_TOKENS);
        let tokens = (last + 1 - depth * PAGE_TOKENS).min(PAGE_TOKENS);
        let page = &mut sequence.pages[depth];
        if rng.bool() {
            self.cache.copy_page(*page, self.spare_page, tokens).unwrap();
        } else {
            let bytes = self.cache.export(*page, tokens).unwrap();
            self.cache.import(self.spare_page, tokens, &bytes).unwrap();
        }
        std::mem::swap(page, &mut self.spare_page);
    }
}

/// The logits of one sequence by itself, `chunk` tokens at a time.
fn alone(model: &Model, tokens: &[u32], chunk: usize) -> Vec<Vec<f32>> {
    let mut batch = Batch::new(model, &[tokens.to_vec()], &mut Rng::with_seed(0));
    while !batch.is_done() {
        batch.step(|| chunk);
    }
    batch.sequences.remove(0).logits
}

#[track_caller]
fn assert_identical(actual: &[Vec<f32>], expected: &[Vec<f32>], what: &str) {
    assert_eq!(actual.len(), expected.len());
    for (position, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let is_same = actual.iter().zip(expected).all(|(a, b)| a.is_finite() && a.to_bits() == b.to_bits());
        assert!(is_same, "position {position} differs: {what}");
    }
}

/// Log-probabilities are a function of one row of logits, so equal logits make them equal.
fn assert_the_same_bits(name: &str, options: LoadOptions) {
    let on_threads = |threads| load(&checkpoints().join(name), &cpu(threads, false), options);
    let model = on_threads(1);
    let rng = &mut Rng::with_seed(17);
    let mut random_prompt = |len| (0..len).map(|_| rng.u32(..model.vocab_size() as u32)).collect();
    let prompts: Vec<Vec<u32>> = [1600, 530, 129, 7].map(&mut random_prompt).into();
    let expected: Vec<_> = prompts.iter().map(|tokens| alone(&model, tokens, usize::MAX)).collect();
    assert_identical(&alone(&on_threads(2), &prompts[0], 1), &expected[0], "token by token");

    for threads in [2, 3, 64] {
        let model = on_threads(threads);
        let mut batch = Batch::new(&model, &prompts, rng);
        let chunks: &[usize] =
            if threads < 64 { &[0, 1, 1, 1, 2, 5, 13, 64, 100] } else { &[0, 1, 300, 512] };
        while !batch.is_done() {
            batch.step(|| chunks[rng.usize(..chunks.len())]);
            batch.move_a_page(rng);
        }
        for (sequence, expected) in batch.sequences.iter().zip(&expected) {
            assert_identical(&sequence.logits, expected, &format!("in a batch on {threads} threads"));
        }
    }
}

#[test]
fn latent_attention_gives_the_same_bits_under_any_batching() {
    assert_the_same_bits("GLM-4.7-Flash", quantized(Quantize::Q8_0));
}

#[test]
fn grouped_query_attention_gives_the_same_bits_under_any_batching() {
    assert_the_same_bits("GLM-4.5-Air", quantized(Quantize::Q4K));
}

#[test]
fn sparse_attention_gives_the_same_bits_under_any_batching() {
    assert_the_same_bits("GLM-5.2", quantized(Quantize::Q8_0));
}

#[test]
fn gated_delta_layers_give_the_same_bits_under_any_batching() {
    assert_the_same_bits("Qwen3.5-35B-A3B", quantized(Quantize::Q8_0));
}

#[test]
fn hyper_connections_and_pooled_keys_give_the_same_bits_under_any_batching() {
    assert_the_same_bits("GLM-5.3-Flash", quantized(Quantize::Q8_0));
}

#[test]
fn float_weights_give_the_same_bits_under_any_batching() {
    assert_the_same_bits("Qwen3-30B-A3B", LoadOptions::default());
}

/// What transformers gave for a checkpoint.
#[derive(serde::Deserialize)]
struct Expected {
    prompt: Vec<u32>,
    greedy: Vec<u32>,
    token_logprobs: Vec<Option<f32>>,
}

/// How far each log-probability is from transformers', smallest first, in a batch of prefill and decode.
fn errors(folder: &Path, backend: &Backend, options: LoadOptions) -> Vec<f32> {
    let expected: Expected =
        serde_json::from_slice(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap();
    let tokens = [expected.prompt, expected.greedy].concat();
    let model = load(folder, backend, options);
    let rng = &mut Rng::with_seed(0);
    let mut batch = Batch::new(&model, &[tokens.clone(), tokens.clone()], rng);
    while !batch.is_done() {
        batch.step(|| [1, 1, 9, 50][rng.usize(..4)]);
        batch.move_a_page(rng);
    }
    let mut errors = Vec::new();
    for sequence in &batch.sequences {
        for position in 1..tokens.len() {
            let logits = &sequence.logits[position - 1];
            let normalizer = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
            let logprob = logits[tokens[position] as usize] - normalizer;
            errors.push((logprob - expected.token_logprobs[position].unwrap()).abs());
        }
    }
    errors.sort_by(f32::total_cmp);
    errors
}

#[test]
fn every_reference_checkpoint_runs_through_the_portable_ops() {
    let folders: Vec<PathBuf> =
        checkpoints().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(folders.len() > 10);
    let mut host_experts = LoadOptions::default();
    host_experts.cpu_moe = 2;
    let exact = cpu(2, true).with_portable(&Op::ALL);
    let usual = cpu(2, false).with_portable(&Op::ALL);
    for folder in folders.iter().filter(|folder| folder.is_dir()) {
        let name = folder.display();
        for options in [LoadOptions::default(), host_experts] {
            let worst = errors(folder, &exact, options).pop().unwrap();
            assert!(worst < 2e-3, "{name} is off by {worst} at full precision, with {options:?}");
        }
        // These tiny indexers keep 24 tokens, so one that rounding swaps counts for much, on any device.
        let is_sparse = std::fs::read_to_string(folder.join("config.json")).unwrap().contains("index_topk");
        let tolerance = if is_sparse { 0.4 } else { 0.08 };
        for options in [LoadOptions::default(), quantized(Quantize::Q8_0)] {
            let errors = errors(folder, &usual, options);
            let median = errors[errors.len() / 2];
            assert!(median < tolerance, "{name} is typically off by {median}, with {options:?}");
        }
    }
}

/// The placement is made before any layer exists, so it must know what they will store.
#[test]
fn the_headers_tell_the_size_of_the_cache() {
    let backend = cpu(1, false);
    for folder in checkpoints().read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        for path in [folder.join("model.gguf"), folder].into_iter().filter(|path| path.exists()) {
            let summary = Checkpoint::open(path.to_str().unwrap()).unwrap().summary();
            let predicted = LoadOptions::default().sizes(&summary, &backend);
            let model = load(&path, &backend, LoadOptions::default());
            assert_eq!(predicted.token_bytes() as usize * PAGE_TOKENS, model.page_bytes(), "{path:?}");
            assert_eq!(predicted.state_bytes() as usize, model.state_bytes(), "{path:?}");
        }
    }
}
