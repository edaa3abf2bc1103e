//! What the last release offered still works, and what any release stored still opens. `tests/released` has both.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::dialogue::{CHAT, cached, count, message};
use crate::support::files::{HYBRID_DENSE, checkpoint, demo_folder, path_str, read_json};
use crate::support::server::{Server, assert_contains, ruminate};

fn left_by(release: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released").join(release)
}

/// The program is left as it was written, so neither formatted nor linted.
#[allow(clippy::all)]
#[rustfmt::skip]
mod program {
    include!("../released/924bc99/program.rs");

    #[test]
    fn compiles_and_passes() {
        main().unwrap();
    }
}

#[test]
fn every_command_still_takes_its_flags_or_the_changelog_has_the_step() {
    let mut helps = HashMap::new();
    for line in include_str!("../released/924bc99/flags.txt").lines() {
        let (command, flag) = line.split_once(' ').unwrap();
        let help = helps.entry(command).or_insert_with(|| {
            String::from_utf8(ruminate(&[command, "--help"]).output().unwrap().stdout).unwrap()
        });
        // Where it is defined, and not in another flag's text.
        let defines = |line: &str| line.len() > 6 && line[6..].split(' ').next() == Some(flag);
        let is_removed = include_str!("../../CHANGELOG.md").contains(&format!("`{flag}` is gone"));
        assert_ne!(help.lines().any(defines), is_removed, "{line}");
    }
}

#[track_caller]
fn assert_has_fields(now: &Value, then: &Value, path: &str) {
    match then {
        Value::Object(fields) => {
            for (key, then) in fields {
                let now = now.get(key).unwrap_or_else(|| panic!("{path}.{key} is gone"));
                assert_has_fields(now, then, &format!("{path}.{key}"));
            }
        }
        Value::Array(items) if !items.is_empty() => {
            assert_has_fields(&now[0], &items[0], &format!("{path}[0]"))
        }
        Value::Null => {}
        _ => assert_eq!(std::mem::discriminant(now), std::mem::discriminant(then), "{path}"),
    }
}

#[test]
fn bench_still_writes_its_fields() {
    let folder = tempfile::TempDir::new().unwrap();
    let file = folder.path().join("bench.json");
    let small = ["--turns", "2", "--reasoning-tokens", "20", "--tool-result-tokens", "20"];
    assert!(ruminate(&["bench", "--json", path_str(&file)]).args(small).output().unwrap().status.success());
    let now = read_json(&file);
    for release in ["91d4009", "924bc99"] {
        let then = read_json(&left_by(release).join("bench.json"));
        assert_eq!(now["version"], then["version"]);
        assert_has_fields(&now, &then, "");
    }
}

#[test]
fn every_metric_keeps_its_name() {
    let page = Server::start(&[]).get("/metrics");
    for series in include_str!("../released/924bc99/metrics.txt").lines() {
        assert_contains(&page, &[&format!("\n{series} ")]);
    }
}

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        let copy = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &copy);
        } else {
            fs::copy(entry.path(), copy).unwrap();
        }
    }
}

/// Each cache folder comes with the request that followed, and what that release answered.
#[test]
fn every_cache_folder_opens_whole() {
    let demo = demo_folder();
    for (release, kind, model, flags) in [
        ("91d4009", "", demo.clone(), &[][..]),
        ("924bc99", "-keyed", demo, &["--api-key", "released"]),
        ("924bc99", "-hybrid", checkpoint(HYBRID_DENSE), &["--chat-template", "glm-4.7"]),
    ] {
        let folder = tempfile::TempDir::new().unwrap();
        copy_folder(&left_by(release).join(format!("cache{kind}")), folder.path());
        let expected = read_json(&left_by(release).join(format!("next-turn{kind}.json")));
        let places = ["--model", path_str(&model), "--cache-dir", path_str(folder.path()), "--device", "cpu"];
        let (_, reply) =
            Server::start(&[&places, flags].concat()).post_as("released", CHAT, &expected["request"]);
        assert!(cached(&reply) >= count(&expected["cached_tokens"]), "{reply}");
        assert_eq!(message(&reply)["content"], expected["content"]);
    }
}
