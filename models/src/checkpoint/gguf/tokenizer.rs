//! Builds a tokenizer from GGUF metadata, which names its way of splitting text but does not hold it.

use serde_json::{Map, Value};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{PreTokenizerWrapper, SplitDelimiterBehavior};

use crate::checkpoint::tokenizer::{AddedToken, CACHED_WORDS, Tokenizer};

const GLM: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// Qwen3.5's pattern keeps combining marks with their letters.
const QWEN_3_5: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+",
    r"|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const GPT_2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const GPT_4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;
const UNUSED: u64 = 5;

pub struct PreTokenizerSpec {
    names: &'static [&'static str],
    splits: &'static [&'static str],
    /// Whether a word that is in the vocabulary is taken whole, whatever the merges would make of it.
    ignore_merges: bool,
    uses_nfc: bool,
}

const PRE_TOKENIZERS: &[PreTokenizerSpec] = &[
    PreTokenizerSpec {
        names: &["glm4", "glm5", "llama-bpe", "smaug-bpe"],
        splits: &[GLM],
        ignore_merges: true,
        uses_nfc: false,
    },
    PreTokenizerSpec { names: &["chatglm-bpe"], splits: &[GLM], ignore_merges: false, uses_nfc: false },
    PreTokenizerSpec { names: &["qwen2"], splits: &[QWEN], ignore_merges: false, uses_nfc: true },
    PreTokenizerSpec { names: &["qwen35"], splits: &[QWEN_3_5], ignore_merges: false, uses_nfc: true },
    PreTokenizerSpec { names: &["minimax-m2"], splits: &[GPT_4O], ignore_merges: false, uses_nfc: true },
    PreTokenizerSpec {
        names: &["smollm"],
        splits: &[r"\p{N}", GPT_2],
        ignore_merges: false,
        uses_nfc: false,
    },
];

pub fn pre_tokenizer(metadata: &Map<String, Value>) -> Result<&'static PreTokenizerSpec, String> {
    let text = |key: &str| metadata.get(key).and_then(Value::as_str).unwrap_or("none");
    let model = text("tokenizer.ggml.model");
    // ollama's own engine goes by the architecture, so its files need not name the splitting.
    let name = match (text("tokenizer.ggml.pre"), text("general.architecture")) {
        ("default" | "none", "glm4moelite") => "glm4",
        ("default" | "none", "qwen3" | "qwen3moe") => "qwen2",
        ("default" | "none", "qwen35" | "qwen35moe") => "qwen35",
        (name, _) => name,
    };
    PRE_TOKENIZERS.iter().find(|spec| model == "gpt2" && spec.names.contains(&name)).ok_or_else(|| {
        let known = PRE_TOKENIZERS.iter().flat_map(|spec| spec.names).copied().collect::<Vec<_>>().join(", ");
        format!("the tokenizer {model:?} with splitting {name:?} is not supported; \"gpt2\" is, with {known}")
    })
}

pub fn build(metadata: &Map<String, Value>, vocab_size: usize) -> Result<Tokenizer, String> {
    let spec = pre_tokenizer(metadata)?;
    let list = |key: &str| metadata.get(key).and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    let mut vocabulary = Vocab::default();
    let mut added = Vec::new();
    let kinds = list("tokenizer.ggml.token_type");
    for (id, token) in (0..).zip(list("tokenizer.ggml.tokens")) {
        let content = token.as_str().ok_or("a token is not a string")?.to_owned();
        match kinds.get(id as usize).and_then(Value::as_u64) {
            Some(kind @ (CONTROL | USER_DEFINED)) => {
                added.push(AddedToken { id, content, special: kind == CONTROL })
            }
            Some(UNUSED) => {}
            _ => drop(vocabulary.insert(content, id)),
        }
    }
    let merges = list("tokenizer.ggml.merges").iter().filter_map(|merge| merge.as_str()?.split_once(' '));
    let merges = merges.map(|(left, right)| (left.to_owned(), right.to_owned())).collect();
    let malformed = |error| format!("the tokenizer is malformed: {error}");
    let model = BPE::builder()
        .vocab_and_merges(vocabulary, merges)
        .ignore_merges(spec.ignore_merges)
        .cache_capacity(CACHED_WORDS)
        .build();
    let mut steps: Vec<PreTokenizerWrapper> = Vec::new();
    for &pattern in spec.splits {
        let split = Split::new(SplitPattern::Regex(pattern.into()), SplitDelimiterBehavior::Isolated, false);
        steps.push(split.map_err(malformed)?.into());
    }
    steps.push(ByteLevel::new(false, false, false).into());
    let mut plain = tokenizers::Tokenizer::new(model.map_err(malformed)?);
    plain.with_pre_tokenizer(Some(Sequence::new(steps)));
    plain.with_normalizer(spec.uses_nfc.then_some(NFC)).map_err(malformed)?;
    Tokenizer::new(plain, added, vocab_size)
}
