//! Each vision tower against the log-probabilities that transformers gave, and the files that towers come in.

use std::fs;

use serde_json::json;

use crate::support::files::{CheckpointCopy, HYBRID_DENSE, checkpoint, path_str};
use crate::support::images::{GLM_DENSE, GLM_HYBRID, GLM_MOE, QWEN, fixture, serve, worst_error};
use crate::support::server::{Server, assert_contains, failure, ruminate, stdout_of};

fn assert_equals_transformers(name: &str) {
    // The short steps end inside images, and cut the tower's work into many slices.
    for (file, chunk) in [("", "512"), ("model.gguf", "7")] {
        let server = serve(&format!("{name}/{file}"), &["--dtype", "f32", "--prefill-chunk", chunk]);
        for (case, tolerance) in [("unresized", 2e-3), ("resized", 0.01)] {
            let error = worst_error(&server, name, case);
            assert!(error < tolerance, "{name}/{file}, {case}: {error}");
        }
    }
}

#[test]
fn qwen3_5() {
    assert_equals_transformers(QWEN);
}

#[test]
fn glm4v() {
    assert_equals_transformers(GLM_DENSE);
}

#[test]
fn glm4v_moe() {
    assert_equals_transformers(GLM_MOE);
}

#[test]
fn glm5_next() {
    assert_equals_transformers(GLM_HYBRID);
}

#[test]
fn drafts_and_default_precision_keep_the_positions_after_an_image() {
    let server = serve(QWEN, &["--draft", "mtp", "--draft-tokens", "2"]);
    let error = worst_error(&server, QWEN, "unresized");
    assert!(error < 0.1 && server.metric("draft_tokens_total") > 0, "{error}");
}

fn sees(server: &Server) -> bool {
    server.get_json("/v1/models")["data"][0]["sees_images"] == true
}

#[test]
fn a_tower_may_have_a_shard_of_its_own_and_a_model_runs_without_it() {
    let shard = |name: &str| if name.contains("visual") { "tower.safetensors" } else { "text.safetensors" };
    let copy = CheckpointCopy::of(&fixture(QWEN)).sharded(shard);
    let flags = ["--model", path_str(copy.folder()), "--dtype", "f32"];
    assert!(worst_error(&Server::start(&flags), QWEN, "unresized") < 2e-3);
    assert!(!sees(&Server::start(&[&flags[..], &["--image-tokens", "0"]].concat())));
    fs::remove_file(copy.file("tower.safetensors")).unwrap();
    let server = Server::start(&flags);
    assert!(!sees(&server));
    assert_contains(&server.log(), &["vision tower is left out", "tower.safetensors"]);
}

#[test]
fn a_tower_that_would_compute_something_else_is_left_out() {
    for (key, value) in
        [("deepstack_visual_indexes", json!([1])), ("hidden_act", json!("relu")), ("depth", json!(3))]
    {
        let copy = CheckpointCopy::of(&fixture(QWEN))
            .edit_json("config.json", |config| config["vision_config"][key] = value);
        assert!(!sees(&Server::start(&["--model", path_str(copy.folder())])), "{key}");
    }
}

#[test]
fn a_named_tower_must_be_the_models_own() {
    let qwen_tower = fixture(QWEN).join("mmproj.gguf");
    for (model, tower, words) in [
        (fixture(GLM_DENSE), &qwen_tower, "not this model's"),
        (checkpoint(HYBRID_DENSE), &qwen_tower, "not made for images"),
        (fixture(QWEN), &fixture(QWEN).join("model.gguf"), "no `mmproj` file"),
    ] {
        let mut command = ruminate(&["chat", path_str(&model), "Hi", "--mmproj", path_str(tower)]);
        assert_contains(&failure(&mut command), &[words]);
    }
}

#[test]
fn doctor_counts_the_tower() {
    let describe =
        |flags: &[&str]| stdout_of(ruminate(&["doctor", "--model", path_str(&fixture(QWEN))]).args(flags));
    assert_contains(&describe(&[]), &["its vision tower takes"]);
    assert!(!describe(&["--image-tokens", "0"]).contains("vision tower"));
}
