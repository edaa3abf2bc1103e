//! A chat in a file. The page exports and imports the same format.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::ChatRequest;
use crate::server::protocols::openai::message;
use crate::server::request::field::BodyContext;
use crate::server::settings::defaults;

const FORMAT: &str = "ruminate-chats";
const VERSION: u64 = 1;
const MAX_BYTES: u64 = 64_000_000;
const NO_CHAT: &str = "this is no saved chat; give a file from /save or the page's Export";

/// Only the owner can read the file. One that exists is an error, unless it `may_replace` that.
pub fn save(path: &Path, request: &ChatRequest, may_replace: bool) -> Result<()> {
    let chat = json!({
        "mode": request.mode.map(defaults::mode_name),
        "thinks": request.enable_thinking,
        "messages": request.messages.iter().map(message::to_json).collect::<Vec<_>>(),
    });
    let contents = json!({"format": FORMAT, "version": VERSION, "chats": [chat]});
    let text = format!("{contents:#}\n");
    ensure!(text.len() as u64 <= MAX_BYTES, "the chat is larger than 64 MB, the most that /load reads");
    let path = std::path::absolute(path)?;
    ensure!(may_replace || !path.exists(), "{} exists; choose another name", path.display());
    let write = || -> Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().context("it is no file")?)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        Ok(file.persist(&path).map(drop).map_err(|error| error.error)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Puts the saved chat in the request. After an error, the request is as it was. Returns whether `save` would write
/// all that the file holds.
pub fn load(path: &Path, request: &mut ChatRequest) -> Result<bool> {
    let chat = read(path).with_context(|| path.display().to_string())?;
    let context = BodyContext::default().reading_images(true);
    let fields = context.body(&chat);
    let mut messages = Vec::new();
    for item in fields.get("messages").items()? {
        messages.extend(message::message(&item)?);
    }
    let mode = fields.get("mode");
    let mode =
        mode.text()?.map(|name| defaults::mode(name).map_err(|problem| mode.invalid(problem))).transpose()?;
    request.enable_thinking = fields.get("thinks").flag()?.filter(|thinks| !thinks);
    request.mode = mode.or(request.mode);
    request.messages = messages;
    // The page's own part has the other versions of each turn.
    Ok(chat["page"].is_null())
}

fn read(path: &Path) -> Result<Value> {
    let file = File::open(path)?;
    ensure!(file.metadata()?.len() <= MAX_BYTES, "it is larger than 64 MB, the most for a saved chat");
    let mut text = String::new();
    file.take(MAX_BYTES).read_to_string(&mut text)?;
    let mut contents: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).context(NO_CHAT)?;
    ensure!(contents["format"] == FORMAT, NO_CHAT);
    let version = &contents["version"];
    ensure!(
        *version == VERSION,
        "its version is {version}, and this release reads {VERSION}; upgrade ruminate"
    );
    match contents["chats"].as_array_mut().map(Vec::as_mut_slice) {
        Some([chat]) if chat.is_object() => Ok(chat.take()),
        _ => bail!("it must hold one chat; in the page, open the chat and export it alone"),
    }
}
