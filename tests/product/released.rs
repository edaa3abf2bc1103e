//! What the first release offered still works. `tests/released` holds what it left behind.

use std::collections::HashMap;

use serde_json::Value;

use crate::files::{read_json, text};
use crate::server::{Server, assert_names, ruminate};

/// Left as it was written, so neither formatted nor linted.
#[allow(clippy::all)]
#[rustfmt::skip]
mod program {
    include!("../released/91d4009/program.rs");

    #[test]
    fn compiles_and_passes() {
        main().unwrap();
    }
}

#[test]
fn every_command_still_takes_its_flags() {
    let mut helps = HashMap::new();
    for line in include_str!("../released/91d4009/flags.txt").lines() {
        let (command, flag) = line.split_once(' ').unwrap();
        let help = helps.entry(command).or_insert_with(|| {
            String::from_utf8(ruminate(&[command, "--help"]).output().unwrap().stdout).unwrap()
        });
        // Where it is defined, and not in another flag's text.
        let defines = |line: &str| line.len() > 6 && line[6..].split(' ').next() == Some(flag);
        assert!(help.lines().any(defines), "{line}");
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
    assert!(ruminate(&["bench", "--json", text(&file)]).args(small).output().unwrap().status.success());
    let now = read_json(&file);
    let then: Value = serde_json::from_str(include_str!("../released/91d4009/bench.json")).unwrap();
    assert_eq!(now["version"], then["version"]);
    assert_has_fields(&now, &then, "");
}

#[test]
fn every_metric_keeps_its_name() {
    let page = Server::start(&[]).get("/metrics");
    for series in include_str!("../released/91d4009/metrics.txt").lines() {
        assert_names(&page, &[&format!("\n{series} ")]);
    }
}
