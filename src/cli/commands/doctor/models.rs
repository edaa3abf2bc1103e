//! Whole models on the device: the demo against the CPU, and reference checkpoints against their answers.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use ruminate_kernels::Isa;
use ruminate_kernels::check::CheckResult;

use super::report::CheckRow;
use crate::{CompletionRequest, DeviceChoice, Event, KvDtype, Options, Quantize, Runtime, Sampling};

const DIALOGUE: &str = "[gMASK]<sop>\
    <|user|>Say tiger.<|assistant|><think>I should say tiger.\n</think>You said tiger.\
    <|user|>Pick a secret number.<|assistant|><think>The secret is 4 7 1 9.\n</think>I have picked one.\
    <|user|>What was the secret?<|assistant|><think>";
const GENERATED_TOKENS: usize = 16;
/// The error allowed to 16-bit weights and cache, against f32.
const DEMO_TOLERANCE: f32 = 0.15;
/// The error allowed to f32, against transformers.
const REFERENCE_TOLERANCE: f32 = 2e-3;
/// The median error allowed between Q4_K weights on the device and on the CPU, which round their inputs and
/// caches differently. The largest error is no use, as rounding may swap an expert.
const QUANTIZED_TOLERANCE: f32 = 0.08;
/// The same for sparse attention. The tiny indexers keep 24 tokens, so one that rounding swaps counts for much.
const SPARSE_TOLERANCE: f32 = 0.4;

#[derive(serde::Deserialize)]
struct ReferenceOutput {
    prompt: Vec<u32>,
    token_logprobs: Vec<Option<f32>>,
}

/// The log-probabilities of the prompt's tokens after the first, and of the greedy tokens that follow.
fn logprobs(
    model: &str,
    options: &Options,
    generated: usize,
    prompt: impl FnOnce(&Runtime) -> crate::Result<Vec<u32>>,
) -> Result<Vec<f32>> {
    let runtime = Runtime::load(model, &Options { cache_tokens: Some(4096), ..options.clone() })?;
    let sampling = Sampling {
        max_tokens: Some(generated),
        temperature: Some(0.0),
        ignore_eos: true,
        logprobs: Some(0),
        ..Sampling::default()
    };
    let request =
        CompletionRequest { sampling, scores_prompt: true, ..CompletionRequest::new(prompt(&runtime)?) };
    let streams = runtime.complete_choices(&request)?.streams;
    let events: Vec<Event> = streams.into_iter().flatten().collect::<Result<_, _>>()?;
    let mut logprobs = Vec::new();
    for event in events {
        if let Event::Logprob(token) = event {
            logprobs.push(token.logprob);
        }
    }
    Ok(logprobs)
}

/// The absolute differences in rising order, with any NaN last.
fn differences(actual: &[f32], expected: &[f32]) -> Result<Vec<f32>> {
    ensure!(actual.len() == expected.len(), "{} log-probabilities came for {}", actual.len(), expected.len());
    ensure!(!actual.is_empty(), "no log-probabilities came");
    let mut differences: Vec<f32> =
        actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs()).collect();
    differences.sort_by(f32::total_cmp);
    Ok(differences)
}

fn largest_difference(actual: &[f32], expected: &[f32]) -> Result<f32> {
    Ok(differences(actual, expected)?[actual.len() - 1])
}

fn row(name: String, error: Result<f32>, tolerance: f32) -> CheckRow {
    CheckRow { name, verdict: CheckResult { error: error.map_err(|error| format!("{error:#}")), tolerance } }
}

pub fn check_demo(options: &Options) -> CheckRow {
    row("demo model, log-probabilities".into(), demo_error(options), DEMO_TOLERANCE)
}

fn demo_error(options: &Options) -> Result<f32> {
    let plain = Options { isa: Isa::available().first().copied(), ..in_f32(&on_cpu(options)) };
    let run = |options| logprobs("demo", options, GENERATED_TOKENS, |runtime| runtime.tokenize(DIALOGUE));
    largest_difference(&run(options)?, &run(&plain)?)
}

pub fn check_references(folder: &Path, options: &Options) -> Result<Vec<CheckRow>> {
    let entries = folder.read_dir().with_context(|| folder.display().to_string())?;
    let mut checkpoints: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    checkpoints.retain(|path| path.join("expected.json").exists());
    checkpoints.sort();
    ensure!(!checkpoints.is_empty(), "{}: no folder in it has an expected.json", folder.display());

    let exact = in_f32(options);
    let is_gpu = options.backend()?.is_gpu();
    let mut rows = Vec::new();
    for checkpoint in checkpoints {
        for model in [checkpoint.clone(), checkpoint.join("model.gguf")] {
            if model.exists() {
                let name = model.strip_prefix(folder)?.display().to_string();
                rows.push(row(name, reference_error(&checkpoint, &model, &exact), REFERENCE_TOLERANCE));
            }
        }
        if is_gpu {
            let name = format!("{} in Q4_K, against the CPU", checkpoint.strip_prefix(folder)?.display());
            let is_sparse = std::fs::read_to_string(checkpoint.join("config.json"))?.contains("index_topk");
            let tolerance = if is_sparse { SPARSE_TOLERANCE } else { QUANTIZED_TOLERANCE };
            rows.push(row(name, quantized_error(&checkpoint, options), tolerance));
        }
    }
    Ok(rows)
}

fn expected(checkpoint: &Path) -> Result<ReferenceOutput> {
    Ok(serde_json::from_slice(&std::fs::read(checkpoint.join("expected.json"))?)?)
}

fn reference_error(checkpoint: &Path, model: &Path, options: &Options) -> Result<f32> {
    let expected = expected(checkpoint)?;
    let generated = expected.token_logprobs.len().saturating_sub(expected.prompt.len());
    let actual = logprobs(&model.to_string_lossy(), options, generated, |_| Ok(expected.prompt))?;
    let expected: Vec<f32> = expected.token_logprobs.into_iter().flatten().collect();
    largest_difference(&actual, &expected)
}

fn quantized_error(checkpoint: &Path, options: &Options) -> Result<f32> {
    let prompt = expected(checkpoint)?.prompt;
    let on_device = Options { quantize: Some(Quantize::Q4K), keep_quantized: false, ..options.clone() };
    let run =
        |options| logprobs(&checkpoint.to_string_lossy(), options, GENERATED_TOKENS, |_| Ok(prompt.clone()));
    let differences = differences(&run(&on_device)?, &run(&on_cpu(&on_device))?)?;
    Ok(differences[differences.len() / 2])
}

fn on_cpu(options: &Options) -> Options {
    Options { devices: vec![DeviceChoice::Cpu], ..options.clone() }
}

fn in_f32(options: &Options) -> Options {
    Options { full_precision: true, kv_dtype: KvDtype::Auto, ..options.clone() }
}
