//! `ruminate doctor`'s checks. The tests of `hub` and `models` have what it says of a model.

use serde_json::json;

use crate::support::files::{CheckpointCopy, FLASH, checkpoint, path_str};
use crate::support::server::{assert_contains, failure, ruminate, stdout_of};

#[test]
fn doctor_passes_here_and_fails_on_a_wrong_answer() {
    assert_contains(&stdout_of(&mut ruminate(&["doctor"])), &["Attention", "demo model", "checks passed"]);
    let folder = tempfile::TempDir::new().unwrap();
    let wrong = CheckpointCopy::of(&checkpoint(FLASH))
        .edit_json("expected.json", |expected| expected["token_logprobs"][160] = json!(-0.5));
    std::os::unix::fs::symlink(wrong.folder(), folder.path().join("wrong")).unwrap();
    assert_contains(
        &failure(&mut ruminate(&["doctor", "--checkpoints", path_str(folder.path())])),
        &["2 of", "failed"],
    );
}
