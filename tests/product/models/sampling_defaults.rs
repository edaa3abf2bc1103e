//! What a request gets that names no sampling settings.

use candle_core::quantized::gguf_file::Value as MetaValue;
use serde_json::{Value, json};

use crate::support::files::{FLASH, Gguf, path_str, write_files};
use crate::support::protocols::{COMPLETIONS, merged};
use crate::support::server::{Server, assert_contains};

fn serve(gguf: &Gguf, flags: &[&str]) -> Server {
    let (_folder, file) = write_files(&[("model.gguf".into(), gguf.bytes())]);
    Server::start(&[&["--model", path_str(&file)], flags].concat())
}

fn draws(server: &Server, settings: Value) -> Value {
    let body =
        json!({"prompt": [40, 41], "max_tokens": 4, "n": 50, "seed": 1, "ignore_eos": true, "logprobs": 0});
    server.post(COMPLETIONS, merged(body, settings))["choices"].take()
}

#[track_caller]
fn assert_defaults(server: &Server, temperature: f32, top_p: f32, top_k: usize, min_p: f32) {
    let unasked = draws(server, json!({}));
    let named = json!({"temperature": temperature, "top_p": top_p, "top_k": top_k, "min_p": min_p});
    assert!(unasked == draws(server, named.clone()), "the defaults are not {named}");
    assert!(unasked != draws(server, json!({"top_p": 1, "top_k": 0, "min_p": 0})), "nothing is cut off");
}

/// The values are those of the publishers' model cards, and of llama.cpp's `common_params_sampling`.
#[test]
fn a_file_without_sampling_keys_gets_its_publishers_settings_or_else_llama_cpps() {
    for (name, temperature, top_k, min_p, source) in [
        ("GLM-4.5-Air", 0.6, 0, 0.0, "publisher"),
        (FLASH, 1.0, 0, 0.0, "publisher"),
        ("Qwen3-0.6B", 0.6, 20, 0.0, "publisher"),
        ("SmolLM3-3B", 0.6, 0, 0.0, "publisher"),
        ("SmolLM2", 0.8, 40, 0.05, "llama.cpp"),
    ] {
        let server = serve(&Gguf::of(name), &[]);
        assert_defaults(&server, temperature, 0.95, top_k, min_p);
        assert_contains(
            &server.log(),
            &[&format!("temperature {temperature}, top_p 0.95, top_k {top_k}"), source],
        );
    }
    let mut glm_4_6 = Gguf::of("GLM-4.7");
    glm_4_6.set("glm4moe.context_length", 202_752);
    assert_defaults(&serve(&glm_4_6, &[]), 1.0, 0.95, 0, 0.0);
}

#[test]
fn a_files_own_settings_beat_the_publishers_and_the_servers_flags_beat_both() {
    let mut gguf = Gguf::of("Qwen3-0.6B");
    gguf.metadata.insert("general.sampling.temp".into(), MetaValue::F32(1.5));
    assert_defaults(&serve(&gguf, &[]), 1.5, 0.95, 20, 0.0);
    gguf.metadata.insert("general.sampling.top_p".into(), MetaValue::F32(0.5));
    assert_defaults(&serve(&gguf, &[]), 1.5, 0.5, 0, 0.0);
    let server = serve(&gguf, &["--top-p", "0.9", "--top-k", "9", "--min-p", "0.25"]);
    assert_defaults(&server, 1.5, 0.9, 9, 0.25);
    assert_contains(&server.log(), &["top_p 0.9, top_k 9, min_p 0.25"]);
}
