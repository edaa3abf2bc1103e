//! How bytes come from the hub: tokens, rate limits, ranges and Xet.

use std::fs;
use std::sync::atomic::Ordering::SeqCst;

use super::mock_hub::{Fault, TOKEN};
use super::{WEIGHTS, assert_pulls, one_gguf};
use crate::support::server::{assert_contains, failure};

#[test]
fn a_lapsed_login_blocks_no_public_model_and_is_named_for_a_gated_one() {
    let (hub, bytes) = one_gguf();
    let token = hub.home.path().join("token");
    fs::write(&token, "lapsed\n").unwrap();
    assert_pulls(&hub, &bytes);
    hub.state.is_gated.store(true, SeqCst);
    let error = failure(&mut hub.command(&["pull", "acme/gated"]));
    assert_contains(&error, &[token.to_str().unwrap(), "lapsed", "hf auth login"]);

    fs::write(&token, format!("\u{feff}{}\r\n", TOKEN)).unwrap();
    hub.output(&["pull", "acme/gated"]);
}

#[test]
fn a_rate_limit_is_waited_out_at_every_step() {
    // The mock's commands have no retries, so only a wait of the right length gets through.
    std::thread::scope(|scope| {
        for word in ["/tree/", "/resolve/main/", "/resolve/0", "/store/0"] {
            for header in ["Retry-After: 2", r#"RateLimit: "pages";r=9;t=200, "api";r=0;t=2"#] {
                scope.spawn(move || {
                    let (hub, bytes) = one_gguf();
                    hub.limit(word, header);
                    assert_pulls(&hub, &bytes);
                });
            }
        }
    });
}

#[test]
fn a_rate_limit_of_hours_is_reported_at_once() {
    let (hub, _) = one_gguf();
    hub.limit("/tree/", "Retry-After: 7200");
    assert_contains(&failure(&mut hub.command(&["pull", "acme/flash"])), &["7200 s", "HF_TOKEN"]);
}

#[test]
fn a_very_large_file_is_asked_for_in_bounded_ranges() {
    let (hub, bytes) = one_gguf();
    // More than the store sends at once. The download fails where the real bytes end.
    hub.state.extra_bytes.store(2 << 30, SeqCst);
    failure(&mut hub.command(&["pull", "acme/flash"]));
    assert_eq!(hub.bytes_sent(WEIGHTS), bytes.len());
}

#[test]
fn xet_resumes_a_download_and_sends_no_telemetry() {
    let (hub, bytes) = one_gguf();
    hub.fail_with([Fault::Cut, Fault::Busy, Fault::Busy]);
    failure(&mut hub.command(&["pull", "acme/flash"]));
    hub.state.has_xet.store(true, SeqCst);
    let mut pull = hub.command(&["pull", "acme/flash"]);
    pull.env("HF_XET_TELEMETRY_HEARTBEAT_AFTER", "10ms")
        .env_remove("DO_NOT_TRACK")
        .env_remove("DISABLE_TELEMETRY");
    assert!(pull.output().unwrap().status.success());
    assert_pulls(&hub, &bytes);
    assert_eq!(hub.requests_with("/xorb/"), 1);
    assert_eq!(hub.bytes_sent(WEIGHTS), bytes.len() / 2);
    assert_eq!(hub.requests_with("telemetry"), 0);
}

#[test]
fn http_serves_where_xet_is_blocked_or_turned_off() {
    let (hub, bytes) = one_gguf();
    hub.state.has_xet.store(true, SeqCst);
    let output = hub.command(&["pull", "acme/other"]).env("HF_HUB_DISABLE_XET", "True").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(hub.requests_with("xet"), 0);

    hub.state.is_xet_blocked.store(true, SeqCst);
    assert_pulls(&hub, &bytes);
    assert!(hub.requests_with("xet") > 0);
}

#[test]
fn offline_nothing_is_asked() {
    let (hub, _) = one_gguf();
    let error = failure(hub.command(&["pull", "acme/flash"]).env("HF_HUB_OFFLINE", "yes\r"));
    assert_contains(&error, &["HF_HUB_OFFLINE"]);
    assert_eq!(hub.requests_with("/"), 0);
}

#[test]
fn the_library_downloads_from_inside_an_async_runtime() {
    const NAME: &str = "hub::transport::the_library_downloads_from_inside_an_async_runtime";
    if std::env::var_os("IS_CHILD_TEST").is_some() {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let load = async { ruminate::Runtime::load("acme/flash", &ruminate::Options::default()).map(drop) };
        return runtime.block_on(runtime.spawn(load)).unwrap().unwrap();
    }
    // Only another process can have the mock's variables.
    let (hub, bytes) = one_gguf();
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    hub.point(child.args(["--exact", NAME]).env("IS_CHILD_TEST", "1"));
    let output = child.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(hub.bytes_sent(WEIGHTS), bytes.len());
}
