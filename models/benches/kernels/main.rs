//! The CPU kernels at GLM-4.7-Flash's sizes. After `cargo bench --bench kernels --`:
//!
//! - `[ISA] [q8] [WORD]` times each kernel whose name has WORD in it, as a share of this machine's peak. With `q8`,
//!   the KV cache has eight bits.
//! - `[ISA] threads [MODEL]` times whole steps on 1, 2, 4 and more threads.
//!
//! Without a model, `threads` writes 3.2 GB of random weights to a temporary folder.

mod roofline;
mod scaling;
mod timing;

use std::error::Error;

use ruminate_kernels::{BackendOptions, DeviceChoice, Isa, KvDtype};
use ruminate_models::{Checkpoint, write_synthetic_gguf};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const LAYERS: u32 = 8;

fn main() -> Result<()> {
    let mut options = BackendOptions::default();
    options.device = DeviceChoice::Cpu;
    let mut words = Vec::new();
    for arg in std::env::args().skip(1).filter(|arg| arg != "--bench") {
        match arg.parse::<Isa>() {
            Ok(isa) => options.isa = Some(isa),
            Err(_) if arg == "q8" => options.kv_dtype = KvDtype::Q8,
            Err(_) => words.push(arg),
        }
    }
    if words.first().is_none_or(|word| word != "threads") {
        return Ok(roofline::run(&options, words.join(" "))?);
    }
    if let Some(model) = words.get(1) {
        return scaling::run(&options, &Checkpoint::open(model)?);
    }
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("flash.gguf");
    write_synthetic_gguf(&file, LAYERS)?;
    scaling::run(&options, &Checkpoint::open(&file.to_string_lossy())?)
}
