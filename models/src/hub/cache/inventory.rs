//! What the cache holds of models that ruminate runs, and how to remove one.
//!
//! Invariant: removal takes a model's own links, and the blobs behind them that nothing else links to.
//! A draft layer's or a vision tower's file belongs to each model that would load it, and goes with the last of them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use super::layout::{INCOMPLETE, RepoCache, RepoSnapshot};
use super::removal::{delete, files_below};
use crate::checkpoint::gguf::file_names;
use crate::checkpoint::{SupportedArchs, safetensors};
use crate::error::Result;
use crate::hub::env;
use crate::hub::repository::Repository;
use crate::hub::selection::{self, GgufCandidate};

/// Stands for a quantisation in the name of a repository's incomplete blobs, which belong to no file yet.
const UNFINISHED: &str = "unfinished";

/// A model in the cache, the unfinished downloads of a repository, or a quantised copy.
#[non_exhaustive]
pub struct StoredModel {
    /// The name that `rm` takes. For a download, `--model` takes it too.
    pub name: String,
    pub bytes: u64,
    pub is_whole: bool,
    pub is_damaged: bool,
    /// The model's files, in every snapshot.
    files: Vec<PathBuf>,
    kind: StoredKind,
}

#[derive(PartialEq)]
enum StoredKind {
    Safetensors,
    /// A GGUF model, by its first file.
    Gguf(String),
    Unfinished,
    QuantizedCopy,
}

impl StoredModel {
    pub(super) fn of_copy(name: String, bytes: u64, is_whole: bool) -> Self {
        Self { name, bytes, is_whole, is_damaged: false, files: Vec::new(), kind: StoredKind::QuantizedCopy }
    }

    pub fn is_quantized_copy(&self) -> bool {
        self.kind == StoredKind::QuantizedCopy
    }
}

pub fn list(supported: SupportedArchs) -> Vec<StoredModel> {
    let mut all = Vec::new();
    for entry in env::cache().read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if let Some(id) = name.strip_prefix("models--")
            && let Some(repository) = Repository::parse(&id.replacen("--", "/", 1))
        {
            all.extend(models_of(&repository, supported));
        }
    }
    all
}

/// Removes the model, and returns what was removed, with the bytes that this freed.
pub fn remove(repository: &Repository, supported: SupportedArchs) -> Result<Vec<StoredModel>> {
    if repository.pinned.is_some() {
        return Err(
            repository.error("a model is removed in all its revisions; name it as `ruminate list` does")
        );
    }
    let folder = RepoCache::of(repository);
    let mut chosen = select(models_of(repository, supported), repository.quant.as_deref())
        .map_err(|cause| repository.error(cause))?;
    let failed =
        |error| repository.error(format!("cannot remove it from {} ({error})", folder.path.display()));
    let mut locks = Vec::new();
    for blob in
        chosen.iter().filter(|model| model.kind == StoredKind::Unfinished).flat_map(|model| &model.files)
    {
        let lock =
            folder.try_lock(&blob.file_stem().unwrap_or_default().to_string_lossy()).map_err(failed)?;
        locks.push(lock.ok_or_else(|| repository.error("it is being downloaded; stop that first"))?);
    }
    let mut remaining = models_of(repository, supported);
    remaining.retain(|other| chosen.iter().all(|model| model.kind != other.kind));
    let mut in_use: BTreeSet<PathBuf> = remaining.into_iter().flat_map(|model| model.files).collect();
    for model in &mut chosen {
        // A file that two of the chosen share is deleted once.
        model.files.retain(|file| in_use.insert(file.clone()));
        model.bytes = delete(&folder, &model.files).map_err(failed)?;
    }
    let has_files = |name| !files_below(&folder.path.join(name)).is_empty();
    if !has_files("snapshots") && !has_files("blobs") {
        fs::remove_dir_all(&folder.path).map_err(failed)?;
    }
    Ok(chosen)
}

fn select(downloaded: Vec<StoredModel>, quant: Option<&str>) -> Result<Vec<StoredModel>, String> {
    if downloaded.is_empty() {
        return Err("the hub cache has no such model; `ruminate list` shows what it has".into());
    }
    let names = downloaded.iter().map(|model| model.name.as_str()).collect::<Vec<_>>().join(", ");
    let wanted = match quant {
        Some(quant) if quant.eq_ignore_ascii_case(UNFINISHED) => Some(StoredKind::Unfinished),
        Some(quant) => selection::find_named(&ggufs(&downloaded), quant)
            .map(|found| StoredKind::Gguf(found.first.to_owned())),
        None if downloaded.iter().filter(|model| model.kind != StoredKind::Unfinished).count() <= 1 => {
            return Ok(downloaded);
        }
        None => Some(StoredKind::Safetensors),
    };
    let found = downloaded.into_iter().find(|model| Some(&model.kind) == wanted.as_ref());
    found.map(|model| vec![model]).ok_or(format!("name one of what the cache has of it: {names}"))
}

fn ggufs(downloaded: &[StoredModel]) -> Vec<GgufCandidate<'_>> {
    let firsts = downloaded.iter().filter_map(|model| match &model.kind {
        StoredKind::Gguf(first) => Some(GgufCandidate { first, bytes: model.bytes }),
        _ => None,
    });
    firsts.collect()
}

#[derive(Default)]
pub struct ModelFiles {
    pub files: Vec<PathBuf>,
    is_whole: bool,
    is_damaged: bool,
}

/// A snapshot's models, by their first GGUF file, or `None` for the safetensors.
pub fn models_in(snapshot: &RepoSnapshot, supported: SupportedArchs) -> BTreeMap<Option<String>, ModelFiles> {
    let mut models: BTreeMap<Option<String>, ModelFiles> = BTreeMap::new();
    let is_ours = safetensors::parse_config(&snapshot.json("config.json"), supported).is_ok();
    let index = snapshot.json(safetensors::INDEX);
    let weights = &safetensors::weight_files(&index) | &safetensors::tower_files(&index);
    for file in snapshot.listing.keys().map(String::as_str) {
        let parts = file_names::parts(file);
        if file_names::is_first_model_file(&parts[0]) {
            let draft_file = file_names::draft_file(file, snapshot.listing.keys());
            let tower_file = file_names::tower_file(file, snapshot.listing.keys());
            let side_files = [draft_file, tower_file].into_iter().flatten().filter(|_| file == parts[0]);
            let model = models.entry(Some(parts[0].clone())).or_default();
            model.files.extend([file].into_iter().chain(side_files).map(|file| snapshot.path.join(file)));
            model.is_whole = parts.iter().all(|part| snapshot.listing.contains_key(part));
        } else if is_ours && (weights.contains(file) || safetensors::SMALL_FILES.contains(&file)) {
            models.entry(None).or_default().files.push(snapshot.path.join(file));
        }
    }
    if let Some(model) = models.get_mut(&None) {
        model.is_whole = snapshot.has_whole_safetensors();
        model.is_damaged = model.is_whole && snapshot.is_damaged();
    }
    models
}

fn models_of(repository: &Repository, supported: SupportedArchs) -> Vec<StoredModel> {
    let cache = RepoCache::of(repository);
    let mut models: BTreeMap<Option<String>, ModelFiles> = BTreeMap::new();
    for (first, found) in cache.snapshots().iter().flat_map(|snapshot| models_in(snapshot, supported)) {
        let model = models.entry(first).or_default();
        model.files.extend(found.files);
        // Loading takes the first snapshot that has all the files.
        if !model.is_whole {
            model.is_whole = found.is_whole;
            model.is_damaged = found.is_damaged;
        }
    }

    let labels: Vec<String> = models.keys().flatten().map(|first| selection::label(first)).collect();
    let mut downloaded = Vec::new();
    for (first, ModelFiles { files, is_whole, is_damaged }) in models {
        let (name, kind) = match first {
            None => (repository.to_string(), StoredKind::Safetensors),
            Some(first) => {
                let label = selection::label(&first);
                let is_unique = labels.iter().filter(|other| **other == label).count() == 1;
                let quant = if is_unique { label } else { selection::stem(&first) };
                (format!("{repository}:{quant}"), StoredKind::Gguf(first))
            }
        };
        downloaded.push(StoredModel { name, bytes: size_of_all(&files), is_whole, is_damaged, files, kind });
    }
    let mut files = files_below(&cache.blobs());
    files.retain(|blob| blob.extension().is_some_and(|extension| extension == INCOMPLETE));
    if !files.is_empty() {
        let name = format!("{repository}:{UNFINISHED}");
        downloaded.push(StoredModel {
            name,
            bytes: size_of_all(&files),
            is_whole: false,
            is_damaged: false,
            files,
            kind: StoredKind::Unfinished,
        });
    }
    downloaded
}

/// A blob that several snapshots share counts once.
fn size_of_all(files: &[PathBuf]) -> u64 {
    let blobs: BTreeSet<_> = files.iter().filter_map(|file| file.canonicalize().ok()).collect();
    blobs.iter().filter_map(|blob| blob.metadata().ok()).map(|metadata| metadata.len()).sum()
}
