//! What the cache holds of models that ruminate runs, and how to remove one.
//!
//! Invariant: removal takes a model's own links, and the blobs in its repository that nothing else links to.
//! A draft head belongs to each model that would load it, and goes with the last of them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::cache::{self, Folder, INCOMPLETE};
use super::choice::{self, Candidate};
use super::repository::Repository;
use crate::checkpoint::names::Supported;
use crate::checkpoint::{folder, gguf};
use crate::error::Result;

/// Stands for a quantisation in the name of a repository's incomplete blobs, which belong to no file yet.
const UNFINISHED: &str = "unfinished";

/// A model in the cache, or the unfinished downloads of a repository.
#[non_exhaustive]
pub struct Downloaded {
    /// As `--model` and `rm` take it.
    pub name: String,
    pub bytes: u64,
    pub is_whole: bool,
    /// In every snapshot.
    files: Vec<PathBuf>,
    kind: Kind,
}

#[derive(PartialEq)]
enum Kind {
    Safetensors,
    /// With its first file.
    Gguf(String),
    Unfinished,
}

/// By name.
pub fn list(supported: Supported) -> Vec<Downloaded> {
    let mut all = Vec::new();
    for entry in cache::root().read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if let Some(id) = name.strip_prefix("models--")
            && let Some(repository) = Repository::parse(&id.replacen("--", "/", 1))
        {
            all.extend(held(&repository, supported));
        }
    }
    all.sort_by_key(|model| model.name.to_lowercase());
    all
}

/// What was removed, with the bytes that this freed.
pub fn remove(repository: &Repository, supported: Supported) -> Result<Vec<Downloaded>> {
    let folder = Folder::of(repository);
    let mut chosen =
        select(held(repository, supported), repository.quant).map_err(|cause| repository.error(cause))?;
    let failed =
        |error| repository.error(format!("cannot remove it from {} ({error})", folder.path.display()));
    let mut locks = Vec::new();
    for blob in chosen.iter().filter(|model| model.kind == Kind::Unfinished).flat_map(|model| &model.files) {
        let lock =
            folder.try_lock(&blob.file_stem().unwrap_or_default().to_string_lossy()).map_err(failed)?;
        locks.push(lock.ok_or_else(|| repository.error("it is being downloaded; stop that first"))?);
    }
    let mut staying = held(repository, supported);
    staying.retain(|other| chosen.iter().all(|model| model.kind != other.kind));
    let mut spared: BTreeSet<PathBuf> = staying.into_iter().flat_map(|model| model.files).collect();
    for model in &mut chosen {
        // A file that two of the chosen share is deleted once.
        model.files.retain(|file| spared.insert(file.clone()));
        model.bytes = delete(&folder, &model.files).map_err(failed)?;
    }
    let has_files = |name| !files_below(&folder.path.join(name)).is_empty();
    if !has_files("snapshots") && !has_files("blobs") {
        fs::remove_dir_all(&folder.path).map_err(failed)?;
    }
    Ok(chosen)
}

fn select(held: Vec<Downloaded>, quant: Option<&str>) -> Result<Vec<Downloaded>, String> {
    if held.is_empty() {
        return Err("the hub cache has no such model; `ruminate list` shows what it has".into());
    }
    let names = held.iter().map(|model| model.name.as_str()).collect::<Vec<_>>().join(", ");
    let wanted = match quant {
        Some(quant) if quant.eq_ignore_ascii_case(UNFINISHED) => Some(Kind::Unfinished),
        Some(quant) => choice::named(&ggufs(&held), quant).map(|found| Kind::Gguf(found.first.to_owned())),
        None if held.iter().filter(|model| model.kind != Kind::Unfinished).count() <= 1 => return Ok(held),
        None => Some(Kind::Safetensors),
    };
    let found = held.into_iter().find(|model| Some(&model.kind) == wanted.as_ref());
    found.map(|model| vec![model]).ok_or(format!("name one of what the cache has of it: {names}"))
}

fn ggufs(held: &[Downloaded]) -> Vec<Candidate<'_>> {
    let firsts = held.iter().filter_map(|model| match &model.kind {
        Kind::Gguf(first) => Some(Candidate { first, bytes: model.bytes }),
        _ => None,
    });
    firsts.collect()
}

fn held(repository: &Repository, supported: Supported) -> Vec<Downloaded> {
    let cache = Folder::of(repository);
    // By the first GGUF file, or `None` for the safetensors: the files, and whether some snapshot has them all.
    let mut models: BTreeMap<Option<String>, (Vec<PathBuf>, bool)> = BTreeMap::new();
    for snapshot in cache.snapshots() {
        let is_ours = folder::parse_config(&snapshot.json("config.json"), supported).is_ok();
        let index = snapshot.json(folder::INDEX);
        let weights = folder::weight_files(&index);
        for file in snapshot.listing.keys().map(String::as_str) {
            let parts = gguf::parts(file);
            let (first, is_whole) = if gguf::begins_model(&parts[0]) {
                (Some(parts[0].clone()), parts.iter().all(|part| snapshot.listing.contains_key(part)))
            } else if is_ours && (weights.contains(file) || folder::SMALL_FILES.contains(&file)) {
                (None, snapshot.has_whole_safetensors())
            } else {
                continue;
            };
            let is_first = first.as_deref() == Some(file);
            let head = is_first.then(|| choice::draft_head(&snapshot.listing, file)).flatten();
            let model = models.entry(first).or_default();
            model.0.push(snapshot.path.join(file));
            model.0.extend(head.map(|head| snapshot.path.join(head)));
            model.1 |= is_whole;
        }
    }

    let labels: Vec<String> = models.keys().flatten().map(|first| choice::label(first)).collect();
    let mut held = Vec::new();
    for (first, (files, is_whole)) in models {
        let (name, kind) = match first {
            None => (repository.to_string(), Kind::Safetensors),
            Some(first) => {
                let label = choice::label(&first);
                let is_unique = labels.iter().filter(|other| **other == label).count() == 1;
                let quant = if is_unique { label } else { choice::stem(&first) };
                (format!("{repository}:{quant}"), Kind::Gguf(first))
            }
        };
        held.push(Downloaded { name, bytes: size_of_all(&files), is_whole, files, kind });
    }
    let mut files = files_below(&cache.blobs());
    files.retain(|blob| blob.extension().is_some_and(|extension| extension == INCOMPLETE));
    if !files.is_empty() {
        let name = format!("{repository}:{UNFINISHED}");
        held.push(Downloaded {
            name,
            bytes: size_of_all(&files),
            is_whole: false,
            files,
            kind: Kind::Unfinished,
        });
    }
    held
}

/// A blob that several snapshots share counts once.
fn size_of_all(files: &[PathBuf]) -> u64 {
    let blobs: BTreeSet<_> = files.iter().filter_map(|file| file.canonicalize().ok()).collect();
    blobs.iter().filter_map(|blob| blob.metadata().ok()).map(|metadata| metadata.len()).sum()
}

/// Returns the bytes freed.
fn delete(folder: &Folder, files: &[PathBuf]) -> io::Result<u64> {
    // By name, so that a link that leads out of the repository is never followed.
    let blob_of = |link: &PathBuf| Some(folder.blobs().join(fs::read_link(link).ok()?.file_name()?));
    let mut blobs: BTreeSet<PathBuf> = files.iter().filter_map(blob_of).collect();
    let mut freed = 0;
    for file in files {
        freed += unlink(file)?;
    }
    for still_used in files_below(&folder.path.join("snapshots")).iter().filter_map(blob_of) {
        blobs.remove(&still_used);
    }
    for blob in blobs.iter().filter(|blob| blob.symlink_metadata().is_ok()) {
        freed += unlink(blob)?;
    }
    Ok(freed)
}

/// Returns the bytes freed, which for a link are none.
fn unlink(path: &Path) -> io::Result<u64> {
    let metadata = path.symlink_metadata()?;
    fs::remove_file(path)?;
    Ok(if metadata.is_file() { metadata.len() } else { 0 })
}

/// Links count as files, and are not followed.
fn files_below(folder: &Path) -> Vec<PathBuf> {
    let entries = WalkDir::new(folder).into_iter().flatten();
    entries.filter(|entry| !entry.file_type().is_dir()).map(walkdir::DirEntry::into_path).collect()
}
