//! The escapes that pass through any template unchanged. Each starts with a Unicode noncharacter.
//!
//! A break keeps a marker in the caller's text from being matched, and a placeholder names a place in the text.

use std::borrow::Cow;

const ESCAPE: char = '\u{fdd0}';
/// Stands for no text. A marker with a break in it is not matched.
pub const BREAK: &str = "\u{fdd0}\u{fdd1}";
/// Stands for the caller's own U+FDD0.
const LITERAL: &str = "\u{fdd0}\u{fdd2}";
/// Starts a placeholder, whose number and a semicolon follow.
const PLACEHOLDER: &str = "\u{fdd0}\u{fdd3}";

pub fn placeholder(number: usize) -> String {
    format!("{PLACEHOLDER}{number};")
}

/// The text before the first placeholder, and then each placeholder's number with the text after it.
pub fn split_placeholders(text: &str) -> (&str, impl Iterator<Item = (usize, &str)>) {
    let mut pieces = text.split(PLACEHOLDER);
    let first = pieces.next().unwrap_or_default();
    let placeholders = pieces.filter_map(|piece| {
        let (number, rest) = piece.split_once(';')?;
        Some((number.parse().ok()?, rest))
    });
    (first, placeholders)
}

/// A unit of escaped text.
pub enum EscapedUnit<'a> {
    Char(char),
    /// A break, or the start of a placeholder.
    Escape(&'a str),
}

/// Reads escaped text, for a filter that would otherwise spell our escapes out.
pub fn escaped_units(mut text: &str) -> impl Iterator<Item = EscapedUnit<'_>> {
    std::iter::from_fn(move || {
        let first = text.chars().next()?;
        let escape = [BREAK, LITERAL, PLACEHOLDER].into_iter().find(|escape| text.starts_with(escape));
        text = &text[escape.map_or(first.len_utf8(), str::len)..];
        Some(match escape {
            None | Some(LITERAL) => EscapedUnit::Char(first),
            Some(escape) => EscapedUnit::Escape(escape),
        })
    })
}

/// The text as the model reads it.
pub fn unescape(text: &str) -> Cow<'_, str> {
    if !text.contains(ESCAPE) {
        return text.into();
    }
    text.replace(BREAK, "").replace(LITERAL, ESCAPE.encode_utf8(&mut [0; 4])).into()
}

/// The text with its own U+FDD0 spelled so that it starts no escape.
pub fn escape_literals(text: &str) -> String {
    text.replace(ESCAPE, LITERAL)
}
