//! A Jinja environment that renders as the one in transformers does, with bounded fuel.

use jiff::civil::DateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, Serde, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::python::{self, JsonStyle};

const NAME: &str = "chat template";
/// The fuel is this many instructions, and more for each JSON value in the context.
const BASE_FUEL: u64 = 2_000_000;
const FUEL_PER_VALUE: u64 = 1_000;
const MAX_INDENT: usize = 16;

pub struct Jinja(Environment<'static>);

impl Jinja {
    pub fn compile(source: &str) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(call_method);
        environment.set_formatter(|output, _, value| match value.as_str() {
            Some(text) if value.kind() == ValueKind::String => Ok(output.write_str(text)?),
            _ => Ok(output.write_str(&python::str(value)?)?),
        });
        environment.add_filter("string", python::str);
        environment.add_filter("join", join);
        environment.add_filter("tojson", tojson);
        environment.add_filter("trim", trim);
        environment.add_filter("without", without);
        environment.add_test("iterable", is_iterable);
        environment.add_test("sequence", is_sequence);
        environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_template_owned(NAME, as_jinja2_reads(source))?;
        Ok(Self(environment))
    }

    /// `now` is what the template's clock reads.
    pub fn render(&self, context: &serde_json::Value, now: DateTime) -> Result<String, Error> {
        let mut environment = self.0.clone();
        environment.set_fuel(Some(BASE_FUEL + FUEL_PER_VALUE * count_values(context)));
        environment.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, now)
                .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
        });
        environment.get_template(NAME)?.render(Serde(context))
    }
}

/// The source as Jinja2 reads it: every line ending is a newline, and `generation` blocks only mark text.
fn as_jinja2_reads(source: &str) -> String {
    let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+']).trim() {
            "generation" => piece.replacen("generation", "if true", 1),
            "endgeneration" => piece.replacen("endgeneration", "endif", 1),
            _ => piece.to_owned(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

fn count_values(value: &serde_json::Value) -> u64 {
    match value {
        serde_json::Value::Array(items) => 1 + items.iter().map(count_values).sum::<u64>(),
        serde_json::Value::Object(map) => 1 + map.values().map(count_values).sum::<u64>(),
        _ => 1,
    }
}

fn call_method(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), method, args) {
        (Some(text), "strip", []) => Ok(text.trim_matches(python::is_space).into()),
        (Some(text), "lstrip", []) => Ok(text.trim_start_matches(python::is_space).into()),
        (Some(text), "rstrip", []) => Ok(text.trim_end_matches(python::is_space).into()),
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args),
    }
}

fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

/// In Jinja2, a sequence is whatever has a length and items.
fn is_sequence(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
}

fn join(items: &Value, separator: Option<&str>, named: Kwargs) -> Result<String, Error> {
    let attribute: Option<&str> = named.get("attribute")?;
    let texts = items.try_iter()?.map(|item| match attribute {
        Some(attribute) => python::str(&item.get_attr(attribute)?),
        None => python::str(&item),
    });
    Ok(texts.collect::<Result<Vec<_>, _>>()?.join(separator.unwrap_or_default()))
}

fn trim(value: &Value, chars: Option<&str>) -> Result<String, Error> {
    let is_trimmed = |ch| chars.map_or_else(|| python::is_space(ch), |set| set.contains(ch));
    Ok(python::str(value)?.trim_matches(is_trimmed).to_owned())
}

fn without(map: &Value, keys: Rest<Value>) -> Result<Value, Error> {
    let kept = map.try_iter()?.filter(|key| !keys.contains(key));
    Ok(Value::from_pairs(kept.map(|key| (key.clone(), map.get_item(&key).unwrap_or_default()))))
}

/// transformers' `tojson(ensure_ascii=False, indent=None, separators=None, sort_keys=False)`.
fn tojson(value: &Value, positional: Rest<Value>, named: Kwargs) -> Result<String, Error> {
    let argument = |position: usize, name| -> Result<Option<Value>, Error> {
        let given = named.get::<Option<Value>>(name)?.or(positional.get(position).cloned());
        Ok(given.filter(|value| !value.is_none()))
    };
    let indent = argument(1, "indent")?.map(|indent| match indent.as_usize() {
        Some(width) => " ".repeat(width.min(MAX_INDENT)),
        None => indent.to_string(),
    });
    let (item_separator, key_separator) = match argument(2, "separators")? {
        Some(pair) => from_args(&pair.try_iter()?.collect::<Vec<_>>())?,
        None if indent.is_some() => (",".to_owned(), ": ".to_owned()),
        None => (", ".to_owned(), ": ".to_owned()),
    };
    let style = JsonStyle {
        ensure_ascii: argument(0, "ensure_ascii")?.is_some_and(|flag| flag.is_true()),
        indent,
        item_separator,
        key_separator,
        sort_keys: argument(3, "sort_keys")?.is_some_and(|flag| flag.is_true()),
    };
    python::dumps(value, &style)
}
