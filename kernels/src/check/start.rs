//! The check that a GPU passes before a model is loaded on it.
//!
//! Invariant: a backend comes out of here only if it has passed every case as it now is.

use candle_core::{Result, bail};

use super::case::Case;
use super::cases::cases;
use crate::backend::{Backend, Body, Op};
use crate::format::Format;

/// The backend to load on: on a GPU, one that agrees with the CPU. The CPU kernels are taken as tested.
pub fn before_loading(backend: Backend) -> Result<Backend> {
    if !backend.is_gpu() {
        return Ok(backend);
    }
    verified(backend, &cases(&[Format::BF16, Format::Q8_0, Format::Q4_K, Format::Q6_K]))
}

/// Puts every op that fails a case on its portable body, and refuses a backend that is wrong even so.
pub(super) fn verified(backend: Backend, cases: &[Case]) -> Result<Backend> {
    let verdicts = cases.iter().map(|case| (case, case.check(&backend, 0)));
    let failures: Vec<_> = verdicts.filter(|(_, verdict)| !verdict.passed()).collect();
    if failures.is_empty() {
        return Ok(backend);
    }
    let wrong: Vec<Op> = failures.iter().map(|(case, _)| case.op).collect();
    let mended = backend.with_portable(&wrong);
    for case in cases {
        let verdict = case.check(&mended, 0);
        if !verdict.passed() {
            bail!(
                "the {case} op is wrong on {backend} ({verdict}), and has no other body that is right; use \
                 `--device cpu`, and please report the output of `ruminate doctor`"
            );
        }
    }
    // An op that was portable already has been mended by one that it uses.
    for (case, verdict) in failures.iter().filter(|(case, _)| backend.body(case.op) != Body::Portable) {
        tracing::error!(
            "the tuned {case} op is wrong on {backend} ({verdict}); using the far slower portable op. \
             Please report the output of `ruminate doctor`"
        );
    }
    Ok(mended)
}
