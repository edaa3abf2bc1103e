//! One model on the hub: which files it needs, and what their headers say.

use std::io::Read;
use std::ops::Range;
use std::path::PathBuf;

use serde_json::Value;

use super::cache::{self, Folder};
use super::choice::{self, Listing};
use super::client::{Client, Failure};
use super::repository::Repository;
use super::transfer::{self, Wanted};
use crate::checkpoint::gguf_header::{self, Header, HeaderError};
use crate::checkpoint::names::Supported;
use crate::checkpoint::outline::Outline;
use crate::checkpoint::{folder, gguf, gguf_config};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::plan::Machine;

/// How much of a GGUF to read in search of the end of its header. A vocabulary takes about 10 MB.
const HEADER_GUESSES: [u64; 3] = [256 << 10, 16 << 20, 128 << 20];
/// More than any config, index or safetensors header.
const MAX_JSON_BYTES: u64 = 100 << 20;

pub struct Remote<'a> {
    repository: Repository<'a>,
    client: Client,
    listing: Listing,
    /// The first GGUF file, or `None` for the safetensors.
    gguf: Option<String>,
    supported: Supported<'a>,
}

/// What the headers of a GGUF's files say.
struct Survey {
    outline: Outline,
    has_draft_layer: bool,
}

impl<'a> Remote<'a> {
    pub fn open(repository: &Repository<'a>, machine: &Machine, supported: Supported<'a>) -> Result<Self> {
        if cache::is_on("HF_HUB_OFFLINE") {
            let cause = "it is not a local path, and the hub is needed; unset HF_HUB_OFFLINE to download it";
            return Err(repository.error(cause));
        }
        let client = Client::new(repository).map_err(|cause| repository.error(cause))?;
        let listing = client.list().map_err(|failure| {
            repository.error(format!(
                "it is not a local path, and the hub cannot list it ({failure}); check the name, the network \
                 and HF_TOKEN"
            ))
        })?;
        let gguf = if repository.quant.is_none() && choice::has_safetensors(&listing) {
            None
        } else {
            let chosen =
                choice::choose(&choice::candidates(&listing), repository.quant, machine, "on the hub");
            Some(chosen.map_err(|cause| repository.error(cause))?.first.to_owned())
        };
        Ok(Self { repository: *repository, client, listing, gguf, supported })
    }

    /// The checkpoint's folder, or its first GGUF file. What cannot be run is refused before any weights come.
    pub fn download(&self) -> Result<PathBuf> {
        if let Some(first) = &self.gguf {
            let mut files = gguf::parts(first);
            if !self.survey(first)?.has_draft_layer {
                // It comes last, as the model runs without it.
                files.extend(self.draft_head(first));
            }
            return Ok(self.fetch(files)?.join(first));
        }
        self.config()?;
        self.size("tokenizer.json")?;
        let index = self.index()?;
        let small = folder::SMALL_FILES.into_iter().filter(|file| self.listing.contains_key(*file));
        let files = small.chain(folder::weight_files(&index)).map(str::to_owned).collect();
        self.fetch(files)
    }

    /// Reads only headers, and keeps nothing.
    pub fn outline(&self) -> Result<Outline> {
        if let Some(first) = &self.gguf {
            return Ok(self.survey(first)?.outline);
        }
        let mut outline = Outline::new(self.repository.to_string(), &self.config()?, false);
        for file in folder::weight_files(&self.index()?) {
            let len = self.bytes(file, 0..8)?.try_into().map_or(u64::MAX, u64::from_le_bytes);
            let header = self.json(file, 8..len.saturating_add(8))?;
            outline.add_safetensors(&header).map_err(|cause| self.error(file, cause))?;
        }
        Ok(outline)
    }

    /// The snapshot that then has these files, all from one commit.
    fn fetch(&self, files: Vec<String>) -> Result<PathBuf> {
        let mut commit = "main".to_owned();
        let mut wanted = Vec::new();
        for file in files {
            let size = self.size(&file)?;
            let mut version = self.client.version(&commit, &file).map_err(self.failed(&file))?;
            if wanted.is_empty() {
                commit = version.commit;
            }
            version.commit = commit.clone();
            wanted.push(Wanted { file, size, version });
        }
        let folder = Folder::of(&self.repository);
        transfer::fetch_all(&self.client, &folder, &wanted).map_err(|cause| self.repository.error(cause))?;
        Ok(folder.snapshot(&commit))
    }

    fn config(&self) -> Result<Config> {
        let json = self.whole_json("config.json")?;
        let parsed = folder::parse_config(&json, self.supported);
        Ok(parsed.map_err(|cause| self.error("config.json", cause))?.1)
    }

    /// Null if the weights are in one file.
    fn index(&self) -> Result<Value> {
        if self.listing.contains_key(folder::INDEX) {
            self.whole_json(folder::INDEX)
        } else {
            Ok(Value::Null)
        }
    }

    /// The file of this model's draft layer, if there is one that can be run.
    fn draft_head(&self, first: &str) -> Option<String> {
        let head = choice::draft_head(&self.listing, first)?;
        self.survey(head).inspect_err(|error| tracing::warn!("the draft layer is left out: {error}")).ok()?;
        Some(head.to_owned())
    }

    fn survey(&self, first: &str) -> Result<Survey> {
        let mut outline = None;
        let mut has_draft_layer = false;
        for part in gguf::parts(first) {
            let header = self.gguf_header(&part)?;
            let blame = |cause| self.error(&part, cause);
            let outline = match &mut outline {
                Some(outline) => outline,
                None => {
                    let (_, config) = gguf_config::parse(&header.metadata, self.supported).map_err(blame)?;
                    outline.insert(Outline::new(self.repository.to_string(), &config, true))
                }
            };
            gguf::check_tensors(&header).map_err(blame)?;
            has_draft_layer |= header.tensors.iter().any(|tensor| tensor.name.contains(".nextn.eh_proj."));
            outline.add_gguf(header);
        }
        Ok(Survey { outline: outline.expect("a model has at least one file"), has_draft_layer })
    }

    fn gguf_header(&self, file: &str) -> Result<Header> {
        for len in HEADER_GUESSES {
            match gguf_header::parse(&self.bytes(file, 0..len)?) {
                Err(HeaderError::CutShort) if len < self.size(file)? => {}
                parsed => return parsed.map_err(|error| self.error(file, error)),
            }
        }
        Err(self.error(file, HeaderError::CutShort))
    }

    fn whole_json(&self, file: &str) -> Result<Value> {
        self.json(file, 0..self.size(file)?)
    }

    fn json(&self, file: &str, range: Range<u64>) -> Result<Value> {
        if range.end > MAX_JSON_BYTES {
            return Err(self.error(file, "it is damaged, as its JSON claims an absurd size"));
        }
        folder::parse_json(&self.bytes(file, range)?).map_err(|cause| self.error(file, cause))
    }

    /// As much of the range as the file has.
    fn bytes(&self, file: &str, range: Range<u64>) -> Result<Vec<u8>> {
        let end = range.end.min(self.size(file)?);
        let mut bytes = Vec::new();
        while let Some(start) = Some(range.start + bytes.len() as u64).filter(|&start| start < end) {
            let before = bytes.len();
            let attempt = || {
                let result = self.client.read("main", file, start, Some(end))?.read_to_end(&mut bytes);
                match result {
                    _ if bytes.len() > before => Ok(()),
                    Ok(_) => Err(Failure::passing(format!("it ended after {start} bytes"))),
                    Err(error) => Err(Failure::passing(error)),
                }
            };
            self.client.retrying(attempt).map_err(self.failed(file))?;
        }
        Ok(bytes)
    }

    fn size(&self, file: &str) -> Result<u64> {
        self.listing.get(file).copied().ok_or_else(|| self.error(file, "the repository lacks this file"))
    }

    fn error(&self, file: &str, cause: impl std::fmt::Display) -> Error {
        self.repository.error(format!("{file}: {cause}"))
    }

    fn failed(&self, file: &str) -> impl Fn(Failure) -> Error {
        move |failure| self.repository.error(transfer::explain(file, &failure))
    }
}
