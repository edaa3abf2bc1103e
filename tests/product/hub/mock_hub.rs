//! A hub on loopback that fails on demand. Like the real one, it redirects to a store under another name.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::mock_xet;
use crate::support::files::CheckpointCopy;
use crate::support::server::{Server, ruminate, stdout_of, wait_for};

pub const TOKEN: &str = "made-up";
/// The most that the store sends in one response.
const MOST_BYTES: usize = 2 << 30;

pub type Files = BTreeMap<String, Vec<u8>>;

/// What goes wrong with one download of weights.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// The connection closes halfway.
    Cut,
    /// The connection stays open, and silent.
    Stall,
    /// The second half waits for `HubState::is_released`.
    Held,
    /// The response claims no more than the half that it has.
    EndsEarly,
    DamagedAndCut,
    Busy,
    IgnoresRange,
}

#[derive(Default)]
pub struct HubState {
    /// The last commit is `main`, and the first is tagged `v1`.
    commits: Mutex<Vec<Files>>,
    /// The bytes sent by each download that was no look at a header.
    sent: Mutex<Vec<(String, usize)>>,
    urls: Mutex<Vec<String>>,
    faults: Mutex<VecDeque<Fault>>,
    limit: Mutex<Option<Limit>>,
    pub is_down: AtomicBool,
    pub is_gated: AtomicBool,
    pub is_released: AtomicBool,
    pub has_xet: AtomicBool,
    pub is_xet_blocked: AtomicBool,
    pub corrupts_tokenizer: AtomicBool,
    /// What the listing adds to each file's size.
    pub extra_bytes: AtomicU64,
}

/// Requests for addresses with `word` get a 429 with this header, for two seconds from the first.
struct Limit {
    word: &'static str,
    header: &'static str,
    began: Option<Instant>,
}

pub struct MockHub {
    pub url: String,
    pub home: TempDir,
    pub state: Arc<HubState>,
}

impl MockHub {
    pub fn with(files: Files) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::new(HubState { commits: Mutex::new(vec![files]), ..HubState::default() });
        let service = HubService { state: state.clone(), port };
        std::thread::spawn(move || {
            listener
                .incoming()
                .flatten()
                .filter_map(Request::read)
                .for_each(|request| service.answer(request))
        });
        Self { url: format!("http://127.0.0.1:{port}"), home: TempDir::new().unwrap(), state }
    }

    /// Moves `main` to a commit that changes these files.
    pub fn commit(&self, changed: impl IntoIterator<Item = (&'static str, Vec<u8>)>) {
        let mut commits = self.state.commits.lock().unwrap();
        let mut files = commits.last().unwrap().clone();
        files.extend(changed.into_iter().map(|(name, bytes)| (name.to_owned(), bytes)));
        commits.push(files);
    }

    pub fn limit(&self, word: &'static str, header: &'static str) {
        *self.state.limit.lock().unwrap() = Some(Limit { word, header, began: None });
    }

    pub fn requests_with(&self, word: &str) -> usize {
        self.state.urls.lock().unwrap().iter().filter(|url| url.contains(word)).count()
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
        self.point(&mut command);
        command
    }

    /// Makes a command use this hub and its cache, and no other.
    pub fn point(&self, command: &mut Command) {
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
    }

    pub fn run(&self, command: &str, model: &str) -> Command {
        self.command(&[command, "--model", model, "--dtype", "f32"])
    }

    pub fn serve(&self, model: &str) -> Server {
        Server::spawn(&mut self.run("serve", model))
    }

    #[track_caller]
    pub fn output(&self, args: &[&str]) -> String {
        stdout_of(&mut self.command(args))
    }

    pub fn downloads(&self) -> Vec<String> {
        self.state.sent.lock().unwrap().iter().map(|(name, _)| name.clone()).collect()
    }

    pub fn bytes_sent(&self, file: &str) -> usize {
        self.state.sent.lock().unwrap().iter().filter(|(name, _)| name == file).map(|(_, count)| count).sum()
    }
}

/// A checkpoint's files, without its GGUF.
pub fn files_of(copy: &CheckpointCopy) -> Files {
    let mut files = Files::new();
    for entry in copy.folder().read_dir().unwrap().flatten() {
        files.insert(entry.file_name().into_string().unwrap(), std::fs::read(entry.path()).unwrap());
    }
    files.remove("model.gguf");
    files
}

struct HubService {
    state: Arc<HubState>,
    port: u16,
}

fn etag(name: &str, bytes: &[u8]) -> String {
    let digest = if name.ends_with(".json") {
        Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()).to_vec()
    } else {
        Sha256::digest(bytes).to_vec()
    };
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl HubService {
    fn answer(&self, request: Request) {
        let url = request.url.clone();
        self.state.urls.lock().unwrap().push(url.clone());
        let token = request.header("authorization").map(|value| value == format!("Bearer {TOKEN}"));
        if self.state.is_down.load(SeqCst) {
            reply(request, 404, "", b"");
        } else if let Some(header) = self.limit_on(&url) {
            reply(request, 429, &format!("{header}\r\n"), b"");
        } else if url.starts_with("/v") || url.starts_with("/xorb/") || url.contains("/xet-read-token/") {
            self.answer_for_xet(request);
        } else if let Some(path) = url.strip_prefix("/store/") {
            if token.is_some() { reply(request, 400, "", b"") } else { self.send(request, path) }
        } else if token == Some(false) {
            reply(request, 401, "", b"");
        } else if let Some((_, revision)) = url.split_once("/tree/") {
            reply(request, 200, "", self.listing(revision.split('?').next().unwrap()).as_bytes());
        } else if self.state.is_gated.load(SeqCst) && token.is_none() {
            reply(request, 401, "", b"");
        } else {
            self.redirect(request, url.split_once("/resolve/").unwrap().1);
        }
    }

    fn limit_on(&self, url: &str) -> Option<&'static str> {
        let mut limit = self.state.limit.lock().unwrap();
        let limit = limit.as_mut().filter(|limit| url.contains(limit.word))?;
        (limit.began.get_or_insert_with(Instant::now).elapsed() < Duration::from_secs(2))
            .then_some(limit.header)
    }

    /// The commit's name, and its files.
    fn at(&self, revision: &str) -> (String, Files) {
        let commits = self.state.commits.lock().unwrap();
        let index = match revision {
            "main" => commits.len() - 1,
            "v1" => 0,
            commit => commit.parse().unwrap(),
        };
        (format!("{index:040}"), commits[index].clone())
    }

    fn listing(&self, revision: &str) -> String {
        let extra = self.state.extra_bytes.load(SeqCst);
        let entry = |(path, bytes): (String, Vec<u8>)| json!({"type": "file", "oid": "0", "size": bytes.len() as u64 + extra, "path": path});
        json!(self.at(revision).1.into_iter().map(entry).collect::<Vec<_>>()).to_string()
    }

    fn redirect(&self, request: Request, path: &str) {
        let (revision, name) = path.split_once('/').unwrap();
        let (commit, files) = self.at(revision);
        let etag = etag(name, &files[name]);
        let mut headers = format!(
            "Location: http://localhost:{}/store/{path}\r\nX-Linked-ETag: \"{etag}\"\r\nX-Repo-Commit: {commit}\r\n",
            self.port
        );
        if self.state.has_xet.load(SeqCst) && !name.ends_with(".json") {
            headers += &format!("X-Xet-Hash: {etag}\r\n");
        }
        reply(request, 302, &headers, b"");
    }

    fn answer_for_xet(&self, request: Request) {
        if self.state.is_xet_blocked.load(SeqCst) {
            return reply(request, 403, "", b"");
        }
        let files = self.at("main").1;
        let named = files.iter().find(|(name, bytes)| request.url.ends_with(&etag(name, bytes)));
        let file = named.map_or(&[][..], |(_, bytes)| bytes);
        let (status, body) = mock_xet::answer(self.port, &request.url, request.range(), file);
        reply(request, status, "", &body);
    }

    fn send(&self, request: Request, path: &str) {
        let (revision, name) = path.split_once('/').unwrap();
        let (commit, mut files) = self.at(revision);
        let mut bytes = files.remove(name).unwrap();
        if request.method == "HEAD" {
            // Only the hub knows a file's version.
            write(request, &head(200, "", bytes.len()), b"");
            return;
        }
        let Some(range) =
            request.range().filter(|range| range.len() <= MOST_BYTES && range.start < bytes.len())
        else {
            return reply(request, 400, "", b"");
        };
        if name == "tokenizer.json" && self.state.corrupts_tokenizer.load(SeqCst) {
            bytes[100] ^= 1;
        }
        // Headers are read by the branch's name.
        let is_download = revision == commit;
        let is_weights = is_download && name.starts_with("model") && !name.ends_with(".json");
        let fault = if is_weights { self.state.faults.lock().unwrap().pop_front() } else { None };
        if fault == Some(Fault::Busy) {
            return reply(request, 503, "", b"");
        }
        let start = (fault != Some(Fault::IgnoresRange)).then_some(range.start);
        let mut body = start.map_or(&bytes[..], |start| &bytes[start..bytes.len().min(range.end)]).to_vec();
        let mut claimed = body.len();
        let is_halved = !matches!(fault, None | Some(Fault::IgnoresRange));
        let rest = body.split_off(if is_halved { claimed / 2 } else { claimed });
        match fault {
            Some(Fault::EndsEarly) => claimed = body.len(),
            Some(Fault::DamagedAndCut) => body[claimed / 4] ^= 1,
            _ => {}
        }
        if is_download {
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
        let mut connection = write(request, &head, &body);
        if fault == Some(Fault::Stall) {
            std::mem::forget(connection);
        } else if fault == Some(Fault::Held) {
            wait_for("the test to release the download", || self.state.is_released.load(SeqCst));
            _ = connection.write_all(&rest);
        }
    }
}

/// A request that is read by hand, as the faults need the connection itself.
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

    /// The requested range, if it has both ends.
    fn range(&self) -> Option<std::ops::Range<usize>> {
        let (first, last) = self.header("range")?.strip_prefix("bytes=")?.split_once('-')?;
        Some(first.parse().ok()?..last.parse::<usize>().ok()? + 1)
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
