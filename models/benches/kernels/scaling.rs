//! Whole steps of a model on 1, 2, 4 and more threads.

use std::time::Instant;

use ruminate_kernels::{Backend, BackendOptions, PAGE_TOKENS, StateSave, StateSlots, Step};
use ruminate_models::{Checkpoint, KvCache, LoadOptions, Model};

use crate::Result;
use crate::timing::peak_bandwidth;

const DEEP: usize = 32_768;
const CHUNK: usize = 512;

struct Workload {
    name: &'static str,
    tokens: usize,
    depth: usize,
    rounds: usize,
}

const WORKLOADS: [Workload; 4] = [
    Workload { name: "prefill, empty", tokens: CHUNK, depth: 0, rounds: 3 },
    Workload { name: "decode, empty", tokens: 1, depth: 0, rounds: 21 },
    Workload { name: "prefill at 32,768", tokens: CHUNK, depth: DEEP, rounds: 1 },
    Workload { name: "decode at 32,768", tokens: 1, depth: DEEP, rounds: 11 },
];

struct StepRunner {
    backend: Backend,
    model: Model,
    cache: KvCache,
    pages: Vec<u32>,
}

impl StepRunner {
    fn new(options: &BackendOptions, threads: usize, checkpoint: &Checkpoint) -> Result<Self> {
        let mut options = options.clone();
        options.threads = Some(threads);
        let backend = Backend::new(&options)?;
        let model = Model::load(checkpoint, &backend, LoadOptions::default())?;
        // Zeros stand in for a history, and cost as much to attend to.
        let pages: Vec<u32> = (0..((DEEP + CHUNK) / PAGE_TOKENS) as u32).collect();
        let mut cache = model.new_cache(pages.len(), 2)?;
        for &page in &pages {
            cache.import(page, PAGE_TOKENS, &vec![0; model.page_bytes()])?;
        }
        Ok(Self { backend, model, cache, pages })
    }

    fn step(&mut self, work: &Workload) {
        let vocabulary = self.model.vocab_size() as u32;
        let tokens: Vec<u32> = (0..work.tokens).map(|_| fastrand::u32(..vocabulary)).collect();
        let mut step = Step::default();
        step.push(&tokens, work.depth, &self.pages, 1);
        step.carry_state(StateSlots {
            from: Some(0),
            saves: vec![StateSave { tokens: work.tokens, slot: 1 }],
        });
        self.model.run(&step, &[], &mut self.cache).expect("the step fits the cache");
    }
}

fn median(rounds: usize, mut run: impl FnMut() -> f64) -> f64 {
    let mut results: Vec<f64> = (0..rounds).map(|_| run()).collect();
    results.sort_by(f64::total_cmp);
    results[rounds / 2]
}

pub fn run(options: &BackendOptions, checkpoint: &Checkpoint) -> Result<()> {
    let default = Backend::new(options)?;
    println!("{default}: tokens a second, and the speed-up over one thread\n");
    println!(
        "| threads | GB/s | {} |\n|--:|--:|--:|--:|--:|--:|",
        WORKLOADS.map(|work| work.name).join(" | ")
    );
    let most = default.threads();
    let mut alone = None;
    for threads in (0..).map(|power| 1 << power).take_while(|&threads| threads < most).chain([most]) {
        let mut runner = StepRunner::new(options, threads, checkpoint)?;
        let speeds = WORKLOADS.each_ref().map(|work| {
            let timed = || {
                let start = Instant::now();
                runner.step(work);
                work.tokens as f64 / start.elapsed().as_secs_f64()
            };
            median(work.rounds, timed)
        });
        print!("| {threads} | {:.1} |", peak_bandwidth(&runner.backend)? / 1e9);
        for (speed, alone) in speeds.iter().zip(alone.get_or_insert(speeds)) {
            print!(" {speed:.1} ({:.2}) |", speed / *alone);
        }
        println!();
    }
    Ok(())
}
