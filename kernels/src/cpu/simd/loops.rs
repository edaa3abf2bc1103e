//! Loops whose rounds are written out before the optimiser sees them.

/// A loop over a tile's registers, tokens or panels.
///
/// The optimiser would unroll it too, but its time grows with the square of the loops in a function. `[value; N]`
/// is such a loop, so code that is inlined many times starts its arrays as `Zeroable::zeroed()`.
macro_rules! each {
    ($index:ident in LANES, $body:block) => { for $index in 0..LANES $body };
    ($index:ident in 1, $body:block) => { $crate::cpu::simd::each!(@rounds $index, 1, $body, 0) };
    ($index:ident in 2, $body:block) => { $crate::cpu::simd::each!(@rounds $index, 2, $body, 0 1) };
    ($index:ident in 4, $body:block) => { $crate::cpu::simd::each!(@rounds $index, 4, $body, 0 1 2 3) };
    ($index:ident in $count:expr, up to 2, $body:block) => {
        $crate::cpu::simd::each!(@rounds $index, $count, $body, 0 1)
    };
    ($index:ident in $count:expr, up to 8, $body:block) => {
        $crate::cpu::simd::each!(@rounds $index, $count, $body, 0 1 2 3 4 5 6 7)
    };
    ($index:ident in $count:expr, up to 16, $body:block) => {
        $crate::cpu::simd::each!(@rounds $index, $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    (@rounds $index:ident, $count:expr, $body:block, $($round:literal)*) => {{
        const { assert!($count <= [$($round),*].len()) };
        #[allow(unconditional_panic, clippy::out_of_bounds_indexing, reason = "rounds past the count never run")]
        {
            $(if const { $round < $count } {
                let $index: usize = $round;
                $body
            })*
        }
    }};
}

/// A loop of up to sixteen rounds. If the constant condition holds, each round is compiled apart.
macro_rules! unrolled {
    ($index:ident in $count:expr, if $condition:expr, $body:block) => {
        if const { $condition && $count > 1 } {
            $crate::cpu::simd::each!($index in $count, up to 16, {
                $body
                // Or the optimiser gathers the rounds' loads and prefetches, and runs out of registers.
                std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
            });
        } else {
            for $index in 0..$count $body
        }
    };
}

pub(crate) use {each, unrolled};
