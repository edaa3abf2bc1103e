//! The check that a GPU passes before a model is loaded on it.
//!
//! Invariant: a backend comes out of here only if it has passed every case as it now is.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use candle_core::{Result, bail};

use super::case::{Case, CheckResult};
use super::cases::{ModelNeeds, model_cases};
use crate::backend::{Backend, Op};
use crate::gpu::{FAST_PATHS_VARIABLE, FastPath};

/// The cases that have passed in this process, with their devices and settings.
static PASSED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

const PLEASE_REPORT: &str = "please report this line and the output of `ruminate doctor`";

/// The backend to load a model on: on GPUs, one that agrees with the CPU in all that the model needs. The CPU
/// kernels are taken as tested.
pub fn before_loading(backend: Backend, needs: &ModelNeeds) -> Result<Backend> {
    if !backend.is_gpu() {
        return Ok(backend);
    }
    let cases = model_cases(&backend, needs);
    let mut is_right = true;
    let mut wrong_ops = Vec::new();
    for device in backend.devices() {
        let failures = first_failures(&device, &cases);
        for (case, result) in &failures {
            tracing::error!("the {case} kernel is wrong on {device} ({result}); {PLEASE_REPORT}");
        }
        is_right &= failures.is_empty();
        let failing = without_wrong_fast_paths(&device, failures.into_iter().map(|(case, _)| case).collect());
        if device.health().failure().is_some() {
            return give_up(&backend, &format!("{device} failed while its kernels were checked"));
        }
        wrong_ops.extend(failing.iter().map(|case| case.op));
    }
    wrong_ops.sort_by_key(|&op| op as usize);
    wrong_ops.dedup();
    if is_right { Ok(backend) } else { fall_back(&backend, &wrong_ops, &cases) }
}

/// The cases that fail, up to one that the device does not survive.
fn first_failures<'a>(device: &Backend, cases: &'a [Case]) -> Vec<(&'a Case, CheckResult)> {
    let mut passed = PASSED.lock().unwrap_or_else(PoisonError::into_inner);
    let mut failures = Vec::new();
    let fast_paths = device.gpu.as_ref().map(|gpu| FastPath::ALL.map(|path| gpu.uses(path)));
    for case in cases {
        let name = format!("{device} {} {:?} {fast_paths:?} {case}", device.exact, device.kv_dtype);
        if passed.contains(&name) || device.health().failure().is_some() {
            continue;
        }
        let result = case.check(device, 0);
        if result.passed() {
            passed.insert(name);
        } else {
            failures.push((case, result));
        }
    }
    failures
}

/// Turns off each fast path without which fewer cases fail. Gives those that still do.
fn without_wrong_fast_paths<'a>(device: &Backend, mut failing: Vec<&'a Case>) -> Vec<&'a Case> {
    let Some(gpu) = &device.gpu else { return failing };
    for path in FastPath::ALL {
        if failing.is_empty() || !gpu.uses(path) || gpu.health().failure().is_some() {
            continue;
        }
        let before = failing.len();
        gpu.set_fast_path(path, false);
        failing.retain(|case| !case.check(device, 0).passed());
        if failing.len() < before {
            tracing::warn!("{device} will run as with {FAST_PATHS_VARIABLE}={path}, which is slower");
        } else {
            gpu.set_fast_path(path, true);
        }
    }
    failing
}

/// Moves the wrong ops to the CPU, and checks everything again.
pub(super) fn fall_back(backend: &Backend, wrong: &[Op], cases: &[Case]) -> Result<Backend> {
    let repaired = backend.with_cpu_for(wrong);
    for device in repaired.devices() {
        for case in cases {
            let result = case.check(&device, 0);
            if !result.passed() {
                let cause = format!("the {case} op is wrong on {device} ({result}), in every implementation");
                return give_up(backend, &cause);
            }
        }
    }
    if !wrong.is_empty() {
        tracing::warn!("these ops will run on the CPU, which is slower: {wrong:?}");
    }
    Ok(repaired)
}

/// A card that the user named is refused, as the model may fit nowhere else. Any other GPU yields to the CPU.
fn give_up(backend: &Backend, cause: &str) -> Result<Backend> {
    if !backend.is_gpu() || (backend.has_dedicated_memory() && !backend.is_automatic) {
        bail!("{cause}; use `--device cpu`, and {PLEASE_REPORT}");
    }
    tracing::error!("using the CPU, as {cause}; {PLEASE_REPORT}");
    Ok(backend.host())
}
