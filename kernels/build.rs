//! Turns the GPU kernels' source into what each backend loads: machine code and PTX for CUDA, and for Metal one file of
//! source for each library.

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
    println!("cargo::rerun-if-changed={SOURCE}");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    if env::var_os("CARGO_FEATURE_CUDA").is_some() {
        compile_cuda(&out)?;
    }
    for entry in fs::read_dir(Path::new(SOURCE).join("metal"))? {
        let file = entry?;
        if file.path().extension().is_some_and(|extension| extension == "metal") {
            fs::write(out.join(file.file_name()), with_includes(&file.path())?)?;
        }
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
fn with_includes(file: &Path) -> Result<String> {
    let name = file.file_name().unwrap_or_default().display();
    let mut whole = format!("#line 1 \"{name}\"\n");
    for (number, line) in (2..).zip(fs::read_to_string(file)?.lines()) {
        match line.strip_prefix("#include \"").and_then(|rest| rest.strip_suffix('"')) {
            Some(header) => {
                whole += &with_includes(&file.with_file_name(header))?;
                whole += &format!("#line {number} \"{name}\"\n");
            }
            None => whole += &format!("{line}\n"),
        }
    }
    Ok(whole)
}
