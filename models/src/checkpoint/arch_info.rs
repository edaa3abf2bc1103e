//! What the readers of checkpoints must know of an architecture: its names, and how its files differ.

pub struct ArchInfo {
    /// The architecture's name in `config.json`.
    pub model_type: &'static str,
    /// Its other names there, where it is the text model behind a vision tower.
    pub vision_types: &'static [&'static str],
    /// The architecture's name in GGUF.
    pub gguf_name: &'static str,
    /// The chat format of a checkpoint that ships no template.
    pub chat_format: &'static str,
    /// The tensors of a block whose GGUF names are not the usual ones.
    pub gguf_tensors: &'static [(&'static str, &'static str)],
    /// A token that ends a reply, though the files may not list it.
    pub end_of_turn: Option<&'static str>,
    /// Whether some layers keep a recurrent state instead of attending.
    pub is_hybrid: bool,
    /// Whether safetensors store each norm's weight minus one. GGUF has the one added back.
    pub has_zero_centered_norms: bool,
}

impl ArchInfo {
    /// Defaults for the fields that few architectures set.
    pub const DEFAULT: Self = Self {
        model_type: "",
        vision_types: &[],
        gguf_name: "",
        chat_format: "",
        gguf_tensors: &[],
        end_of_turn: None,
        is_hybrid: false,
        has_zero_centered_norms: false,
    };
}

/// The architectures that can be run. A checkpoint of any other is refused before it is read or fetched.
pub type SupportedArchs<'a> = &'a [&'static ArchInfo];

/// Finds an architecture by the name that `name_of` selects.
pub fn find(
    supported: SupportedArchs,
    name: &str,
    name_of: fn(&ArchInfo) -> &'static str,
) -> Result<&'static ArchInfo, String> {
    supported.iter().copied().find(|arch| name_of(arch) == name).ok_or_else(|| {
        let known: Vec<_> = supported.iter().map(|arch| name_of(arch)).collect();
        format!("the architecture {name:?} is not supported; the supported ones are {}", known.join(", "))
    })
}
