//! `--counts-only`, the preset, speed by depth, and the prediction from those.

use std::fs;

use serde_json::Value;

use crate::support::bench::{SMALL_SESSION, bench};
use crate::support::dialogue::count;
use crate::support::files::{FLASH, HYBRID_GLM, HYBRID_MOE, checkpoint, path_str};
use crate::support::server::{Server, assert_contains, failure, ruminate};

const TIMES: [&str; 3] = ["first_token_seconds", "decode_tokens_per_second", "total_seconds"];

/// The policies' totals and turns, with every time as null.
fn without_times(mut policies: Value) -> Value {
    for policy in policies.as_object_mut().unwrap().values_mut() {
        for time in TIMES {
            assert!(policy[time].take()["median"].as_f64().unwrap() > 0.0);
            policy["turns"].as_array_mut().unwrap().iter_mut().for_each(|turn| turn[time] = Value::Null);
        }
    }
    policies
}

#[test]
fn counts_equal_those_of_playing_on_every_kind_of_cache() {
    let [flash, hybrid, sparse] = [FLASH, HYBRID_MOE, HYBRID_GLM].map(checkpoint);
    for flags in [
        &["--model", "demo"][..],
        &["--model", "demo", "--kv-dtype", "q8", "--no-replay"],
        &["--model", "demo", "--cache-tokens", "1024"],
        &["--model", path_str(&flash)],
        &["--model", path_str(&hybrid)],
        &["--model", path_str(&sparse)],
    ] {
        let flags = [&SMALL_SESSION, flags].concat();
        let mut played = bench(None, &flags);
        let counted = bench(None, &[&flags[..], &["--counts-only"]].concat());
        assert_eq!(counted["policies"], without_times(played["policies"].take()), "{flags:?}");
    }
}

#[test]
fn an_agents_day_passes_120_000_tokens_in_both_modes_whatever_the_models_context() {
    let results =
        bench(None, &["--preset", "agent-day", "--counts-only", "--policies", "Interleaved,preserved"]);
    let policies = results["policies"].as_object().unwrap();
    assert!(policies.keys().eq(["preserved", "interleaved"]));
    for policy in policies.values() {
        let per_request = |key: &str| count(&policy[key]) / count(&policy["requests"]);
        assert!(
            (120_000..180_000).contains(&count(&policy["context_tokens"])),
            "{}",
            policy["context_tokens"]
        );
        assert!((180..320).contains(&per_request("generated_tokens")), "{}", per_request("generated_tokens"));
        assert!((870..1300).contains(&per_request("computed_tokens")), "{}", per_request("computed_tokens"));
    }
    assert_contains(&results["notes"].to_string(), &["context of 32768 tokens would be full"]);
}

#[test]
fn a_long_session_is_not_played_without_a_cache_unless_that_is_asked_for() {
    let flags = ["--turns", "60", "--ctx", "3000"];
    let results = bench(None, &flags);
    assert!(results["policies"]["no_cache"].is_null() && results["policies"]["preserved"].is_object());
    assert_contains(&results["notes"].to_string(), &["`no_cache` was left out"]);
    let asked = bench(None, &[&flags[..], &["--policies", "no_cache"]].concat());
    assert!(asked["policies"].as_object().unwrap().keys().eq(["no_cache"]));
}

#[test]
fn depths_give_speeds_and_a_labelled_prediction() {
    let folder = tempfile::tempdir().unwrap();
    let chart = folder.path().join("chart.svg");
    let hybrid = checkpoint(HYBRID_GLM);
    for model in ["demo", path_str(&hybrid)] {
        let flags = ["--model", model, "--depths", "700, 0,700", "--repeat", "1", "--svg", path_str(&chart)];
        let results = bench(None, &[&SMALL_SESSION[..], &flags].concat());
        let depths = results["depths"].as_array().unwrap();
        assert!(depths.iter().map(|speed| count(&speed["depth"])).eq([0, 700]));
        assert!(depths.iter().all(|speed| speed["decode_tokens_per_second"].as_f64() > Some(0.0)));

        let seconds =
            |policy: &str| results["prediction"]["policies"][policy]["total_seconds"].as_f64().unwrap();
        assert!(seconds("interleaved") > 0.0 && seconds("no_cache") > seconds("interleaved"));
        assert!(results["policies"]["preserved"]["total_seconds"].is_null());
        assert_contains(&results.to_string(), &["A prediction", "past a depth of 700 are extrapolated"]);
        assert_contains(&fs::read_to_string(&chart).unwrap(), &["Prediction: seconds so far", "depth"]);
    }
    // Preserved mode fills this context first.
    let cut = bench(None, &["--ctx", "4000", "--depths", "0,1000", "--tool-calls", "0", "--turns", "12"]);
    let turns =
        |results: &Value, policy: &str| results["policies"][policy]["turns"].as_array().unwrap().len();
    assert!(turns(&cut, "preserved") < turns(&cut, "interleaved"));
    assert_eq!(turns(&cut["prediction"], "interleaved"), turns(&cut, "preserved"));

    let at_the_end = bench(None, &["--ctx", "2000", "--depths", "2000", "--turns", "1", "--tool-calls", "0"]);
    assert!(at_the_end["depths"][0]["depth"] == 2000 && at_the_end["prediction"].is_null());
}

#[test]
fn another_server_is_really_brought_to_each_depth() {
    let server = Server::start(&[]);
    let results = bench(None, &["--url", &server.url, "--depths", "0,3000", "--repeat", "1"]);
    assert!(
        results["depths"][1]["depth"] == 3000 && results["depths"][1]["prefill_tokens_per_second"].is_f64()
    );
    let cached = server.metric("cached_tokens_total");
    assert!((2800..3300).contains(&cached), "{cached}");
}

#[test]
fn flags_that_cannot_work_are_refused_with_the_fix() {
    for (flags, words) in [
        (&["--depths", "0,40000"][..], "holds 32768 tokens"),
        (&["--turns", "1000", "--tool-calls", "100"], "lower `--turns`"),
        (&["--url", "127.0.0.1:1", "--counts-only"], "name a model"),
        (&["--url", "127.0.0.1:1", "--task", "true"], "name a model"),
        (&["--cache-test", "--restart-command", "true"], "`--url`"),
        (&["--cache-test", "--svg", "unused.svg"], "`--markdown`"),
        (&["--task", " "], "blank"),
        (&["--task", "true", "--policies", "no_cache"], "`--no-prewarm`"),
    ] {
        assert_contains(&failure(ruminate(&["bench"]).args(flags)), &[words]);
    }
    let grouped = ruminate(&["bench", "--depths", "0,8,000"]).output().unwrap();
    assert_contains(&String::from_utf8_lossy(&grouped.stderr), &["plain digits"]);
}
