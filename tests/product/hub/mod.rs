//! Models from the Hugging Face hub, which is a mock on loopback here.

mod cache;
mod downloads;
mod mock_hub;
mod mock_xet;
mod names;
mod progress;
mod transport;

use std::fs;

use crate::support::files::{FLASH, Gguf};
use mock_hub::{Files, MockHub};

const WEIGHTS: &str = "model-F32.gguf";

fn one_gguf() -> (MockHub, Vec<u8>) {
    let bytes = Gguf::of(FLASH).bytes();
    (MockHub::with(Files::from([(WEIGHTS.into(), bytes.clone())])), bytes)
}

/// Checks the file whose path `pull` prints.
#[track_caller]
fn assert_pulls(hub: &MockHub, expected: &[u8]) {
    let path = hub.output(&["pull", "acme/flash"]);
    assert!(fs::read(path.trim()).unwrap() == expected);
}
