//! Each kernel as a share of what this machine was just measured to do.

use candle_core::Result;
use fastrand::Rng;
use ruminate_kernels::check::random_matrix;
use ruminate_kernels::ops::{Attention, Experts, Gating, Linear, Mixture, Router, RouterConfig};
use ruminate_kernels::peak::Operands;
use ruminate_kernels::{
    Backend, BackendOptions, Format, KvDtype, KvRows, PAGE_TOKENS, RowShape, Step, StepMetadata, Tensor,
};

use crate::timing::{fastest, peak_arithmetic, peak_bandwidth};

const WIDTH: usize = 2048;
const DEPTH: usize = 8192;
/// Enough weights to overflow any CPU's caches, as a real model's layers do.
const COLD_BYTES: usize = 400 << 20;

struct AttentionSizes {
    name: &'static str,
    heads: usize,
    shape: RowShape,
    value_width: usize,
}

/// The attention of GLM-4.7-Flash, GLM-4.5-Air, SmolLM3 and Qwen3.5-35B-A3B.
const ATTENTION_SIZES: [AttentionSizes; 4] = [
    AttentionSizes { name: "latent", heads: 20, shape: RowShape { heads: 1, width: 576 }, value_width: 512 },
    AttentionSizes { name: "grouped", heads: 96, shape: RowShape { heads: 8, width: 128 }, value_width: 128 },
    AttentionSizes {
        name: "small grouped",
        heads: 16,
        shape: RowShape { heads: 4, width: 128 },
        value_width: 128,
    },
    AttentionSizes {
        name: "wide grouped",
        heads: 16,
        shape: RowShape { heads: 2, width: 256 },
        value_width: 256,
    },
];

struct ExpertsSizes {
    name: &'static str,
    count: usize,
    hidden: usize,
    top_k: usize,
}

/// The experts of GLM-4.7-Flash and Qwen3.5-35B-A3B.
const EXPERTS_SIZES: [ExpertsSizes; 2] = [
    ExpertsSizes { name: "experts", count: 64, hidden: 1536, top_k: 4 },
    ExpertsSizes { name: "small experts", count: 256, hidden: 512, top_k: 8 },
];

struct Roofline {
    backend: Backend,
    words: String,
    kv_dtype: KvDtype,
}

impl Roofline {
    fn wants(&self, name: &str) -> bool {
        self.words.split('|').any(|word| name.contains(word))
    }

    /// A kernel is bound by its arithmetic or by memory, whichever takes longer at the peak.
    fn report(
        &self,
        name: &str,
        products: usize,
        operands: Operands,
        bytes: usize,
        mut run: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        run()?;
        let seconds = fastest(|| run().expect("it has just run"));
        let rate = products as f64 / seconds;
        let traffic = bytes as f64 / seconds;
        let rate_share = 100.0 * rate / peak_arithmetic(&self.backend, operands);
        let traffic_share = 100.0 * traffic / peak_bandwidth(&self.backend)?;
        println!(
            "| {name:36} | {:7.1} | {rate_share:4.0}% | {:5.1} | {traffic_share:4.0}% |",
            rate / 1e9,
            traffic / 1e9,
        );
        Ok(())
    }

    fn linear(&self, format: Format, tokens: usize) -> Result<()> {
        const ROWS: usize = 5120;
        let name = format!("linear {format}, batch {tokens}");
        if !self.wants(&name) {
            return Ok(());
        }
        let rng = &mut Rng::with_seed(0);
        let matrix = random_matrix(format, ROWS, WIDTH, rng)?;
        let bytes = matrix.bytes().len();
        let copies = if tokens < 16 { COLD_BYTES / bytes } else { 2 };
        let layers = (0..copies).map(|_| Linear::new(&self.backend, matrix.clone()));
        let layers = layers.collect::<Result<Vec<_>>>()?;
        let x = random_tensor(&self.backend, &[tokens, WIDTH], rng)?;
        let operands = if format.is_quantized() { Operands::Bytes } else { Operands::Floats };
        self.report(&name, copies * tokens * ROWS * WIDTH, operands, copies * bytes, || {
            layers.iter().try_for_each(|layer| layer.forward(&x).map(drop))
        })
    }

    fn experts(&self, sizes: &ExpertsSizes, tokens: usize) -> Result<()> {
        let ExpertsSizes { count, hidden, top_k, .. } = *sizes;
        let name = format!("{} Q4_K, batch {tokens}", sizes.name);
        if !self.wants(&name) {
            return Ok(());
        }
        let rng = &mut Rng::with_seed(0);
        let up = vec![random_matrix(Format::Q4_K, hidden, WIDTH, rng)?; count];
        let down = vec![random_matrix(Format::Q4_K, WIDTH, hidden, rng)?; count];
        let experts = Experts::new(&self.backend, [up.clone(), up, down])?;
        let config = RouterConfig { gating: Gating::Sigmoid, top_k, normalize: true, scale: 1.8 };
        let gate = random_matrix(Format::F32, count, WIDTH, rng)?;
        let mixture = Mixture::new(Router::new(&self.backend, &gate, None, config)?, experts, None);
        let inputs = (0..count.div_ceil(tokens)).map(|_| random_tensor(&self.backend, &[tokens, WIDTH], rng));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let products = inputs.len() * tokens * top_k * 3 * hidden * WIDTH;
        let bytes = inputs.len() * count.min(top_k * tokens) * 3 * hidden * Format::Q4_K.row_bytes(WIDTH);
        self.report(&name, products, Operands::Bytes, bytes, || {
            inputs.iter().try_for_each(|x| mixture.forward(x).map(drop))
        })
    }

    fn attention(&self, sizes: &AttentionSizes, tokens: usize) -> Result<()> {
        let name = format!("{} attention, batch {tokens}", sizes.name);
        if !self.wants(&name) {
            return Ok(());
        }
        let AttentionSizes { heads, shape, value_width, .. } = *sizes;
        let rng = &mut Rng::with_seed(0);
        let pages: Vec<u32> = (0..(DEPTH / PAGE_TOKENS) as u32).collect();
        let mut history = Step::default();
        history.push(&[0; DEPTH], 0, &pages, 0);
        let history = StepMetadata::new(&self.backend, &history)?;
        let rows = random_tensor(&self.backend, &[DEPTH, shape.heads, shape.width], rng)?;
        let bytes = pages.len() * shape.page_bytes(&self.backend);
        let copies = if tokens < 16 { COLD_BYTES / bytes / 2 * 2 } else { 2 };
        let mut stores = Vec::new();
        for _ in 0..copies {
            let mut store = KvRows::new(&self.backend, shape, pages.len())?;
            store.write(&rows, &history)?;
            stores.push(store);
        }
        let layers: Vec<Attention> = match shape.heads {
            1 => stores.iter().map(|rows| Attention::latent(rows, value_width, 0.06, None)).collect(),
            _ => stores.chunks(2).map(|pair| Attention::grouped(&pair[0], &pair[1], 0.09)).collect(),
        };

        let mut step = Step::default();
        step.push(&vec![0; tokens], DEPTH - tokens, &pages, 0);
        let step = StepMetadata::new(&self.backend, &step)?;
        let queries = random_tensor(&self.backend, &[tokens, heads, shape.width], rng)?;
        let products = layers.len() * tokens * (DEPTH - tokens / 2) * heads * (shape.width + value_width);
        let operands = if self.kv_dtype == KvDtype::Q8 { Operands::Bytes } else { Operands::Shorts };
        self.report(&name, products, operands, copies * bytes, || {
            layers.iter().try_for_each(|layer| layer.forward(&queries, None, &step).map(drop))
        })
    }
}

fn random_tensor(backend: &Backend, dims: &[usize], rng: &mut Rng) -> Result<Tensor> {
    let values = (0..dims.iter().product::<usize>()).map(|_| 2.0 * rng.f32() - 1.0).collect();
    Tensor::new(backend, values, dims)
}

/// Runs the rows whose name has one of the `words` in it, which are separated by `|`.
pub fn run(options: &BackendOptions, words: String) -> Result<()> {
    let backend = Backend::new(options)?;
    let bandwidth = peak_bandwidth(&backend)?;
    let peak = |operands| peak_arithmetic(&backend, operands) / 1e9;
    println!(
        "{backend}: peaks of {:.0} (8-bit), {:.0} (16-bit) and {:.0} (f32) GMAC/s, and {:.1} GB/s\n",
        peak(Operands::Bytes),
        peak(Operands::Shorts),
        peak(Operands::Floats),
        bandwidth / 1e9
    );
    println!("| {:36} |  GMAC/s | share |  GB/s | share |\n|---|--:|--:|--:|--:|", "kernel");
    let bench = Roofline { backend, words, kv_dtype: options.kv_dtype };
    for tokens in [1, 4, 512] {
        for format in Format::ALL {
            bench.linear(format, tokens)?;
        }
        for sizes in &EXPERTS_SIZES {
            bench.experts(sizes, tokens)?;
        }
        for sizes in &ATTENTION_SIZES {
            bench.attention(sizes, tokens)?;
        }
    }
    Ok(())
}
