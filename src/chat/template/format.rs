//! The built-in chat formats. Each is one value: a template, its call syntax and its stop tokens.
//!
//! A new format is an entry in [`FORMATS`], with a file in `builtin/` unless a dialect of one there will do.

use serde::Serialize;

use crate::chat::parser::{THINK_CLOSE, THINK_OPEN};
use crate::{CallSyntax, ThinkingMode};

/// How one family of models is prompted, and how it writes its replies.
#[derive(Clone, Copy)]
pub struct ChatFormat {
    /// The first name is the one shown; the others are releases with the same format.
    pub names: &'static [&'static str],
    pub source: &'static str,
    pub syntax: Option<CallSyntax>,
    pub stop_markers: &'static [&'static str],
    pub thinks: bool,
    /// What the model writes between its reasoning and the closing tag. A tag forced without it derails
    /// the model.
    pub before_closing_tag: &'static str,
    pub mode: ThinkingMode,
    pub dialect: ChatDialect,
}

/// How releases that share a template differ. The template reads these fields from its variable `dialect`.
#[derive(Clone, Copy, Serialize)]
pub struct ChatDialect {
    /// Newlines follow role tags and separate the parts of a call.
    pub newlines: bool,
    /// With thinking off, every user message ends in `/nothink`.
    pub nothink: bool,
    /// Absent reasoning is `<think></think>`, not `</think>`.
    pub empty_pair: bool,
    /// Kept reasoning is not trimmed.
    pub verbatim: bool,
    /// Tools are listed without their `function` wrapper.
    pub bare_tools: bool,
    pub always_thinks: bool,
    /// The levels of effort below the highest.
    pub efforts: &'static [&'static str],
    /// In a turn that thinks, a message without reasoning has an empty one.
    pub fills_reasoning: bool,
    /// Tool results are put in the order of their calls.
    pub sorts_results: bool,
    /// Thinking is off unless a request asks for it.
    pub thinks_on_request: bool,
    /// An argument that is a boolean or null is `True`, `False` or `None`.
    pub python_words: bool,
    /// Past turns have their think tags unless the template is told to clear them.
    pub preserves_by_default: bool,
    /// A system turn with nothing in it is left out.
    pub drops_empty_system: bool,
}

const PLAIN: ChatDialect = ChatDialect {
    newlines: false,
    nothink: false,
    empty_pair: false,
    verbatim: false,
    bare_tools: false,
    always_thinks: false,
    efforts: &[],
    fills_reasoning: false,
    sorts_results: false,
    thinks_on_request: false,
    python_words: false,
    preserves_by_default: false,
    drops_empty_system: false,
};
const GLM_5_2: ChatDialect =
    ChatDialect { verbatim: true, bare_tools: true, empty_pair: true, efforts: &["high"], ..PLAIN };

const GLM: ChatFormat = ChatFormat {
    names: &["glm-4.7", "glm-4.7-flash", "glm-5"],
    source: include_str!("builtin/glm.jinja"),
    syntax: Some(CallSyntax::Glm),
    stop_markers: &["<|user|>", "<|observation|>", "<|endoftext|>"],
    thinks: true,
    before_closing_tag: "",
    mode: ThinkingMode::Interleaved,
    dialect: PLAIN,
};

const CHATML: ChatFormat = ChatFormat {
    names: &["chatml"],
    source: include_str!("builtin/chatml.jinja"),
    syntax: None,
    stop_markers: &["<|im_end|>", "<|im_start|>", "<|endoftext|>"],
    thinks: false,
    before_closing_tag: "\n",
    ..GLM
};

const QWEN3_5: ChatFormat = ChatFormat {
    names: &["qwen3.5"],
    source: include_str!("builtin/qwen3_5.jinja"),
    syntax: Some(CallSyntax::Function),
    thinks: true,
    dialect: ChatDialect { python_words: true, ..PLAIN },
    ..CHATML
};

/// Every built-in format.
pub const FORMATS: [ChatFormat; 14] = [
    ChatFormat {
        names: &["glm-4.5", "glm-4.6"],
        dialect: ChatDialect { newlines: true, nothink: true, empty_pair: true, ..PLAIN },
        ..GLM
    },
    GLM,
    ChatFormat {
        names: &["glm-5.1"],
        dialect: ChatDialect { verbatim: true, bare_tools: true, fills_reasoning: true, ..PLAIN },
        ..GLM
    },
    ChatFormat { names: &["glm-5.2"], dialect: GLM_5_2, ..GLM },
    ChatFormat {
        names: &["glm-5.3", "glm-5.3-flash"],
        mode: ThinkingMode::Preserved,
        dialect: ChatDialect {
            always_thinks: true,
            sorts_results: true,
            efforts: &["low", "high"],
            ..GLM_5_2
        },
        ..GLM
    },
    ChatFormat {
        names: &["qwen3"],
        source: include_str!("builtin/qwen3.jinja"),
        syntax: Some(CallSyntax::Json),
        thinks: true,
        ..CHATML
    },
    QWEN3_5,
    ChatFormat {
        names: &["qwen3.5-small"],
        dialect: ChatDialect { thinks_on_request: true, ..QWEN3_5.dialect },
        ..QWEN3_5
    },
    ChatFormat { names: &["qwen3.6"], dialect: PLAIN, ..QWEN3_5 },
    ChatFormat {
        names: &["qwen3.8"],
        mode: ThinkingMode::Preserved,
        dialect: ChatDialect {
            efforts: &["low", "medium"],
            preserves_by_default: true,
            drops_empty_system: true,
            ..PLAIN
        },
        ..QWEN3_5
    },
    ChatFormat {
        names: &["smollm3"],
        source: include_str!("builtin/smollm3.jinja"),
        syntax: Some(CallSyntax::Json),
        stop_markers: &["<|im_end|>", "<|im_start|>", "<|end_of_text|>"],
        thinks: true,
        ..CHATML
    },
    ChatFormat {
        names: &["minimax-m2"],
        source: include_str!("builtin/minimax.jinja"),
        syntax: Some(CallSyntax::Invoke),
        stop_markers: &["[e~["],
        before_closing_tag: "\n",
        ..GLM
    },
    ChatFormat {
        names: &["smolvlm"],
        source: include_str!("builtin/smolvlm.jinja"),
        stop_markers: &["<end_of_utterance>", "<|endoftext|>"],
        ..CHATML
    },
    CHATML,
];

/// Tokens that end a turn or a text, or start the next turn, in every family that has them.
const COMMON_STOP_MARKERS: &[&str] = &[
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|im_start|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<|user|>",
    "<|observation|>",
];

impl ChatFormat {
    /// Guesses the format of a template that is not built in, from its source.
    pub fn guess(source: &str) -> Self {
        let syntax_markers = [
            ("<arg_key>", CallSyntax::Glm),
            ("<minimax:tool_call>", CallSyntax::Invoke),
            ("<function=", CallSyntax::Function),
            ("<tool_call>", CallSyntax::Json),
        ];
        Self {
            names: &["the model's own"],
            syntax: syntax_markers
                .into_iter()
                .find(|(text, _)| source.contains(text))
                .map(|(_, syntax)| syntax),
            stop_markers: COMMON_STOP_MARKERS,
            thinks: source.contains(THINK_OPEN) || source.contains(THINK_CLOSE),
            before_closing_tag: if source.contains("\\n</think>") { "\n" } else { "" },
            ..CHATML
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        FORMATS
            .into_iter()
            .find(|format| format.names.iter().any(|known| known.eq_ignore_ascii_case(name.trim())))
    }
}
