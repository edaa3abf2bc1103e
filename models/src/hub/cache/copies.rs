//! Names the quantised copies, as `MODEL+FORMAT`, and removes them. No model's own file is touched here.

use std::path::Path;

use super::inventory::StoredModel;
use crate::error::{Error, Result};
use crate::hub::env;
use crate::hub::repository::Repository;
use crate::weights::{CopyFile, Quantize};

pub fn list() -> Vec<StoredModel> {
    CopyFile::all_in(&env::quantized_copies()).iter().map(describe).collect()
}

/// Removes the copies that are called `name`. Gives `None` if that is not the name of a copy.
pub fn remove_named(name: &str) -> Result<Option<Vec<StoredModel>>> {
    let parts = name.trim().rsplit_once('+').filter(|(_, format)| format.parse::<Quantize>().is_ok());
    let Some((model, format)) = parts else { return Ok(None) };
    let removed = remove(|copy| copy.header.format.eq_ignore_ascii_case(format) && is_of(copy, model))?;
    if removed.is_empty() {
        return Err(Error::at(name, "there is no such quantised copy; `ruminate list` shows them"));
    }
    Ok(Some(removed))
}

/// Removes a model's copies. Those of a repository stay while their source does, as it may have several models.
pub fn remove_of_model(model: &str) -> Result<Vec<StoredModel>> {
    remove(|copy| is_of(copy, model) && (repository_of(copy).is_none() || !copy.header.source.exists()))
}

fn remove(is_chosen: impl Fn(&CopyFile) -> bool) -> Result<Vec<StoredModel>> {
    let mut removed = Vec::new();
    for copy in CopyFile::all_in(&env::quantized_copies()).into_iter().filter(is_chosen) {
        let described = describe(&copy);
        copy.remove().map_err(|error| Error::at(&described.name, format!("cannot remove it ({error})")))?;
        removed.push(described);
    }
    Ok(removed)
}

fn describe(copy: &CopyFile) -> StoredModel {
    let model = repository_of(copy).unwrap_or_else(|| local_path(copy).display().to_string());
    StoredModel::of_copy(format!("{model}+{}", copy.header.format), copy.bytes, copy.is_whole())
}

fn is_of(copy: &CopyFile, model: &str) -> bool {
    if let Some(repository) = repository_of(copy) {
        return Repository::parse(model)
            .is_some_and(|named| named.to_string().eq_ignore_ascii_case(&repository));
    }
    let own = local_path(copy);
    let named = Path::new(model);
    // The source may be gone.
    let is_same_file =
        named.canonicalize().is_ok_and(|named| own.canonicalize().is_ok_and(|own| own == named));
    is_same_file || std::path::absolute(named).is_ok_and(|named| named == own)
}

/// `owner/repo`, if the source is in a hub cache.
fn repository_of(copy: &CopyFile) -> Option<String> {
    let snapshots = copy.header.source.ancestors().find(|folder| folder.ends_with("snapshots"))?;
    let id = snapshots.parent()?.file_name()?.to_str()?.strip_prefix("models--")?;
    Some(id.replacen("--", "/", 1))
}

/// The GGUF file, or the folder of safetensors.
fn local_path(copy: &CopyFile) -> &Path {
    let source = &copy.header.source;
    let is_shard = source.extension().is_some_and(|extension| extension == "safetensors");
    source.parent().filter(|_| is_shard).unwrap_or(source)
}
