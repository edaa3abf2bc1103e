//! What the hub's cache keeps: sound files, one version of each model, and all that others refer to.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;

use super::mock_hub::{Files, MockHub, files_of};
use super::{WEIGHTS, assert_pulls, one_gguf};
use crate::support::files::{CheckpointCopy, FLASH, Gguf, checkpoint};
use crate::support::images::{QWEN, fixture, worst_error};
use crate::support::reference::assert_serves;
use crate::support::server::{Server, assert_contains, failure};

fn pull(hub: &MockHub, model: &str) -> PathBuf {
    hub.output(&["pull", model]).trim().into()
}

/// Changes one bit, and keeps the length.
fn flip_bit(file: &Path, place: usize) {
    let mut bytes = fs::read(file).unwrap();
    bytes[place] ^= 1;
    fs::write(file, bytes).unwrap();
}

#[test]
fn a_small_file_that_arrives_damaged_is_not_kept() {
    let hub = MockHub::with(files_of(&CheckpointCopy::of(&checkpoint(FLASH))));
    hub.state.corrupts_tokenizer.store(true, SeqCst);
    assert_contains(&failure(&mut hub.command(&["pull", "acme/flash"])), &["tokenizer.json", "damaged"]);
    assert!(!hub.output(&["list"]).contains("ready"));
}

#[test]
fn a_file_that_was_damaged_in_the_cache_is_mended() {
    let files = files_of(&CheckpointCopy::of(&checkpoint(FLASH)));
    let hub = MockHub::with(files.clone());
    let snapshot = pull(&hub, "acme/flash");
    for name in ["config.json", "tokenizer.json", "model.safetensors"] {
        flip_bit(&snapshot.join(name), files[name].len() - 9);
        pull(&hub, "acme/flash");
        assert!(fs::read(snapshot.join(name)).unwrap() == files[name], "{name}");
    }
    flip_bit(&snapshot.join("tokenizer.json"), 0);
    assert_contains(&hub.output(&["list"]), &["damaged"]);
    assert_serves(&hub.serve("acme/flash"), FLASH);
    assert_contains(&hub.output(&["list"]), &["ready"]);
}

#[test]
fn a_quantised_copy_has_its_repositorys_name_and_goes_with_it() {
    let hub = MockHub::with(files_of(&CheckpointCopy::of(&checkpoint(FLASH))));
    for format in ["q8_0", "q4_k"] {
        let mut command = hub.command(&["serve", "acme/flash", "--quantize", format]);
        Server::spawn(command.env_remove("RUMINATE_NO_KEEP_QUANTIZED"));
    }
    assert_contains(&hub.output(&["list"]), &["acme/flash ", "acme/flash+q8_0", "acme/flash+q4_k"]);
    assert_eq!(hub.output(&["rm", "ACME/flash+Q8_0"]).lines().count(), 1);
    assert_contains(&hub.output(&["list"]), &["ready", "+q4_k"]);
    assert_contains(&hub.output(&["rm", "acme/flash"]), &["removed acme/flash,", "removed acme/flash+q4_k"]);
    assert_eq!(hub.output(&["list"]), "");
}

#[test]
fn an_update_frees_the_weights_that_it_replaces_and_no_others() {
    let [old, other, new] = [FLASH, "GLM-4.5-Air", "GLM-4.7"].map(|name| Gguf::of(name).bytes());
    let hub =
        MockHub::with(Files::from([("m-Q8_0.gguf".into(), old), ("m-Q6_K.gguf".into(), other.clone())]));
    let first = pull(&hub, "acme/many:Q8_0");
    hub.commit([]);
    let sibling = pull(&hub, "acme/many:Q6_K");
    pull(&hub, "acme/many:Q8_0");
    assert!(first.exists() || !cfg!(unix), "the same weights keep their path");

    hub.commit([("m-Q8_0.gguf", new.clone())]);
    assert!(fs::read(pull(&hub, "acme/many:Q8_0")).unwrap() == new);
    assert!(!first.parent().unwrap().exists());
    assert!(fs::read(sibling).unwrap() == other);
    let blobs = hub.cache().join("models--acme--many/blobs").read_dir().unwrap();
    assert_eq!(blobs.count(), if cfg!(unix) { 2 } else { 0 });
}

#[test]
fn an_update_spares_a_version_that_is_tagged_or_pinned() {
    let (hub, old) = one_gguf();
    let tagged = pull(&hub, "acme/flash");
    assert_eq!(pull(&hub, "hf.co/acme/flash/tree/v1"), tagged);
    // Another tool has asked for this commit by its name, which leaves no ref.
    let pinned = hub.cache().join("models--acme--flash/snapshots/abc").join(WEIGHTS);
    fs::create_dir_all(pinned.parent().unwrap()).unwrap();
    fs::write(&pinned, &old).unwrap();

    let new = Gguf::of("GLM-4.7").bytes();
    hub.commit([(WEIGHTS, new.clone())]);
    assert_pulls(&hub, &new);
    assert!(fs::read(tagged).unwrap() == old && pinned.exists());
    hub.state.is_down.store(true, SeqCst);
    assert_serves(&hub.serve("hf.co/acme/flash/tree/v1"), FLASH);
    assert_serves(&hub.serve("acme/flash"), "GLM-4.7");
}

#[cfg(unix)]
#[test]
fn a_blob_in_the_shared_store_goes_with_the_last_repository_that_links_to_it() {
    let (hub, bytes) = one_gguf();
    // As huggingface_hub 2.8 lays it out.
    let place = format!("blobs/ab/{}", "ab".repeat(32));
    let shared = hub.cache().join(&place);
    fs::create_dir_all(shared.parent().unwrap()).unwrap();
    fs::write(hub.cache().join("blobs/.huggingface-shared-blobs"), "1\n").unwrap();
    let mut refs = String::new();
    for model in ["acme/one", "acme/two"] {
        let blob = pull(&hub, model).canonicalize().unwrap();
        refs += &format!("{}\n", blob.strip_prefix(hub.cache().canonicalize().unwrap()).unwrap().display());
        fs::rename(&blob, &shared).unwrap();
        std::os::unix::fs::symlink(format!("../../{place}"), blob).unwrap();
    }
    fs::write(shared.with_extension("refs"), refs).unwrap();

    assert_contains(&hub.output(&["rm", "acme/one"]), &["freed 0 B"]);
    assert!(shared.exists());
    let freed = format!("freed {}", indicatif::DecimalBytes(bytes.len() as u64));
    assert_contains(&hub.output(&["rm", "acme/two"]), &[&freed]);
    assert!(!shared.exists() && !shared.with_extension("refs").exists());
}

#[cfg(unix)]
#[test]
fn a_blob_stays_while_another_repository_links_to_it() {
    let (hub, bytes) = one_gguf();
    let blob = pull(&hub, "acme/flash").canonicalize().unwrap();
    let link = hub.cache().join("models--acme--renamed/snapshots/abc").join(WEIGHTS);
    fs::create_dir_all(link.parent().unwrap()).unwrap();
    std::os::unix::fs::symlink(blob, &link).unwrap();
    hub.output(&["rm", "acme/flash"]);
    assert!(fs::read(link).unwrap() == bytes);
}

#[cfg(unix)]
#[test]
fn the_caches_place_is_expanded_as_a_shell_would() {
    let (hub, _) = one_gguf();
    let home = hub.home.path();
    let pull_with = |name: &str, value: &str| {
        let mut pull = hub.command(&["pull", "acme/flash"]);
        pull.env_remove("HF_HOME").env("HOME", home).env(name, value).current_dir(home);
        pull
    };
    for (name, value, folder) in [
        ("HF_HOME", "~/a", "a/hub"),
        ("HF_HOME", "\"${HOME}/b\"\r", "b/hub"),
        ("HF_HUB_CACHE", "$HOME/c", "c"),
        ("XDG_CACHE_HOME", "~/d", "d/huggingface/hub"),
    ] {
        assert!(pull_with(name, value).output().unwrap().status.success());
        assert!(home.join(folder).join("models--acme--flash").is_dir(), "{value}");
    }
    assert_contains(&failure(&mut pull_with("HF_HOME", "~nobody/e")), &["~nobody/e", "in full"]);
}

#[test]
fn a_vision_tower_comes_and_goes_with_its_model() {
    let file = |name: &str| fs::read(fixture(QWEN).join(name)).unwrap();
    let ggufs = Files::from([
        ("Q8_0/qwen-Q8_0.gguf".into(), file("model.gguf")),
        ("mmproj-F16.gguf".into(), file("mmproj.gguf")),
        ("mmproj-F32.gguf".into(), b"not wanted".into()),
    ]);
    let shard = |name: &str| if name.contains("visual") { "tower.safetensors" } else { "text.safetensors" };
    for files in [ggufs, files_of(&CheckpointCopy::of(&fixture(QWEN)).sharded(shard))] {
        let hub = MockHub::with(files);
        assert_contains(&hub.output(&["doctor", "--model", "acme/qwen"]), &["its vision tower takes"]);
        pull(&hub, "acme/qwen");
        assert!(!hub.downloads().iter().any(|file| file.contains("F32")));
        assert!(worst_error(&hub.serve("acme/qwen"), QWEN, "unresized") < 0.1);
        hub.output(&["rm", "acme/qwen"]);
        assert!(!hub.cache().join("models--acme--qwen").exists());
    }
}
