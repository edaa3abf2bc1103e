//! Vectors of sixteen 32-bit lanes on every instruction set: one register with AVX-512, two with
//! AVX2, four with NEON.
//!
//! Invariant: a value of a type that implements [`Simd`] exists only if the CPU has the features that
//! its methods use. That is what makes those methods safe to call.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod isa;
mod lanes;
mod loops;
#[cfg(target_arch = "aarch64")]
mod neon;
mod scalar;

pub use isa::Isa;
pub(crate) use isa::{IsaKind, scoped, with_simd};
pub use lanes::{CACHE_LINE, LANES, Simd, Vector};
pub(crate) use loops::{each, unrolled};
