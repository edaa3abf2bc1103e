//! The check that a GPU passes before a model is loaded on it.
//!
//! Invariant: a backend comes out of here only if it has passed every case as it now is.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use candle_core::{Result, bail};

use super::case::Case;
use super::cases::cases;
use crate::backend::{Backend, Op};
use crate::format::Format;

/// The cases that have passed in this process, with their devices and settings.
static PASSED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// The backend to load weights of these formats on: on a GPU, one that agrees with the CPU. The CPU kernels are
/// taken as tested.
pub fn before_loading(backend: Backend, formats: &[Format]) -> Result<Backend> {
    if !backend.is_gpu() {
        return Ok(backend);
    }
    let mut passed = PASSED.lock().unwrap_or_else(PoisonError::into_inner);
    let all = cases(&backend, formats);
    let mut failures = Vec::new();
    for device in backend.devices() {
        let name = |case: &Case| format!("{device} {} {:?} {case}", device.exact, device.kv_dtype);
        for case in &all {
            if passed.contains(&name(case)) {
                continue;
            }
            let result = case.check(&device, 0);
            if result.passed() {
                passed.insert(name(case));
            } else {
                tracing::error!("the {case} kernel is wrong on {device} ({result}); {PLEASE_REPORT}");
                failures.push(case.op);
            }
        }
    }
    failures.sort_by_key(|&op| op as usize);
    failures.dedup();
    if failures.is_empty() { Ok(backend.clone()) } else { fall_back(&backend, &failures, &all) }
}

const PLEASE_REPORT: &str = "please report the output of `ruminate doctor`";

/// Moves the wrong ops to the CPU. If the rest is wrong even so, a GPU that shares the host's memory is given
/// up. One with dedicated memory is refused, as the model may fit nowhere else.
pub(super) fn fall_back(backend: &Backend, wrong: &[Op], cases: &[Case]) -> Result<Backend> {
    let repaired = backend.with_cpu_for(wrong);
    let devices = repaired.devices();
    let mut results =
        devices.iter().flat_map(|device| cases.iter().map(move |case| (case, case.check(device, 0))));
    match results.find(|(_, result)| !result.passed()) {
        None => {
            tracing::warn!("these ops will run on the CPU, which is slower: {wrong:?}");
            Ok(repaired)
        }
        Some(_) if backend.is_gpu() && !backend.has_dedicated_memory() => {
            tracing::warn!("using the CPU, as {backend} cannot be relied on");
            Ok(backend.host())
        }
        Some((case, result)) => bail!(
            "the {case} op is wrong on {backend} ({result}), and has no other implementation that is right; use \
             `--device cpu`, and {PLEASE_REPORT}"
        ),
    }
}
