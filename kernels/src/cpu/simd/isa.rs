//! Finds the instruction sets that this CPU has, and runs a kernel on one of them.

use std::fmt;
use std::str::FromStr;

#[cfg(target_arch = "aarch64")]
use super::neon;
use super::scalar;
#[cfg(target_arch = "x86_64")]
use super::{avx2, avx512};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IsaKind {
    Scalar(scalar::Scalar),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2<false>),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(avx2::Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512Bw(avx512::Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512<true>),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon<false>),
    #[cfg(target_arch = "aarch64")]
    NeonI8mm(neon::Neon<true>),
}

/// An instruction set that this CPU can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(pub(crate) IsaKind);

impl Isa {
    /// Slowest first.
    pub fn available() -> Vec<Self> {
        let kinds = [
            Some(IsaKind::Scalar(scalar::Scalar)),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(IsaKind::Avx2),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(IsaKind::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(IsaKind::Avx512Bw),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(IsaKind::Avx512),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(IsaKind::Neon),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(IsaKind::NeonI8mm),
        ];
        kinds.into_iter().flatten().map(Self).collect()
    }

    pub fn best() -> Self {
        Self::available().pop().expect("the scalar kernels run anywhere")
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self.0 {
            IsaKind::Scalar(_) => "scalar",
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            IsaKind::AvxVnni(_) => "avx-vnni",
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx512Bw(_) => "avx512bw",
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            IsaKind::Neon(_) => "neon",
            #[cfg(target_arch = "aarch64")]
            IsaKind::NeonI8mm(_) => "neon-i8mm",
        })
    }
}

impl FromStr for Isa {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let names: Vec<_> = Self::available().iter().map(Self::to_string).collect();
        match names.iter().position(|known| known.eq_ignore_ascii_case(name.trim())) {
            Some(index) => Ok(Self::available()[index]),
            None => Err(format!("this CPU cannot run `{name}` kernels; use one of {}", names.join(", "))),
        }
    }
}

/// Evaluates `$body` with `$s` bound to the [`Simd`] of an [`Isa`], compiled for that instruction set.
macro_rules! with_simd {
    ($isa:expr, $s:ident => $body:expr) => {{
        use $crate::cpu::simd::IsaKind;
        match $isa.0 {
            IsaKind::Scalar($s) => $crate::cpu::simd::scoped!($s, $body),
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx2($s) => $crate::cpu::simd::scoped!($s, $body),
            #[cfg(target_arch = "x86_64")]
            IsaKind::AvxVnni($s) => $crate::cpu::simd::scoped!($s, $body),
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx512Bw($s) => $crate::cpu::simd::scoped!($s, $body),
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx512($s) => $crate::cpu::simd::scoped!($s, $body),
            #[cfg(target_arch = "aarch64")]
            IsaKind::Neon($s) => $crate::cpu::simd::scoped!($s, $body),
            #[cfg(target_arch = "aarch64")]
            IsaKind::NeonI8mm($s) => $crate::cpu::simd::scoped!($s, $body),
        }
    }};
}

/// Compiles `$body` as a function of its own for the instruction set of `$s`.
macro_rules! scoped {
    ($s:ident, $body:expr) => {
        $crate::cpu::simd::Simd::scoped(
            $s,
            #[inline(always)]
            || $body,
        )
    };
}

pub(crate) use {scoped, with_simd};
