//! What the server does for its page. `tests/clients/test_page.py` has the page itself, in a browser.

use serde_json::{Value, json};

use crate::support::server::{Server, assert_contains};
use crate::support::sockets::raw_get;

fn html(server: &Server, text: &str) -> Value {
    server.post("/page/markdown", json!({"text": text}))["html"].clone()
}

#[test]
fn the_page_needs_no_key_but_what_it_shows_does() {
    let server = Server::start(&["--api-key", "sesame"]);
    let page = raw_get(&server.url, "/", "Host: localhost");
    assert_contains(&page, &["200 OK", "content-security-policy: default-src 'none'", "<title>ruminate"]);
    assert_contains(&raw_get(&server.url, "/status", "Host: localhost"), &["401"]);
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

#[test]
fn long_answers_and_short_rows_are_rendered_whole() {
    let server = Server::start(&[]);
    let block = "| a | b |\n|---|---|\n| 1 | *2* |\n| 3 |\n\n- [c]\n\n";
    let definition = "[c]: http://c.example";
    let one = html(&server, &format!("{block}{definition}"));
    assert_contains(one.as_str().unwrap(), &["<td>3</td><td></td>", "href=\"http://c.example\""]);
    assert_eq!(html(&server, &(block.repeat(2000) + definition)), one.as_str().unwrap().repeat(2000));
}

#[cfg(target_os = "linux")]
#[test]
fn markdown_that_would_expand_is_left_as_text_and_takes_little_memory() {
    let server = Server::start(&[]);
    let peak_kb = || -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
        status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    };
    let before = peak_kb();
    for (prefix, end) in [("", "\n"), ("", "\r\n"), ("", "\r"), ("> ", "\n")] {
        let line = |text: &str| format!("{prefix}{text}{end}");
        let table = line(&"|a".repeat(512)) + &line(&"|-".repeat(512)) + &line("x").repeat(512) + end;
        assert_eq!(html(&server, &table.repeat(50)), Value::Null, "{prefix:?} {end:?}");
    }
    let one_address = format!("[a]: http://a.example/{}\n\n{}", "b".repeat(1000), "[a] ".repeat(500));
    for text in [one_address, "- a\n".repeat(50_000), "*a* ".repeat(50_000)] {
        assert_eq!(html(&server, &text), Value::Null, "{text:.20}");
    }
    assert!(html(&server, &"*a*\n\n".repeat(50_000)).is_string());
    assert!(peak_kb() - before < 50_000, "{} KB", peak_kb() - before);
}
