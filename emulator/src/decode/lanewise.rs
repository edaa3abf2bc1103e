//! Makes actions of functions that compute each lane's result from that lane's operands.
//!
//! A function runs for all 32 lanes, whatever the mask, so it must not panic on any input.

use super::statement::Statement;
use crate::execute::action::{Action, action, scalar};
use crate::execute::registers::Register;
use crate::lanes::{self, per_lane};

/// An action on values of up to 32 bits: `narrow!(statement, |a, b| a ^ b)`.
macro_rules! narrow {
    ($statement:expr, |$($input:ident),+| $result:expr) => {
        $crate::decode::lanewise::map_narrow(
            $statement,
            #[inline(always)]
            move |[$($input),+]: [u32; [$(stringify!($input)),+].len()]| $result,
        )
    };
}
pub(super) use narrow;

/// An action on values of up to 64 bits.
macro_rules! wide {
    ($statement:expr, |$($input:ident),+| $result:expr) => {
        $crate::decode::lanewise::map_wide(
            $statement,
            #[inline(always)]
            move |[$($input),+]: [u64; [$(stringify!($input)),+].len()]| $result,
        )
    };
}
pub(super) use wide;

pub fn map_narrow<const N: usize>(
    statement: &Statement,
    function: impl Fn([u32; N]) -> u32 + Send + Sync + 'static,
) -> Option<Action> {
    map_registers(statement.dest(0)?, statement.inputs()?, function)
}

pub fn map_registers<const N: usize>(
    dest: Register,
    sources: [Register; N],
    function: impl Fn([u32; N]) -> u32 + Send + Sync + 'static,
) -> Option<Action> {
    Some(action!(|warp, _, mask| {
        let mut inputs = [&[0; 32]; N];
        for (input, source) in inputs.iter_mut().zip(&sources) {
            *input = warp.registers.get(*source);
        }
        let results = per_lane!(|lane| {
            let mut arguments = [0; N];
            for (argument, input) in arguments.iter_mut().zip(&inputs) {
                *argument = input[lane];
            }
            function(arguments)
        });
        warp.registers.set(dest, mask, results);
        Ok(())
    }))
}

pub fn map_wide<const N: usize>(
    statement: &Statement,
    function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Option<Action> {
    let dest = statement.dest(0)?;
    let sources: [Register; N] = statement.inputs()?;
    Some(action!(|warp, _, mask| {
        let mut inputs = [[&[0; 32]; 2]; N];
        for (input, source) in inputs.iter_mut().zip(&sources) {
            *input = [warp.registers.get(*source), warp.registers.get(source.high_half())];
        }
        let results = per_lane!(|lane| {
            let mut arguments = [0; N];
            for (argument, [low, high]) in arguments.iter_mut().zip(&inputs) {
                *argument = u64::from(high[lane]) << 32 | u64::from(low[lane]);
            }
            function(arguments)
        });
        warp.registers.set_wide(dest, mask, results);
        Ok(())
    }))
}

/// An action that takes the active lanes one at a time: for what is rare, or cannot be vectorised.
pub fn lane_by_lane<const N: usize>(
    statement: &Statement,
    function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Option<Action> {
    let dest = statement.dest(0)?;
    let sources: [Register; N] = statement.inputs()?;
    Some(scalar(move |warp, _, mask| {
        let inputs = sources.map(|source| warp.registers.get_wide(source));
        let mut results = [0; 32];
        for lane in lanes::each(mask) {
            results[lane] = function(std::array::from_fn(|input| inputs[input][lane]));
        }
        warp.registers.set_wide(dest, mask, results);
        Ok(())
    }))
}
