//! Compares a server's log-probabilities with those that transformers gave for a reference checkpoint.

use std::path::Path;

use serde_json::{Value, json};

use super::files::{checkpoint, path_str, read_json};
use super::server::Server;

/// How far each log-probability is from the reference's: the prompt's in prefill, and the rest in decode.
pub fn logprob_errors(server: &Server, name: &str, is_greedy: bool) -> Vec<f64> {
    let expected = read_json(&checkpoint(name).join("expected.json"));
    let request = json!({"prompt": expected["prompt"], "max_tokens": 16, "temperature": 0, "ignore_eos": true, "echo": true, "logprobs": 0});
    let reply = server.post("/v1/completions", request);
    let list = |list: &Value| list.as_array().unwrap().clone();
    let logprobs = &reply["choices"][0]["logprobs"];
    let prompt = list(&expected["prompt"]);
    assert!(logprobs["token_logprobs"][0].is_null());
    if is_greedy {
        assert_eq!(list(&logprobs["token_ids"]), [prompt.clone(), list(&expected["greedy"])].concat());
    }
    let pairs = list(&logprobs["token_logprobs"]).into_iter().zip(list(&expected["token_logprobs"]));
    let pairs = pairs.take(if is_greedy { usize::MAX } else { prompt.len() }).skip(1);
    let mut errors: Vec<f64> =
        pairs.map(|(ours, theirs)| (ours.as_f64().unwrap() - theirs.as_f64().unwrap()).abs()).collect();
    errors.sort_by(f64::total_cmp);
    errors
}

#[track_caller]
pub fn assert_serves(server: &Server, name: &str) {
    let worst = logprob_errors(server, name, true).pop().unwrap();
    assert!(worst < 2e-3, "{name} is off by {worst}");
}

/// `model` must be the reference checkpoint `name`, in some other form.
#[track_caller]
pub fn assert_matches(model: &Path, name: &str) {
    assert_serves(&Server::start(&["--model", path_str(model), "--dtype", "f32"]), name);
}
