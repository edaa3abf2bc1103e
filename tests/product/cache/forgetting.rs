//! `DELETE /cache`: what goes, from memory and from the folder, and what stays.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use ruminate::{ChatRequest, Message, Options, Runtime};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::dialogue::{CHAT, Dialogue, PICK, RECALL, ask, cached, count, message, tool, user};
use crate::support::files::{HYBRID_DENSE, checkpoint, path_str, read_json};
use crate::support::protocols::{COMPLETIONS, RESPONSES, merged, warning_params};
use crate::support::server::{Server, assert_contains, shut_down, wait_for};
use crate::support::sockets::connect;

const KEYS: [&str; 4] = ["--api-key", "first", "--api-key", "second"];
/// A server without keys takes any.
const ANYONE: &str = "anyone";

fn serve(folder: &TempDir, flags: &[&str]) -> Server {
    Server::start(&[&["--cache-dir", path_str(folder.path())], flags].concat())
}

fn try_forget(server: &Server, key: &str, query: &str) -> (u16, Value) {
    let request = server.agent.delete(format!("{}/cache{query}", server.url)).header("x-api-key", key);
    let mut response = request.call().unwrap();
    (response.status().as_u16(), response.body_mut().read_json().unwrap())
}

#[track_caller]
fn forget(server: &Server, key: &str, query: &str) {
    assert_eq!(try_forget(server, key, query), (200, json!({"object": "cache", "deleted": true})));
}

/// Every file in the folder but the lock, which is empty.
fn files(folder: &Path) -> BTreeSet<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let within = |path: PathBuf| if path.is_dir() { files(&path) } else { [path].into() };
    paths.flat_map(within).filter(|path| !path.ends_with("lock")).collect()
}

#[track_caller]
fn assert_empty(folder: &TempDir) {
    assert_eq!(files(folder.path()), BTreeSet::new());
}

/// Leaves pages, ledger entries and a stored response. Returns the response.
fn converse(server: &Server, key: &str, salt: Option<&str>) -> Value {
    let body =
        json!({"input": PICK.repeat(20), "max_output_tokens": 40, "temperature": 0, "cache_salt": salt});
    let (status, response) = server.post_as(key, RESPONSES, body);
    assert_eq!(status, 200, "{response}");
    response
}

fn is_cached(response: &Value) -> bool {
    response["timings"]["cache_n"] != 0
}

fn is_stored(server: &Server, key: &str, response: &Value, salt: Option<&str>) -> bool {
    let id = response["id"].as_str().unwrap();
    let url = format!("{}{RESPONSES}/{id}?cache_salt={}", server.url, salt.unwrap_or_default());
    server.agent.get(url).header("x-api-key", key).call().unwrap().status() == 200
}

fn hybrid_flags(model: &Path) -> [&str; 4] {
    ["--model", path_str(model), "--chat-template", "glm-4.7"]
}

#[test]
fn without_a_salt_nothing_is_left_in_memory_or_in_the_folder_of_any_model() {
    let folder = TempDir::new().unwrap();
    let server = serve(&folder, &[]);
    let earlier = converse(&server, ANYONE, Some("earlier"));
    shut_down(server);

    let server = serve(&folder, &hybrid_flags(&checkpoint(HYBRID_DENSE)));
    let response = converse(&server, ANYONE, None);
    server.wait_until_idle();
    let stores = ["ledger_bytes", "tokenized_bytes", "snapshots", "disk_bytes"];
    wait_for("every store to hold something", || stores.iter().all(|name| server.metric(name) > 0));
    forget(&server, ANYONE, "");
    assert_empty(&folder);
    assert_eq!(stores.map(|name| server.metric(name)), [0; 4]);
    assert_eq!(serde_json::from_str::<Value>(&server.get("/status")).unwrap()["memory"]["cached_tokens"], 0);
    assert!(!is_stored(&server, ANYONE, &response, None));
    assert!(!is_stored(&server, ANYONE, &earlier, Some("earlier")));
    assert!(!is_cached(&converse(&server, ANYONE, None)));
    assert!(is_cached(&converse(&server, ANYONE, None)), "the cache works on");
}

#[test]
fn a_salt_goes_under_every_model_and_dtype_and_other_salts_stay() {
    let folder = TempDir::new().unwrap();
    let server = serve(&folder, &[]);
    let staying = [None, Some("stays")].map(|salt| (salt, converse(&server, ANYONE, salt)));
    server.wait_until_idle();
    shut_down(server);
    let before = files(folder.path());
    for flags in [&hybrid_flags(&checkpoint(HYBRID_DENSE))[..], &["--dtype", "f32"]] {
        let server = serve(&folder, flags);
        converse(&server, ANYONE, Some("a b&c"));
        shut_down(server);
    }
    let server = serve(&folder, &[]);
    converse(&server, ANYONE, Some("a b&c"));
    forget(&server, ANYONE, "?cache_salt=a%20b%26c");
    assert_eq!(files(folder.path()), before);
    assert!(!is_cached(&converse(&server, ANYONE, Some("a b&c"))));
    for (salt, response) in &staying {
        assert!(is_stored(&server, ANYONE, response, *salt) && is_cached(&converse(&server, ANYONE, *salt)));
    }

    forget(&server, ANYONE, "?cache_salt=");
    assert!(!is_cached(&converse(&server, ANYONE, None)));
    assert!(is_cached(&converse(&server, ANYONE, Some("stays"))));
}

#[test]
fn a_key_forgets_all_its_salts_and_nothing_of_another_key_also_after_a_restart() {
    let salts = [None, Some("one"), Some("key:second:")];
    for restarts in [false, true] {
        let folder = TempDir::new().unwrap();
        let server = serve(&folder, &[&KEYS[..], &["--no-prewarm"]].concat());
        let kept = salts.map(|salt| converse(&server, "second", salt));
        shut_down(server);
        let before = files(folder.path());

        let mut server = serve(&folder, &KEYS);
        let gone = salts.map(|salt| converse(&server, "first", salt));
        if restarts {
            shut_down(server);
            server = serve(&folder, &KEYS);
        }
        assert_eq!(try_forget(&server, "wrong", "").0, 401);
        forget(&server, "first", "?cache_salt=one");
        assert!(
            is_stored(&server, "first", &gone[0], None) && !is_stored(&server, "first", &gone[1], salts[1])
        );
        forget(&server, "first", "");
        assert_eq!(files(folder.path()), before);
        for (index, salt) in salts.into_iter().enumerate() {
            assert!(!is_stored(&server, "first", &gone[index], salt));
            assert!(is_stored(&server, "second", &kept[index], salt));
            assert!(!is_cached(&converse(&server, "first", salt)));
            assert!(is_cached(&converse(&server, "second", salt)));
        }
    }
}

#[test]
fn reasoning_miss_reports_and_remembered_tools_are_forgotten() {
    let server = Server::start(&["--restore-reasoning", "--clear-thinking", "false"]);
    let keyed = |fields| merged(json!({"prompt_cache_key": "k", "max_output_tokens": 1}), fields);
    server.post(RESPONSES, keyed(json!({"input": [user("Hi")], "tools": [tool("add")]})));
    let summary =
        keyed(json!({"input": [user("Hi"), {"role": "assistant", "content": "Hello"}, user("Sum up")]}));
    assert_eq!(warning_params(&server.post(RESPONSES, &summary)), ["tools"]);
    let mut dialogue = Dialogue::new(json!({}));
    dialogue.say(&server, PICK);
    dialogue.messages()[1]["reasoning_content"].take();
    assert_contains(server.post("/tokenize", &dialogue.0)["prompt"].as_str().unwrap(), &["The secret is"]);

    forget(&server, ANYONE, "?cache_salt=");
    assert_eq!(server.metric("tokenized_bytes"), 0);
    let reply = dialogue.say(&server, RECALL);
    assert_eq!(message(&reply)["content"], "I do not remember.");
    assert!(cached(&reply) == 0 && reply["cache_miss"].is_null(), "{reply}");
    assert_eq!(warning_params(&server.post(RESPONSES, &summary)), [""; 0]);
}

#[test]
fn a_reply_that_was_running_ends_whole_and_brings_nothing_back() {
    const TOKENS: usize = 3000;
    let hybrid = checkpoint(HYBRID_DENSE);
    let hybrid = [&hybrid_flags(&hybrid)[..], &["--ctx", "4096"]].concat();
    for (flags, query) in [(&[][..], ""), (&hybrid, "?cache_salt=s")] {
        let folder = TempDir::new().unwrap();
        let server = serve(&folder, flags);
        let body = json!({"input": PICK, "ignore_eos": true, "max_output_tokens": TOKENS, "cache_salt": "s"});
        let events = server.stream(RESPONSES, body);
        wait_for("a page on disk", || server.metric("disk_bytes") > 0);
        forget(&server, ANYONE, query);
        assert_empty(&folder);
        let response = &events.last().unwrap()["response"];
        assert_eq!(count(&response["usage"]["output_tokens"]), TOKENS);
        assert_eq!(response["store"], false, "the reply had ended before the cache was forgotten");
        server.wait_until_idle();
        assert_eq!(["ledger_bytes", "tokenized_bytes", "snapshots"].map(|name| server.metric(name)), [0; 3]);
        shut_down(server);
        assert_empty(&folder);
    }
}

#[test]
fn a_prefill_that_was_running_is_answered_and_brings_nothing_back() {
    let folder = TempDir::new().unwrap();
    let server = serve(&folder, &[]);
    let body = ask(&PICK.repeat(600), json!({"prompt_cache_options": {"prewarm": true}, "cache_salt": "s"}));
    std::thread::scope(|scope| {
        scope.spawn(|| server.post(CHAT, body));
        wait_for("a page on disk", || server.metric("disk_bytes") > 0);
        forget(&server, ANYONE, "?cache_salt=s");
    });
    shut_down(server);
    assert_empty(&folder);
}

#[test]
fn whatever_requests_overlap_with_forgetting_the_next_one_finds_it_all() {
    let folder = TempDir::new().unwrap();
    let server = serve(&folder, &KEYS);
    std::thread::scope(|scope| {
        let chat = |client: usize| {
            for number in 0..15 {
                converse(&server, "first", Some(&format!("{client} {number}")));
            }
        };
        let clients = [0, 1, 2].map(|client| scope.spawn(move || chat(client)));
        while !clients.iter().all(|client| client.is_finished()) {
            forget(&server, "first", "");
        }
    });
    forget(&server, "first", "");
    assert_empty(&folder);
    shut_down(server);
    assert_empty(&folder);
}

#[test]
fn what_eviction_has_left_of_a_hybrids_conversation_goes_too() {
    let folder = TempDir::new().unwrap();
    let model = checkpoint(HYBRID_DENSE);
    let flags = [&hybrid_flags(&model)[..], &["--cache-disk", "1MB", "--ctx", "4096"]].concat();
    for token in 1..5 {
        let server = serve(&folder, &flags);
        for len in [300, 700, 1500] {
            server.post(COMPLETIONS, json!({"prompt": vec![token; len], "max_tokens": 2, "cache_salt": "s"}));
            server.wait_until_idle();
        }
        shut_down(server);
    }
    forget(&serve(&folder, &flags), ANYONE, "?cache_salt=s");
    assert_empty(&folder);
}

#[test]
fn a_request_that_may_have_meant_one_salt_forgets_nothing() {
    let server = Server::start(&[]);
    converse(&server, ANYONE, None);
    for query in ["?salt=a", "?cache-salt=a", "?Cache_salt=a", "?a", "?=a", "?cache_salt=&cache_salt=a"] {
        let (status, refusal) = try_forget(&server, ANYONE, query);
        assert_eq!((status, &refusal["error"]["param"]), (400, &json!("cache_salt")), "{query}");
    }
    let with_body = server.agent.delete(format!("{}/cache", server.url)).force_send_body();
    assert_eq!(with_body.send(r#"{"cache_salt": "a"}"#).unwrap().status(), 400);
    assert_eq!(try_forget(&server, ANYONE, "/a").0, 404);
    assert!(is_cached(&converse(&server, ANYONE, None)));
}

#[test]
fn a_page_of_another_origin_forgets_nothing() {
    use std::io::Read;
    let server = Server::start(&[]);
    converse(&server, ANYONE, None);
    let foreign = "Host: localhost\r\nOrigin: http://other.example";
    for (method, headers, status) in [
        ("DELETE", foreign, "403"),
        ("DELETE", "Host: other.example\r\nOrigin: http://other.example", "403"),
        ("OPTIONS", &format!("{foreign}\r\nAccess-Control-Request-Method: DELETE"), "200"),
        ("POST", "Host: localhost\r\nX-HTTP-Method-Override: DELETE", "405"),
        ("GET", "Host: localhost", "405"),
    ] {
        let request = format!("{method} /cache HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\r\n");
        let mut answer = String::new();
        connect(&server.url, &request).read_to_string(&mut answer).unwrap();
        assert!(&answer[9..12] == status && !answer.contains("allow-origin"), "{answer}");
    }
    assert!(is_cached(&converse(&server, ANYONE, None)));
}

#[test]
fn responses_that_the_server_does_not_serve_are_deleted_too() {
    for is_store_off in [true, false] {
        let folder = TempDir::new().unwrap();
        let server = serve(&folder, &KEYS);
        converse(&server, "first", Some("s"));
        shut_down(server);
        if !is_store_off {
            fs::remove_file(files(&folder.path().join("responses/v1/links")).first().unwrap()).unwrap();
        }
        let size = if is_store_off { "0MB" } else { "10MB" };
        forget(&serve(&folder, &[&KEYS[..], &["--response-store", size]].concat()), "first", "");
        assert_empty(&folder);
    }
}

#[test]
fn a_file_that_cannot_be_deleted_is_an_error_until_it_is_gone() {
    for store in ["v1/pages", "v1/ledger", "responses/v1/links"] {
        let folder = TempDir::new().unwrap();
        let server = serve(&folder, &[]);
        converse(&server, ANYONE, Some("s"));
        shut_down(server);

        let server = serve(&folder, &[]);
        // Permissions would not stop root, but nobody can unlink a folder.
        let file = files(&folder.path().join(store)).pop_first().unwrap();
        let bytes = fs::read(&file).unwrap();
        fs::remove_file(&file).unwrap();
        fs::create_dir(&file).unwrap();
        for _ in 0..2 {
            let (status, refusal) = try_forget(&server, ANYONE, "?cache_salt=s");
            assert_eq!((status, &refusal["error"]["code"]), (500, &json!("not_deleted")), "{store}");
        }
        fs::remove_dir(&file).unwrap();
        fs::write(&file, bytes).unwrap();
        forget(&server, ANYONE, "?cache_salt=s");
        assert_empty(&folder);
    }
}

#[test]
fn an_earlier_releases_files_go_with_their_salt_under_the_loaded_model() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let released = root.join("tests/released/924bc99");
    let folder = TempDir::new().unwrap();
    for file in files(&released.join("cache-keyed")) {
        let copy = folder.path().join(file.strip_prefix(released.join("cache-keyed")).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::copy(file, copy).unwrap();
    }
    let before = files(folder.path());
    let request = &read_json(&released.join("next-turn-keyed.json"))["request"];
    let server = serve(&folder, &["--model", path_str(&root.join("models/demo")), "--device", "cpu"]);
    forget(&server, ANYONE, "?cache_salt=other");
    assert_eq!(files(folder.path()), before);
    forget(&server, ANYONE, &format!("?cache_salt={}", request["cache_salt"].as_str().unwrap_or_default()));
    assert_empty(&folder);
}

/// The file is spelled out from the documented format. Records of version 1 must open in every release.
#[test]
fn a_roots_record_has_the_documented_bytes_and_comes_back_if_it_is_removed() {
    let folder = TempDir::new().unwrap();
    let server = serve(&folder, &KEYS);
    let roots = folder.path().join("v1/roots");
    let owner = format!("key:{}:", blake3::hash(b"first"));
    for _ in 0..2 {
        server.post_as("first", CHAT, ask(PICK, json!({"cache_salt": "s"})));
        wait_for("the record", || files(&roots).iter().any(|file| file.extension().is_none()));
        let file = files(&roots).pop_first().unwrap();
        let root = blake3::Hash::from_hex(file.file_name().unwrap().as_encoded_bytes()).unwrap();
        let [owner, salt] = [owner.clone(), format!("{owner}s")].map(|text| blake3::hash(text.as_bytes()));
        let body =
            [b"RUMINATE", &[1, 0, 0, 0][..], root.as_bytes(), owner.as_bytes(), &[0; 4], salt.as_bytes()]
                .concat();
        assert_eq!(fs::read(&file).unwrap(), [&body[..], blake3::hash(&body).as_bytes()].concat());
        fs::remove_file(file).unwrap();
    }
}

#[test]
fn past_4096_salts_an_owner_loses_its_oldest_and_no_other_owner_loses_any() {
    let folder = TempDir::new().unwrap();
    let mut options = Options::default();
    options.cache_dir = Some(folder.path().into());
    let runtime = Runtime::load("demo", &options).unwrap();
    let is_cached = |runtime: &Runtime, salt: &str| {
        let mut request = ChatRequest::new([Message::user(PICK)]);
        request.cache_salt = Some(salt.into());
        runtime.chat(request).unwrap().wait().unwrap().usage.cached_tokens > 0
    };
    let salts = ["key:quiet:", "key:busy:old"];
    assert_eq!(salts.map(|salt| is_cached(&runtime, salt)), [false; 2]);
    for number in 0..4500 {
        runtime.tokenize_salted("a", Some(&format!("key:busy:{number}"))).unwrap();
    }
    drop(runtime);
    assert!(files(&folder.path().join("v1/roots")).len() <= 4096);

    let runtime = Runtime::load("demo", &options).unwrap();
    assert_eq!(salts.map(|salt| is_cached(&runtime, salt)), [true, false]);
    assert!(runtime.forget_owner("key:busy").is_err());
    runtime.forget_owner("busy").unwrap();
    runtime.forget_salt("key:quiet:").unwrap();
    assert_empty(&folder);
}
