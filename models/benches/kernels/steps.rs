//! Whole steps of a model by the number of threads: measured on this machine's cores, or modelled for more.

use std::time::Instant;

use ruminate_kernels::{Backend, BackendOptions, PAGE_TOKENS, StateSave, StateSlots, Step, peak};
use ruminate_models::{Checkpoint, KvCache, LoadOptions, Model};

use crate::Result;

const DEEP: usize = 32_768;
const CHUNK: usize = 512;

struct Work {
    name: &'static str,
    tokens: usize,
    depth: usize,
    rounds: usize,
}

const WORK: [Work; 4] = [
    Work { name: "prefill, empty", tokens: CHUNK, depth: 0, rounds: 3 },
    Work { name: "decode, empty", tokens: 1, depth: 0, rounds: 21 },
    Work { name: "prefill at 32,768", tokens: CHUNK, depth: DEEP, rounds: 1 },
    Work { name: "decode at 32,768", tokens: 1, depth: DEEP, rounds: 11 },
];

struct Runner {
    backend: Backend,
    model: Model,
    cache: KvCache,
    pages: Vec<u32>,
}

impl Runner {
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

    fn step(&mut self, work: &Work) {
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

fn median<T>(rounds: usize, mut run: impl FnMut() -> T, key: impl Fn(&T) -> f64) -> T {
    let mut results: Vec<T> = (0..rounds).map(|_| run()).collect();
    results.sort_by(|one, other| key(one).total_cmp(&key(other)));
    results.swap_remove(rounds / 2)
}

pub fn sweep(options: &BackendOptions, checkpoint: &Checkpoint) -> Result<()> {
    let default = Backend::new(options)?;
    println!("{default}: tokens a second, and the speed-up over one thread\n");
    println!("| threads | GB/s | {} |\n|--:|--:|--:|--:|--:|--:|", WORK.map(|work| work.name).join(" | "));
    let most = default.threads();
    let mut alone = None;
    for threads in (0..).map(|power| 1 << power).take_while(|&threads| threads < most).chain([most]) {
        let mut runner = Runner::new(options, threads, checkpoint)?;
        let speeds = WORK.each_ref().map(|work| {
            let timed = || {
                let start = Instant::now();
                runner.step(work);
                work.tokens as f64 / start.elapsed().as_secs_f64()
            };
            median(work.rounds, timed, |speed| *speed)
        });
        print!("| {threads} | {:.1} |", peak::bandwidth(&runner.backend)? / 1e9);
        for (speed, alone) in speeds.iter().zip(alone.get_or_insert(speeds)) {
            print!(" {speed:.1} ({:.2}) |", speed / *alone);
        }
        println!();
    }
    Ok(())
}

pub fn model(options: &BackendOptions, checkpoint: &Checkpoint) -> Result<()> {
    println!("A model, from tasks timed on one core. It assumes that memory keeps up.\n");
    println!(
        "| cores | step | dispatches | on one core | of which serial | speed-up |\n|--:|---|--:|--:|--:|--:|"
    );
    for threads in [16, 64] {
        let mut runner = Runner::new(options, threads, checkpoint)?;
        let backend = runner.backend.clone();
        for work in &WORK {
            let speed_up =
                |recording: &peak::Recording| recording.measured_seconds() / recording.modelled_seconds();
            let recording = median(work.rounds, || peak::record(&backend, || runner.step(work)), speed_up);
            println!(
                "| {threads} | {} | {} | {:.1} ms | {:.2} ms | {:.1} |",
                work.name,
                recording.dispatches(),
                1e3 * recording.measured_seconds(),
                1e3 * recording.serial_seconds,
                speed_up(&recording),
            );
        }
    }
    Ok(())
}
