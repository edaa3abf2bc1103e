//! What an instruction does to a warp, compiled for the widest vectors that this CPU has.

use super::warp::Warp;
use crate::fault::Result;
use crate::memory::DeviceMemory;

/// An action's signature. The last argument is the set of lanes that run the instruction, and is never empty.
pub trait ActionFn: Fn(&mut Warp, &mut DeviceMemory, u32) -> Result + Send + Sync + 'static {}

impl<F: Fn(&mut Warp, &mut DeviceMemory, u32) -> Result + Send + Sync + 'static> ActionFn for F {}

pub type Action = Box<dyn ActionFn>;

/// Makes a vectorised action of a closure. Only code that is inlined into the closure gets the wide vectors.
macro_rules! action {
    (|$warp:pat_param, $memory:pat_param, $mask:pat_param| $body:expr) => {
        $crate::execute::action::vectorise(
            #[inline(always)]
            move |$warp: &mut $crate::execute::Warp,
                  $memory: &mut $crate::memory::DeviceMemory,
                  $mask: u32| $body,
        )
    };
}
pub(crate) use action;

/// Makes an action that is compiled only once, for an instruction that is rare or gains nothing from vectors.
pub fn scalar(
    function: impl Fn(&mut Warp, &mut DeviceMemory, u32) -> Result + Send + Sync + 'static,
) -> Action {
    Box::new(function)
}

pub fn vectorise(function: impl ActionFn) -> Action {
    #[cfg(target_arch = "x86_64")]
    {
        if has_avx512() {
            // SAFETY: `has_avx512` found every feature that `avx512` enables.
            return unsafe { avx512(function) };
        }
        if has_avx2() {
            // SAFETY: `has_avx2` found every feature that `avx2` enables.
            return unsafe { avx2(function) };
        }
    }
    Box::new(function)
}

#[cfg(target_arch = "x86_64")]
fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("bmi2")
}

#[cfg(target_arch = "x86_64")]
fn has_avx512() -> bool {
    has_avx2()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

/// A closure has the features of the function that it is written in.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,bmi1,bmi2")]
fn avx2(function: impl ActionFn) -> Action {
    Box::new(move |warp: &mut Warp, memory: &mut DeviceMemory, mask| function(warp, memory, mask))
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,bmi1,bmi2,avx512f,avx512bw,avx512dq,avx512vl")]
fn avx512(function: impl ActionFn) -> Action {
    Box::new(move |warp: &mut Warp, memory: &mut DeviceMemory, mask| function(warp, memory, mask))
}
