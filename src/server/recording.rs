//! `--record`: writes each conversation to a file that `ruminate bench --trace` plays.
//!
//! Invariant: a file only grows, and only by a request whose history starts with all that the file holds. Any other
//! request starts a new file, so an edit or a retry loses nothing.

use std::fs::{self, File};
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use blake3::Hash;
use lru::LruCache;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::observe::watcher::{ChatWatcher, ReplyWatcher};
use super::private_files;
use super::protocols::openai::message;
use crate::{ChatRequest, Message, Role, Runtime, Tool};

pub const FORMAT_VERSION: u64 = 1;
/// A conversation that has paused for this many others goes on in a new file.
const MAX_OPEN_CONVERSATIONS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

#[derive(Clone)]
pub struct Recorder {
    folder: PathBuf,
    /// The files, by the hash of all the messages in each.
    open: Arc<Mutex<LruCache<Hash, Recording>>>,
    /// Whether the last write failed, so that a run of failures gives one warning.
    is_failing: Arc<AtomicBool>,
}

struct Recording {
    path: PathBuf,
    /// The hash of the file's last list of tools.
    tools: Hash,
}

/// A request's history, and its reply.
struct Exchange {
    salt: Option<String>,
    tools: Value,
    messages: Vec<Message>,
}

impl Recorder {
    /// Fails now if the folder cannot be written.
    pub fn new(folder: &Path) -> io::Result<Self> {
        private_files::create_folder(folder)?;
        tempfile::tempfile_in(folder)?;
        Ok(Self {
            folder: folder.to_owned(),
            open: Arc::new(Mutex::new(LruCache::new(MAX_OPEN_CONVERSATIONS))),
            is_failing: Arc::default(),
        })
    }

    fn record(&self, exchange: &Exchange) {
        let written = self.write(exchange);
        let was_failing = self.is_failing.swap(written.is_err(), Relaxed);
        if let Err(error) = written
            && !was_failing
        {
            tracing::warn!(
                "cannot record in the `--record` folder ({error}); check its space and permissions"
            );
        }
    }

    fn write(&self, exchange: &Exchange) -> io::Result<()> {
        let hashes = exchange.history_hashes();
        let (&whole, history) = hashes.split_last().expect("an exchange has a reply");
        let tools = blake3::hash(exchange.tools.to_string().as_bytes());
        let known =
            (0..history.len()).rev().find_map(|last| Some((last, self.open.lock().pop(&history[last])?)));
        // The user may have moved the file away.
        let path = match known.filter(|(_, recording)| recording.path.exists()) {
            Some((last, recording)) => {
                let head = (recording.tools != tools).then(|| json!({"tools": exchange.tools}));
                append(&recording.path, &lines(head, &exchange.messages[last + 1..]))?;
                recording.path
            }
            None => {
                let head = json!({"version": FORMAT_VERSION, "tools": exchange.tools});
                self.create(&lines(Some(head), &exchange.messages))?
            }
        };
        self.open.lock().put(whole, Recording { path, tools });
        Ok(())
    }

    fn create(&self, text: &str) -> io::Result<PathBuf> {
        let now = jiff::ZonedDateTime::now().strftime("%Y%m%d-%H%M%S");
        let path = self.folder.join(format!("{now}-{:08x}.jsonl", fastrand::u32(..)));
        private_files::create_folder(&self.folder)?;
        let mut file = private_files::for_writing().create_new(true).open(&path)?;
        file.write_all(text.as_bytes()).inspect_err(|_| _ = fs::remove_file(&path))?;
        Ok(path)
    }
}

impl ChatWatcher for Recorder {
    fn begin(&self, _: &Runtime, request: &mut ChatRequest) -> Option<ReplyWatcher> {
        // These get no message of their own. The conversation's next request has all that they had.
        if request.prewarm || request.omit_generation_prompt || request.continue_final_message {
            return None;
        }
        let tools = request.callable_tools();
        let mut exchange = Exchange {
            salt: request.cache_salt.clone(),
            tools: tools.iter().filter(|tool| tool.is_listed()).map(Tool::definition).cloned().collect(),
            messages: request.messages.clone(),
        };
        let recorder = self.clone();
        Some(Box::new(move |reply| {
            exchange.messages.push(reply.message.clone());
            recorder.record(&exchange);
        }))
    }
}

impl Exchange {
    /// For each message, a hash of the history up to it. That leaves out what clients drop or respell: the reasoning,
    /// the ids of calls, and the spaces in their arguments.
    fn history_hashes(&self) -> Vec<Hash> {
        let mut hasher = blake3::Hasher::new();
        hasher.update(json!([self.salt]).to_string().as_bytes());
        let add = |message: &Message| {
            let text = match message.content.split_once("</think>") {
                Some((_, answer)) if message.role == Role::Assistant => answer,
                _ => &message.content,
            };
            let calls = message.tool_calls.iter();
            let calls: Vec<(&str, Value)> =
                calls.map(|call| (&*call.name, call.arguments.parse().unwrap_or_default())).collect();
            hasher.update(json!([message.role, text.trim(), calls]).to_string().as_bytes()).finalize()
        };
        self.messages.iter().map(add).collect()
    }
}

fn lines(head: Option<Value>, messages: &[Message]) -> String {
    let is_only_a_change = |message: &Message| message.change.is_some() && message.content.is_empty();
    let messages = messages.iter().filter(|message| !is_only_a_change(message)).map(message::to_json);
    head.into_iter().chain(messages).map(|line| line.to_string() + "\n").collect()
}

/// A write that fails is undone, as half a line would keep the whole file from playing.
fn append(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::options().append(true).open(path)?;
    let length = file.metadata()?.len();
    file.write_all(text.as_bytes()).inspect_err(|_| _ = file.set_len(length))
}
