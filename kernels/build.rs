//! Turns the GPU kernels' source into what each backend loads: machine code and PTX for CUDA, and one file of source
//! for Metal.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const SOURCE: &str = "src/gpu/source";
const TOOLKIT_VARIABLES: [&str; 3] = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"];
/// Ampere, Ada, Hopper and GeForce Blackwell. A card also runs the code of an earlier one with its major version.
const ARCHITECTURES: [&str; 4] = ["sm_80", "sm_89", "sm_90", "sm_120"];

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
        compile_cuda(&out)?;
    }
    if has("METAL") {
        fs::write(out.join("kernels.metal"), with_includes("metal.metal")?)?;
    }
    Ok(())
}

/// Compiles PTX for Ampere, and from it the machine code for each architecture that the toolkit knows.
fn compile_cuda(out: &Path) -> Result<()> {
    let (nvcc, known) = find_nvcc()?;
    let run = |flags: &[&str], source: &Path, target: &Path| -> Result<()> {
        let status = Command::new(&nvcc)
            .arg("-arch=compute_80")
            .args(flags)
            .arg(source)
            .arg("-o")
            .arg(target)
            .status()?;
        if status.success() {
            Ok(())
        } else {
            Err("nvcc could not compile the kernels; they need CUDA 12 or later".into())
        }
    };
    let ptx = out.join("cuda.ptx");
    run(&["--ptx", "-lineinfo", "-std=c++17"], &Path::new(SOURCE).join("cuda.cu"), &ptx)?;
    let architectures: Vec<_> =
        ARCHITECTURES.into_iter().filter(|name| known.lines().any(|line| line == *name)).collect();
    let code = format!("-code={}", architectures.join(","));
    run(
        &["--fatbin", &code, "--threads=0", "-Xptxas=--suppress-debug-info", "-Xfatbin=-compress-all"],
        &ptx,
        &out.join("cuda.fatbin"),
    )
}

/// The compiler, and its list of architectures.
fn find_nvcc() -> Result<(PathBuf, String)> {
    for variable in TOOLKIT_VARIABLES {
        println!("cargo::rerun-if-env-changed={variable}");
    }
    let in_toolkit = |toolkit| Path::new(&toolkit).join("bin/nvcc");
    let named = TOOLKIT_VARIABLES.into_iter().filter_map(env::var_os).map(in_toolkit);
    for nvcc in named.chain(["nvcc".into(), "/usr/local/cuda/bin/nvcc".into()]) {
        if let Ok(output) = Command::new(&nvcc).arg("--list-gpu-code").output() {
            return Ok((nvcc, String::from_utf8(output.stdout)?));
        }
    }
    Err("`--features cuda` needs nvcc; put it on the PATH, or set CUDA_HOME to the toolkit".into())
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
