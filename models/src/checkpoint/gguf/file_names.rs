//! What a GGUF file's name says: which part of a split model it is, and whether it is a model at all.

/// The kinds of small model that draft for a large one, and are published beside it.
const DRAFTERS: [&str; 4] = ["dflash", "dspark", "eagle", "draft"];

/// Reads `stem-00002-of-00003.gguf` as the stem, 2 and 3.
pub fn parse_split(name: &str) -> Option<(&str, usize, usize)> {
    let (front, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, part) = front.rsplit_once('-').filter(|(_, part)| part.len() == 5 && count.len() == 5)?;
    Some((stem, part.parse().ok()?, count.parse().ok().filter(|&count| count > 0)?))
}

/// The names of all the files of the model that `name` belongs to.
pub fn parts(name: &str) -> Vec<String> {
    match parse_split(name) {
        Some((stem, _, count)) => {
            (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect()
        }
        None => vec![name.to_owned()],
    }
}

/// Whether this is the first or only file of a language model.
pub fn is_first_model_file(name: &str) -> bool {
    let file = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    let is_importance_matrix = file.starts_with("imatrix") || file.ends_with("imatrix.gguf");
    // Only the first word counts: later in a name, it may mean a whole model that includes its drafter.
    let is_drafter = words(&file).next().is_some_and(|word| word == "mtp" || DRAFTERS.contains(&word));
    let accessory = file.contains("mmproj") || is_importance_matrix || is_drafter;
    file.ends_with(".gguf") && !accessory && parse_split(name).is_none_or(|(_, part, _)| part == 1)
}

/// Whether a path has a word that drafters and adapters have, and a few models too.
pub fn looks_like_side_file(path: &str) -> bool {
    let others = ["drafter", "speculator", "lora", "adapter", "vocab"];
    words(&path.to_lowercase()).any(|word| DRAFTERS.contains(&word) || others.contains(&word))
}

/// A name's words, without any version number at their end, as in `eagle3`.
fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(['-', '_', '.', '/']).map(|word| word.trim_end_matches(|letter: char| letter.is_ascii_digit()))
}

/// The file of a model's draft layer: the `mtp-*.gguf` in its folder whose name shares the longest prefix with its own.
pub fn draft_file<'a>(model: &str, files: impl IntoIterator<Item = &'a String>) -> Option<&'a str> {
    let (model_folder, model_name) = folder_and_lowercase_name(model);
    let with_shared_prefix = |path: &'a String| {
        let (folder, name) = folder_and_lowercase_name(path);
        let rest =
            name.strip_prefix("mtp-").filter(|rest| folder == model_folder && rest.ends_with(".gguf"))?;
        let shared = rest.bytes().zip(model_name.bytes()).take_while(|(a, b)| a == b).count();
        Some((shared, path.as_str()))
    };
    files.into_iter().filter_map(with_shared_prefix).max().map(|(_, path)| path)
}

fn folder_and_lowercase_name(path: &str) -> (&str, String) {
    let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
    (folder, name.to_lowercase())
}
