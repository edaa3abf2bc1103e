//! The table of checks.

use ruminate_kernels::check::CheckResult;

use crate::cli::shared::terminal::{printable, table};

/// What was checked, and how it went.
pub struct CheckRow {
    pub name: String,
    pub verdict: CheckResult,
}

pub fn tabulate(rows: &[CheckRow]) -> comfy_table::Table {
    let mut checks = table(["check", "error", "allowed", "result"]);
    for CheckRow { name, verdict } in rows {
        let error = match &verdict.error {
            Ok(error) => format!("{error:.1e}"),
            Err(cause) => format!("{:.200}", cause.replace('\n', " ")),
        };
        let allowed = format!("{:.1e}", verdict.tolerance);
        let result = if verdict.passed() { "ok" } else { "FAILED" };
        checks.add_row([printable(name), printable(&error), allowed, result.to_owned()]);
    }
    checks
}
