//! `ruminate doctor`: checks the kernels on this machine's devices, or says whether a model fits.

mod fit;
mod machine;
mod models;
mod report;
mod speed;

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use ruminate_kernels::{Backend, Format, Op, check};

use crate::Options;
use crate::cli::flags::ModelArgs;
use report::CheckRow;

pub const EXAMPLES: &str = "\
Examples:
  # Compare every kernel on this machine with the portable code
  ruminate doctor
  # Say where a model would go, with the flags that `serve` takes. No weights are downloaded
  ruminate doctor --model glm-4.7 --ctx 65536";

#[derive(clap::Args)]
pub struct Args {
    /// Also check each reference checkpoint in this folder against its expected.json
    #[arg(long, value_name = "FOLDER")]
    checkpoints: Option<PathBuf>,
    /// Also time random weights of GLM-4.7-Flash's sizes, with this many of its 47 layers (0.4 GB of
    /// TMPDIR each)
    #[arg(long, value_name = "LAYERS", value_parser = clap::value_parser!(u32).range(1..=47))]
    speed: Option<u32>,
    /// The context depths to time
    #[arg(long, value_name = "N,N", value_delimiter = ',', default_value = "0,8192")]
    depths: Vec<u32>,
    /// Only check the ops whose names have this text, such as `attention` or `q4_k`
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    #[command(flatten)]
    pub model: ModelArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let model = &args.model.name;
    // A model from the environment or a config file does not replace the checks.
    if model.typed().is_none() || args.checkpoints.is_some() || args.speed.is_some() {
        check_machine(args)?;
    }
    if model.typed().is_some() || model.get() != "demo" {
        writeln!(stdout(), "{}", fit::describe(model.get(), &args.model.options())?)?;
    }
    Ok(())
}

fn check_machine(args: &Args) -> Result<()> {
    let Options { full_precision, kv_dtype, .. } = args.model.options();
    let options = Options { full_precision, kv_dtype, ..args.model.device.options() };
    let backend = options.backend()?;
    writeln!(stdout(), "{}\n", machine::describe(&backend))?;

    let mut rows = check_ops(&backend, &args.only.clone().unwrap_or_default().to_lowercase());
    ensure!(!rows.is_empty(), "no op's name has the text of `--only`; leave it out to see their names");
    if args.only.is_none() {
        rows.push(models::check_demo(&options));
    }
    if let Some(folder) = &args.checkpoints {
        rows.extend(models::check_references(folder, &options)?);
    }
    writeln!(stdout(), "{}\n", report::tabulate(&rows))?;
    if let Some(layers) = args.speed {
        writeln!(stdout(), "{}\n", speed::measure(layers, &args.depths, &options)?)?;
    }

    let total = rows.len();
    let failed = rows.iter().filter(|row| !row.verdict.passed()).count();
    ensure!(
        failed == 0,
        "{failed} of {total} checks failed; please paste the tables above into a bug report"
    );
    Ok(writeln!(stdout(), "all {total} checks passed")?)
}

/// A row for each op's worst passing case, and one for every case that fails.
fn check_ops(backend: &Backend, only: &str) -> Vec<CheckRow> {
    let mut cases = check::cases(backend, &Format::ALL);
    cases.retain(|case| case.to_string().to_lowercase().contains(only));
    let error = |row: &CheckRow| row.verdict.error.clone().unwrap_or_default();
    let mut rows = Vec::new();
    for op in Op::ALL {
        let own = cases.iter().filter(|case| case.op == op);
        let checked = own.map(|case| CheckRow { name: case.to_string(), verdict: case.check(backend, 0) });
        let (passed, failed): (Vec<CheckRow>, Vec<CheckRow>) = checked.partition(|row| row.verdict.passed());
        let count = passed.len();
        if let Some(worst) = passed.into_iter().max_by(|a, b| error(a).total_cmp(&error(b))) {
            rows.push(CheckRow { name: format!("{}, the worst of {count}", worst.name), ..worst });
        }
        rows.extend(failed);
    }
    rows
}
