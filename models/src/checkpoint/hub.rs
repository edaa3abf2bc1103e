//! Fetches a model from the Hugging Face hub into the standard cache.
//!
//! A model that is wholly in the cache is used without asking the network. Weights are fetched last,
//! after the config has been accepted, so their presence means that the rest is there too.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClient, HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;

use super::gguf_header::{self, HeaderError};
use super::names::Supported;
use super::{folder, gguf, transfer};
use crate::error::{Error, Result};

/// The default among several GGUF files, best first.
const PREFERRED: [&str; 11] =
    ["Q4_K_M", "Q4_K", "Q4_K_XL", "Q4_K_S", "IQ4_XS", "Q4_0", "MXFP4_MOE", "Q5_K_M", "Q6_K", "Q8_0", "BF16"];

/// Paths in a repository, with their sizes.
type Listing = BTreeMap<String, u64>;

pub struct Repository<'a> {
    owner: &'a str,
    name: &'a str,
    quant: Option<&'a str>,
}

impl<'a> Repository<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let text = text
            .trim_start_matches("https://")
            .trim_start_matches("huggingface.co/")
            .trim_start_matches("hf.co/");
        let (id, quant) = text.split_once(':').map_or((text, None), |(id, quant)| (id, Some(quant)));
        let (owner, name) = id.split_once('/')?;
        let valid = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        (valid(owner) && valid(name) && !name.ends_with(".gguf")).then_some(Self { owner, name, quant })
    }

    fn error(&self, cause: impl std::fmt::Display) -> Error {
        Error::at(format!("{}/{}", self.owner, self.name), cause)
    }

    /// The checkpoint's folder, or its first GGUF file.
    pub fn fetch(&self, supported: Supported) -> Result<PathBuf> {
        // The blocking client runs its own async runtime, which cannot start on a thread that is in one.
        let fetched = std::thread::scope(|scope| scope.spawn(|| self.fetch_on_this_thread(supported)).join());
        fetched.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn fetch_on_this_thread(&self, supported: Supported) -> Result<PathBuf> {
        let http = transfer::http_client().map_err(|cause| self.error(cause))?;
        let client = HFClient::builder()
            .client(http)
            .retry_max_attempts(2)
            .build()
            .map_err(|error| self.error(error))?;
        if let Some(path) = self.cached(client.cache_dir()) {
            return Ok(path);
        }
        let offline = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        if matches!(&*offline, "1" | "true" | "yes" | "on") {
            let cause = "it is not a local path, nor in the hub cache; unset HF_HUB_OFFLINE to download it";
            return Err(self.error(cause));
        }
        let remote =
            HFClientSync::from_inner(client).map_err(|error| self.error(error))?.model(self.owner, self.name);
        let entries = remote.list_tree().recursive(true).send().map_err(|error| {
            self.error(format!(
                "it is not a local path, and the hub cannot list it ({error}); check the name, the network \
                 and HF_TOKEN"
            ))
        })?;
        let mut listing = Listing::new();
        let mut large_files = BTreeSet::new();
        for entry in entries {
            if let RepoTreeEntry::File { path, size, lfs, .. } = entry {
                if lfs.is_some() {
                    large_files.insert(path.clone());
                }
                listing.insert(path, size);
            }
        }
        let download = Download { repository: self, remote, listing: &listing, large_files, supported };
        match self.choose(&listing)? {
            Some(first) => download.gguf(first),
            None => download.folder(),
        }
    }

    fn cached(&self, cache: &Path) -> Option<PathBuf> {
        let root = cache.join(format!("models--{}--{}", self.owner, self.name));
        let commit = fs::read_to_string(root.join("refs/main")).ok()?;
        let newest = root.join("snapshots").join(commit.trim());
        // Each download moves `main` to the hub's commit, and leaves earlier files in the snapshot that they came with.
        let mut older: Vec<PathBuf> =
            root.join("snapshots").read_dir().ok()?.flatten().map(|entry| entry.path()).collect();
        older.sort_by_key(|snapshot| {
            Reverse(snapshot.metadata().and_then(|metadata| metadata.modified()).ok())
        });
        [newest].into_iter().chain(older).find_map(|snapshot| self.in_snapshot(snapshot))
    }

    fn in_snapshot(&self, snapshot: PathBuf) -> Option<PathBuf> {
        let mut listing = Listing::new();
        list_folder(&snapshot, "", &mut listing);
        let whole = |first: &String| gguf::parts(first).iter().all(|part| listing.contains_key(part));
        let listing: Listing = listing
            .iter()
            .filter(|(name, _)| whole(name))
            .map(|(name, size)| (name.clone(), *size))
            .collect();
        if let Some(first) = self.choose(&listing).ok()? {
            return Some(snapshot.join(first));
        }
        let index = fs::read(snapshot.join(folder::INDEX))
            .map_or(Ok(Value::Null), |bytes| folder::parse_json(&bytes))
            .ok()?;
        let mut needed = folder::weight_files(&index).into_iter().chain(["tokenizer.json"]);
        needed.all(|file| listing.contains_key(file)).then_some(snapshot)
    }

    /// The first file of the GGUF model to use, or `None` for the safetensors.
    fn choose<'l>(&self, listing: &'l Listing) -> Result<Option<&'l str>> {
        let has_weights = listing.contains_key("model.safetensors") || listing.contains_key(folder::INDEX);
        if self.quant.is_none() && has_weights && listing.contains_key("config.json") {
            return Ok(None);
        }
        let models: Vec<&str> =
            listing.keys().map(String::as_str).filter(|name| gguf::begins_model(name)).collect();
        let named = |quant: &str| {
            let quant = quant.to_uppercase();
            let matches = |name: &&str| {
                let label = quant_label(name);
                let is_last_word = stem(name).ends_with(&format!("-{quant}"));
                label == quant || label.strip_prefix("UD-") == Some(&quant) || is_last_word
            };
            // The plainest of those that match.
            models.iter().copied().filter(matches).min_by_key(|name| (quant_label(name).len(), name.len()))
        };
        let labels = models.iter().map(|name| quant_label(name)).collect::<Vec<_>>().join(", ");
        let chosen = match self.quant {
            None if models.is_empty() => Err("it has neither safetensors weights nor GGUF files".to_owned()),
            Some(_) if models.is_empty() => {
                Err("it has no GGUF files; drop the `:QUANT`, and use `--quantize` if you like".to_owned())
            }
            Some(quant) => named(quant).ok_or_else(|| format!("it has no {quant} file; it has {labels}")),
            None => Ok(PREFERRED.into_iter().find_map(named).unwrap_or(models[0])),
        };
        let chosen = chosen.map_err(|cause| self.error(cause))?;
        tracing::info!("using {chosen}; add `:QUANT` to the model's name for another file");
        Ok(Some(chosen))
    }
}

/// In capitals, without the extension and any part's number.
fn stem(path: &str) -> String {
    gguf::split_of(path).map_or(&path[..path.len() - ".gguf".len()], |(stem, ..)| stem).to_uppercase()
}

/// `UD-Q4_K_XL` for `UD-Q4_K_XL/GLM-4.5-Air-UD-Q4_K_XL-00001-of-00002.gguf`.
fn quant_label(path: &str) -> String {
    let stem = stem(path);
    let words: Vec<&str> = stem.split(['-', '.', '/']).collect();
    let place = words.iter().rposition(|word| is_type_name(word)).unwrap_or(words.len() - 1);
    if words[..place].ends_with(&["UD"]) { format!("UD-{}", words[place]) } else { words[place].to_owned() }
}

fn is_type_name(word: &str) -> bool {
    let mut bits =
        ["Q", "IQ", "TQ", "F", "BF", "MXFP"].into_iter().filter_map(|prefix| word.strip_prefix(prefix));
    bits.any(|bits| bits.starts_with(|letter: char| letter.is_ascii_digit()))
}

fn list_folder(folder: &Path, prefix: &str, listing: &mut Listing) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        match fs::metadata(entry.path()) {
            Ok(metadata) if metadata.is_dir() => list_folder(&entry.path(), &format!("{name}/"), listing),
            Ok(metadata) => drop(listing.insert(name, metadata.len())),
            Err(_) => {}
        }
    }
}

struct Download<'a> {
    repository: &'a Repository<'a>,
    remote: HFRepositorySync<RepoTypeModel>,
    listing: &'a Listing,
    /// Those in Git LFS, whose SHA-256 the hub gives.
    large_files: BTreeSet<String>,
    supported: Supported<'a>,
}

impl Download<'_> {
    fn error(&self, file: &str, cause: impl std::fmt::Display) -> Error {
        self.repository.error(format!("{file}: {cause}"))
    }

    fn size(&self, file: &str) -> Result<u64> {
        self.listing.get(file).copied().ok_or_else(|| self.error(file, "the repository lacks this file"))
    }

    fn file(&self, file: &str) -> Result<PathBuf> {
        let size = self.size(file)?;
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
        let bar = ProgressBar::new(size)
            .with_style(style.expect("the template is valid"))
            .with_message(file.to_owned());
        if size > 10 << 20 {
            tracing::info!("downloading {file} ({})", indicatif::DecimalBytes(size));
        }
        let path =
            self.remote.download_file().filename(file).progress(Progress::new(Bar(bar.clone()))).send();
        bar.finish_and_clear();
        let path = path.map_err(|error| {
            let fix = match error {
                HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
                    "if the model is gated or private, ask for access on its page, and set HF_TOKEN"
                }
                _ => "run the command again",
            };
            self.error(file, format!("the download failed ({error}); {fix}"))
        })?;
        // A response without a length can end early and look complete.
        let received = fs::metadata(&path).map_or(0, |metadata| metadata.len());
        if received != size {
            transfer::discard(&path);
            return Err(self.error(
                file,
                format!("the download ended after {received} of {size} bytes; run the command again"),
            ));
        }
        if self.large_files.contains(file)
            && transfer::is_damaged(&path).map_err(|error| self.error(file, error))?
        {
            transfer::discard(&path);
            return Err(
                self.error(file, "the download is damaged, as its SHA-256 is wrong; run the command again")
            );
        }
        Ok(path)
    }

    fn json(&self, file: &str) -> Result<Value> {
        let bytes = fs::read(self.file(file)?).map_err(|error| self.error(file, error))?;
        folder::parse_json(&bytes).map_err(|cause| self.error(file, cause))
    }

    fn folder(&self) -> Result<PathBuf> {
        let config = self.json("config.json")?;
        folder::parse_config(&config, self.supported).map_err(|cause| self.error("config.json", cause))?;
        let mut folder = self.file("tokenizer.json")?;
        folder.pop();
        for file in folder::SMALL_FILES {
            if self.listing.contains_key(file) && !folder.join(file).exists() {
                self.file(file)?;
            }
        }
        let index =
            if self.listing.contains_key(folder::INDEX) { self.json(folder::INDEX)? } else { Value::Null };
        for file in folder::weight_files(&index) {
            self.file(file)?;
        }
        Ok(folder)
    }

    fn gguf(&self, first: &str) -> Result<PathBuf> {
        let parts = gguf::parts(first);
        for part in &parts {
            self.check_header(part, part == first)?;
        }
        Ok(parts.iter().map(|part| self.file(part)).collect::<Result<Vec<_>>>()?.swap_remove(0))
    }

    /// Reads just the front of a file, so that one that cannot be used is not downloaded.
    fn check_header(&self, file: &str, has_metadata: bool) -> Result<()> {
        let size = self.size(file)?;
        for len in [256 << 10, 16 << 20, 64 << 20] {
            // If the range cannot be had, the download will say why, or the load will do this check.
            let Ok(front) =
                self.remote.download_file_to_bytes().filename(file).range(0..size.min(len)).send()
            else {
                break;
            };
            let verdict = match gguf_header::parse(&front) {
                Err(HeaderError::CutShort) => continue,
                Err(error) => Err(error.to_string()),
                Ok(header) if has_metadata => {
                    gguf::parse_config(&header.metadata, self.supported).and(gguf::check_tensors(&header))
                }
                Ok(header) => gguf::check_tensors(&header),
            };
            return verdict.map_err(|cause| self.error(file, cause));
        }
        Ok(())
    }
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                for file in files {
                    self.0.set_position(file.bytes_completed);
                }
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => {
                self.0.set_position(*bytes_completed)
            }
            _ => {}
        }
    }
}
