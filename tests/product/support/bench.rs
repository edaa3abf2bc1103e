//! Runs `ruminate bench`, and reads its results.

use serde_json::Value;

use super::dialogue::count;
use super::files::{path_str, read_json, write_files};
use super::server::{ruminate, stdout_of};

pub const SMALL_SESSION: [&str; 6] =
    ["--turns", "3", "--reasoning-tokens", "20", "--tool-result-tokens", "20"];

pub fn bench(trace: Option<&str>, flags: &[&str]) -> Value {
    let (folder, file) = write_files(&[("trace".into(), trace.unwrap_or_default().into())]);
    let results = folder.path().join("results.json");
    stdout_of(
        ruminate(&["bench", "--json", path_str(&results)])
            .args(flags)
            .args(trace.map(|_| ["--trace", path_str(&file)]).into_iter().flatten()),
    );
    read_json(&results)
}

/// Computed, cached and pre-warmed tokens.
pub fn counts(results: &Value, policy: &str) -> [usize; 3] {
    ["computed_tokens", "cached_tokens", "prewarm_tokens"].map(|key| count(&results["policies"][policy][key]))
}
