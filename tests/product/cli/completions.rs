//! `ruminate completions`.

use crate::support::server::{assert_contains, ruminate, stdout_of};

#[test]
fn shells_get_completions() {
    assert_contains(&stdout_of(&mut ruminate(&["completions", "bash"])), &["--clear-thinking", "bench"]);
}
