//! Writes a report: as text for the terminal, and in the files that the flags name.

mod chart;
mod files;
mod markdown;
mod tables;
pub mod text;
