//! One comparison of an op with its portable implementation.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use candle_core::{Result, bail};
use fastrand::Rng;

use crate::backend::{Backend, Implementation, Op};
use crate::options::KvDtype;

type CaseFn = dyn Fn(&Backend, &mut Rng) -> Result<Vec<f32>>;

/// One op on one kind of input. The seed decides the sizes, odd ones too, and the values.
pub struct Case {
    pub op: Op,
    pub variant: String,
    run: Box<CaseFn>,
    /// Whether the CPU kernels give the expected values, and not the portable ones.
    is_against_cpu: bool,
    /// Whether some inputs may be rounded to eight bits, though the op itself rounds none.
    has_rounded_inputs: bool,
}

#[derive(Debug)]
pub struct CheckResult {
    /// The relative L2 error, or why the op gave no result.
    pub error: std::result::Result<f32, String>,
    pub tolerance: f32,
}

impl CheckResult {
    pub fn passed(&self) -> bool {
        self.error.as_ref().is_ok_and(|&error| error <= self.tolerance)
    }
}

impl fmt::Display for CheckResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.error {
            Ok(error) => write!(f, "an error of {error:.1e}, where {:.1e} is allowed", self.tolerance),
            // The first line leaves out the backtrace that candle may append.
            Err(cause) => f.write_str(cause.lines().next().unwrap_or_default()),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} ({})", self.op, self.variant)
    }
}

impl Case {
    pub(super) fn new(
        op: Op,
        variant: &str,
        run: impl Fn(&Backend, &mut Rng) -> Result<Vec<f32>> + 'static,
    ) -> Self {
        Self {
            op,
            variant: variant.to_owned(),
            run: Box::new(run),
            is_against_cpu: false,
            has_rounded_inputs: false,
        }
    }

    pub(super) fn with_rounded_inputs(self) -> Self {
        Self { has_rounded_inputs: true, ..self }
    }

    pub(super) fn against_cpu(self) -> Self {
        Self { is_against_cpu: true, ..self }
    }

    pub(super) fn run(&self, backend: &Backend, seed: u64) -> Result<Vec<f32>> {
        (self.run)(backend, &mut Rng::with_seed(seed))
    }

    pub fn check(&self, backend: &Backend, seed: u64) -> CheckResult {
        let mut oracle = backend.host();
        if !self.is_against_cpu {
            oracle = oracle.with_portable(&Op::ALL);
            oracle.exact = true;
            oracle.kv_dtype = KvDtype::F32;
        }
        let compare = || -> Result<f32> {
            let expected = self.run(&oracle, seed)?;
            let actual = self.run(backend, seed)?;
            if actual.len() != expected.len() {
                bail!("{} values came for {}", actual.len(), expected.len());
            }
            let differences = actual.iter().zip(&expected).map(|(actual, expected)| actual - expected);
            Ok(length(differences) / length(expected.iter().copied()))
        };
        let error = match catch_unwind(AssertUnwindSafe(compare)) {
            Ok(result) => result.map_err(|error| error.to_string()),
            Err(_) => Err("it panicked".to_owned()),
        };
        let is_on_cpu = backend.implementation(self.op) == Implementation::Cpu;
        // The tolerance is what rounding the activations, or the cache, to eight or sixteen bits can explain.
        let tolerance = match self.op {
            _ if self.has_rounded_inputs => 0.03,
            Op::Linear if !backend.exact => 0.02,
            Op::Experts if !backend.exact => 0.04,
            // The CPU rounds the queries and the softmax's weights too.
            Op::Attention | Op::Indexer if backend.kv_dtype == KvDtype::Q8 && is_on_cpu => 0.04,
            Op::Attention | Op::Indexer if backend.kv_dtype == KvDtype::Q8 => 0.02,
            Op::Attention | Op::Indexer if backend.kv_dtype == KvDtype::Auto => 2e-3,
            _ => 2e-5,
        };
        CheckResult { error, tolerance }
    }
}

fn length(values: impl Iterator<Item = f32>) -> f32 {
    values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt() as f32
}
