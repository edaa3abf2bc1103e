//! What ruminate adds to stock candle: both run one GGUF file on the CPU, in turn, on the same tokens.
//!
//! `cargo bench --features stock-candle --bench stock_candle -- [MODEL.gguf]` takes a file of the `qwen3` or
//! `llama` architecture. Without one it writes random weights of Qwen3-0.6B's sizes, in Q4_K and Q6_K. Both
//! sides use candle's thread count, which `RAYON_NUM_THREADS` sets.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use candle_core::quantized::GgmlDType::{self, F32, Q4K, Q6K};
use candle_core::quantized::QTensor;
use candle_core::quantized::gguf_file::{self, Content, Value};
use candle_core::{Device, Tensor};
use candle_transformers::models::{quantized_llama, quantized_qwen3};
use ruminate::{DeviceChoice, Draft, Options, Runtime, Sampling};

const PREFILL: usize = 512;
const DECODE: usize = 64;
const ROUNDS: usize = 5;

/// Tokens per second.
struct Speeds {
    prefill: f64,
    decode: f64,
}

struct Round {
    ours: Speeds,
    stock: Speeds,
}

enum StockModel {
    Qwen3(quantized_qwen3::ModelWeights),
    Llama(quantized_llama::ModelWeights),
}

impl StockModel {
    fn load(content: Content, file: &mut File) -> Result<Self> {
        let name = content.metadata.get("general.architecture").context("the file names no architecture")?;
        Ok(match name.to_string()?.clone().as_str() {
            "qwen3" => Self::Qwen3(quantized_qwen3::ModelWeights::from_gguf(content, file, &Device::Cpu)?),
            "llama" => Self::Llama(quantized_llama::ModelWeights::from_gguf(content, file, &Device::Cpu)?),
            other => bail!("the architecture is {other}; give a qwen3 or llama file"),
        })
    }

    /// The greedy choice after `tokens`, which start at `position`.
    fn next_token(&mut self, tokens: &[u32], position: usize) -> Result<u32> {
        let input = Tensor::new(tokens, &Device::Cpu)?.unsqueeze(0)?;
        let logits = match self {
            Self::Qwen3(model) => {
                if position == 0 {
                    model.clear_kv_cache();
                }
                model.forward(&input, position)?
            }
            Self::Llama(model) => model.forward(&input, position)?,
        };
        Ok(logits.flatten_all()?.argmax(0)?.to_scalar()?)
    }

    fn time(&mut self, tokens: &[u32]) -> Result<Speeds> {
        let prefill = speed(PREFILL, || self.next_token(&tokens[..PREFILL], 0).map(drop))?;
        let decode = speed(DECODE, || {
            let mut token = tokens[PREFILL];
            for position in PREFILL..PREFILL + DECODE {
                token = self.next_token(&[token], position)?;
            }
            Ok(())
        })?;
        Ok(Speeds { prefill, decode })
    }
}

/// Times ruminate through the public API, so the scheduler, the sampler and the detokeniser count too.
fn time_ours(runtime: &Runtime, tokens: &[u32]) -> Result<Speeds> {
    let complete = |prompt: &[u32], computed: usize, generated: usize| {
        let mut sampling = Sampling::default();
        sampling.max_tokens = Some(generated);
        sampling.temperature = Some(0.0);
        sampling.ignore_eos = true;
        let usage = runtime.complete(prompt, &sampling)?.wait()?.usage;
        let is_same_work = usage.computed_tokens() == computed && usage.completion_tokens == generated;
        ensure!(is_same_work, "ruminate did other work than candle: {usage:?}");
        Ok(())
    };
    let prefill = speed(PREFILL, || complete(&tokens[..PREFILL], PREFILL, 1))?;
    let decode = speed(DECODE, || complete(tokens, 1, DECODE))?;
    Ok(Speeds { prefill, decode })
}

fn speed(tokens: usize, run: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    run()?;
    Ok(tokens as f64 / start.elapsed().as_secs_f64())
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn report(name: &str, rounds: &[Round], pick: fn(&Speeds) -> f64) {
    let ours = median(rounds.iter().map(|round| pick(&round.ours)));
    let stock = median(rounds.iter().map(|round| pick(&round.stock)));
    let ratio = median(rounds.iter().map(|round| pick(&round.ours) / pick(&round.stock)));
    println!("| {name} | {ours:.1} | {stock:.1} | {ratio:.2} |");
}

fn write_random_qwen3(path: &Path) -> Result<()> {
    const LAYERS: u32 = 28;
    const VOCABULARY: usize = 151_936;
    const LAYER: [(&str, &[usize], GgmlDType); 11] = [
        ("attn_norm", &[1024], F32),
        ("attn_q", &[2048, 1024], Q4K),
        ("attn_k", &[1024, 1024], Q4K),
        ("attn_v", &[1024, 1024], Q6K),
        ("attn_q_norm", &[128], F32),
        ("attn_k_norm", &[128], F32),
        ("attn_output", &[1024, 2048], Q4K),
        ("ffn_norm", &[1024], F32),
        ("ffn_gate", &[3072, 1024], Q4K),
        ("ffn_up", &[3072, 1024], Q4K),
        ("ffn_down", &[1024, 3072], Q6K),
    ];
    let random = |dims: &[usize], dtype| {
        let mean = if dims.len() == 1 { 1f32 } else { 0.0 };
        QTensor::quantize(&Tensor::randn(mean, 0.02, dims, &Device::Cpu)?, dtype)
    };
    let embeddings = random(&[VOCABULARY, 1024], Q6K)?;
    let norm = random(&[1024], F32)?;
    // Quantising is slow, so every layer gets a copy of the same weights.
    let layer = LAYER.iter().map(|(_, dims, dtype)| random(dims, *dtype)).collect::<Result<Vec<_>, _>>()?;
    let mut tensors =
        vec![("token_embd.weight".to_owned(), &embeddings), ("output_norm.weight".into(), &norm)];
    for index in 0..LAYERS {
        for ((name, ..), tensor) in LAYER.iter().zip(&layer) {
            tensors.push((format!("blk.{index}.{name}.weight"), tensor));
        }
    }
    let tokens = (0..VOCABULARY).map(|id| Value::String(format!("[{id}]"))).collect();
    let metadata = [
        ("general.architecture", &Value::String("qwen3".into())),
        ("qwen3.block_count", &Value::U32(LAYERS)),
        ("qwen3.context_length", &Value::U32(40_960)),
        ("qwen3.embedding_length", &Value::U32(1024)),
        ("qwen3.feed_forward_length", &Value::U32(3072)),
        ("qwen3.attention.head_count", &Value::U32(16)),
        ("qwen3.attention.head_count_kv", &Value::U32(8)),
        ("qwen3.attention.key_length", &Value::U32(128)),
        ("qwen3.attention.layer_norm_rms_epsilon", &Value::F32(1e-6)),
        ("qwen3.rope.freq_base", &Value::F32(1e6)),
        ("tokenizer.ggml.model", &Value::String("gpt2".into())),
        ("tokenizer.ggml.pre", &Value::String("qwen2".into())),
        ("tokenizer.ggml.tokens", &Value::Array(tokens)),
    ];
    let tensors: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), *tensor)).collect();
    let mut file = BufWriter::new(File::create(path)?);
    gguf_file::write(&mut file, &metadata, &tensors)?;
    Ok(file.flush()?)
}

fn main() -> Result<()> {
    if let Some(path) = std::env::args().skip(1).find(|arg| arg != "--bench") {
        return race(&path);
    }
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("random-qwen3.gguf");
    write_random_qwen3(&path)?;
    race(&path.to_string_lossy())
}

fn race(path: &str) -> Result<()> {
    let mut file = File::open(path).with_context(|| path.to_owned())?;
    let content = Content::read(&mut file)?;
    let embeddings = content.tensor_infos.get("token_embd.weight").context("the file has no embeddings")?;
    let vocab_size = embeddings.shape.dims2()?.0;
    let mut stock = StockModel::load(content, &mut file)?;

    let threads = candle_core::utils::get_num_threads();
    let mut options = Options::default();
    options.draft = Draft::Off;
    options.devices = vec![DeviceChoice::Cpu];
    options.threads = Some(threads);
    options.cache_tokens = Some(2048);
    let runtime = Runtime::load(path, &options)?;

    let mut rng = fastrand::Rng::with_seed(0);
    let mut rounds = Vec::new();
    for round in 0..=ROUNDS {
        // A prompt, and the token that decoding starts from. Its first token keeps it out of the cache.
        let mut tokens = vec![round as u32];
        tokens.extend((0..PREFILL).map(|_| rng.u32(..vocab_size as u32)));
        let ours = time_ours(&runtime, &tokens)?;
        // The stock model runs inside candle's own thread pool, as its authors advise for speed.
        let stock = Device::Cpu.with_context(|| stock.time(&tokens))?;
        // The first round warms both up: candle repacks its weights at their first use.
        if round > 0 {
            println!(
                "round {round}: prefill {:.1} against {:.1}, decode {:.1} against {:.1}",
                ours.prefill, stock.prefill, ours.decode, stock.decode
            );
            rounds.push(Round { ours, stock });
        }
    }
    println!(
        "\n| Tokens per second, {threads} threads | ruminate | stock candle | Ratio |\n|---|--:|--:|--:|"
    );
    report(&format!("prefill of {PREFILL} tokens"), &rounds, |speeds| speeds.prefill);
    report(&format!("decode of {DECODE} more"), &rounds, |speeds| speeds.decode);
    Ok(())
}
