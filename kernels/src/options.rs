//! The settings that users choose.
//!
//! ruminate re-exports both enums, so unlike the rest of this crate they are frozen: variants may be added,
//! and nothing may be renamed or removed.

use std::str::FromStr;

/// Which device to run on, as `--device` spells it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// A GPU if one is compiled in and present, else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The CUDA device with this ordinal.
    Cuda(usize),
    /// Apple's GPU.
    Metal,
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "metal" => Ok(Self::Metal),
            "cuda" => Ok(Self::Cuda(0)),
            other => {
                let ordinal = other.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
                let unknown = || format!("unknown device `{text}`; use auto, cpu, cuda, cuda:N or metal");
                ordinal.map(Self::Cuda).ok_or_else(unknown)
            }
        }
    }
}

/// How the KV cache stores a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KvDtype {
    /// Sixteen bits: scaled integers on the CPU, f16 on a GPU.
    #[default]
    Auto,
    /// Eight bits.
    Q8,
    /// Full precision.
    F32,
}
