//! The small pieces of PTX's syntax: names, literals, declarations and lists.

use crate::number::Type;

pub fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_$%".contains(c)
}

/// The name at the start of a text, and the rest.
pub fn split_name(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c| !is_in_name(c)).unwrap_or(text.len()))
}

pub fn split_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

pub fn without_comments(source: &str) -> String {
    let mut text = String::with_capacity(source.len());
    for line in source.lines() {
        // A path may hold two slashes.
        let is_path = line.trim_start().starts_with(".file");
        let end = line.find("//").filter(|_| !is_path);
        text.push_str(&line[..end.unwrap_or(line.len())]);
        text.push('\n');
    }
    text
}

/// The length of a text up to the brace that closes its first one.
pub fn braced_len(text: &str) -> Option<usize> {
    let mut depth = 0;
    let close = text.bytes().position(|byte| {
        depth += i32::from(byte == b'{') - i32::from(byte == b'}');
        byte == b'}' && depth == 0
    });
    Some(close? + 1)
}

/// Splits at the commas that are outside braces.
pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    let items = text.split(move |c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        c == ',' && depth == 0
    });
    items.map(str::trim).filter(|item| !item.is_empty())
}

/// The bits of a literal. `ty` is the type that a decimal fraction is to have.
pub fn literal(text: &str, ty: Type) -> Option<u64> {
    if text == "WARP_SZ" {
        return Some(32);
    }
    if text.contains('.') {
        return Some(ty.nearest(text.parse().ok()?));
    }
    if let Some(magnitude) = text.strip_prefix('-') {
        return literal(magnitude, ty).map(u64::wrapping_neg);
    }
    let text = text.trim_end_matches('U');
    match text.split_at_checked(2) {
        Some(("0f" | "0F" | "0d" | "0D" | "0x" | "0X", digits)) => u64::from_str_radix(digits, 16).ok(),
        Some(("0b" | "0B", digits)) => u64::from_str_radix(digits, 2).ok(),
        _ => u64::from_str_radix(text, if text.starts_with('0') { 8 } else { 10 }).ok(),
    }
}

/// A variable or a parameter, such as `.shared .align 4 .b8 tile[16]`.
pub struct Declaration<'a> {
    pub name: &'a str,
    pub item: Type,
    /// Zero for an array with no size.
    pub bytes: usize,
    pub alignment: usize,
    /// The text after `=`.
    pub values: &'a str,
}

impl<'a> Declaration<'a> {
    pub fn parse(text: &'a str) -> Result<Self, String> {
        Self::try_parse(text).ok_or_else(|| format!("cannot read the declaration `{:.80}`", text.trim()))
    }

    fn try_parse(text: &'a str) -> Option<Self> {
        let (head, values) = text.split_once('=').unwrap_or((text, ""));
        let words: Vec<_> = head.split_whitespace().collect();
        let item = words.iter().find_map(|word| Type::parse(word.strip_prefix('.')?))?;
        let (name, dimensions) = split_name(words.last()?);
        let mut bytes = item.bytes();
        for dimension in dimensions.split_terminator(']') {
            let count = dimension.strip_prefix('[')?;
            bytes *= if count.is_empty() { 0 } else { count.parse().ok()? };
        }
        // After `.ptr`, an alignment is that of what the pointer points to.
        let own_words = words.split(|word| *word == ".ptr").next()?;
        let alignment = match own_words.windows(2).find(|pair| pair[0] == ".align") {
            Some(pair) => pair[1].parse().ok().filter(|bytes: &usize| bytes.is_power_of_two())?,
            None => item.bytes(),
        };
        Some(Self { name, item, bytes, alignment, values })
    }
}
