//! Sends a body through the whole server, to the demo model, without a socket.
//!
//! Whatever the body, the answer is JSON or a stream of it, and never a fault of the server.

use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::Request;
use clap::{Args, FromArgMatches};
use ruminate::Options;
use ruminate::server::{App, Catalog, Models, ServerSettings, router};
use serde_json::{Value, json};
use tower::ServiceExt;

/// Subtrees of these seeds are grafted into a body, so that it can gain what its own seed lacks.
const SEEDS: [&str; 4] = [
    include_str!("seeds/chat_request.json"),
    include_str!("seeds/messages_request.json"),
    include_str!("seeds/responses_request.json"),
    include_str!("seeds/grafts.json"),
];

static EXECUTOR: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_current_thread().thread_stack_size(16 << 20).enable_time().build().unwrap()
});

static SERVER: LazyLock<Router> = LazyLock::new(|| {
    let flags = ["fuzz", "--max-choices", "2", "--response-store", "1MB"];
    let matches = ServerSettings::augment_args(clap::Command::new("fuzz")).get_matches_from(flags);
    let mut options = Options::default();
    options.threads = Some(1);
    options.context_length = Some(2048);
    options.cache_tokens = Some(16384);
    options.prewarm = false;
    let models = Models::new(Catalog::new(&["demo".into()], &[]).unwrap(), options, None);
    let app = App::new(ServerSettings::from_arg_matches(&matches).unwrap(), models);
    app.open().unwrap();
    router(Arc::new(app))
});

pub fn check(path: &str, body: &[u8]) {
    // Generating is slow, and is not what is tested here. Of two equal keys the last counts.
    let body = match body.trim_ascii_end().strip_suffix(b"}") {
        Some(start) => [start, br#","max_completion_tokens":6}"#].concat(),
        None => body.to_vec(),
    };
    let request = Request::post(path).body(Body::from(body)).unwrap();
    let (head, body) = EXECUTOR.block_on(async {
        let (head, body) = SERVER.clone().oneshot(request).await.unwrap().into_parts();
        (head, to_bytes(body, usize::MAX).await.unwrap())
    });
    let text = str::from_utf8(&body).unwrap();
    assert!(matches!(head.status.as_u16(), 200 | 400 | 404), "{}: {text}", head.status);
    let is_stream = head.headers["content-type"] == "text/event-stream";
    let frames =
        text.lines().filter_map(|line| if is_stream { line.strip_prefix("data: ") } else { Some(line) });
    for frame in frames.filter(|&frame| frame != "[DONE]") {
        let frame: Value = serde_json::from_str(frame).unwrap();
        assert_ne!(frame["error"]["type"], "api_error", "{frame}");
    }
}

/// Changes one place in the tree, as changed bytes are seldom JSON. One time in eight it changes bytes anyway.
pub fn mutate(data: &mut [u8], size: usize, most: usize, seed: u32) -> usize {
    static DONORS: LazyLock<Value> =
        LazyLock::new(|| SEEDS.iter().map(|seed| serde_json::from_str::<Value>(seed).unwrap()).collect());
    let mut rng = fastrand::Rng::with_seed(seed.into());
    if let Ok(mut body) = serde_json::from_slice::<Value>(&data[..size])
        && rng.u8(..8) > 0
    {
        let (key, graft) = pick(&mut DONORS.clone(), &mut rng, |key, value| (key.to_owned(), value.take()));
        let choice = rng.u8(..6);
        let at = rng.usize(..);
        pick(&mut body, &mut rng, |_, place| change(place, choice, at, key, graft));
        let text = body.to_string();
        if text.len() <= most.min(data.len()) {
            data[..text.len()].copy_from_slice(text.as_bytes());
            return text.len();
        }
    }
    libfuzzer_sys::fuzzer_mutate(data, size, most)
}

/// Walks down from `value` to a random place, and visits it with its key.
fn pick<T>(mut value: &mut Value, rng: &mut fastrand::Rng, visit: impl FnOnce(&str, &mut Value) -> T) -> T {
    let mut key = String::new();
    loop {
        let width = value.as_array().map(Vec::len).or(value.as_object().map(|map| map.len())).unwrap_or(0);
        if width == 0 || rng.u8(..6) == 0 {
            return visit(&key, value);
        }
        let index = rng.usize(..width);
        if let Some(map) = value.as_object() {
            key = map.keys().nth(index).unwrap().clone();
            value = &mut value[&key];
        } else {
            value = &mut value[index];
        }
    }
}

fn change(place: &mut Value, choice: u8, at: usize, key: String, graft: Value) {
    match (place, choice) {
        (Value::Object(map), 0..=2) => drop(map.insert(key, graft)),
        (Value::Object(map), 3) if !map.is_empty() => {
            let key = map.keys().nth(at % map.len()).unwrap().clone();
            map.shift_remove(&key);
        }
        (Value::Array(items), 0 | 1) => items.insert(at % (items.len() + 1), graft),
        (Value::Array(items), 2) => items.extend(items.clone()),
        (Value::Array(items), 3) if !items.is_empty() => drop(items.remove(at % items.len())),
        (Value::String(text), 0..=3) => {
            let mut bytes = text.clone().into_bytes();
            let size = bytes.len();
            bytes.resize(size + 16, 0);
            let size = libfuzzer_sys::fuzzer_mutate(&mut bytes, size, size + 16);
            *text = String::from_utf8_lossy(&bytes[..size]).into_owned();
        }
        (place, 4) => *place = json!({key: place.take()}),
        (place, _) => *place = graft,
    }
}
