//! Finds the TeX in a Markdown text, and turns it into MathML.
//!
//! Each formula is replaced by a numbered mark before the text is parsed. Markdown would otherwise take its
//! backslashes for escapes, and some of its lines for lists and headings.

use std::ops::Range;
use std::sync::LazyLock;

use math_core::{LatexToMathML, MathCoreConfig, MathDisplay};
use pulldown_cmark::{Event, Options, Parser, Tag};

use super::limits::MAX_DEPTH;

/// This stands on both sides of a formula's number.
const MARK: char = '\u{fffc}';
/// The converter recurses for each open brace, and for each command that is another's argument.
const MAX_FORMULA_BYTES: usize = 4096;
/// Reasoning models put their result in `\boxed`, which math-core has only in versions that need Rust 1.96. So that
/// takes the markup of `\bcancel`, which the page's style sheet draws as a box.
const MACROS: [(&str, &str); 2] = [("boxed", r"\bcancel{#1}"), ("bcancel", r"\cancel{#1}")];

static CONVERTER: LazyLock<LatexToMathML> = LazyLock::new(|| {
    let macros = MACROS.map(|(name, definition)| (name.into(), definition.into())).into();
    LatexToMathML::new(MathCoreConfig { macros, ..Default::default() }).expect("the macros are valid")
});

#[derive(Default)]
pub struct Formulas<'a>(Vec<Formula<'a>>);

pub struct Formula<'a> {
    /// The text with its delimiters.
    pub source: &'a str,
    delimiter: Delimiter,
}

pub enum Piece<'a> {
    Text(&'a str),
    Formula(&'a Formula<'a>),
}

#[derive(Clone, Copy, PartialEq)]
enum Delimiter {
    Dollar,
    Dollars,
    Parenthesis,
    Bracket,
}

impl<'a> Formulas<'a> {
    /// Also returns the text with a mark for each formula.
    pub fn take_from(text: &'a str, syntax: Options) -> (Self, String) {
        if !text.contains(['$', '\\']) || text.contains(MARK) {
            return (Self::default(), text.to_owned());
        }
        let mut formulas = Vec::new();
        let mut marked = String::new();
        let mut copied = 0;
        for prose in prose_ranges(text, syntax) {
            for (range, delimiter) in find(&text[prose.clone()]) {
                let range = prose.start + range.start..prose.start + range.end;
                marked += &format!("{}{MARK}{}{MARK}", &text[copied..range.start], formulas.len());
                copied = range.end;
                formulas.push(Formula { source: &text[range], delimiter });
            }
        }
        (Self(formulas), marked + &text[copied..])
    }

    pub fn pieces<'t>(&'t self, text: &'t str) -> Vec<Piece<'t>> {
        if self.0.is_empty() {
            return vec![Piece::Text(text)];
        }
        let piece = |(index, part): (usize, &'t str)| {
            let number = part.parse::<usize>().ok().filter(|_| index % 2 == 1);
            number.and_then(|number| self.0.get(number)).map_or(Piece::Text(part), Piece::Formula)
        };
        text.split(MARK).enumerate().map(piece).collect()
    }

    /// For text that has turned out to be code.
    pub fn put_back(&self, text: &str) -> String {
        let source = |piece| match piece {
            Piece::Text(text) => text,
            Piece::Formula(formula) => formula.source,
        };
        self.pieces(text).into_iter().map(source).collect()
    }
}

impl Formula<'_> {
    /// Gives `None` for TeX that is wrong, not known, or too large.
    pub fn to_mathml(&self) -> Option<String> {
        let edge = if self.delimiter == Delimiter::Dollar { 1 } else { 2 };
        let tex = &self.source[edge..self.source.len() - edge];
        let is_too_large = tex.len() > MAX_FORMULA_BYTES || brace_depth(tex) > MAX_DEPTH;
        // These two would give the page an id or a link of the text's choosing.
        if is_too_large || tex.contains(r"\label") || tex.contains(r"\eqref") {
            return None;
        }
        let is_block = matches!(self.delimiter, Delimiter::Dollars | Delimiter::Bracket);
        let display = if is_block { MathDisplay::Block } else { MathDisplay::Inline };
        let mathml = CONVERTER.convert_with_local_state(tex, display).ok()?.mathml;
        Some(mathml.replace("<menclose ", "<mrow ").replace("</menclose>", "</mrow>"))
    }
}

/// The parts of the text outside code, links and their definitions.
fn prose_ranges(text: &str, syntax: Options) -> Vec<Range<usize>> {
    let parser = Parser::new_ext(text, syntax);
    let mut others: Vec<_> =
        parser.reference_definitions().iter().map(|(_, link)| link.span.clone()).collect();
    for (event, range) in parser.into_offset_iter() {
        if let Event::Code(_)
        | Event::Start(Tag::CodeBlock(_) | Tag::HtmlBlock | Tag::Link { .. } | Tag::Image { .. }) = event
        {
            others.push(range);
        }
    }
    others.sort_by_key(|range| range.start);
    let mut prose = Vec::new();
    let mut start = 0;
    for other in others {
        prose.extend((start < other.start).then_some(start..other.start));
        start = start.max(other.end);
    }
    prose.push(start..text.len());
    prose
}

/// A formula ends within its paragraph. One between single dollars ends within its line, has no blank just inside
/// them, and no letter or digit after them: that leaves prices and shell variables alone.
fn find(text: &str) -> Vec<(Range<usize>, Delimiter)> {
    use Delimiter::{Bracket, Dollar, Dollars, Parenthesis};
    let bytes = text.as_bytes();
    let mut found = Vec::new();
    let mut open: Option<(usize, Delimiter)> = None;
    let mut at = 0;
    while at < bytes.len() {
        let next = bytes.get(at + 1).copied().unwrap_or(b' ');
        let follows_blank = at == 0 || bytes[at - 1].is_ascii_whitespace();
        let len = if bytes[at] == b'\\' && next != b'\n' || bytes[at..].starts_with(b"$$") { 2 } else { 1 };
        let kind = open.map(|(_, kind)| kind);
        let closes = match (bytes[at], next, kind) {
            (b'\\', b')', Some(Parenthesis)) | (b'\\', b']', Some(Bracket)) | (b'$', b'$', Some(Dollars)) => {
                true
            }
            (b'$', _, Some(Dollar)) => len == 1 && !follows_blank && !next.is_ascii_alphanumeric(),
            _ => false,
        };
        match (bytes[at], next, kind) {
            _ if closes => found.extend(open.take().map(|(start, kind)| (start..at + len, kind))),
            (b'\\', b'(', None | Some(Dollar | Parenthesis)) => open = Some((at, Parenthesis)),
            (b'\\', b'[', None | Some(Dollar | Bracket)) => open = Some((at, Bracket)),
            (b'$', b'$', None | Some(Dollar)) => open = Some((at, Dollars)),
            (b'$', _, None | Some(Dollar)) => open = (!next.is_ascii_whitespace()).then_some((at, Dollar)),
            (b'\n', _, Some(Dollar)) => open = None,
            (b'\n', ..) if text[at + 1..].trim_start_matches([' ', '\t', '\r']).starts_with('\n') => {
                open = None
            }
            _ => {}
        }
        at += len;
    }
    found
}

/// An escaped brace closes nothing.
fn brace_depth(tex: &str) -> usize {
    let mut depth = 0_usize;
    let mut deepest = 0;
    let mut bytes = tex.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'{' => depth += 1,
            b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}
