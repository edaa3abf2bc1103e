//! What the server does for its page. `tests/clients/test_page.py` has the page itself, in a browser.

use serde_json::{Value, json};

use crate::server::{Server, assert_names};
use crate::wire::raw_get;

fn html(server: &Server, text: &str) -> Value {
    server.post("/page/markdown", json!({"text": text}))["html"].clone()
}

#[test]
fn the_page_needs_no_key_but_what_it_shows_does() {
    let server = Server::start(&["--api-key", "sesame"]);
    let page = raw_get(&server.url, "/", "Host: localhost");
    assert_names(&page, &["200 OK", "content-security-policy: default-src 'none'", "<title>ruminate"]);
    assert_names(&raw_get(&server.url, "/status", "Host: localhost"), &["401"]);
    assert_eq!(server.try_post("/page/markdown", json!({"text": ""})).0, 401);
}

#[test]
fn only_the_servers_own_origin_counts_as_its_page() {
    let server = Server::start(&[]);
    for (host, origin, status) in [
        ("localhost:8080", "http://localhost:8080", "200"),
        ("localhost:8080", "http://localhost:3000", "403"),
        ("page.example:8080", "http://page.example:8080", "403"),
    ] {
        let headers = format!("Host: {host}\r\nOrigin: {origin}");
        assert_eq!(&raw_get(&server.url, "/status", &headers)[9..12], status, "{origin}");
    }
}

#[test]
fn markdown_can_run_nothing_and_load_nothing() {
    let server = Server::start(&[]);
    let link =
        |attributes| format!("<p><a {attributes}target=\"_blank\" rel=\"noopener noreferrer\">a</a></p>\n");
    for (text, expected) in [
        ("**a** `<b>`", "<p><strong>a</strong> <code>&lt;b&gt;</code></p>\n".into()),
        ("a <img src=x onerror=f()>", "<p>a &lt;img src=x onerror=f()&gt;</p>\n".into()),
        ("<script>f()</script>", "<pre><code>&lt;script&gt;f()&lt;/script&gt;</code></pre>\n".into()),
        ("![a](http://b.example/c.png)", link("href=\"http://b.example/c.png\" ")),
        ("[a](JavaScript:f())", link("")),
        ("[a](data:text/html,b)", link("")),
        ("[a](/v1/models)", link("")),
    ] {
        assert_eq!(html(&server, text), expected);
    }
    for beyond_limits in [">".repeat(100_000), "a".repeat(300_000)] {
        assert_eq!(html(&server, &beyond_limits), Value::Null);
    }
}
