//! One model on the hub: which files it needs, and what their headers say.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;

use indicatif::DecimalBytes;
use serde::Deserialize;
use serde_json::Value;

use super::retry::HubError;
use super::transport::{FileVersion, Transport};
use super::{publish, settings, transfer};
use crate::checkpoint::gguf::header::{GgufHeader, HeaderError};
use crate::checkpoint::gguf::{self, file_names};
use crate::checkpoint::safetensors::tensor_names::is_vision;
use crate::checkpoint::{ModelSummary, SupportedArchs, safetensors};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::hub::cache::layout::RepoCache;
use crate::hub::env;
use crate::hub::repository::Repository;
use crate::hub::selection::{self, FileListing};
use crate::placement::MachineMemory;
use crate::progress::LoadObserver;

/// How much of a GGUF to read in search of the end of its header. A vocabulary takes about 10 MB.
const HEADER_GUESSES: [u64; 3] = [256 << 10, 16 << 20, 128 << 20];
/// Most safetensors headers end within this many bytes.
const SHARD_HEADER_GUESS: u64 = 64 << 10;
/// No real config, index or safetensors header is this large.
const MAX_JSON_BYTES: u64 = 100 << 20;

pub struct RemoteModel<'a> {
    repository: Repository,
    transport: Transport,
    listing: FileListing,
    /// The first GGUF file, or `None` for the safetensors.
    gguf: Option<String>,
    supported: SupportedArchs<'a>,
}

impl<'a> RemoteModel<'a> {
    pub fn open(
        repository: &Repository,
        machine: &MachineMemory,
        supported: SupportedArchs<'a>,
    ) -> Result<Self> {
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

    /// Downloads the model, and returns its folder or its first GGUF file.
    ///
    /// What cannot be run, or what `check` refuses, is refused before any weights come.
    pub fn download(
        &self,
        observer: &LoadObserver,
        check: impl FnOnce(&ModelSummary) -> Result<()>,
    ) -> Result<PathBuf> {
        let summary = self.summary()?;
        check(&summary)?;
        if let Some(first) = &self.gguf {
            let mut files = file_names::parts(first);
            if !summary.has_draft_layer() {
                // The draft layer's file comes last, as the model runs without it.
                files.extend(self.usable_draft_file(first));
            }
            files.extend(file_names::tower_file(first, self.listing.keys()).map(str::to_owned));
            return Ok(self.fetch(files, observer)?.join(first));
        }
        let index = self.index()?;
        let small = safetensors::SMALL_FILES.into_iter().filter(|file| self.listing.contains_key(*file));
        let files = small.chain(self.shards(&index)).map(str::to_owned).collect();
        self.fetch(files, observer)
    }

    /// Reads only headers, and keeps nothing.
    pub fn summary(&self) -> Result<ModelSummary> {
        if let Some(first) = &self.gguf {
            let mut summary = self.gguf_summary(first)?;
            if let Some(tower) = file_names::tower_file(first, self.listing.keys()) {
                summary.tower_bytes = self.size(tower)?;
            }
            return Ok(summary);
        }
        let config = self.config()?;
        let mut summary = ModelSummary::new(self.repository.to_string(), &config, false);
        self.size("tokenizer.json")?;
        for file in self.shards(&self.index()?) {
            let header = self.shard_header(file)?;
            add_shard(&mut summary, &header, config.num_hidden_layers)
                .map_err(|cause| self.error(file, cause))?;
        }
        Ok(summary)
    }

    /// The text model's shards, and those of the vision tower that the repository has.
    fn shards<'i>(&self, index: &'i Value) -> BTreeSet<&'i str> {
        let mut shards = safetensors::tower_files(index);
        shards.retain(|file| self.listing.contains_key(*file));
        shards.extend(safetensors::weight_files(index));
        shards
    }

    /// Fetches these files from one commit, in place of their earlier versions, and returns their snapshot.
    fn fetch(&self, files: Vec<String>, observer: &LoadObserver) -> Result<PathBuf> {
        let revision = self.transport.revision();
        let mut commit = revision.to_owned();
        let mut versions: Vec<FileVersion> = Vec::new();
        for file in files {
            let version = self.transport.version(&commit, &file, self.size(&file)?);
            let mut version = version.map_err(self.failed(&file))?;
            if versions.is_empty() {
                commit = version.commit;
            }
            version.commit = commit.clone();
            versions.push(version);
        }
        let folder = RepoCache::of(&self.repository);
        let in_repository = |cause| self.repository.error(cause);
        let unwritable = |error| in_repository(transfer::unwritable(&folder.path, &error));
        if self.repository.pinned.is_none() {
            folder.record_main(&commit).map_err(unwritable)?;
        }
        transfer::fetch_all(&self.transport, &folder, &versions, observer).map_err(in_repository)?;
        // The ref moves only now, so that a download that stops leaves the earlier version in use.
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

    /// The index of the shards, which is null if the weights are in one file.
    fn index(&self) -> Result<Value> {
        if self.listing.contains_key(safetensors::INDEX) {
            self.whole_json(safetensors::INDEX)
        } else {
            Ok(Value::Null)
        }
    }

    /// The file of this model's draft layer, if there is one that can be run.
    fn usable_draft_file(&self, first: &str) -> Option<String> {
        let file = file_names::draft_file(first, self.listing.keys())?;
        self.gguf_summary(file)
            .inspect_err(|error| tracing::warn!("the draft layer is left out: {error}"))
            .ok()?;
        Some(file.to_owned())
    }

    fn gguf_summary(&self, first: &str) -> Result<ModelSummary> {
        let mut summary = None;
        for part in file_names::parts(first) {
            let header = self.gguf_header(&part)?;
            let in_part = |cause| self.error(&part, cause);
            let summary = match &mut summary {
                Some(summary) => summary,
                None => {
                    let (_, config) =
                        gguf::config::parse(&header.metadata, self.supported).map_err(in_part)?;
                    summary.insert(ModelSummary::new(self.repository.to_string(), &config, true))
                }
            };
            gguf::unsupported::check_tensors(&header).map_err(in_part)?;
            for tensor in header.tensors {
                if let Ok(format) = tensor.format {
                    summary.add(tensor.name, format, &tensor.dims);
                }
            }
        }
        Ok(summary.expect("a model has at least one file"))
    }

    fn gguf_header(&self, file: &str) -> Result<GgufHeader> {
        for len in HEADER_GUESSES {
            match gguf::read_header(&self.bytes(file, 0..len)?) {
                Err(HeaderError::Truncated) if len < self.size(file)? => {}
                parsed => return parsed.map_err(|error| self.error(file, error)),
            }
        }
        Err(self.error(file, HeaderError::Truncated))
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

    /// Reads as much of the range as the file has.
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
                result.and(Err(HubError::Network(format!("it ended after {start} bytes"))))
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

    fn failed(&self, file: &str) -> impl Fn(HubError) -> Error {
        move |failure| self.repository.error(transfer::explain(file, &failure))
    }
}

fn has_safetensors(listing: &FileListing) -> bool {
    let has_weights = listing.contains_key("model.safetensors") || listing.contains_key(safetensors::INDEX);
    has_weights && listing.contains_key("config.json")
}

fn add_shard(summary: &mut ModelSummary, header: &Value, layers: usize) -> Result<(), String> {
    #[derive(Deserialize)]
    struct TensorHeader {
        dtype: String,
        shape: Vec<usize>,
    }

    let tensors = header.as_object().into_iter().flatten();
    for (name, tensor) in tensors.filter(|(name, _)| *name != "__metadata__") {
        if is_vision(name) {
            let offset = |index: usize| tensor["data_offsets"][index].as_u64().unwrap_or(0);
            summary.tower_bytes = summary.tower_bytes.saturating_add(offset(1).saturating_sub(offset(0)));
            continue;
        }
        let tensor = TensorHeader::deserialize(tensor).map_err(|error| format!("it is damaged ({error})"))?;
        if let Some(format) = safetensors::tensor_format(name, &tensor.dtype, layers)? {
            summary.add(name.clone(), format, &tensor.shape);
        }
    }
    Ok(())
}
