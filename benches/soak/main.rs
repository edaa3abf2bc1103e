//! Runs the demo model under every kind of load at once, until its stores are full and have turned over.
//!
//! `cargo bench --bench soak -- [TURNOVER]`. It fails on a wrong answer, a 5xx, a leaked page, a conversation
//! lost in a restart, or resident memory that grows once the ledger and the tokeniser's cache are full.
//! It then goes on for `TURNOVER` times the load that filled them (1 unless given).

#![allow(dead_code, reason = "the tests use more of their helpers")]

mod clients;
#[path = "../../tests/product/support/dialogue.rs"]
mod dialogue;
#[path = "../../tests/product/support/server.rs"]
mod server;

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use dialogue::{RECALL, cached, computed, message};
use fastrand::Rng;
use serde_json::json;
use server::Server;

const CLIENTS: usize = 24;
/// The sizes that `docs/cache.md` gives.
const LEDGER_BYTES: usize = 64 << 20;
const TOKENIZER_CACHE_BYTES: usize = 32 << 20;
/// How much resident memory may grow once both are full, as a share of what it was.
const MAX_GROWTH: f64 = 0.05;

/// Starts a server whose cache is too small for its clients, and whose disk cache and response store overflow.
fn start(folder: &Path) -> Server {
    let folder = folder.to_str().unwrap();
    let sizes = ["--cache-tokens", "2048", "--cache-disk", "256MB", "--response-store", "256KB"];
    Server::start(&[&sizes[..], &["--cache-dir", folder]].concat())
}

fn new_rng() -> Rng {
    static SEEDS: AtomicU64 = AtomicU64::new(0);
    Rng::with_seed(SEEDS.fetch_add(1, Relaxed))
}

/// A fixed amount of work of every kind, all at once.
fn round(server: &Server) {
    let letters = &clients::letters(server);
    let repeat = |count: usize, exchange: &dyn Fn(&mut Rng)| {
        let mut rng = new_rng();
        for _ in 0..count {
            exchange(&mut rng);
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..CLIENTS {
            scope.spawn(|| repeat(8, &|rng| clients::converse(server, rng)));
        }
        for _ in 0..2 {
            scope.spawn(|| repeat(32, &|rng| clients::fill_ledger(server, rng, letters)));
        }
        // These replies need more than the cache holds.
        scope.spawn(|| repeat(1, &|rng| clients::force_preemption(server, rng, 16)));
        scope.spawn(|| repeat(45, &|rng| clients::fill_tokenizer_cache(server, rng)));
    });
}

fn resident_megabytes(server: &Server) -> f64 {
    let output = Command::new("ps").args(["-o", "rss=", "-p", &server.process.id().to_string()]).output();
    let kibibytes: f64 = String::from_utf8_lossy(&output.unwrap().stdout).trim().parse().unwrap();
    kibibytes * 1024.0 / 1e6
}

/// Plays a round and prints a line. Returns the resident memory.
fn measured_round(server: &Server, started: Instant) -> f64 {
    round(server);
    let megabytes = |name| server.metric(name) as f64 / 1e6;
    let resident = resident_megabytes(server);
    println!(
        "{:4.0} s, {:7} replies: {resident:5.1} MB resident; ledger {:4.1}, texts {:4.1}, disk {:5.1}",
        started.elapsed().as_secs_f64(),
        server.metric(r#"requests_total{outcome="finished"}"#),
        megabytes("ledger_bytes"),
        megabytes("tokenized_bytes"),
        megabytes("disk_bytes"),
    );
    resident
}

/// Memory is judged by a median, as one reading can catch the disk's backlog at its height.
fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

fn stores_are_full(server: &Server) -> bool {
    let is_full = |name, size: usize| server.metric(name) > size - size / 100;
    is_full("ledger_bytes", LEDGER_BYTES) && is_full("tokenized_bytes", TOKENIZER_CACHE_BYTES)
}

/// Ends the server with this signal and starts another, on which open conversations must go on from the disk.
fn restart(mut server: Server, folder: &Path, signal: &str) -> Server {
    server.wait_until_idle();
    assert_eq!(server.metric(r#"kv_pages{state="held"}"#), 0);
    assert_eq!(server.metric(r#"requests_total{outcome="failed"}"#), 0);
    let fields = || json!({"clear_thinking": false, "cache_salt": new_rng().u64(..).to_string()});
    let open: Vec<_> = (0..8).map(|_| clients::pick_secret(&server, fields())).collect();
    if signal == "-KILL" {
        std::thread::sleep(Duration::from_secs(2));
    }
    assert!(
        Command::new("kill").args([signal, &server.process.id().to_string()]).status().unwrap().success()
    );
    server.process.wait().unwrap();

    let server = start(folder);
    let new = server.post("/tokenize", json!({"prompt": format!("<|user|>{RECALL}<|assistant|><think>")}));
    for (mut dialogue, secret) in open {
        let reply = dialogue.say(&server, RECALL);
        assert_eq!(message(&reply)["content"], secret);
        assert!(cached(&reply) > 0 && computed(&reply) <= dialogue::count(&new["count"]), "{reply}");
    }
    println!("restarted after kill {signal}");
    server
}

fn main() {
    let turnover: f64 = std::env::args().find_map(|arg| arg.parse().ok()).unwrap_or(1.0);
    let folder = tempfile::tempdir().unwrap();
    let started = Instant::now();
    let mut server = start(folder.path());
    for signal in ["-KILL", "-TERM"] {
        measured_round(&server, started);
        server = restart(server, folder.path(), signal);
    }

    let mut rounds_to_fill = 0;
    while !stores_are_full(&server) {
        measured_round(&server, started);
        rounds_to_fill += 1;
        assert!(rounds_to_fill < 100, "the stores never fill");
    }
    println!("the stores are full");
    let rounds = (f64::from(rounds_to_fill) * turnover).ceil().max(6.0) as usize;
    let residents: Vec<f64> = (0..rounds).map(|_| measured_round(&server, started)).collect();
    let when_full = median(&residents[..3]);
    let at_end = median(&residents[rounds - 3..]);

    let hang_ups = server.metric(r#"requests_total{outcome="cancelled"}"#);
    let preemptions = server.metric("preemptions_total");
    let restored = server.metric("disk_tokens_total");
    println!("{hang_ups} hang-ups, {preemptions} pre-emptions, {restored} tokens from disk");
    println!("resident memory: {when_full:.1} MB when full, {at_end:.1} MB at the end");
    restart(server, folder.path(), "-KILL");
    assert!(hang_ups > 0 && preemptions > 0 && restored > 0, "the load was too light");
    assert!(at_end <= when_full * (1.0 + MAX_GROWTH), "resident memory is not flat");
}
