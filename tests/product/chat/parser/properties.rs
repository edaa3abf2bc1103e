//! What must hold of the parser for any text. The fuzzer uses this too.

use ruminate::{CallSyntax, Event, Parser, Phase, Tool};
use serde_json::{Map, Value, json};

pub const SYNTAXES: [CallSyntax; 4] =
    [CallSyntax::Glm, CallSyntax::Json, CallSyntax::Invoke, CallSyntax::Function];
pub const PHASES: [Phase; 3] = [Phase::Undecided, Phase::Reasoning, Phase::Answer];

/// Events, joined up.
#[derive(Debug, Default, PartialEq)]
pub struct Parsed {
    pub reasoning: String,
    pub content: String,
    /// The name and arguments of each whole call.
    pub calls: Vec<(String, Value)>,
    /// The name and arguments, as far as they streamed, of each call that broke.
    pub broken: Vec<(String, String)>,
}

pub fn parser(phase: Phase, syntax: CallSyntax) -> Parser {
    let properties = json!({
        "s": {"type": "string"},
        "t": {"type": "string"},
        "n": {"type": "integer"},
        "b": {"type": "boolean"},
        "o": {"type": "object"},
        "list": {"$ref": "#/$defs/list"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "loop": {"$ref": "#/properties/loop"},
    });
    let schema = json!({"properties": properties, "$defs": {"list": {"type": "array"}}});
    let copy = json!({"properties": {"from": {"type": "string"}, "to": {}}, "required": ["from", "to"]});
    let tools = [Tool::new("f", "", schema), Tool::new("cp", "", copy), Tool::new("ping", "", json!({}))];
    Parser::new(phase).with_calls(syntax, &tools)
}

/// Joins events, and checks that each call is ended or broken before anything else, and parses only if it is ended.
pub fn join(events: Vec<Event>) -> Parsed {
    let mut parsed = Parsed::default();
    let mut open = None;
    let parse = |arguments: &str| serde_json::from_str::<Map<String, Value>>(arguments);
    for event in events {
        match (event, open.take()) {
            (Event::Reasoning(text), None) => parsed.reasoning += &text,
            (Event::Content(text), None) => parsed.content += &text,
            (Event::CallStart { name, .. }, None) => open = Some((name, String::new())),
            (Event::CallArguments(more), Some((name, so_far))) => open = Some((name, so_far + &more)),
            (Event::CallEnd, Some((name, arguments))) => {
                parsed.calls.push((name, parse(&arguments).expect(&arguments).into()));
            }
            (Event::CallBroken, Some((name, arguments))) => {
                // Clients take no arguments at all for `{}`.
                assert!(!arguments.is_empty() && parse(&arguments).is_err(), "{arguments:?} looks whole");
                parsed.broken.push((name, arguments));
            }
            (event, _) => panic!("{event:?} is out of place"),
        }
    }
    assert_eq!(open, None);
    parsed
}

/// Pushes `text` in chunks of up to `most` bytes.
pub fn push_in_chunks(
    parser: &mut Parser,
    mut text: &str,
    most: usize,
    rng: &mut fastrand::Rng,
) -> Vec<Event> {
    let mut events = Vec::new();
    while !text.is_empty() {
        let (chunk, rest) = text.split_at(text.ceil_char_boundary(rng.usize(1..=most).min(text.len())));
        events.extend(parser.push(chunk));
        text = rest;
    }
    events
}

/// Parses `text` whole, letter by letter, and in random chunks. All must agree. An odd seed ends the turn.
pub fn check(phase: Phase, syntax: CallSyntax, text: &str, seed: u64) -> Parsed {
    let mut rng = fastrand::Rng::with_seed(seed);
    let [whole, letters, chunks] = [usize::MAX, 1, 12].map(|most| {
        let mut parser = parser(phase, syntax);
        let mut events = push_in_chunks(&mut parser, text, most, &mut rng);
        events.extend(if seed % 2 == 1 {
            parser.finish_for(&ruminate::Finish::Stop)
        } else {
            parser.finish()
        });
        join(events)
    });
    assert_eq!(letters, whole, "{text:?}");
    assert_eq!(chunks, whole, "{text:?}");
    whole
}
