//! Keys, origins and logs.

use serde_json::json;
use ureq::http::Request;

use crate::support::dialogue::{CHAT, ask};
use crate::support::files::path_str;
use crate::support::server::{Server, assert_contains, ruminate, wait_for};
use crate::support::sockets::raw_get;

/// The status, and the origin that the response allows.
fn call(server: &Server, method: &str, path: &str, headers: &[(&str, &str)]) -> (u16, Option<String>) {
    let request = headers.iter().fold(
        Request::builder().method(method).uri(format!("{}{path}", server.url)),
        |request, &(name, value)| request.header(name, value),
    );
    let response = match method {
        "POST" => server.agent.run(request.body(ask("Hi", json!({"max_tokens": 1})).to_string()).unwrap()),
        _ => server.agent.run(request.body(()).unwrap()),
    };
    let response = response.unwrap();
    let allowed = response.headers().get("access-control-allow-origin");
    (response.status().as_u16(), allowed.map(|origin| origin.to_str().unwrap().to_owned()))
}

#[test]
fn the_key_guards_every_route_but_health() {
    let server = Server::spawn(
        ruminate(&["serve", "--port", "0"])
            .env("RUMINATE_API_KEY", "sesame\r")
            .env("RUMINATE_NO_PREWARM", "1"),
    );
    assert!(server.url.starts_with("http://127.0.0.1:"));
    assert_eq!(call(&server, "GET", "/health", &[]).0, 200);
    for (method, path) in [
        ("GET", "/metrics"),
        ("GET", "/v1/models"),
        ("GET", "/other"),
        ("POST", CHAT),
        ("POST", "/tokenize"),
        ("POST", "/v1/messages"),
    ] {
        for headers in [&[][..], &[("authorization", "Bearer sesam")], &[("x-api-key", "")]] {
            assert_eq!(call(&server, method, path, headers).0, 401, "{path}");
        }
    }
    for header in [("authorization", "bearer sesame"), ("x-api-key", "sesame")] {
        assert_eq!(call(&server, "POST", CHAT, &[header]).0, 200);
    }
}

#[test]
fn only_listed_origins_may_drive_the_server() {
    let server = Server::start(&["--cors-origin", "http://localhost:3000/"]);
    let page = "http://localhost:3000";
    for origin in ["http://page.example", "null"] {
        assert_eq!(
            call(&server, "POST", CHAT, &[("origin", origin), ("content-type", "text/plain")]),
            (403, None)
        );
    }
    assert_eq!(
        call(&server, "OPTIONS", CHAT, &[("origin", page), ("access-control-request-method", "POST")]),
        (200, Some(page.into()))
    );
    assert_eq!(call(&server, "POST", CHAT, &[("origin", page)]), (200, Some(page.into())));
}

#[test]
fn prompts_are_logged_only_if_asked_for_and_then_on_one_line() {
    for (flags, expected) in [(&[][..], false), (&["--log-prompts"], true)] {
        let server = Server::start(flags);
        server.post(CHAT, ask("my\nsecret\x1b", json!({"max_tokens": 1, "a\nforged line": 1})));
        wait_for("the request's log line", || server.log().contains("generated=1"));
        assert_eq!(server.log().contains(r"my\nsecret"), expected);
        assert!(!server.log().contains("\nsecret"));
        assert_contains(&server.log(), &[r"a\nforged line"]);
    }
}

#[test]
fn a_keyless_server_on_loopback_answers_to_no_public_name() {
    let server = Server::start(&["--allowed-host", "LLM.example"]);
    for (host, status) in [
        ("page.example", "403"),
        ("localhost.page.example:8080", "403"),
        ("localhost:8080", "200"),
        ("[::1]:8080", "200"),
        ("host.docker.internal", "200"),
        ("llm.example:443", "200"),
    ] {
        assert_eq!(&raw_get(&server.url, "/v1/models", &format!("Host: {host}"))[9..12], status, "{host}");
    }
}

#[test]
fn a_setting_that_would_not_mean_what_it_looks_like_is_refused_at_start() {
    let folder = tempfile::TempDir::new().unwrap();
    let cache = folder.path().join("cache");
    for (flag, value, advice) in [
        ("--cache-disk", "20", "20GB"),
        ("--cache-disk", "0", "unit"),
        ("--max-request-size", "32", "32MB"),
        ("--api-key", "\r", "blank"),
        ("--api-key", "", "blank"),
        ("--cors-origin", "localhost:3000", "scheme"),
        ("--chat-template", "~nobody/t.jinja", "in full"),
        ("--max-choices", "0", "1.."),
        ("--io-timeout", "0", "seconds"),
    ] {
        // With a model that does not exist, a setting that slips through ends the run with another error.
        let model = ["--model", "/no/such/model", "--cache-dir", path_str(&cache)];
        let output = ruminate(&["serve", "--port", "0", flag, value]).args(model).output().unwrap();
        assert_contains(&String::from_utf8_lossy(&output.stderr), &[flag, advice]);
        assert!(!output.status.success() && !cache.exists(), "{flag} {value}");
    }
}

#[test]
fn a_path_from_an_environment_file_is_expanded_as_a_shell_would() {
    for given in ["~/kv\r", "$HOME/kv"] {
        let home = tempfile::TempDir::new().unwrap();
        let mut command = ruminate(&["serve", "--port", "0"]);
        command.current_dir(home.path()).env("HOME", home.path()).env("RUMINATE_CACHE_DIR", given);
        let _server = Server::spawn(&mut command);
        let made: Vec<_> = home.path().read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(made, ["kv"]);
    }
}
