//! One model on the hub: which files it needs, and what their headers say.

use std::ops::Range;
use std::path::PathBuf;

use indicatif::DecimalBytes;
use serde::Deserialize;
use serde_json::Value;

use super::retry::Failure;
use super::transport::{Transport, Version};
use super::{publish, settings, transfer};
use crate::checkpoint::gguf::header::{Header, HeaderError};
use crate::checkpoint::gguf::{self, file_names};
use crate::checkpoint::safetensors::tensor_names::is_vision;
use crate::checkpoint::{Outline, Supported, safetensors};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::hub::cache::layout::Folder;
use crate::hub::env;
use crate::hub::repository::Repository;
use crate::hub::selection::{self, Listing};
use crate::placement::Machine;

/// How much of a GGUF to read in search of the end of its header. A vocabulary takes about 10 MB.
const HEADER_GUESSES: [u64; 3] = [256 << 10, 16 << 20, 128 << 20];
/// Most safetensors headers end within this.
const SHARD_HEADER_GUESS: u64 = 64 << 10;
/// More than any config, index or safetensors header.
const MAX_JSON_BYTES: u64 = 100 << 20;

pub struct Remote<'a> {
    repository: Repository,
    transport: Transport,
    listing: Listing,
    /// The first GGUF file, or `None` for the safetensors.
    gguf: Option<String>,
    supported: Supported<'a>,
}

impl<'a> Remote<'a> {
    pub fn open(repository: &Repository, machine: &Machine, supported: Supported<'a>) -> Result<Self> {
        if settings::is_on("HF_HUB_OFFLINE") {
            let cause = "it is not a local path, and the hub is needed; unset HF_HUB_OFFLINE to download it";
            return Err(repository.error(cause));
        }
        let cache = env::cache().display().to_string();
        if cache.starts_with(['~', '$']) {
            let cause = format!("the cache's place {cache} cannot be expanded; write HF_HOME in full");
            return Err(repository.error(cause));
        }
        let transport = Transport::new(repository).map_err(|cause| repository.error(cause))?;
        let listing = transport.list().map_err(|failure| {
            let fix = failure.fix().unwrap_or("check the name, the network and HF_TOKEN");
            repository.error(format!("it is not a local path, and the hub cannot list it ({failure}); {fix}"))
        })?;
        let quant = repository.quant.as_deref();
        let gguf = if quant.is_none() && has_safetensors(&listing) {
            None
        } else {
            let chosen = selection::choose(&selection::candidates(&listing), quant, machine, "on the hub");
            Some(chosen.map_err(|cause| repository.error(cause))?.first.to_owned())
        };
        Ok(Self { repository: repository.clone(), transport, listing, gguf, supported })
    }

    /// The checkpoint's folder, or its first GGUF file.
    ///
    /// What cannot be run, or what `check` refuses, is refused before any weights come.
    pub fn download(&self, check: impl FnOnce(&Outline) -> Result<()>) -> Result<PathBuf> {
        let outline = self.outline()?;
        check(&outline)?;
        if let Some(first) = &self.gguf {
            let mut files = file_names::parts(first);
            if !outline.has_draft_layer() {
                // It comes last, as the model runs without it.
                files.extend(self.draft_head(first));
            }
            return Ok(self.fetch(files)?.join(first));
        }
        let index = self.index()?;
        let small = safetensors::SMALL_FILES.into_iter().filter(|file| self.listing.contains_key(*file));
        let files = small.chain(safetensors::weight_files(&index)).map(str::to_owned).collect();
        self.fetch(files)
    }

    /// Reads only headers, and keeps nothing.
    pub fn outline(&self) -> Result<Outline> {
        if let Some(first) = &self.gguf {
            return self.gguf_outline(first);
        }
        let config = self.config()?;
        let mut outline = Outline::new(self.repository.to_string(), &config, false);
        self.size("tokenizer.json")?;
        for file in safetensors::weight_files(&self.index()?) {
            let header = self.shard_header(file)?;
            add_shard(&mut outline, &header, config.num_hidden_layers)
                .map_err(|cause| self.error(file, cause))?;
        }
        Ok(outline)
    }

    /// The snapshot that then has these files, all from one commit. They replace their earlier versions.
    fn fetch(&self, files: Vec<String>) -> Result<PathBuf> {
        let revision = self.transport.revision();
        let mut commit = revision.to_owned();
        let mut wanted: Vec<Version> = Vec::new();
        for file in files {
            let version = self.transport.version(&commit, &file, self.size(&file)?);
            let mut version = version.map_err(self.failed(&file))?;
            if wanted.is_empty() {
                commit = version.commit;
            }
            version.commit = commit.clone();
            wanted.push(version);
        }
        let folder = Folder::of(&self.repository);
        let blame = |cause| self.repository.error(cause);
        let unwritable = |error| blame(transfer::unwritable(&folder.path, &error));
        if self.repository.pinned.is_none() {
            folder.note_main(&commit).map_err(unwritable)?;
        }
        transfer::fetch_all(&self.transport, &folder, &wanted).map_err(blame)?;
        // Only now, so that a download that stops leaves the earlier version in use.
        folder.set_ref(revision, &commit).map_err(unwritable)?;
        let snapshot = folder.snapshot(&commit);
        if self.repository.pinned.is_none() {
            match publish::remove_replaced(&folder, &snapshot, self.gguf.as_deref(), self.supported) {
                Ok(0) => {}
                Ok(freed) => {
                    tracing::info!("removed the earlier version, which freed {}", DecimalBytes(freed))
                }
                Err(error) => tracing::warn!("the earlier version cannot be removed ({error})"),
            }
        }
        Ok(snapshot)
    }

    fn config(&self) -> Result<Config> {
        let json = self.whole_json("config.json")?;
        let parsed = safetensors::parse_config(&json, self.supported);
        Ok(parsed.map_err(|cause| self.error("config.json", cause))?.1)
    }

    /// Null if the weights are in one file.
    fn index(&self) -> Result<Value> {
        if self.listing.contains_key(safetensors::INDEX) {
            self.whole_json(safetensors::INDEX)
        } else {
            Ok(Value::Null)
        }
    }

    /// The file of this model's draft layer, if there is one that can be run.
    fn draft_head(&self, first: &str) -> Option<String> {
        let head = file_names::draft_file(first, self.listing.keys())?;
        self.gguf_outline(head)
            .inspect_err(|error| tracing::warn!("the draft layer is left out: {error}"))
            .ok()?;
        Some(head.to_owned())
    }

    fn gguf_outline(&self, first: &str) -> Result<Outline> {
        let mut outline = None;
        for part in file_names::parts(first) {
            let header = self.gguf_header(&part)?;
            let blame = |cause| self.error(&part, cause);
            let outline = match &mut outline {
                Some(outline) => outline,
                None => {
                    let (_, config) = gguf::config::parse(&header.metadata, self.supported).map_err(blame)?;
                    outline.insert(Outline::new(self.repository.to_string(), &config, true))
                }
            };
            gguf::unsupported::check_tensors(&header).map_err(blame)?;
            for tensor in header.tensors {
                if let Ok(format) = tensor.format {
                    outline.add(tensor.name, format, &tensor.dims);
                }
            }
        }
        Ok(outline.expect("a model has at least one file"))
    }

    fn gguf_header(&self, file: &str) -> Result<Header> {
        for len in HEADER_GUESSES {
            match gguf::read_header(&self.bytes(file, 0..len)?) {
                Err(HeaderError::CutShort) if len < self.size(file)? => {}
                parsed => return parsed.map_err(|error| self.error(file, error)),
            }
        }
        Err(self.error(file, HeaderError::CutShort))
    }

    fn shard_header(&self, file: &str) -> Result<Value> {
        let mut bytes = self.bytes(file, 0..SHARD_HEADER_GUESS)?;
        let len = bytes.first_chunk().map_or(u64::MAX, |len| u64::from_le_bytes(*len));
        self.check_json_size(file, len)?;
        bytes.extend(self.bytes(file, bytes.len() as u64..8 + len)?);
        bytes.truncate(8 + len as usize);
        safetensors::parse_json(&bytes[8..]).map_err(|cause| self.error(file, cause))
    }

    fn whole_json(&self, file: &str) -> Result<Value> {
        let len = self.size(file)?;
        self.check_json_size(file, len)?;
        safetensors::parse_json(&self.bytes(file, 0..len)?).map_err(|cause| self.error(file, cause))
    }

    fn check_json_size(&self, file: &str, len: u64) -> Result<()> {
        if len > MAX_JSON_BYTES {
            return Err(self.error(file, "it is damaged, as its JSON claims an absurd size"));
        }
        Ok(())
    }

    /// As much of the range as the file has.
    fn bytes(&self, file: &str, range: Range<u64>) -> Result<Vec<u8>> {
        let end = range.end.min(self.size(file)?);
        let mut bytes = Vec::new();
        let mut start = range.start;
        while start < end {
            let before = bytes.len();
            let attempt = || {
                let result = self.transport.read(self.transport.revision(), file, start..end, |more| {
                    bytes.extend_from_slice(more);
                    true
                });
                if bytes.len() > before {
                    return Ok(());
                }
                result.and(Err(Failure::Network(format!("it ended after {start} bytes"))))
            };
            self.transport.retrying(attempt).map_err(self.failed(file))?;
            start = range.start + bytes.len() as u64;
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

fn has_safetensors(listing: &Listing) -> bool {
    let has_weights = listing.contains_key("model.safetensors") || listing.contains_key(safetensors::INDEX);
    has_weights && listing.contains_key("config.json")
}

fn add_shard(outline: &mut Outline, header: &Value, layers: usize) -> Result<(), String> {
    #[derive(Deserialize)]
    struct TensorHeader {
        dtype: String,
        shape: Vec<usize>,
    }

    let tensors = header.as_object().into_iter().flatten();
    for (name, tensor) in tensors.filter(|(name, _)| *name != "__metadata__" && !is_vision(name)) {
        let tensor = TensorHeader::deserialize(tensor).map_err(|error| format!("it is damaged ({error})"))?;
        if let Some(format) = safetensors::tensor_format(name, &tensor.dtype, layers)? {
            outline.add(name.clone(), format, &tensor.shape);
        }
    }
    Ok(())
}
