//! Runs steps of a model of GLM-4.7-Flash's widths under the emulator, and marks each in its report.
//!
//! Usage: gpu_steps DEVICE. `scripts/check-gpu` reads the report, and holds the steps to their budgets.

use std::error::Error;
use std::io::Write;

use ruminate_kernels::{Backend, BackendOptions, PAGE_TOKENS, Step};
use ruminate_models::{Checkpoint, LoadOptions, Model, write_synthetic_gguf};

/// One dense layer and two of experts, so that one whole layer of experts lies between two attentions.
const LAYERS: u32 = 3;
const LONG_CONTEXT: usize = 32_768;
const PREFILL_TOKENS: usize = 9;

fn main() -> Result<(), Box<dyn Error>> {
    let mut options = BackendOptions::default();
    options.device = std::env::args().nth(1).ok_or("name the device")?.parse()?;
    let backend = Backend::new(&options)?;
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("flash.gguf");
    write_synthetic_gguf(&file, LAYERS)?;
    let model = Model::load(&Checkpoint::open(&file.to_string_lossy())?, &backend, LoadOptions::default())?;

    // Zeros stand in for a history, which would take days to compute here.
    let pages: Vec<u32> = (0..=(LONG_CONTEXT / PAGE_TOKENS) as u32).collect();
    let mut cache = model.new_cache(pages.len(), 0)?;
    for &page in &pages {
        cache.import(page, PAGE_TOKENS, &vec![0; model.page_bytes()])?;
    }
    backend.synchronize()?;

    let mut report = std::fs::File::options().append(true).open(std::env::var("EMULATOR_REPORT")?)?;
    let mut run = |name: &str, tokens: usize, start: usize| -> Result<(), Box<dyn Error>> {
        writeln!(report, r#"{{"event":"step","name":"{name}","depth":{start}}}"#)?;
        let temperatures: &[f32] = if tokens == 1 { &[1.0] } else { &[] };
        let mut step = Step::default();
        step.push(&(0..tokens as u32).collect::<Vec<_>>(), start, &pages, temperatures.len());
        model.run(&step, temperatures, &mut cache)?;
        Ok(())
    };
    run("warm-up", 1, 0)?;
    run("decode", 1, 1)?;
    run("decode", 1, LONG_CONTEXT)?;
    run("prefill", PREFILL_TOKENS, 1024)?;
    Ok(writeln!(report, r#"{{"event":"step","name":"end","depth":0}}"#)?)
}
