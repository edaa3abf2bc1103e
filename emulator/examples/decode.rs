//! Decodes every kernel in some PTX files, and lists the instructions that the emulator lacks.

use std::error::Error;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let mut unsupported = 0;
    for path in env::args().skip(1) {
        let ptx = fs::read_to_string(&path).map_err(|error| format!("cannot read {path}: {error}"))?;
        let kernels = ruminate_emulator::decode_all(&ptx).map_err(|error| format!("{path}: {error}"))?;
        let instructions: usize = kernels.iter().map(|kernel| kernel.instructions).sum();
        println!("{path}: {} kernels, {instructions} instructions", kernels.len());
        for kernel in &kernels {
            for instruction in &kernel.unsupported {
                println!("  {} needs {instruction}", kernel.kernel);
                unsupported += 1;
            }
        }
    }
    if unsupported > 0 {
        return Err(format!("{unsupported} instructions are unsupported").into());
    }
    Ok(())
}
