//! Runs steps of a model with GLM-4.7-Flash's widths on a GPU, for `scripts/check-gpu` and `scripts/gpu-budgets`.
//!
//! Each step is marked by a line of JSON after it: in the emulator's report if there is one, and otherwise on stdout.

use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Instant;

use ruminate_kernels::check::random_matrix;
use ruminate_kernels::ops::Linear;
use ruminate_kernels::{Backend, BackendOptions, Format, PAGE_TOKENS, Step, Tensor};
use ruminate_models::{Checkpoint, KvCache, LoadOptions, Model, write_synthetic_gguf};
use serde_json::json;

const USAGE: &str = "usage: gpu_steps write FILE LAYERS
       gpu_steps steps DEVICE FILE STREAMSxTOKENS@DEPTH...
       gpu_steps drafting DEVICE FILE STEPS
       gpu_steps tile DEVICE";
const MAX_STREAMS: usize = 8;
/// The most tokens of a drafting stream: its own, and the drafts.
const MAX_SPAN: usize = 8;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Streams that each add some tokens to a context of one depth.
struct StepShape {
    streams: usize,
    tokens: usize,
    depth: usize,
}

struct LoadedModel {
    backend: Backend,
    model: Model,
    cache: KvCache,
    rng: fastrand::Rng,
}

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match &args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["write", file, layers] => Ok(write_synthetic_gguf(Path::new(file), layers.parse()?)?),
        ["steps", device, file, shapes @ ..] => steps(device, file, shapes),
        ["drafting", device, file, steps] => drafting(device, file, steps.parse()?),
        ["tile", device] => tile(device),
        _ => Err(USAGE.into()),
    }
}

fn steps(device: &str, file: &str, names: &[&str]) -> Result<()> {
    let shapes = names
        .iter()
        .map(|name| StepShape::parse(name).ok_or(USAGE))
        .collect::<std::result::Result<Vec<_>, _>>()?;
    let mut loaded = LoadedModel::new(device, file, shapes.iter().map(StepShape::pages).max().ok_or(USAGE)?)?;
    mark(&loaded.backend, "load", || Ok(()))?;
    for (name, shape) in names.iter().zip(shapes) {
        let mut step = Step::default();
        for stream in 0..shape.streams {
            let outputs = usize::from(shape.tokens == 1);
            step.push(&loaded.random_tokens(shape.tokens), shape.depth, &shape.page_table(stream), outputs);
        }
        mark(&loaded.backend.clone(), name, || loaded.run(&step))?;
    }
    Ok(())
}

/// Streams come and go, and a quarter of their spans have drafts.
fn drafting(device: &str, file: &str, steps: usize) -> Result<()> {
    let mut loaded = LoadedModel::new(device, file, MAX_STREAMS)?;
    let mut rng = fastrand::Rng::with_seed(0);
    let mut streams = 1;
    mark(&loaded.backend.clone(), "drafting", || {
        for _ in 0..steps {
            if rng.usize(..100) == 0 {
                streams = rng.usize(1..=MAX_STREAMS);
            }
            let mut step = Step::default();
            for page in 0..streams as u32 {
                let tokens = if rng.usize(..4) == 0 { rng.usize(2..=MAX_SPAN) } else { 1 };
                step.push(
                    &loaded.random_tokens(tokens),
                    rng.usize(..PAGE_TOKENS - MAX_SPAN),
                    &[page],
                    tokens,
                );
            }
            loaded.run(&step)?;
        }
        Ok(())
    })
}

/// The output projection in Q4_K, for just enough tokens to give each of 128 multiprocessors a whole tile.
fn tile(device: &str) -> Result<()> {
    const TOKENS: usize = 512;
    const COLS: usize = 5120;
    let backend = open(device)?;
    let mut rng = fastrand::Rng::with_seed(0);
    let linear = Linear::new(&backend, random_matrix(Format::Q4_K, 2048, COLS, &mut rng)?)?;
    let x = Tensor::from_rows(&backend, (0..TOKENS * COLS).map(|_| rng.f32()).collect(), COLS)?;
    mark(&backend, "tile", || Ok(linear.forward(&x)?.to_vec().map(drop)?))
}

fn open(device: &str) -> Result<Backend> {
    let mut options = BackendOptions::default();
    options.device = device.parse()?;
    Ok(Backend::new(&options)?)
}

fn mark(backend: &Backend, name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let earlier_launches = backend.launches_recorded();
    let started = Instant::now();
    work()?;
    let line = json!({
        "event": "step",
        "name": name,
        "milliseconds": 1e3 * started.elapsed().as_secs_f64(),
        "launches_recorded": backend.launches_recorded() - earlier_launches,
    });
    match std::env::var_os("EMULATOR_REPORT") {
        Some(report) => Ok(writeln!(File::options().append(true).open(report)?, "{line}")?),
        None => Ok(writeln!(std::io::stdout(), "{line}")?),
    }
}

impl StepShape {
    fn parse(text: &str) -> Option<Self> {
        let (streams, rest) = text.split_once('x')?;
        let (tokens, depth) = rest.split_once('@')?;
        let shape =
            Self { streams: streams.parse().ok()?, tokens: tokens.parse().ok()?, depth: depth.parse().ok()? };
        (shape.streams * shape.tokens > 0).then_some(shape)
    }

    /// The streams share their whole pages of history.
    fn shared_pages(&self) -> usize {
        self.depth / PAGE_TOKENS
    }

    fn own_pages(&self) -> usize {
        (self.depth + self.tokens).div_ceil(PAGE_TOKENS) - self.shared_pages()
    }

    fn pages(&self) -> usize {
        self.shared_pages() + self.streams * self.own_pages()
    }

    fn page_table(&self, stream: usize) -> Vec<u32> {
        let first_own = self.shared_pages() + stream * self.own_pages();
        (0..self.shared_pages())
            .chain(first_own..first_own + self.own_pages())
            .map(|page| page as u32)
            .collect()
    }
}

impl LoadedModel {
    /// Zeros stand in for a history, which under the emulator would take days to compute.
    fn new(device: &str, file: &str, pages: usize) -> Result<Self> {
        let backend = open(device)?;
        let model = Model::load(&Checkpoint::open_local(Path::new(file))?, &backend, LoadOptions::default())?;
        let mut cache = model.new_cache(pages, 0)?;
        for page in 0..pages as u32 {
            cache.import(page, PAGE_TOKENS, &vec![0; model.page_bytes()])?;
        }
        backend.synchronize()?;
        Ok(Self { backend, model, cache, rng: fastrand::Rng::with_seed(0) })
    }

    fn random_tokens(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.rng.u32(..self.model.vocab_size() as u32)).collect()
    }

    fn run(&mut self, step: &Step) -> Result<()> {
        self.model.run(step, &vec![1.0; step.outputs().len()], &mut self.cache)?;
        Ok(())
    }
}
