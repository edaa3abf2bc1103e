//! What `--quantize` keeps on disk. With that copy or without it, a model gives the same bits.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::dialogue::cached;
use crate::support::files::{CheckpointCopy, FLASH, HYBRID_GLM, HYBRID_MOE, checkpoint, path_str};
use crate::support::protocols::COMPLETIONS;
use crate::support::server::{Server, assert_contains, failure, ruminate, shut_down, stdout_of};

const SAVED: &str = "are kept for the next start";
const NOT_SAVED: &str = "cannot be kept";

struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn enter<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        for name in ["RUMINATE_NO_KEEP_QUANTIZED", "HF_ASSETS_CACHE", "HF_HUB_CACHE"] {
            command.env_remove(name);
        }
        command.env("HF_HOME", self.0.path())
    }

    fn output(&self, args: &[&str]) -> String {
        stdout_of(self.enter(&mut ruminate(args)))
    }

    fn serve(&self, model: &Path, flags: &[&str]) -> Server {
        Server::spawn(self.enter(ruminate(&arguments(model)).args(flags)))
    }

    fn folder(&self) -> PathBuf {
        self.0.path().join("assets/ruminate/quantized")
    }

    /// Every file but the empty locks.
    fn files(&self) -> Vec<PathBuf> {
        let paths = self.folder().read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.extension().unwrap() != "lock").collect()
    }
}

fn arguments(model: &Path) -> [&str; 6] {
    ["serve", path_str(model), "--port", "0", "--quantize", "q4_k"]
}

fn scores(server: &Server) -> Value {
    let request = json!({"prompt": (5..45).collect::<Vec<_>>(), "max_tokens": 4, "temperature": 0, "echo": true, "logprobs": 0});
    server.post(COMPLETIONS, request)["choices"][0]["logprobs"].take()
}

fn scores_without_a_copy(model: &Path) -> Value {
    scores(&Server::spawn(&mut ruminate(&arguments(model))))
}

#[test]
fn the_second_start_rounds_nothing_and_gives_the_same_bits() {
    let folders = [FLASH, "GLM-4.5-Air", "GLM-5-FP8", HYBRID_MOE, HYBRID_GLM, "demo-mtp"].map(checkpoint);
    for model in folders.into_iter().chain([checkpoint(FLASH).join("model.gguf")]) {
        let home = Home::new();
        let expected = scores_without_a_copy(&model);
        for is_first in [true, false] {
            let server = home.serve(&model, &[]);
            assert_eq!(server.log().contains(SAVED), is_first, "{model:?}");
            assert_eq!(scores(&server), expected, "{model:?}");
            assert_eq!(home.files().len(), 1);
        }
    }
}

#[test]
fn pages_that_were_stored_without_a_copy_stay_valid() {
    let (home, cache) = (Home::new(), TempDir::new().unwrap());
    for (flags, expected) in [(&["--no-keep-quantized"][..], 0), (&[], 199), (&[], 199)] {
        let server =
            home.serve(&checkpoint(FLASH), &[flags, &["--cache-dir", path_str(cache.path())]].concat());
        assert_eq!(home.files().len(), usize::from(flags.is_empty()));
        assert_eq!(
            cached(&server.post(COMPLETIONS, json!({"prompt": vec![7; 200], "max_tokens": 1}))),
            expected
        );
        shut_down(server);
    }
}

#[test]
fn a_damaged_copy_changes_no_result_and_is_mended() {
    let (home, model) = (Home::new(), checkpoint(FLASH));
    let expected = scores(&home.serve(&model, &[]));
    let file = home.files().remove(0);
    let whole = fs::read(&file).unwrap();
    let mut rng = fastrand::Rng::with_seed(0);
    let mut flipped = |from: usize| {
        let mut bytes = whole.clone();
        bytes[rng.usize(from..whole.len())] ^= 1 << rng.u8(..8);
        bytes
    };
    // The index and its offset are at the end.
    let flips = [0, 0, 0, whole.len() - 2000, whole.len() - 2000, whole.len() - 8].map(&mut flipped);
    for damaged in flips.into_iter().chain([Vec::new(), whole[..whole.len() / 2].to_vec()]) {
        fs::write(&file, damaged).unwrap();
        assert_eq!(scores(&home.serve(&model, &[])), expected);
        assert!(!home.serve(&model, &[]).log().contains(SAVED));
    }
}

#[test]
fn other_weights_in_the_same_file_get_a_copy_that_replaces_the_old_one() {
    let (home, model) = (Home::new(), CheckpointCopy::of(&checkpoint(FLASH)));
    let before = scores(&home.serve(model.folder(), &[]));
    let model = model.edit_tensors(|tensors| {
        let name = "model.layers.0.self_attn.o_proj.weight";
        tensors.insert(name.into(), tensors[name].neg().unwrap());
    });
    let after = scores(&home.serve(model.folder(), &[]));
    assert_ne!(after, before);
    assert_eq!(after, scores_without_a_copy(model.folder()));
    assert_eq!(home.files().len(), 1);
}

#[cfg(unix)]
#[test]
fn a_disk_that_fills_up_or_takes_no_folder_costs_only_the_saving() {
    let (home, model) = (Home::new(), checkpoint(FLASH));
    let mut limited = Command::new("/bin/sh");
    limited.args(["-c", r#"trap '' XFSZ; ulimit -f 64; exec "$@""#, "sh", env!("CARGO_BIN_EXE_ruminate")]);
    let full = Server::spawn(home.enter(limited.args(arguments(&model))));
    assert_eq!(home.files(), [] as [PathBuf; 0]);

    let blocked = Home::new();
    fs::write(blocked.0.path().join("assets"), "").unwrap();
    for server in [full, blocked.serve(&model, &[])] {
        assert_eq!(server.log().matches(NOT_SAVED).count(), 1, "{}", server.log());
        assert_eq!(scores(&server), scores_without_a_copy(&model));
    }
}

#[test]
fn list_shows_a_copy_and_rm_frees_it_but_never_a_users_file() {
    let (home, model) = (Home::new(), CheckpointCopy::of(&checkpoint(FLASH)));
    let source = model.folder().canonicalize().unwrap();
    let name = format!("{}+q4_k", source.display());
    for given in [name.as_str(), path_str(&source)] {
        let server = home.serve(&source, &[]);
        assert_contains(&home.output(&["list"]), &[&name, "quantised copy"]);
        assert_contains(&home.output(&["rm", given]), &["removed", &name]);
        assert_eq!(home.files().len(), 0);
        assert_eq!(scores(&server), scores_without_a_copy(&source), "a server outlives its copy");
    }
    assert_contains(&failure(home.enter(&mut ruminate(&["rm", &name]))), &["ruminate list"]);
}
