//! Clients that stall, leave, or come at a bad time. None holds up another, and each gets the true reason.

use std::io::{BufRead, BufReader, Read};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use clap::{Args, FromArgMatches};
use ruminate::Options;
use ruminate::server::{App, Catalog, Models, ServerSettings, serve};
use serde_json::{Value, json};

use crate::support::dialogue::{CHAT, ask, message};
use crate::support::protocols::{COMPLETIONS, MESSAGES, RESPONSES, merged, of_type, request};
use crate::support::server::{Server, assert_contains, ruminate, wait_for};
use crate::support::sockets::{connect, post_unread, raw_get, read_until_closed};

/// A server whose log is read up to a line with its address, and no further.
struct UnreadLogServer {
    process: Child,
    url: String,
}

impl UnreadLogServer {
    fn start(command: &mut Command, words: &str) -> Self {
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
        let line = lines.find(|line| line.contains(words)).unwrap();
        let url = line.split(' ').find(|word| word.starts_with("http://")).unwrap().to_owned();
        Self { process, url }
    }

    fn post(&self, path: &str, body: &Value) -> String {
        let body = body.to_string();
        let head = format!("POST {path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {}", body.len());
        read_until_closed(connect(&self.url, &format!("{head}\r\n\r\n{body}")))
    }
}

impl Drop for UnreadLogServer {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

#[test]
fn while_the_model_loads_everything_gets_a_503() {
    // A hub that takes the connection and never answers.
    let hub = TcpListener::bind("127.0.0.1:0").unwrap();
    let home = tempfile::TempDir::new().unwrap();
    let mut command = ruminate(&["serve", "--port", "0", "--model", "some/model"]);
    command.env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap())).env("HF_HOME", home.path());
    command.env("NO_PROXY", "127.0.0.1").env("no_proxy", "127.0.0.1").env_remove("HF_HUB_OFFLINE");
    let mut server = UnreadLogServer::start(&mut command, "loading");
    assert_contains(&raw_get(&server.url, "/health", "Host: localhost"), &["HTTP/1.1 503", "loading"]);
    assert_contains(&server.post(CHAT, &ask("Hi", json!({}))), &["HTTP/1.1 503", "retry-after"]);
    assert!(
        Command::new("sh").arg("-c").arg(format!("kill {}", server.process.id())).status().unwrap().success()
    );
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn health_is_a_503_once_the_engine_has_stopped() {
    let matches = ServerSettings::augment_args(clap::Command::new("test")).get_matches_from(["test"]);
    let models = Models::new(Catalog::new(&["demo".into()], &[]).unwrap(), Options::default(), None);
    let app = Arc::new(App::new(ServerSettings::from_arg_matches(&matches).unwrap(), models));
    let executor = tokio::runtime::Runtime::new().unwrap();
    let listener = executor.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    executor.spawn(serve(listener, app.clone(), std::future::pending()));
    let health = || raw_get(&url, "/health", "Host: localhost");
    app.open().unwrap();
    assert_contains(&health(), &["HTTP/1.1 200"]);
    app.models.close();
    assert_contains(&health(), &["HTTP/1.1 503", "engine_stopped"]);
}

#[test]
fn an_unread_log_stops_no_reply() {
    let server = UnreadLogServer::start(&mut ruminate(&["serve", "--port", "0"]), "listening on");
    // Each logs two lines and 2 KB, until the pipe and then the queue of lines are full.
    let unknown: Value = (0..30).map(|key| (format!("{key:060}"), Value::from(1))).collect();
    let body = ask("Hi", merged(unknown, json!({"max_tokens": 1})));
    for _ in 0..600 {
        assert_contains(&server.post(CHAT, &body), &["HTTP/1.1 200"]);
    }
    assert_contains(&server.post(CHAT, &ask("Say tiger.", json!({}))), &["You said tiger."]);
}

#[test]
fn a_client_that_stalls_is_hung_up_on() {
    let server = Server::start(&["--io-timeout", "0.2"]);
    let silent = connect(&server.url, "");
    let half_a_head = connect(&server.url, "POST /tokenize HTTP/1.1\r\nHost: loc");
    let half_a_body = connect(&server.url, "POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{");
    assert_eq!(read_until_closed(silent), "");
    assert_eq!(read_until_closed(half_a_head), "");
    assert_contains(&read_until_closed(half_a_body), &["HTTP/1.1 408", "--io-timeout"]);
}

#[test]
fn a_stream_that_nobody_reads_is_cancelled() {
    let server = Server::start(&["--io-timeout", "0.5"]);
    // A long name is in every chunk, and the alternatives too, so the socket's buffers soon fill.
    let fields =
        json!({"model": "m".repeat(250), "top_logprobs": 20, "n": 8, "ignore_eos": true, "stream": true});
    let _unread = post_unread(&server, CHAT, &ask("Hi", fields));
    let cancelled =
        || raw_get(&server.url, "/metrics", "Host: localhost").contains(r#"{outcome="cancelled"} 8"#);
    wait_for("the write's deadline", cancelled);
}

#[test]
fn a_malformed_body_is_not_called_too_large() {
    let server = Server::start(&[]);
    let socket =
        connect(&server.url, "POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n");
    assert_contains(&read_until_closed(socket), &["HTTP/1.1 400", "cannot be read"]);
}

#[test]
fn connections_past_the_limit_are_told_so() {
    let server = Server::start(&["--max-connections", "2"]);
    let idle = [connect(&server.url, ""), connect(&server.url, "")];
    let health = || raw_get(&server.url, "/health", "Host: localhost");
    assert_contains(&health(), &["HTTP/1.1 503", "--max-connections"]);
    drop(idle);
    wait_for("a free place", || health().starts_with("HTTP/1.1 200"));
}

#[test]
fn a_long_prefill_is_filled_with_events_that_agents_hear() {
    let server = Server::start(&["--keep-alive", "0.001"]);
    let events = |path, salt| -> Vec<Value> {
        let history = json!([{"role": "user", "content": "stone ".repeat(1500)}]);
        server.stream(path, request(path, history, json!({"max_tokens": 1, "cache_salt": salt}))).collect()
    };
    let responses = events(RESPONSES, "a");
    assert!(of_type(&responses, "response.in_progress").len() > 1);
    assert!(responses.iter().enumerate().all(|(index, event)| event["sequence_number"] == index));
    let messages = events(MESSAGES, "b");
    let pings = messages[1..].iter().take_while(|event| event["type"] == "ping").count();
    assert!((1..=24).contains(&pings), "{pings}");
    if pings == 24 {
        assert_eq!(messages[25]["delta"], json!({"stop_reason": null, "stop_sequence": null}));
    }
    let mut stream = String::new();
    let body = json!({"prompt": vec![5; 1500], "max_tokens": 1, "stream": true});
    server.send(COMPLETIONS, body).into_body().into_reader().read_to_string(&mut stream).unwrap();
    assert!(stream.starts_with(":"), "{stream}");
}

#[test]
fn a_plain_chat_overtakes_slow_schemas() {
    let server = Server::start(&[]);
    let slow = |size: usize| {
        let properties: Value = (0..size).map(|key| (format!("k{key}"), json!({"type": "string"}))).collect();
        let schema = json!({"type": "object", "properties": properties, "additionalProperties": false});
        post_unread(&server, CHAT, &ask("Hi", json!({"json_schema": schema, "max_tokens": 1})))
    };
    let crowd: Vec<_> = (1900..1924).map(slow).collect();
    assert_eq!(message(&server.post(CHAT, ask("Say tiger.", json!({}))))["content"], "You said tiger.");
    let is_answered = |socket: &&TcpStream| {
        socket.set_nonblocking(true).unwrap();
        socket.peek(&mut [0]).is_ok()
    };
    // In one queue with them, the chat would have waited for all but the last few.
    assert!(crowd.iter().filter(is_answered).count() < crowd.len() / 2);
}
