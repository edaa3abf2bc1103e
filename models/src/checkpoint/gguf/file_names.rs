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

/// The `mmproj` file of a model's vision tower: in its folder, or above a folder that is named for its quantisation.
///
/// A file that names another model is passed over. One that names this model comes first, and then one in 16 bits.
pub fn tower_file<'a>(model: &str, files: impl IntoIterator<Item = &'a String>) -> Option<&'a str> {
    let (model_folder, model_name) = folder_and_lowercase_name(model);
    let (above, folder_name) = folder_and_lowercase_name(model_folder);
    let is_in_type_folder = folder_name.split(['-', '.']).any(is_type_name);
    let letters = |name: &str| name.replace(|letter: char| !letter.is_alphanumeric(), "");
    let ranked = |path: &'a String| {
        let (folder, name) = folder_and_lowercase_name(path);
        let stem = name.strip_suffix(".gguf").filter(|stem| stem.contains("mmproj"))?;
        let (types, words): (Vec<&str>, Vec<&str>) =
            stem.split(['-', '.']).partition(|word| is_type_name(word));
        let named = letters(&words.concat().replace("mmproj", "").replace("model", ""));
        let is_near = folder == model_folder || is_in_type_folder && folder == above;
        let is_for_model = letters(&model_name).contains(&named);
        let precision = ["q8_0", "f32", "bf16", "f16"].into_iter().position(|known| types.contains(&known));
        (is_near && is_for_model).then_some((folder == model_folder, named.len(), precision, path.as_str()))
    };
    files.into_iter().filter_map(ranked).max().map(|(.., path)| path)
}

/// Whether a word of a name, in either case, is a type such as `Q4_K_M` or `BF16`.
pub fn is_type_name(word: &str) -> bool {
    let word = word.to_uppercase();
    let mut bits =
        ["Q", "IQ", "TQ", "F", "BF", "MXFP"].into_iter().filter_map(|prefix| word.strip_prefix(prefix));
    bits.any(|bits| bits.starts_with(|letter: char| letter.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::tower_file;

    #[test]
    fn a_model_takes_its_own_tower_in_sixteen_bits() {
        let cases: [(&str, &[&str], Option<usize>); 7] = [
            ("Qwen3.5-27B-Q4_K_M.gguf", &["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"], Some(1)),
            ("UD-Q2_K_XL/GLM-4.6V-UD-Q2_K_XL-00001-of-00002.gguf", &["mmproj-F16.gguf"], Some(0)),
            ("other/GLM-4.6V-Q8_0.gguf", &["mmproj-F16.gguf"], None),
            ("Qwen3.5-27B-Q4_K_M.gguf", &["mmproj-Qwen3.6-27B-f16.gguf"], None),
            ("Qwen_Qwen3.5-9B-Q8_0.gguf", &["mmproj-F16.gguf", "mmproj-Qwen_Qwen3.5-9B-Q8_0.gguf"], Some(1)),
            ("GLM-4.1V.i1-IQ4_XS.gguf", &["GLM-4.1V.mmproj-Q8_0.gguf", "GLM-4.1V.mmproj-f16.gguf"], Some(1)),
            ("a.gguf", &["a.gguf", "MMPROJ-model-f16.GGUF", "mmproj.txt"], Some(1)),
        ];
        for (model, files, expected) in cases {
            let listed: Vec<String> = files.iter().map(|&file| file.to_owned()).collect();
            assert_eq!(tower_file(model, &listed), expected.map(|index| files[index]), "{model}");
        }
    }
}
