//! Which of a repository's models to use: the one that is named, or the best that fits.

use std::collections::BTreeMap;

use super::repository::is_gguf;
use crate::checkpoint::gguf::file_names::{self, is_type_name};
use crate::placement::{MachineMemory, gigabytes};

/// Paths in a repository, with their sizes.
pub type FileListing = BTreeMap<String, u64>;

/// Below this many bits a model loses enough that a larger file is worth spilling from the GPUs.
const MIN_GOOD_BITS: u32 = 4;
/// More bits a weight than this are slower, and no better.
const MAX_USEFUL_BITS: u32 = 8;
/// Other files of eight bits keep some tensors wider, for no gain.
const PREFERRED_8_BIT: &str = "Q8_0";

/// A GGUF model, in one file or several.
#[derive(Clone, Copy)]
pub struct GgufCandidate<'a> {
    pub first: &'a str,
    pub bytes: u64,
}

impl GgufCandidate<'_> {
    /// The bits a weight, by the type in the file's name. A file that names no type counts as unquantised.
    fn bits(&self) -> u32 {
        let label = label(self.first);
        let mut numbers = label.split(|letter: char| !letter.is_ascii_digit());
        let bits = numbers.find_map(|digits| digits.parse().ok());
        bits.filter(|_| is_type_name(label.trim_start_matches("UD-"))).unwrap_or(16)
    }
}

/// The GGUF models that have all of their parts.
pub fn candidates(listing: &FileListing) -> Vec<GgufCandidate<'_>> {
    let firsts = listing.keys().filter(|name| file_names::is_first_model_file(name));
    let whole = firsts.filter_map(|first| {
        let mut parts = file_names::parts(first).into_iter();
        let bytes = parts.try_fold(0u64, |bytes, part| Some(bytes.saturating_add(*listing.get(&part)?)))?;
        Some(GgufCandidate { first, bytes })
    });
    whole.collect()
}

/// Chooses, and tells the user what and why. `among` says where the candidates are.
pub fn choose<'a>(
    candidates: &[GgufCandidate<'a>],
    quant: Option<&str>,
    machine: &MachineMemory,
    among: &str,
) -> Result<GgufCandidate<'a>, String> {
    let models =
        if quant.is_some_and(is_gguf) { candidates.to_vec() } else { without_side_files(candidates) };
    let candidates = &models[..];
    match quant {
        None if candidates.is_empty() => Err("it has neither safetensors weights nor GGUF files".into()),
        Some(_) if candidates.is_empty() => {
            Err("it has no GGUF files; drop the `:QUANT`, and use `--quantize` if you like".into())
        }
        Some(quant) => {
            let labels: Vec<_> = candidates.iter().map(|candidate| label(candidate.first)).collect();
            let lacks = || format!("it has no {quant} file; it has {}", labels.join(", "));
            let chosen = find_named(candidates, quant).ok_or_else(lacks)?;
            tracing::info!("using {}", chosen.first);
            Ok(chosen)
        }
        None => {
            let (chosen, reason) = best(candidates, machine);
            tracing::info!(
                "using {} ({}): of the files {among}, {reason}; add `:QUANT` to the model's name for another",
                chosen.first,
                gigabytes(chosen.bytes)
            );
            Ok(chosen)
        }
    }
}

/// Drops drafters and adapters. If every path looks like one, the word is part of the model's name.
fn without_side_files<'a>(candidates: &[GgufCandidate<'a>]) -> Vec<GgufCandidate<'a>> {
    let mut models = candidates.to_vec();
    models.retain(|candidate| !file_names::looks_like_side_file(candidate.first));
    if models.is_empty() { candidates.to_vec() } else { models }
}

/// The candidate that `quant` names; of several, the one with the shortest name.
pub fn find_named<'a>(candidates: &[GgufCandidate<'a>], quant: &str) -> Option<GgufCandidate<'a>> {
    if is_gguf(quant) {
        let wanted = stem(quant);
        let ending = format!("/{wanted}");
        let matching = candidates.iter().copied().filter(|candidate| {
            let stem = stem(candidate.first);
            stem == wanted || stem.ends_with(&ending)
        });
        return matching.min_by_key(|candidate| candidate.first.len());
    }
    let quant = quant.to_uppercase();
    let matches = |candidate: &GgufCandidate| {
        let label = label(candidate.first);
        let stem = stem(candidate.first);
        let is_last_word = stem.ends_with(&format!("-{quant}"));
        let is_folder = stem.starts_with(&format!("{quant}/"));
        let is_label = label == quant || label.strip_prefix("UD-") == Some(&quant);
        is_label || is_last_word || is_folder || stem == quant
    };
    let matching = candidates.iter().copied().filter(matches);
    matching.min_by_key(|candidate| (label(candidate.first).len(), candidate.first.len()))
}

/// The best candidate for the machine, and the reason for it. There must be at least one.
fn best<'a>(candidates: &[GgufCandidate<'a>], machine: &MachineMemory) -> (GgufCandidate<'a>, String) {
    let has_quantised = candidates.iter().any(|candidate| candidate.bits() <= MAX_USEFUL_BITS);
    let is_preferred = |candidate: &GgufCandidate| label(candidate.first) == PREFERRED_8_BIT;
    let has_preferred = candidates.iter().any(is_preferred);
    let useful = candidates.iter().copied().filter(|candidate| match candidate.bits() {
        ..MAX_USEFUL_BITS => true,
        MAX_USEFUL_BITS => !has_preferred || is_preferred(candidate),
        _ => !has_quantised,
    });
    let largest_within = |room: u64, min_bits: u32| {
        // A tenth of a GLM's size at four bits holds the cache of about 32,000 tokens.
        let fits = |candidate: &GgufCandidate| candidate.bytes.saturating_add(candidate.bytes / 10) <= room;
        let good = useful.clone().filter(|candidate| candidate.bits() >= min_bits);
        good.filter(fits).max_by_key(|candidate| candidate.bytes)
    };
    let reason = |room: u64, place: &str| {
        let kind = if has_quantised { "the largest quantised one" } else { "the largest" };
        format!("it is {kind} that fits, with a cache, in the {} to spare {place}", gigabytes(room))
    };
    if let Some(chosen) = largest_within(machine.room_on_cards(), MIN_GOOD_BITS) {
        return (chosen, reason(machine.room_on_cards(), "on the GPU"));
    }
    if let Some(chosen) = largest_within(machine.room(), 0) {
        let has_one_memory = machine.cards.is_empty() || machine.is_unified();
        let place = if has_one_memory { "in memory" } else { "on the GPU and the host" };
        return (chosen, reason(machine.room(), place));
    }
    let smallest = candidates.iter().min_by_key(|candidate| candidate.bytes).expect("there are candidates");
    (*smallest, format!("it is the smallest, as none fits in the {} to spare", gigabytes(machine.room())))
}

/// A path in capitals, without its extension and any part's number.
pub fn stem(path: &str) -> String {
    file_names::parse_split(path)
        .map_or(&path[..path.len() - ".gguf".len()], |(stem, ..)| stem)
        .to_uppercase()
}

/// A file's quantisation: `UD-Q4_K_XL` for `UD-Q4_K_XL/GLM-4.5-Air-UD-Q4_K_XL-00001-of-00002.gguf`.
pub fn label(path: &str) -> String {
    let stem = stem(path);
    let words: Vec<&str> = stem.split(['-', '.', '/']).collect();
    let index = words.iter().rposition(|word| is_type_name(word)).unwrap_or(words.len() - 1);
    if words[..index].ends_with(&["UD"]) { format!("UD-{}", words[index]) } else { words[index].to_owned() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::published::FLASH;
    use crate::placement::{
        Advice, CacheOptions, CardMemory, PlacementError, PlacementOptions, place, size_cache,
    };

    const GB: u64 = 1_000_000_000;

    fn default_on(cards: &[u64], host: u64) -> (String, String) {
        let files = [
            ("m-UD-IQ1_S.gguf", 9),
            ("m-UD-Q2_K_XL.gguf", 12),
            ("m-Q4_K_M.gguf", 18),
            ("m-Q6_K.gguf", 25),
            ("Q8_0/m-Q8_0-00001-of-00002.gguf", 20),
            ("Q8_0/m-Q8_0-00002-of-00002.gguf", 12),
            ("m-UD-Q8_K_XL.gguf", 35),
            ("m-BF16.gguf", 60),
            ("mmproj-Q8_0.gguf", 1),
        ];
        let listing = files.map(|(name, size)| (name.to_owned(), size * GB)).into();
        let cards = cards.iter().map(|size| CardMemory::dedicated(0, size * GB)).collect();
        let (chosen, reason) = best(&candidates(&listing), &MachineMemory { cards, host: host * GB });
        (label(chosen.first), reason)
    }

    #[test]
    fn the_default_is_the_best_that_fits() {
        for (cards, host, label, words) in [
            (&[][..], 8, "UD-IQ1_S", "none fits"),
            (&[], 16, "UD-Q2_K_XL", "in memory"),
            (&[], 24, "Q4_K_M", "in memory"),
            (&[], 32, "Q6_K", "in memory"),
            (&[], 512, "Q8_0", "in memory"),
            (&[24], 512, "Q4_K_M", "to spare on the GPU"),
            (&[24, 24], 8, "Q8_0", "to spare on the GPU"),
            (&[16], 16, "Q6_K", "and the host"),
        ] {
            let (chosen, reason) = default_on(cards, host);
            assert_eq!(chosen, label, "{cards:?} and {host}");
            assert!(reason.contains(words), "{reason}");
        }
    }

    const GIB: u64 = 1 << 30;
    const OTHER_PROGRAMS: u64 = 8 * GIB;
    /// The bits a weight of popular files.
    const FLASH_FILES: [(&str, f64); 7] = [
        ("IQ1_S", 2.2),
        ("Q2_K", 3.0),
        ("Q3_K_M", 3.9),
        ("Q4_K_M", 4.85),
        ("Q5_K_M", 5.7),
        ("Q6_K", 6.6),
        ("Q8_0", 8.5),
    ];

    /// The file that a Mac gets, and its context. Metal recommends using `share` of the memory.
    fn flash_on_mac(
        gibibytes: u64,
        share: f64,
        quant: Option<&str>,
    ) -> Result<(String, usize), PlacementError> {
        let total = gibibytes * GIB;
        let host = total - OTHER_PROGRAMS;
        let free = ruminate_kernels::wirable_memory((total as f64 * share) as usize, host as usize) as u64;
        let cards = vec![CardMemory { name: "metal".into(), free, shares_host_memory: true }];
        let machine = MachineMemory { cards, host };
        let listing = FLASH_FILES
            .map(|(name, bits)| (format!("flash-{name}.gguf"), FLASH.sizes_at(bits).weights()))
            .into();
        let name = label(choose(&candidates(&listing), quant, &machine, "here").unwrap().first);

        let sizes = FLASH.sizes_at(FLASH_FILES.iter().find(|file| file.0 == name).unwrap().1);
        let placement = place(&sizes, &machine, PlacementOptions::default())?;
        assert!(placement.layers.iter().all(|layer| layer.experts == Some(0)));
        let budgets = placement.cache_budgets(&sizes, &machine);
        let cache = size_cache(CacheOptions::default(), sizes.positions as usize, budgets).unwrap();
        let wired = sizes.weights() + sizes.cache(64 * cache.cache_pages as u64);
        // A step takes up to a gibibyte, and two more stay free.
        assert!(wired + GIB <= (total as f64 * share) as u64, "{wired} bytes of {gibibytes} GiB");
        assert!(OTHER_PROGRAMS + wired + 3 * GIB <= total, "{wired} bytes of {gibibytes} GiB");
        Ok((name, cache.context_length))
    }

    #[test]
    fn flash_fits_beside_a_macs_other_programs_or_is_refused() {
        // The share depends on the Mac and its macOS.
        for share in [2.0 / 3.0, 0.81] {
            for (gibibytes, file, least_context) in
                [(24, "Q2_K", 32_768), (32, "Q4_K_M", 40_000), (64, "Q8_0", 120_000)]
            {
                let (name, context) = flash_on_mac(gibibytes, share, None).unwrap();
                assert!(
                    name == file && context >= least_context,
                    "{gibibytes} GiB: {name}, {context} tokens"
                );
            }
            for (gibibytes, quant) in [(16, None), (24, Some("Q4_K_M")), (32, Some("Q6_K"))] {
                let refusal = flash_on_mac(gibibytes, share, quant).unwrap_err();
                assert_eq!(refusal.advice, Advice::SmallerFile, "{refusal}");
            }
        }
    }
}
