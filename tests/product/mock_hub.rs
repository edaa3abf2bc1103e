//! A hub on loopback that fails on demand. Like the real one, it redirects to a store under another name.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::files::Copy;
use crate::server::{Server, ruminate};

pub const TOKEN: &str = "made-up";

pub type Files = BTreeMap<String, Vec<u8>>;

/// What goes wrong with one download of weights.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// The connection closes halfway.
    Cut,
    /// It stays open, and silent.
    Stall,
    /// The response claims no more than the half that it has.
    EndsEarly,
    DamagedAndCut,
    Busy,
    IgnoresRange,
}

#[derive(Default)]
pub struct State {
    /// The bytes sent by each download that was no look at a header.
    sent: Mutex<Vec<(String, usize)>>,
    faults: Mutex<VecDeque<Fault>>,
    pub is_down: AtomicBool,
    pub is_gated: AtomicBool,
    pub has_new_commit: AtomicBool,
    pub claims_petabytes: AtomicBool,
}

pub struct Hub {
    url: String,
    home: TempDir,
    pub state: Arc<State>,
}

impl Hub {
    pub fn with(files: Files) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::<State>::default();
        let site = Site { files, state: state.clone(), port };
        std::thread::spawn(move || {
            listener.incoming().flatten().filter_map(Request::read).for_each(|request| site.answer(request))
        });
        Self { url: format!("http://127.0.0.1:{port}"), home: TempDir::new().unwrap(), state }
    }

    pub fn cache(&self) -> PathBuf {
        self.home.path().join("hub")
    }

    /// The next downloads of a file named `model…` fail in these ways, one each.
    pub fn fail_with(&self, faults: impl IntoIterator<Item = Fault>) {
        self.state.faults.lock().unwrap().extend(faults);
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = ruminate(args);
        for (name, _) in std::env::vars() {
            if name.starts_with("HF_")
                || name.starts_with("HUGGING")
                || name.to_lowercase().ends_with("_proxy")
            {
                command.env_remove(name);
            }
        }
        command.env("HF_ENDPOINT", &self.url).env("HF_HOME", self.home.path());
        command.env("RUMINATE_HUB_RETRIES", "0").env("RUMINATE_PORT", "0");
        command
    }

    pub fn run(&self, command: &str, model: &str) -> Command {
        self.command(&[command, "--model", model, "--dtype", "f32"])
    }

    pub fn serve(&self, model: &str) -> Server {
        Server::spawn(&mut self.run("serve", model))
    }

    /// Of a command that must succeed.
    #[track_caller]
    pub fn output(&self, args: &[&str]) -> String {
        let output = self.command(args).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn downloads(&self) -> Vec<String> {
        self.state.sent.lock().unwrap().iter().map(|(name, _)| name.clone()).collect()
    }

    pub fn bytes_sent(&self, file: &str) -> usize {
        self.state.sent.lock().unwrap().iter().filter(|(name, _)| name == file).map(|(_, count)| count).sum()
    }
}

/// A checkpoint's files, without its GGUF.
pub fn folder(copy: &Copy) -> Files {
    let mut files = Files::new();
    for entry in copy.folder().read_dir().unwrap().flatten() {
        files.insert(entry.file_name().into_string().unwrap(), std::fs::read(entry.path()).unwrap());
    }
    files.remove("model.gguf");
    files
}

struct Site {
    files: Files,
    state: Arc<State>,
    port: u16,
}

impl Site {
    fn answer(&self, request: Request) {
        let url = request.url.clone();
        let has_token = request.header("authorization") == Some(&format!("Bearer {TOKEN}"));
        if self.state.is_down.load(SeqCst) {
            reply(request, 404, "", b"");
        } else if let Some(name) = url.strip_prefix("/store/") {
            if has_token { reply(request, 400, "", b"") } else { self.send(request, name) }
        } else if url.contains("/tree/") {
            reply(request, 200, "", self.listing().as_bytes());
        } else if self.state.is_gated.load(SeqCst) && !has_token {
            reply(request, 401, "", b"");
        } else {
            let (_revision, name) = url.split_once("/resolve/").unwrap().1.split_once('/').unwrap();
            let etag: String =
                Sha256::digest(&self.files[name]).iter().map(|byte| format!("{byte:02x}")).collect();
            let commit = if self.state.has_new_commit.load(SeqCst) { "8" } else { "7" }.repeat(40);
            let headers = format!(
                "Location: http://localhost:{}/store/{name}\r\nX-Linked-ETag: \"{etag}\"\r\nX-Repo-Commit: {commit}\r\n",
                self.port
            );
            reply(request, 302, &headers, b"");
        }
    }

    fn listing(&self) -> String {
        let extra = if self.state.claims_petabytes.load(SeqCst) { 1 << 60 } else { 0 };
        let entry = |(path, bytes): (&String, &Vec<u8>)| json!({"type": "file", "size": bytes.len() + extra, "path": path});
        json!(self.files.iter().map(entry).collect::<Vec<_>>()).to_string()
    }

    fn send(&self, request: Request, name: &str) {
        assert_eq!(request.method, "GET", "only the hub knows a file's version");
        let bytes = &self.files[name];
        let range = request.header("range").and_then(|range| range.strip_prefix("bytes=")?.split_once('-'));
        let last = range.and_then(|(_, last)| last.parse::<usize>().ok());
        let is_weights = last.is_none() && name.starts_with("model");
        let fault = if is_weights { self.state.faults.lock().unwrap().pop_front() } else { None };
        if fault == Some(Fault::Busy) {
            return reply(request, 503, "", b"");
        }
        let start =
            range.filter(|_| fault != Some(Fault::IgnoresRange)).map(|(start, _)| start.parse().unwrap());
        let mut body =
            bytes[start.unwrap_or(0)..last.map_or(bytes.len(), |last| bytes.len().min(last + 1))].to_vec();
        let mut claimed = body.len();
        if !matches!(fault, None | Some(Fault::IgnoresRange)) {
            body.truncate(claimed / 2);
        }
        match fault {
            Some(Fault::EndsEarly) => claimed = body.len(),
            Some(Fault::DamagedAndCut) => body[claimed / 4] ^= 1,
            _ => {}
        }
        if last.is_none() {
            self.state.sent.lock().unwrap().push((name.to_owned(), body.len()));
        }
        let head = match start {
            Some(start) => {
                let range =
                    format!("Content-Range: bytes {start}-{}/{}\r\n", start + claimed - 1, bytes.len());
                head(206, &range, claimed)
            }
            None => head(200, "", claimed),
        };
        let connection = write(request, &head, &body);
        if fault == Some(Fault::Stall) {
            std::mem::forget(connection);
        }
    }
}

/// Read by hand, as the faults need the connection itself.
struct Request {
    method: String,
    url: String,
    headers: Vec<String>,
    connection: TcpStream,
}

impl Request {
    fn read(connection: TcpStream) -> Option<Self> {
        let mut lines = BufReader::new(&connection).lines().map_while(Result::ok);
        let first = lines.next()?;
        let mut words = first.split(' ').map(str::to_owned);
        let headers = lines.take_while(|line| !line.is_empty()).collect();
        Some(Self { method: words.next()?, url: words.next()?, headers, connection })
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

fn head(status: u16, headers: &str, length: usize) -> String {
    format!("HTTP/1.1 {status} -\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n")
}

fn reply(request: Request, status: u16, headers: &str, body: &[u8]) {
    write(request, &head(status, headers, body.len()), body);
}

fn write(mut request: Request, head: &str, body: &[u8]) -> TcpStream {
    // The client may have hung up.
    let _ = request.connection.write_all(&[head.as_bytes(), body].concat());
    request.connection
}
