//! The checkpoints that see, and images in the words of each protocol.

use std::fs;
use std::path::{Path, PathBuf};

use data_encoding::BASE64;
use serde_json::{Value, json};

use super::dialogue::CHAT;
use super::files::{path_str, read_json};
use super::protocols::MESSAGES;
use super::server::Server;

pub const QWEN: &str = "Qwen3.5-27B-vision";
pub const GLM_DENSE: &str = "GLM-4.1V-vision";
pub const GLM_MOE: &str = "GLM-4.5V-vision";
pub const GLM_HYBRID: &str = "GLM-5.3-Flash-vision";

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/images").join(path)
}

pub fn picture(name: &str) -> Vec<u8> {
    fs::read(fixture("pictures").join(name)).unwrap()
}

pub fn serve(model: &str, flags: &[&str]) -> Server {
    Server::start(&[&["--model", path_str(&fixture(model))], flags].concat())
}

/// The media type is PNG's whatever the bytes are, as clients get it wrong.
pub fn data_url(bytes: &[u8]) -> String {
    format!("data:image/png;base64,{}", BASE64.encode(bytes))
}

pub fn image_part(path: &str, bytes: &[u8]) -> Value {
    let source = json!({"type": "base64", "media_type": "image/png", "data": BASE64.encode(bytes)});
    match path {
        CHAT => json!({"type": "image_url", "image_url": {"url": data_url(bytes)}}),
        MESSAGES => json!({"type": "image", "source": source}),
        _ => json!({"type": "input_image", "image_url": data_url(bytes)}),
    }
}

pub fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// A user's message of an image and a few words.
pub fn showing(path: &str, bytes: &[u8]) -> Value {
    json!({"role": "user", "content": [image_part(path, bytes), text_part("What is this?")]})
}

/// The largest distance from transformers' log-probabilities in a case, over its prompt and its greedy reply.
pub fn worst_error(server: &Server, name: &str, case: &str) -> f64 {
    let expected = read_json(&fixture(name).join("expected.json"))[case].take();
    let list = |list: &Value| list.as_array().unwrap().clone();
    let url = |file: Value| data_url(&fs::read(fixture(name).join(file.as_str().unwrap())).unwrap());
    let images: Vec<String> = list(&expected["images"]).into_iter().map(url).collect();
    let request = json!({
        "prompt": expected["prompt"], "image_data": images,
        "max_tokens": 8, "temperature": 0, "ignore_eos": true, "echo": true, "logprobs": 0,
    });
    let logprobs = server.post("/v1/completions", request)["choices"][0]["logprobs"].take();
    assert_eq!(list(&logprobs["token_ids"]), [list(&expected["prompt"]), list(&expected["greedy"])].concat());
    let pairs = list(&logprobs["token_logprobs"]).into_iter().zip(list(&expected["token_logprobs"])).skip(1);
    pairs.map(|(ours, theirs)| (ours.as_f64().unwrap() - theirs.as_f64().unwrap()).abs()).fold(0.0, f64::max)
}
