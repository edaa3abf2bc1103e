//! The ways in which a GPU saves time. Each can be turned off, and leaves a slower way to the same result.

use std::fmt;

use candle_core::{Result, bail};

pub const VARIABLE: &str = "RUMINATE_GPU_WITHOUT";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FastPath {
    /// A decode step's launches are recorded once, and on CUDA run as a graph.
    Graphs,
    /// Weight formats have kernels of their own: on CUDA the common ones, and on Metal all.
    FormatKernels,
    /// A product with few tiles is split among blocks by its columns.
    ColumnSplits,
    /// A long prefill attends to expanded keys and values, and not to the latents.
    Expansion,
    /// Attention multiplies a page of keys where it lies, and not in shared memory.
    PageAttention,
    /// The inputs to quantised weights are rounded to eight bits.
    Integers,
    /// More than eight tokens are multiplied on the matrix units.
    Tiles,
}

impl FastPath {
    /// The one that is missed least comes first.
    pub const ALL: [Self; 7] = [
        Self::Graphs,
        Self::FormatKernels,
        Self::ColumnSplits,
        Self::Expansion,
        Self::PageAttention,
        Self::Integers,
        Self::Tiles,
    ];

    /// Those that the environment turns off.
    pub(in crate::gpu) fn unwanted() -> Result<Vec<Self>> {
        Self::parse_list(&std::env::var(VARIABLE).unwrap_or_default())
    }

    fn parse_list(text: &str) -> Result<Vec<Self>> {
        let parse = |name: &str| match Self::ALL.iter().find(|path| name.eq_ignore_ascii_case(path.name())) {
            Some(&path) => Ok(path),
            None => bail!("{VARIABLE} has `{name}`; choose among {}", Self::ALL.map(Self::name).join(", ")),
        };
        text.split(',').map(str::trim).filter(|name| !name.is_empty()).map(parse).collect()
    }

    fn name(self) -> &'static str {
        match self {
            Self::Graphs => "graphs",
            Self::FormatKernels => "format_kernels",
            Self::ColumnSplits => "column_splits",
            Self::Expansion => "expansion",
            Self::PageAttention => "page_attention",
            Self::Integers => "integers",
            Self::Tiles => "tiles",
        }
    }
}

impl fmt::Display for FastPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_taken_in_any_case_or_refused_with_the_choices() {
        assert_eq!(FastPath::parse_list(" Graphs, tiles,\r\n").unwrap(), [FastPath::Graphs, FastPath::Tiles]);
        let refusal = FastPath::parse_list("graph").unwrap_err().to_string();
        assert!(refusal.contains("`graph`") && refusal.contains("graphs, format_kernels"), "{refusal}");
    }
}
