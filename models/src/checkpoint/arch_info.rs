//! What checkpoints call an architecture, and its tensors.

pub struct Names {
    /// Its name in `config.json`.
    pub model_type: &'static str,
    /// Its name in GGUF.
    pub gguf_name: &'static str,
    /// The chat format of a checkpoint that ships no template.
    pub chat_format: &'static str,
    /// The tensors of a block whose GGUF names are not the usual ones.
    pub gguf_tensors: &'static [(&'static str, &'static str)],
    /// A token that ends a reply, though the files may not list it.
    pub end_of_turn: Option<&'static str>,
    /// Whether some layers keep a recurrent state instead of attending.
    pub is_hybrid: bool,
    /// Whether safetensors store each norm's weight less one. GGUF has the one added.
    pub norms_less_one: bool,
}

impl Names {
    /// For the fields that few architectures need.
    pub const USUAL: Self = Self {
        model_type: "",
        gguf_name: "",
        chat_format: "",
        gguf_tensors: &[],
        end_of_turn: None,
        is_hybrid: false,
        norms_less_one: false,
    };
}

/// The architectures that can be run. A checkpoint of any other is refused before it is read or fetched.
pub type Supported<'a> = &'a [&'static Names];

/// Looks `name` up by `spelling`, one of the two name fields.
pub fn find(
    supported: Supported,
    name: &str,
    spelling: fn(&Names) -> &'static str,
) -> Result<&'static Names, String> {
    supported.iter().copied().find(|names| spelling(names) == name).ok_or_else(|| {
        let known: Vec<_> = supported.iter().map(|names| spelling(names)).collect();
        format!("the architecture {name:?} is not supported; the supported ones are {}", known.join(", "))
    })
}
