//! What long input costs outside the model: the disk cache, and inputs ten times as large.
//!
//! `cargo bench --bench history -- scaling|disk MODEL`.

#[allow(dead_code, reason = "the tests use more of it")]
#[path = "../tests/product/support/server.rs"]
mod server;

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use server::Server;

fn timed(server: &Server, path: &str, body: &Value) -> (Duration, Value) {
    let body = body.to_string();
    let started = Instant::now();
    let bytes = server.send(path, body).body_mut().with_config().read_to_vec().unwrap();
    (started.elapsed(), serde_json::from_slice(&bytes).unwrap())
}

fn words(count: usize) -> String {
    let words: Vec<&str> =
        "the file has one line that reads data from each path and then stops".split(' ').collect();
    (0..count).map(|_| words[fastrand::usize(..words.len())]).collect::<Vec<_>>().join(" ")
}

fn exchange(argument: String, result: String) -> [Value; 2] {
    let call =
        json!({"id": "c", "function": {"name": "write", "arguments": json!({"text": argument}).to_string()}});
    [
        json!({"role": "assistant", "reasoning_content": words(25), "tool_calls": [call]}),
        json!({"role": "tool", "content": result}),
    ]
}

fn history(exchanges: impl Iterator<Item = [Value; 2]>) -> Value {
    let messages: Vec<Value> =
        [json!({"role": "user", "content": "Go."})].into_iter().chain(exchanges.flatten()).collect();
    json!({"messages": messages, "clear_thinking": false, "max_tokens": 1})
}

fn scaling(server: &Server) {
    type Input = fn(usize) -> Value;
    let inputs: [(&str, usize, Input); 3] = [
        ("messages", 2000, |count| history((0..count / 2).map(|_| exchange(words(5), words(60))))),
        ("bytes in one word", 5_000_000, |bytes| {
            let word = std::iter::repeat_with(fastrand::lowercase).take(bytes).collect();
            history([exchange(words(1), word)].into_iter())
        }),
        ("words in a tool argument", 100_000, |count| {
            history([exchange(words(count), words(1))].into_iter())
        }),
    ];
    for (what, size, input) in inputs {
        let render = |size| timed(server, "/v1/chat/completions/render", &input(size)).0;
        let best_of_three = |size| (0..3).map(|_| render(size)).min().unwrap();
        let small = best_of_three(size / 10);
        let large = best_of_three(size);
        println!(
            "{size} {what}: {large:.1?}; a tenth of that: {small:.1?}; ratio {:.1}",
            large.div_duration_f64(small)
        );
    }
}

fn disk(model: &str) {
    let folder = tempfile::tempdir().unwrap();
    let prompt: Vec<u32> = (0..8193).map(|_| fastrand::u32(..600)).collect();
    let body = json!({"prompt": prompt, "max_tokens": 1});
    let start_ask_and_kill = || {
        let server = Server::start(&["--model", model, "--cache-dir", folder.path().to_str().unwrap()]);
        let run = timed(&server, "/v1/completions", &body);
        std::thread::sleep(Duration::from_secs(2));
        run
    };
    let (cold, _) = start_ask_and_kill();
    let (restored, reply) = start_ask_and_kill();
    println!(
        "{} tokens: {cold:.1?} to prefill, {restored:.1?} from disk after kill -9; ratio {:.0}",
        reply["timings"]["cache_n"],
        cold.div_duration_f64(restored)
    );
}

fn main() {
    let args: Vec<String> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    match &args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["scaling", model] => scaling(&Server::start(&["--model", model])),
        ["disk", model] => disk(model),
        _ => eprintln!("usage: cargo bench --bench history -- scaling|disk MODEL"),
    }
}
