//! The markers of a model's output, and how each call syntax spells them.

pub const THINK_OPEN: &str = "<think>";
pub const THINK_CLOSE: &str = "</think>";

/// How a model writes its tool calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallSyntax {
    /// GLM's `<tool_call>name<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>`.
    Glm,
    /// Qwen3's `<tool_call>{"name": "name", "arguments": {}}</tool_call>`.
    Json,
    /// MiniMax's `<invoke name="name">` inside `<minimax:tool_call>`.
    Invoke,
    /// Qwen3.5's `<function=name><parameter=k>v</parameter></function>` inside `<tool_call>`.
    Function,
}

/// What a marker means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    Think,
    ThinkEnd,
    /// Opens a block, which holds one call or, where calls have tags of their own, several.
    Open,
    Close,
    Call,
    CallEnd,
    Key,
    KeyEnd,
    Value,
    ValueEnd,
}

pub const THINK_TAGS: [(Tag, &str); 2] = [(Tag::Think, THINK_OPEN), (Tag::ThinkEnd, THINK_CLOSE)];

impl CallSyntax {
    pub(crate) fn tags(self) -> &'static [(Tag, &'static str)] {
        match self {
            Self::Glm => &[
                (Tag::Open, "<tool_call>"),
                (Tag::Close, "</tool_call>"),
                (Tag::Key, "<arg_key>"),
                (Tag::KeyEnd, "</arg_key>"),
                (Tag::Value, "<arg_value>"),
                (Tag::ValueEnd, "</arg_value>"),
            ],
            Self::Json => &[(Tag::Open, "<tool_call>"), (Tag::Close, "</tool_call>")],
            Self::Invoke => &[
                (Tag::Open, "<minimax:tool_call>"),
                (Tag::Close, "</minimax:tool_call>"),
                (Tag::Call, "<invoke name="),
                (Tag::CallEnd, "</invoke>"),
                (Tag::Key, "<parameter name="),
                (Tag::ValueEnd, "</parameter>"),
            ],
            Self::Function => &[
                (Tag::Open, "<tool_call>"),
                (Tag::Close, "</tool_call>"),
                (Tag::Call, "<function="),
                (Tag::CallEnd, "</function>"),
                (Tag::Key, "<parameter="),
                (Tag::ValueEnd, "</parameter>"),
            ],
        }
    }

    /// Empty for a tag that this syntax does not have.
    pub(crate) fn spelling(self, tag: Tag) -> &'static str {
        let mut tags = THINK_TAGS.iter().chain(self.tags());
        tags.find(|(known, _)| *known == tag).map_or("", |(_, text)| text)
    }

    /// Whether calls and arguments are elements, whose names end at a `>`.
    pub(crate) fn has_elements(self) -> bool {
        matches!(self, Self::Invoke | Self::Function)
    }
}

/// The unit that the parser reads. As no lexeme depends on where a chunk ended, no event does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lexeme {
    Char(char),
    Tag(Tag),
}

impl Lexeme {
    pub fn is_space(self) -> bool {
        matches!(self, Self::Char(ch) if ch.is_whitespace())
    }

    pub fn write(self, syntax: CallSyntax, text: &mut String) {
        match self {
            Self::Char(ch) => text.push(ch),
            Self::Tag(tag) => text.push_str(syntax.spelling(tag)),
        }
    }
}

/// Which part of its reply a model is writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// The model has written nothing yet, and may open with `<think>`.
    Undecided,
    /// The model is between the think tags.
    Reasoning,
    /// The model is past the think tags.
    Answer,
}

impl Phase {
    /// Where a model starts after this rendered prompt.
    pub fn after(prompt: &str) -> Self {
        match prompt.trim_end() {
            end if end.ends_with(THINK_OPEN) => Self::Reasoning,
            end if end.ends_with(THINK_CLOSE) => Self::Answer,
            _ => Self::Undecided,
        }
    }
}
