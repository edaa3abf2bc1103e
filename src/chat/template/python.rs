//! Prints a template's values as Python does: `str`, `repr` and `json.dumps`.
//!
//! Our breaks and placeholders pass through unescaped, as the caller never wrote them.

use std::fmt::Write;

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, Value};

use super::escape::{EscapedUnit, escaped_units};

/// This depth is beyond any request's, so only a template's own value can reach it.
const MAX_DEPTH: usize = 256;

/// The arguments of `json.dumps`.
pub struct JsonStyle {
    pub ensure_ascii: bool,
    pub indent: Option<String>,
    pub item_separator: String,
    pub key_separator: String,
    pub sort_keys: bool,
}

/// Python counts the four ASCII separators as whitespace too.
pub fn is_space(ch: char) -> bool {
    ch.is_whitespace() || ('\x1c'..='\x1f').contains(&ch)
}

pub fn str(value: &Value) -> Result<String, Error> {
    if value.is_undefined() || value.kind() == ValueKind::String {
        return Ok(value.to_string());
    }
    let mut text = String::new();
    write_repr(&mut text, value, 0)?;
    Ok(text)
}

/// JSON as Python writes it by default, and as templates list their tools.
pub fn spaced_json(value: &serde_json::Value) -> String {
    let style = JsonStyle {
        ensure_ascii: false,
        indent: None,
        item_separator: ", ".to_owned(),
        key_separator: ": ".to_owned(),
        sort_keys: false,
    };
    dumps(&Value::from(minijinja::value::Serde(value)), &style).unwrap_or_else(|_| value.to_string())
}

pub fn dumps(value: &Value, style: &JsonStyle) -> Result<String, Error> {
    let mut text = String::new();
    write_json(&mut text, value, style, 0)?;
    Ok(text)
}

/// The items of a list, or the keys of a map.
fn members(value: &Value, depth: usize) -> Result<Vec<Value>, Error> {
    if depth > MAX_DEPTH {
        return Err(Error::new(ErrorKind::BadSerialization, "a value is nested too deeply to print"));
    }
    Ok(value.try_iter()?.collect())
}

fn brackets(value: &Value) -> (char, char) {
    if value.kind() == ValueKind::Map { ('{', '}') } else { ('[', ']') }
}

fn write_repr(text: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
    match value.kind() {
        ValueKind::String => write_quoted(text, value.as_str().unwrap_or_default())?,
        ValueKind::Number => write_number(text, value)?,
        ValueKind::Map | ValueKind::Seq if !value.is_tuple() => {
            let (open, close) = brackets(value);
            text.push(open);
            for (index, member) in members(value, depth)?.iter().enumerate() {
                if index > 0 {
                    text.push_str(", ");
                }
                write_repr(text, member, depth + 1)?;
                if value.kind() == ValueKind::Map {
                    text.push_str(": ");
                    write_repr(text, &value.get_item(member)?, depth + 1)?;
                }
            }
            text.push(close);
        }
        _ => write!(text, "{value}")?,
    }
    Ok(())
}

fn write_quoted(text: &mut String, string: &str) -> std::fmt::Result {
    let quote = if string.contains('\'') && !string.contains('"') { '"' } else { '\'' };
    text.push(quote);
    for unit in escaped_units(string) {
        match unit {
            EscapedUnit::Escape(escape) => text.push_str(escape),
            EscapedUnit::Char(ch) if ch == quote => write!(text, "\\{quote}")?,
            EscapedUnit::Char(ch @ ('\\' | '\n' | '\r' | '\t')) => text.extend(ch.escape_default()),
            EscapedUnit::Char(ch) if is_printable(ch) => text.push(ch),
            EscapedUnit::Char(ch @ ..='\u{ff}') => write!(text, "\\x{:02x}", u32::from(ch))?,
            EscapedUnit::Char(ch @ ..='\u{ffff}') => write!(text, "\\u{:04x}", u32::from(ch))?,
            EscapedUnit::Char(ch) => write!(text, "\\U{:08x}", u32::from(ch))?,
        }
    }
    text.push(quote);
    Ok(())
}

/// Rust escapes the same Unicode categories as Python, and combining marks only at the start of a string.
fn is_printable(ch: char) -> bool {
    if ch.is_ascii() {
        return !ch.is_ascii_control();
    }
    String::from_iter(['a', ch]).escape_debug().count() == 2
}

fn write_number(text: &mut String, value: &Value) -> Result<(), Error> {
    if value.is_integer() {
        return Ok(write!(text, "{value}")?);
    }
    // Rust turns to an exponent at the same sizes, but gives it no sign or second digit.
    let shortest = format!("{:?}", f64::try_from(value.clone())?);
    if let Some((digits, exponent)) = shortest.split_once('e')
        && let Ok(exponent) = exponent.parse::<i32>()
    {
        return Ok(write!(text, "{digits}e{exponent:+03}")?);
    }
    text.push_str(&shortest);
    Ok(())
}

fn write_json(text: &mut String, value: &Value, style: &JsonStyle, depth: usize) -> Result<(), Error> {
    match value.kind() {
        ValueKind::Undefined | ValueKind::None => text.push_str("null"),
        ValueKind::Bool => write!(text, "{}", value.is_true())?,
        ValueKind::Number => write_number(text, value)?,
        ValueKind::String => write_json_string(text, value.as_str().unwrap_or_default(), style)?,
        _ => write_json_members(text, value, style, depth)?,
    }
    Ok(())
}

fn write_json_members(
    text: &mut String,
    value: &Value,
    style: &JsonStyle,
    depth: usize,
) -> Result<(), Error> {
    let is_map = value.kind() == ValueKind::Map;
    let mut members = members(value, depth)?;
    if is_map && style.sort_keys {
        members.sort();
    }
    let start_line = |text: &mut String, depth| {
        if let Some(indent) = &style.indent {
            text.push('\n');
            text.extend(std::iter::repeat_n(indent.as_str(), depth));
        }
    };
    let (open, close) = brackets(value);
    text.push(open);
    for (index, member) in members.iter().enumerate() {
        if index > 0 {
            text.push_str(&style.item_separator);
        }
        start_line(text, depth + 1);
        if is_map {
            let key = if member.as_str().is_some() { member.to_string() } else { dumps(member, style)? };
            write_json_string(text, &key, style)?;
            text.push_str(&style.key_separator);
            write_json(text, &value.get_item(member)?, style, depth + 1)?;
        } else {
            write_json(text, member, style, depth + 1)?;
        }
    }
    if !members.is_empty() {
        start_line(text, depth);
    }
    text.push(close);
    Ok(())
}

fn write_json_string(text: &mut String, string: &str, style: &JsonStyle) -> std::fmt::Result {
    let quoted = serde_json::Value::from(string).to_string();
    if !style.ensure_ascii {
        text.push_str(&quoted);
        return Ok(());
    }
    for unit in escaped_units(&quoted) {
        match unit {
            EscapedUnit::Escape(escape) => text.push_str(escape),
            EscapedUnit::Char(ch @ ..='~') => text.push(ch),
            EscapedUnit::Char(ch) => {
                for code in ch.encode_utf16(&mut [0; 2]) {
                    write!(text, "\\u{code:04x}")?;
                }
            }
        }
    }
    Ok(())
}
