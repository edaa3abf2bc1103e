//! What an instruction does to a warp, compiled for the widest vectors that this CPU has.

use super::Warp;
use crate::fault::Result;
use crate::memory::Memory;

/// The last argument is the set of lanes that run the instruction, and is never empty.
pub trait Step: Fn(&mut Warp, &mut Memory, u32) -> Result + Send + Sync + 'static {}

impl<F: Fn(&mut Warp, &mut Memory, u32) -> Result + Send + Sync + 'static> Step for F {}

pub type Action = Box<dyn Step>;

/// Makes a vectorised action of a closure. Only code that is inlined into the closure gets the wide vectors.
macro_rules! action {
    (|$warp:pat_param, $memory:pat_param, $mask:pat_param| $body:expr) => {
        $crate::machine::action::vectorise(
            #[inline(always)]
            move |$warp: &mut $crate::machine::Warp, $memory: &mut $crate::memory::Memory, $mask: u32| $body,
        )
    };
}
pub(crate) use action;

/// Makes an action that is compiled only once, for an instruction that is rare or gains nothing from vectors.
pub fn scalar(step: impl Fn(&mut Warp, &mut Memory, u32) -> Result + Send + Sync + 'static) -> Action {
    Box::new(step)
}

pub fn vectorise(step: impl Step) -> Action {
    #[cfg(target_arch = "x86_64")]
    {
        if x86::has_avx512() {
            // SAFETY: `has_avx512` found every feature that `avx512` enables.
            return unsafe { x86::avx512(step) };
        }
        if x86::has_avx2() {
            // SAFETY: `has_avx2` found every feature that `avx2` enables.
            return unsafe { x86::avx2(step) };
        }
    }
    Box::new(step)
}

/// A closure has the features of the function that it is written in.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{Action, Memory, Step, Warp};

    pub fn has_avx2() -> bool {
        is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
    }

    pub fn has_avx512() -> bool {
        has_avx2()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
    }

    #[target_feature(enable = "avx2,fma,bmi1,bmi2")]
    pub fn avx2(step: impl Step) -> Action {
        Box::new(move |warp: &mut Warp, memory: &mut Memory, mask| step(warp, memory, mask))
    }

    #[target_feature(enable = "avx2,fma,bmi1,bmi2,avx512f,avx512bw,avx512dq,avx512vl")]
    pub fn avx512(step: impl Step) -> Action {
        Box::new(move |warp: &mut Warp, memory: &mut Memory, mask| step(warp, memory, mask))
    }
}
