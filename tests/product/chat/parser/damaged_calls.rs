//! Damages valid calls of every format. What the parser then gives is the intended call or no call.

use fastrand::Rng;
use ruminate::CallSyntax::{self, Function, Glm, Invoke, Json};
use ruminate::{Finish, Phase};
use serde_json::{Map, Value, json};

use super::properties::{Parsed, join, parser, push_in_chunks};

const FORMATS: [(CallSyntax, Style); 6] = [
    (Glm, Style::Tight),
    (Glm, Style::Spaced),
    (Json, Style::Spaced),
    (Invoke, Style::Spaced),
    (Function, Style::Spaced),
    (Function, Style::Python),
];
/// The markers that have tokens in the publishers' vocabularies.
const TOKENS: [&str; 8] = [
    "<tool_call>",
    "</tool_call>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "<minimax:tool_call>",
    "</minimax:tool_call>",
];
const PLAIN: [&str; 13] = ["a", " ", "\n", "世🌍", "\"", "\\", "}", "<", "</", ">", "`", "1", "null"];

type Call = (String, Value);

#[derive(Clone, Copy, PartialEq)]
enum Style {
    Tight,
    /// Tags stand on lines of their own, as GLM-4.5's do.
    Spaced,
    /// Spaced, with Qwen3.5's `True`, `False` and `None`.
    Python,
}

#[derive(Clone, Debug)]
struct Part {
    text: String,
    is_tag: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Damage {
    Dropped,
    Doubled,
    Swapped,
    InBackticks,
    Spelled,
    Cut,
}

/// Each call has a word of its own, by which its text can be found.
fn random_calls(letters: &[&str], rng: &mut Rng) -> Vec<Call> {
    let call = |index| {
        if index == 1 && rng.bool() {
            return ("ping".to_owned(), json!({}));
        }
        let text: String = (0..rng.usize(..6)).map(|_| letters[rng.usize(..letters.len())]).collect();
        let number = json!(rng.bool().then(|| rng.i32(..)));
        let others =
            [("t", json!(text)), ("n", number), ("o", json!({"a": [text]})), ("b", json!(rng.bool()))];
        let mut arguments: Vec<_> = others.into_iter().filter(|_| rng.bool()).collect();
        arguments.push(("s", json!(format!("word{index}"))));
        rng.shuffle(&mut arguments);
        ("f".to_owned(), arguments.into_iter().collect())
    };
    let mut calls: Vec<Call> = (0..3).map(call).collect();
    calls.truncate(rng.usize(1..=3));
    calls
}

/// As the publishers' templates write calls, with each tag between `«` and `»`. JSON's braces count as tags.
fn write(syntax: CallSyntax, style: Style, calls: &[Call]) -> Vec<Part> {
    let gap = if style == Style::Tight { "" } else { "\n" };
    let argument = |(key, value): (&String, &Value)| {
        let raw = match (value, style) {
            (Value::String(text), _) => text.clone(),
            (Value::Bool(true), Style::Python) => "True".into(),
            (Value::Bool(false), Style::Python) => "False".into(),
            (Value::Null, Style::Python) => "None".into(),
            _ => value.to_string(),
        };
        match syntax {
            Glm => format!("«<arg_key>»{key}«</arg_key>»{gap}«<arg_value>»{raw}«</arg_value>»{gap}"),
            Json if value.is_object() => format!("\"{key}\": «{{»{}«}}»", &raw[1..raw.len() - 1]),
            Json => format!("\"{key}\": {value}"),
            Invoke => format!("«<parameter name=\"{key}\">»{raw}«</parameter>»\n"),
            _ => format!("«<parameter={key}>»\n{raw}\n«</parameter>»\n"),
        }
    };
    let call = |(name, arguments): &Call| {
        let list: Vec<_> = arguments.as_object().into_iter().flat_map(Map::iter).map(argument).collect();
        let list = list.join(if syntax == Json { ", " } else { "" });
        match syntax {
            Glm => format!("{gap}«<tool_call>»{name}{gap}{list}«</tool_call>»"),
            Json => format!(
                "\n«<tool_call>»\n«{{»\"name\": \"{name}\", \"arguments\": «{{»{list}«}}»«}}»\n«</tool_call>»"
            ),
            Invoke => format!("«<invoke name=\"{name}\">»\n{list}«</invoke>»\n"),
            _ => format!("\n«<tool_call>»\n«<function={name}>»\n{list}«</function>»\n«</tool_call>»"),
        }
    };
    let mut text: String = calls.iter().map(call).collect();
    if syntax == Invoke {
        text = format!("\n«<minimax:tool_call>»\n{text}«</minimax:tool_call>»");
    }
    text.split(['«', '»'])
        .enumerate()
        .map(|(index, text)| Part { text: text.into(), is_tag: index % 2 == 1 })
        .collect()
}

fn damage(parts: &mut Vec<Part>, damage: Damage, rng: &mut Rng) {
    let plain = |text: &str| Part { text: text.into(), is_tag: false };
    // Tags and texts take turns.
    let at = 1 + 2 * rng.usize(..parts.len() / 2);
    let tag = parts[at].clone();
    match damage {
        Damage::Dropped => drop(parts.remove(at)),
        Damage::Doubled => parts.insert(at, tag),
        Damage::Swapped => parts.swap(at, if at == 1 { 3 } else { at - 2 }),
        Damage::InBackticks => drop(parts.splice(at..=at, [plain("`"), tag, plain("`")])),
        Damage::Spelled => parts[at].is_tag = false,
        Damage::Cut => {
            parts.truncate(rng.usize(1..parts.len()));
            let last = parts.pop().unwrap().text;
            parts.push(plain(&last[..last.floor_char_boundary(rng.usize(..last.len().max(1)))]));
        }
    }
}

/// Parses in chunks of up to `most` bytes. Also gives the count of broken calls.
fn parse(
    syntax: CallSyntax,
    parts: &[Part],
    has_tokens: bool,
    finish: &Finish,
    most: usize,
) -> (Parsed, usize) {
    let mut rng = Rng::with_seed(0);
    let tokens = if has_tokens { &TOKENS[..] } else { &[] };
    let mut parser = parser(Phase::Answer, syntax).with_marker_tokens(tokens.iter().copied());
    let mut events = Vec::new();
    let is_token = |part: &Part| part.is_tag && tokens.contains(&part.text.as_str());
    for run in parts.chunk_by(|one, next| !is_token(one) && !is_token(next)) {
        let text: String = run.iter().map(|part| part.text.as_str()).collect();
        if is_token(&run[0]) {
            events.extend(parser.push_marker(&text));
        } else {
            events.extend(push_in_chunks(&mut parser, &text, most, &mut rng));
        }
    }
    events.extend(parser.finish_for(finish));
    (join(events), parser.broken_calls())
}

#[test]
fn valid_calls_come_back_as_they_were_written() {
    let tags = ["</tool_call>", "<think>", "</think>", "</invoke>", "<function=f>", "</function>"];
    let letters = [&PLAIN[..], &tags, &["True", "None"]].concat();
    for (seed, (syntax, style)) in (0..1800).zip(FORMATS.into_iter().cycle()) {
        let mut rng = Rng::with_seed(seed);
        let calls = random_calls(&letters, &mut rng);
        let parts = write(syntax, style, &calls);
        let parsed = parse(syntax, &parts, rng.bool(), &Finish::Stop, 5);
        assert_eq!(parsed, (Parsed { calls, ..Parsed::default() }, 0), "{parts:?}");
    }
}

#[test]
fn a_damaged_call_is_the_intended_one_or_none_and_its_text_is_never_lost() {
    use Damage::*;
    for (syntax, style) in FORMATS {
        let mut repaired = 0;
        for (seed, kind) in
            (0..1500).zip([Dropped, Doubled, Swapped, InBackticks, Spelled, Cut].into_iter().cycle())
        {
            let mut rng = Rng::with_seed(seed);
            let intended = random_calls(&PLAIN, &mut rng);
            let mut parts = write(syntax, style, &intended);
            damage(&mut parts, kind, &mut rng);
            let text: String = parts.iter().map(|part| part.text.as_str()).collect();
            let has_tokens = kind == Spelled || rng.bool();
            let finish = if kind == Cut { Finish::Length } else { Finish::Stop };
            let (parsed, broken_calls) = parse(syntax, &parts, has_tokens, &finish, usize::MAX);
            let context = format!("{kind:?} {text:?} gave {parsed:?}");

            let (streamed, _) = parse(syntax, &parts, has_tokens, &finish, rng.usize(1..8));
            assert_eq!(streamed, parsed, "the stream differs: {context}");
            let mut left = intended.iter();
            assert!(parsed.calls.iter().all(|call| left.any(|meant| meant == call)), "invented: {context}");
            for call in intended.iter().filter(|call| !parsed.calls.contains(call)) {
                let word = call.1["s"].as_str().unwrap_or(&call.0);
                assert_eq!(parsed.content.contains(word), text.contains(word), "lost: {context}");
            }
            if parsed.calls.is_empty() {
                assert_eq!(parsed.content, text.trim_start(), "lost: {context}");
            }
            assert!(broken_calls >= parsed.broken.len(), "not counted: {context}");
            repaired += usize::from(kind == Dropped && parsed.calls == intended);
        }
        // Of 250 dropped tags, at least the closing ones leave one reading.
        assert!(repaired > 60, "{syntax:?}: only {repaired} were repaired");
    }
}
