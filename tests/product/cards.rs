//! One model over two CUDA devices, real or emulated.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::disk::shut_down;
use crate::files::{FLASH, checkpoint, text};
use crate::references::assert_serves;
use crate::server::{Server, assert_names, failure, ruminate};

const BOTH: &str = "cuda:0,cuda:1";

fn on_both(name: &str, flags: &[&str]) -> Server {
    let model = checkpoint(name);
    let usual = ["--model", text(&model), "--dtype", "f32", "--device", BOTH, "--cache-tokens", "1024"];
    let server = Server::start(&[&usual, flags].concat());
    assert_names(&server.log(), &[&format!("on {BOTH};")]);
    server
}

#[test]
fn a_list_of_devices_names_different_cards() {
    for list in ["cuda:0,cuda:0", "cpu,cuda:1", "cuda:0,auto"] {
        assert_names(
            &failure(&mut ruminate(&["doctor", "demo", "--device", list])),
            &["different cards", BOTH],
        );
    }
}

/// GLM-5.2's second card has layers that use the first card's selection.
#[test]
#[ignore = "needs two CUDA devices"]
fn two_cards_match_the_references() {
    assert_serves(&on_both("GLM-5.2", &[]), "GLM-5.2");
    assert_serves(&on_both("GLM-4.5-Air", &["--cpu-moe", "2"]), "GLM-4.5-Air");
}

#[test]
#[ignore = "needs two CUDA devices"]
fn two_cards_reuse_their_cache_and_restore_it_from_disk() {
    let ask = |server: &Server| -> (u64, Vec<f64>) {
        let prompt: Vec<u32> = (100..170).collect();
        let body =
            json!({"prompt": prompt, "max_tokens": 2, "temperature": 0, "ignore_eos": true, "logprobs": 0});
        let reply = server.post("/v1/completions", body);
        let logprobs = reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap();
        (reply["timings"]["cache_n"].as_u64().unwrap(), logprobs.iter().filter_map(Value::as_f64).collect())
    };
    let folder = TempDir::new().unwrap();
    let flags = ["--cache-dir", text(folder.path())];
    let server = on_both(FLASH, &flags);
    assert_serves(&server, FLASH);
    let (_, computed) = ask(&server);
    let from_memory = ask(&server);
    shut_down(server);
    for (cached, logprobs) in [from_memory, ask(&on_both(FLASH, &flags))] {
        assert!(cached >= 64 && logprobs.len() == 2, "{cached} cached, {logprobs:?}");
        assert!(
            logprobs.iter().zip(&computed).all(|(a, b)| (a - b).abs() < 1e-4),
            "{logprobs:?} for {computed:?}"
        );
    }
}
