//! Turns the GPU kernels' source into what each backend loads: PTX for CUDA, and one file of source for Metal.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const SOURCE: &str = "src/gpu/source";

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() {
    if let Err(error) = build() {
        println!("cargo::error={error}");
    }
}

fn build() -> Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let has = |feature: &str| env::var_os(format!("CARGO_FEATURE_{feature}")).is_some();
    if has("CUDA") || has("METAL") {
        println!("cargo::rerun-if-changed={SOURCE}");
    }
    if has("CUDA") {
        compile_cuda(&out.join("cuda.ptx"))?;
    }
    if has("METAL") {
        fs::write(out.join("kernels.metal"), with_includes("metal.metal")?)?;
    }
    Ok(())
}

/// Compiles PTX for Ampere, which the driver compiles further for that GPU or any later one.
fn compile_cuda(target: &Path) -> Result<()> {
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"].into_iter().filter_map(env::var_os);
    let in_toolkits =
        toolkits.chain(["/usr/local/cuda".into()]).map(|toolkit| Path::new(&toolkit).join("bin/nvcc"));
    let run = |nvcc: PathBuf| {
        let flags = ["-arch=compute_80", "--ptx", "-lineinfo", "-std=c++17", "-o"];
        Command::new(nvcc).args(flags).arg(target).arg(Path::new(SOURCE).join("cuda.cu")).status().ok()
    };
    match ["nvcc".into()].into_iter().chain(in_toolkits).find_map(run) {
        Some(status) if status.success() => Ok(()),
        Some(_) => Err("nvcc could not compile the kernels; they need CUDA 12 or later".into()),
        None => {
            Err("`--features cuda` needs nvcc; put it on the PATH, or set CUDA_HOME to the toolkit".into())
        }
    }
}

/// Metal compiles a string, so our own headers are pasted in, each with its name for the compiler's errors.
fn with_includes(file: &str) -> Result<String> {
    let mut whole = format!("#line 1 \"{file}\"\n");
    for (number, line) in (2..).zip(fs::read_to_string(Path::new(SOURCE).join(file))?.lines()) {
        match line.strip_prefix("#include \"").and_then(|rest| rest.strip_suffix('"')) {
            Some(header) => whole += &format!("{}#line {number} \"{file}\"\n", with_includes(header)?),
            None => whole += &format!("{line}\n"),
        }
    }
    Ok(whole)
}
