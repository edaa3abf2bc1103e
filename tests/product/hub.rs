//! Downloads, from a mock hub on loopback.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::files::{Copy, FLASH, Gguf, checkpoint};
use crate::references::assert_serves;
use crate::server::{Server, assert_names, failure, ruminate};

type Files = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
struct State {
    /// The files that were asked for whole.
    downloads: Mutex<Vec<String>>,
    cuts_weights: AtomicBool,
    damages_weights: AtomicBool,
    stalls_in_weights: AtomicBool,
    is_down: AtomicBool,
    is_gated: AtomicBool,
    has_new_commit: AtomicBool,
}

struct Hub {
    url: String,
    home: TempDir,
    state: Arc<State>,
}

impl Hub {
    fn with(files: Files) -> Self {
        let server = tiny_http::Server::http("127.0.0.1:0").unwrap();
        let url = format!("http://{}", server.server_addr());
        let state = Arc::<State>::default();
        let shared = state.clone();
        std::thread::spawn(move || {
            for request in server.incoming_requests() {
                answer(request, &files, &shared);
            }
        });
        Self { url, home: TempDir::new().unwrap(), state }
    }

    fn run(&self, command: &str, model: &str) -> Command {
        let mut command = ruminate(&[command, "--model", model, "--dtype", "f32"]);
        for (name, _) in std::env::vars() {
            if name.starts_with("HF_") || name.to_lowercase().ends_with("_proxy") {
                command.env_remove(name);
            }
        }
        command
            .env("HF_ENDPOINT", &self.url)
            .env("HF_HOME", self.home.path())
            .env("HF_HUB_DISABLE_TELEMETRY", "1")
            .env("RUMINATE_PORT", "0");
        command
    }

    fn serve(&self, model: &str) -> Server {
        Server::spawn(&mut self.run("serve", model))
    }

    fn downloads(&self) -> Vec<String> {
        self.state.downloads.lock().unwrap().clone()
    }
}

fn answer(request: tiny_http::Request, files: &Files, state: &State) {
    let revision_and_name = request.url().split_once("/resolve/").map_or("", |(_, rest)| rest);
    let name = revision_and_name.split_once('/').map_or("", |(_, name)| name).to_owned();
    let range = request.headers().iter().find(|header| header.field.equiv("range"));
    let end = range.and_then(|range| range.value.as_str().rsplit('-').next()?.parse::<usize>().ok());
    let listing: Vec<_> = files
        .iter()
        .map(
            |(path, bytes)| json!({"type": "file", "oid": "0", "size": bytes.len(), "path": path, "lfs": {}}),
        )
        .collect();
    let (status, mut body) = match files.get(&name) {
        _ if state.is_down.load(SeqCst) => (404, Vec::new()),
        _ if request.url().contains("/tree/") => (200, json!(listing).to_string().into_bytes()),
        _ if state.is_gated.load(SeqCst) => (401, Vec::new()),
        Some(bytes) => match end {
            Some(end) => (206, bytes[..bytes.len().min(end + 1)].to_vec()),
            None => (200, bytes.clone()),
        },
        None => (404, Vec::new()),
    };
    let is_get = *request.method() == tiny_http::Method::Get;
    if is_get && status == 200 {
        state.downloads.lock().unwrap().push(name.clone());
    }
    let is_weights = is_get && status == 200 && name.starts_with("model");
    if is_weights && state.damages_weights.load(SeqCst) {
        *body.last_mut().unwrap() ^= 1;
    }
    let is_cut = is_weights && state.cuts_weights.load(SeqCst);
    let sent = if is_cut { &body[..body.len() / 2] } else { &body[..] };
    let length = sent.len();
    let digest = Sha256::digest(files.get(&name).map_or(&[][..], Vec::as_slice));
    let etag: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
    let commit = if state.has_new_commit.load(SeqCst) { "8" } else { "7" }.repeat(40);
    let head = format!(
        "HTTP/1.1 {status} -\r\nContent-Length: {length}\r\nETag: \"{etag}\"\r\nX-Repo-Commit: {commit}\r\n\
         Connection: close\r\n\r\n"
    );
    let response = [head.as_bytes(), if is_get { sent } else { &[] }].concat();
    let mut writer = request.into_writer();
    if is_weights && state.stalls_in_weights.load(SeqCst) {
        writer.write_all(&response[..response.len() / 2]).and_then(|()| writer.flush()).unwrap();
        // The connection stays open, and silent.
        return std::mem::forget(writer);
    }
    // The client may have hung up.
    let _ = writer.write_all(&response).and_then(|()| writer.flush());
}

fn folder(copy: &Copy) -> Files {
    let mut files = Files::new();
    for entry in copy.folder().read_dir().unwrap().flatten() {
        files.insert(entry.file_name().into_string().unwrap(), std::fs::read(entry.path()).unwrap());
    }
    files.remove("model.gguf");
    files
}

#[test]
fn sharded_safetensors_download_once_and_then_need_no_network() {
    let shard = |name: &str| if name.contains("mlp") { "a.safetensors" } else { "b.safetensors" };
    let hub = Hub::with(folder(&Copy::of(&checkpoint(FLASH)).sharded(shard)));
    assert_serves(&hub.serve("acme/flash"), FLASH);
    assert!(hub.home.path().join("hub/models--acme--flash/refs/main").exists());
    assert!(!hub.downloads().contains(&"expected.json".to_owned()));
    hub.state.is_down.store(true, SeqCst);
    assert_serves(&hub.serve("acme/flash"), FLASH);
    assert_names(&failure(&mut hub.run("chat", "acme/other")), &["acme/other", "check the name"]);
}

#[test]
fn among_ggufs_the_default_is_named_and_an_unknown_one_lists_the_rest() {
    let mut files = Files::from([
        ("m-Q8_0.gguf".into(), Gguf::of("GLM-4.7").bytes()),
        ("m-Q4_K_M.gguf".into(), Gguf::of(FLASH).bytes()),
    ]);
    files.extend(Gguf::of("GLM-4.5-Air").split("UD-Q4_K_XL/m-UD-Q4_K_XL"));
    let hub = Hub::with(files);
    let server = hub.serve("acme/many");
    assert_serves(&server, FLASH);
    assert_names(&server.log(), &["using m-Q4_K_M.gguf"]);
    assert_serves(&hub.serve("acme/many:q8_0"), "GLM-4.7");
    assert_serves(&hub.serve("acme/many:UD-Q4_K_XL"), "GLM-4.5-Air");
    assert_names(&failure(&mut hub.run("chat", "acme/many:Q9")), &["Q9", "Q4_K_M", "Q8_0", "UD-Q4_K_XL"]);
}

#[test]
fn an_interrupted_download_leaves_nothing_that_looks_whole() {
    for files in [
        folder(&Copy::of(&checkpoint(FLASH))),
        Files::from([("model-F32.gguf".into(), Gguf::of(FLASH).bytes())]),
    ] {
        let hub = Hub::with(files);
        hub.state.cuts_weights.store(true, SeqCst);
        assert_names(&failure(&mut hub.run("chat", "acme/flash")), &["model", "run the command again"]);
        hub.state.cuts_weights.store(false, SeqCst);
        assert_serves(&hub.serve("acme/flash"), FLASH);
    }
}

#[test]
fn what_cannot_be_run_is_refused_before_its_weights_are_downloaded() {
    let mut gguf = Gguf::of(FLASH);
    gguf.set("deepseek2.expert_group_count", 8);
    let unknown = Copy::of(&checkpoint(FLASH))
        .edit_json("config.json", |config| config["model_type"] = "glm5_next".into());
    let mlx = Copy::of(&checkpoint(FLASH))
        .edit_json("config.json", |config| config["quantization"] = json!({"group_size": 64, "bits": 4}));
    for (files, word) in [
        (folder(&unknown), "glm5_next"),
        (folder(&mlx), "MLX"),
        (Files::from([("model-F32.gguf".into(), gguf.bytes())]), "group"),
    ] {
        let hub = Hub::with(files);
        assert_names(&failure(&mut hub.run("chat", "acme/new")), &[word]);
        assert!(!hub.downloads().iter().any(|name| name.starts_with("model")), "{:?}", hub.downloads());
    }
}

#[test]
fn a_download_that_is_damaged_or_stalls_is_reported_and_not_kept() {
    let hub = Hub::with(folder(&Copy::of(&checkpoint(FLASH))));
    for (fault, words) in
        [(&hub.state.damages_weights, "SHA-256"), (&hub.state.stalls_in_weights, "download failed")]
    {
        fault.store(true, SeqCst);
        let error = failure(hub.run("chat", "acme/tiny").env("HF_HUB_DOWNLOAD_TIMEOUT", "3"));
        assert_names(&error, &["model.safetensors", words, "run the command again"]);
        fault.store(false, SeqCst);
    }
    hub.serve("acme/tiny");
    assert_eq!(hub.downloads().iter().filter(|name| *name == "model.safetensors").count(), 3);
}

#[test]
fn a_quant_is_found_inside_a_name_and_after_a_commit_and_is_never_a_draft_head() {
    let hub = Hub::with(Files::from([
        ("MTP/mtp-m-Q8_0.gguf".into(), b"no model".to_vec()),
        ("Q8_0/some-model-Q8_0.gguf".into(), Gguf::of("GLM-4.7").bytes()),
        ("m-Q4_K_M-imat.gguf".into(), Gguf::of(FLASH).bytes()),
    ]));
    assert_serves(&hub.serve("acme/many:Q4_K_M"), FLASH);
    hub.state.has_new_commit.store(true, SeqCst);
    assert_serves(&hub.serve("acme/many:Q8_0"), "GLM-4.7");
    hub.state.is_down.store(true, SeqCst);
    assert_serves(&hub.serve("acme/many:Q4_K_M"), FLASH);
}

#[test]
fn a_gated_model_names_the_token() {
    let hub = Hub::with(folder(&Copy::of(&checkpoint(FLASH))));
    hub.state.is_gated.store(true, SeqCst);
    assert_names(&failure(&mut hub.run("chat", "acme/flash")), &["gated", "HF_TOKEN"]);
}
