//! The parser on chosen texts in every call syntax, and on random ones in random chunks.

use fastrand::Rng;
use ruminate::CallSyntax::{self, Function, Glm, Invoke, Json};
use ruminate::{Event, Finish, Parser, Phase, Tool};
use serde_json::{Value, json};

use super::properties::{PHASES, Parsed, SYNTAXES, check, join, parser};

/// `K(x)V(y);` stands for GLM's tags.
fn glm(text: &str) -> String {
    text.replace("K(", "<arg_key>").replace(")V(", "</arg_key><arg_value>").replace(");", "</arg_value>")
}

/// A turn that the model ended after `text`.
fn turn(phase: Phase, syntax: CallSyntax, text: &str) -> Parsed {
    check(phase, syntax, &glm(text), 1)
}

fn parsed_as(reasoning: &str, content: &str, calls: &[(&str, Value)]) -> Parsed {
    let calls = calls.iter().map(|(name, arguments)| (name.to_string(), arguments.clone())).collect();
    Parsed { reasoning: glm(reasoning), content: glm(content), calls, broken: Vec::new() }
}

#[track_caller]
fn assert_call(syntax: CallSyntax, text: &str, name: &str, arguments: Value) {
    assert_eq!(turn(Phase::Answer, syntax, text), parsed_as("", "", &[(name, arguments)]), "{text}");
}

#[track_caller]
fn assert_handed_back(syntax: CallSyntax, text: &str) {
    let parsed = turn(Phase::Answer, syntax, text);
    assert_eq!((parsed.content, parsed.calls), (glm(text), vec![]));
    let mut parser = parser(Phase::Answer, syntax);
    parser.push(&glm(text));
    parser.finish_for(&Finish::Stop);
    assert_eq!(parser.broken_calls(), 1, "{text}");
}

/// A call of `ping`.
fn ping(syntax: CallSyntax) -> &'static str {
    match syntax {
        Glm => "<tool_call>ping</tool_call>",
        Json => "<tool_call>\n{\"name\": \"ping\", \"arguments\": {}}\n</tool_call>",
        Invoke => "<minimax:tool_call>\n<invoke name=\"ping\">\n</invoke>\n</minimax:tool_call>",
        _ => "<tool_call>\n<function=ping>\n</function>\n</tool_call>",
    }
}

#[test]
fn the_prompt_decides_where_the_reply_starts() {
    for (prompt, text, reasoning, content) in [
        ("<|assistant|><think>", "hm</think>Hi", "hm", "Hi"),
        ("]~b]ai\n<think>\n", "hm\n</think>\n\nHi ", "hm\n", "Hi "),
        ("<|assistant|><think>ok</think>", "4", "", "4"),
        ("<|assistant|>", "\n<think>hm</think>\nHi", "hm", "Hi"),
        ("<|assistant|>", "<thin air> <think>!", "", "<thin air> !"),
    ] {
        assert_eq!(turn(Phase::after(prompt), Glm, text), parsed_as(reasoning, content, &[]));
    }
}

#[test]
fn a_call_in_the_reasoning_runs_only_if_the_turn_ends_with_it() {
    let pinged = [("ping", json!({}))];
    for syntax in SYNTAXES {
        let call = ping(syntax);
        let parse = |text: &str| turn(Phase::Reasoning, syntax, &text.replace('@', call));
        assert_eq!(parse("need it@"), parsed_as("need it", "", &pinged));
        assert_eq!(parse("need it@\n</think>\n"), parsed_as("need it", "", &pinged));
        assert_eq!(parse("both@\n@").calls.len(), 2);
        assert_eq!(
            parse("try @ but no</think>Shall I?"),
            parsed_as(&format!("try {call} but no"), "Shall I?", &[])
        );
        assert_eq!(parse("try @</think>Shall I?"), parsed_as(&format!("try {call}"), "Shall I?", &[]));
        assert_eq!(parse("try @</think>@"), parsed_as(&format!("try {call}"), "", &pinged));

        let mut parser = parser(Phase::Reasoning, syntax);
        let events = [parser.push(call), parser.finish_for(&Finish::Length)].concat();
        assert_eq!(join(events), parsed_as(call, "", &[]));
    }
    let mention = "use <tool_call> tags";
    assert_eq!(turn(Phase::Reasoning, Glm, &format!("{mention}</think>Hi")), parsed_as(mention, "Hi", &[]));
    let unclosed = "so <tool_call>fK(s)V(a";
    assert_eq!(turn(Phase::Reasoning, Glm, &format!("{unclosed}</think>Hi")), parsed_as(unclosed, "Hi", &[]));
    assert_eq!(turn(Phase::Reasoning, Glm, unclosed), parsed_as("so ", "<tool_call>fK(s)V(a", &[]));
}

#[test]
fn a_call_in_markdown_code_is_text() {
    for syntax in SYNTAXES {
        let call = ping(syntax);
        for quoted in
            ["Write `@` to call.", "`@`", "``a ` @``", "```xml\n\n@\n```", "````\n```\n@\n```\n````"]
        {
            let text = quoted.replace('@', call);
            assert_eq!(turn(Phase::Answer, syntax, &text), parsed_as("", &text, &[]));
        }
        for before in ["Run `ls`.", "A stray ` here.", "```\nx\n```"] {
            let parsed = turn(Phase::Answer, syntax, &format!("{before}\n{call}"));
            assert_eq!(parsed, parsed_as("", before, &[("ping", json!({}))]));
        }
    }
    assert_eq!(
        turn(Phase::Reasoning, Glm, "cut `</think>` off</think>Hi"),
        parsed_as("cut `</think>` off", "Hi", &[])
    );
    assert_eq!(turn(Phase::Reasoning, Glm, "`a`</think>`b`"), parsed_as("`a`", "`b`", &[]));
}

#[test]
fn a_marker_that_has_a_token_counts_only_as_that_token() {
    let markers = ["</think>", "<tool_call>", "</tool_call>"];
    let mut parser = parser(Phase::Reasoning, Glm).with_marker_tokens(markers);
    let events =
        [parser.push("a</think>b"), parser.push_marker("</think>"), parser.push(ping(Glm)), parser.finish()];
    assert_eq!(join(events.concat()), parsed_as("a</think>b", ping(Glm), &[]));
    assert_eq!(join(Parser::new(Phase::Answer).push(ping(Glm))).content, ping(Glm));
}

#[test]
fn types_come_from_the_schema_and_strings_are_kept_exactly() {
    for (key, value, expected) in [
        ("n", " 10\n", json!(10)),
        ("s", "10", json!("10")),
        ("s", "true", json!("true")),
        ("s", "", json!("")),
        ("s", "\n  x\n\n", json!("\n  x\n\n")),
        ("s", "a<b && c>d &amp; </tool_call>", json!("a<b && c>d &amp; </tool_call>")),
        ("list", "[]", json!([])),
        ("b", "True", json!(true)),
        ("n", "None", json!(null)),
        ("list", "[\"a\nb\", True, None,]", json!(["a\nb", true, null])),
        ("list", r#"[{'a': 'it\'s "True"'}]]"#, json!([{"a": "it's \"True\""}])),
        ("o", r#"{"a": [1, ], "b": False"#, json!({"a": [1], "b": false})),
        ("o", r#"{"a": {"b": 1, "c": 2}"#, json!(r#"{"a": {"b": 1, "c": 2}"#)),
        ("list", "[1] and more", json!("[1] and more")),
        ("s", "[1,]", json!("[1,]")),
        ("unknown", "[True]", json!("[True]")),
        ("n", "ten", json!("ten")),
        ("maybe", "null", json!(null)),
        ("maybe", "None", json!("None")),
        ("maybe", "7", json!("7")),
        ("unknown", r#"{"a": 1}"#, json!({"a": 1})),
        ("loop", "1 2", json!("1 2")),
    ] {
        let text = format!("<tool_call>f\nK({key})V({value});\n</tool_call>");
        assert_call(Glm, &text, "f", json!({key: expected}));
        let text = format!(
            "<tool_call>\n<function=f>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"
        );
        assert_call(Function, &text, "f", json!({key: expected}));
    }
}

#[test]
fn types_are_found_through_references_and_combinators_at_any_place() {
    let by_id = json!({"type": "object", "properties": {"id": {"type": "string"}}});
    let by_slug = json!({"properties": {"slug": {"type": "string"}}, "additionalProperties": false});
    let either = json!({"type": ["string", "number"]});
    for schema in [
        json!({"oneOf": [by_slug, by_id]}),
        json!({"allOf": [{"properties": {"id": either}}, by_id]}),
        json!({"$ref": "#/$defs/In%20put", "$defs": {"In put": by_id}}),
        json!({"properties": {"a": {"type": "STRING"}, "id": {"$ref": "#/properties/a"}}}),
        json!({"additionalProperties": {"enum": ["1042"]}}),
    ] {
        let mut parser = Parser::new(Phase::Answer).with_calls(Glm, &[Tool::new("get", "", schema.clone())]);
        let parsed = join(parser.push(&glm("<tool_call>getK(id)V(1042);</tool_call>")));
        assert_eq!(parsed.calls[0].1, json!({"id": "1042"}), "{schema}");
    }
}

#[test]
fn a_schema_with_countless_branches_costs_the_parser_only_its_types() {
    let schema =
        json!({"allOf": vec![json!({"anyOf": [{}, {}]}); 64], "properties": {"id": {"type": "string"}}});
    let mut parser = Parser::new(Phase::Answer).with_calls(Glm, &[Tool::new("get", "", schema)]);
    assert_eq!(
        join(parser.push(&glm("<tool_call>getK(id)V(a);</tool_call>"))).calls[0].1,
        json!({"id": "a"})
    );
}

#[test]
fn a_name_goes_out_whole_and_a_long_value_as_it_is_written() {
    for (syntax, first, second) in [
        (Glm, "<tool_call>get", "_timeK(maybe)V("),
        (Json, r#"<tool_call>{"name": "get"#, r#"_time", "arguments" : {"s": ""#),
        (Invoke, r#"<minimax:tool_call><invoke name="get"#, r#"_time"><parameter name="s">"#),
        (Function, "<tool_call>\n<function=get", "_time>\n<parameter=s>\n"),
    ] {
        let mut parser = parser(Phase::Answer, syntax);
        assert_eq!(parser.push(first), []);
        assert!(matches!(&parser.push(&glm(second))[0], Event::CallStart { name, .. } if name == "get_time"));
        parser.push("line");
        assert_eq!(parser.push(" two"), [Event::CallArguments(" two".into())]);
    }
}

#[test]
fn a_value_may_hold_tags() {
    for value in [
        r#"x = "</arg_value>"; y = "</tool_call>""#,
        "as in <tool_call>fK(t)V(a);</tool_call>, or <think>",
        "K(other)V(a);",
    ] {
        assert_call(Glm, &format!("<tool_call>fK(s)V({value});</tool_call>"), "f", json!({"s": glm(value)}));
    }
    for value in [
        "<parameter>\n  <x/>\n</parameter>",
        "<parameter name=\"x\">1</parameter>\n<parameter name=\"y\">2</parameter>\n",
    ] {
        let text = format!(
            "<minimax:tool_call><invoke name=\"f\"><parameter name=\"s\">{value}</parameter></invoke></minimax:tool_call>"
        );
        assert_call(Invoke, &text, "f", json!({"s": value}));
    }
}

#[test]
fn a_mistake_with_one_reading_is_repaired() {
    for text in [
        "<tool_call>fs)V(a);K(t)V(b);</tool_call>",
        "<tool_call>f s)V(a);t)V(b);</tool_call>",
        "<tool_call>fK(s<arg_value>a);K(t)V(b);</tool_call>",
        "<tool_call>fK(s</arg_key>a);K(t</arg_key>b);</tool_call>",
        "<tool_call>f\nK(s</arg_key>\na);\nK(t)V(b);\n</tool_call>",
        "<tool_call>fK(s)V(aK(t)V(b);</tool_call>",
        "<tool_call>f\nK(s)V(a\nK(t)V(b\n</tool_call>",
        "<tool_call>fK(s)V(a);K(t)V(b);",
        "<tool_call>fK(s)V(a);K(t)V(b);K(s)V(a);</tool_call>",
        "<tool_call>f<arg_value>s)V(a);<arg_value>t)V(b);</tool_call>",
        "<tool_call>f\n<tool_call>s)V(a);\n<tool_call>t)V(b);\n</tool_call>",
        "<tool_call>fK(sK(<arg_value>a);K(t)V(b);</tool_call>",
        "<tool_call>fK(s</arg_key>K(a);K(t)V(b);</tool_call>",
        "<tool_call><tool_call>fK(K(s)V(a);K(t)V(b);</tool_call></tool_call>",
    ] {
        assert_call(Glm, text, "f", json!({"s": "a", "t": "b"}));
    }
    for text in [
        "<function=f>\n<parameter=s>\na\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>\n<function=f\n<parameter=s>\na\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=s>\na\n</function>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=s>\na\n</parameter>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=s>a</parameter>\n</function>",
        "<tool_call>\n<function=f>\n<function=s>\na\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>\n<parameter=f>\n<parameter=s>\na\n</parameter>\n</function>\n</tool_call>",
        "<tool_call><function=f><parameter=s>a</parameter><parameter=s>\na\n</parameter></function></tool_call>",
    ] {
        assert_call(Function, text, "f", json!({"s": "a"}));
    }
    for text in [
        "<tool_call>{\"name\": \"f\", \"arguments\": {\"s\": \"a\nb\"}}</tool_call>",
        r#"<tool_call>{"name": "f", "arguments": {"s": "a\nb"}</tool_call>"#,
        r#"<tool_call>{"name": "f", "arguments": {"s": "a\nb", }}}</tool_call>"#,
        r#"<tool_call>{"name": "f", "parameters": {"s": "a\nb"}, "id": 1}"#,
        r#"<tool_call>{"arguments": {"s": "a\nb"}, "name": "f"}</tool_call>"#,
        r#"<tool_call>{"name": "f", "arguments": "{\"s\": \"a\\nb\"}"}</tool_call>"#,
    ] {
        assert_call(Json, text, "f", json!({"s": "a\nb"}));
    }
    let mistagged =
        r#"<invoke name="f"><parameter name="s">a</parameter><invoke name="t">b</parameter></invoke>"#;
    let text = format!("<minimax:tool_call>{mistagged}</minimax:tool_call>");
    assert_call(Invoke, &text, "f", json!({"s": "a", "t": "b"}));
    let text = "<tool_call>{'name': 'f', 'arguments': {'b': True, 's': 'None'}}</tool_call>";
    assert_call(Json, text, "f", json!({"b": true, "s": "None"}));
    assert_call(Glm, "<tool_call>ping</arg_value></tool_call>", "ping", json!({}));
    assert_call(Glm, "<tool_call>ping", "ping", json!({}));
    assert_call(Glm, "<tool_call>fK(n)V(1););</tool_call>", "f", json!({"n": 1}));
    assert_call(Glm, "<tool_call>cat path)V(a);</tool_call>", "cat", json!({"path": "a"}));
}

/// SmolLM3 writes the first of these for many a call, and the last text after a tool's result.
#[test]
fn json_calls_without_their_tags_count_only_as_the_whole_answer() {
    let call = r#"{"name": "f", "arguments": {"s": "a }", "list": [1, True]}}"#;
    let meant = ("f", json!({"s": "a }", "list": [1, true]}));
    for (text, count) in [("@", 1), ("\n@\n</tool_call>", 1), ("@\n@", 2)] {
        let parsed = turn(Phase::Reasoning, Json, &format!("hm</think>{}", text.replace('@', call)));
        assert_eq!(parsed, parsed_as("hm", "", &vec![meant.clone(); count]));
    }
    for text in [
        "Like this: @",
        "@ would do it.",
        "`@`",
        r#"{"name": "other", "arguments": {}}"#,
        r#"{"name": "f", "arguments": {"n": 1 2}}"#,
        r#"{"name": "f", "arguments": {"s": "a"}"#,
        r#"{"name": "f", "arguments": {"s": "a"}, "result": {"n": 2}}"#,
    ] {
        let text = text.replace('@', call);
        assert_eq!(turn(Phase::Answer, Json, &text), parsed_as("", &text, &[]));
    }
    assert_eq!(join(parser(Phase::Answer, Json).push(r#"{"name": "Ada"#)).content, r#"{"name": "Ada"#);
    let mut cut = parser(Phase::Answer, Json);
    assert_eq!(join([cut.push(call), cut.finish_for(&Finish::Length)].concat()), parsed_as("", call, &[]));
}

#[test]
fn any_other_mistake_comes_back_as_text_and_is_counted() {
    for text in [
        "<tool_call>cat two words</arg_key></tool_call>",
        "<tool_call></tool_call>",
        "<tool_call>f",
        "<tool_call>fK(s)V(/tm",
        "<tool_call>cpK(from)V(a);",
        "<tool_call>fK(s)V(first half);second half</tool_call>",
        "<tool_call>fK(s)V(aK(other)V(b);</tool_call>",
        "<tool_call>fK(s)V(a);K(s)V(b);</tool_call>",
        "<tool_call>fK(s)V(a););</tool_call>",
        "<tool_call>fK(s)V(a);<arg_value>other)V(b);</tool_call>",
        "<tool_call>f<arg_value>s)V(a);K(t)V(b",
        "fK(s)V(a);</tool_call>",
    ] {
        assert_handed_back(Glm, text);
    }
    for text in [
        "<tool_call>{oops}</tool_call>",
        r#"<tool_call>{"name": "f", "arguments": {"a": }}</tool_call>"#,
        r#"<tool_call>{"name": "f", "s": "a"}</tool_call>"#,
        r#"<tool_call>{"name": "f", "arguments": {"o": {"a": 1, "s": "b"}}</tool_call>"#,
    ] {
        assert_handed_back(Json, text);
    }
    assert_handed_back(Function, "<tool_call><parameter=s>a</parameter></function></tool_call>");
    let inner = "fK(s)V(<tool_call>ping</tool_call>);</tool_call>";
    assert_eq!(turn(Phase::Answer, Glm, inner), parsed_as("", inner, &[]));
}

#[test]
fn a_call_that_is_cut_off_is_never_completed() {
    let text = glm("<tool_call>fK(s)V(/tm);");
    for reason in [None, Some(Finish::Length)] {
        let mut parser = parser(Phase::Answer, Glm);
        let mut events = parser.push(&text);
        events.extend(reason.map(|reason| parser.finish_for(&reason)).unwrap_or_else(|| parser.finish()));
        let broken = vec![("f".into(), r#"{"s":"/tm"#.into())];
        assert_eq!(join(events), Parsed { broken, ..parsed_as("", &text, &[]) });
    }
}

#[test]
fn any_chunking_of_any_text_gives_the_same() {
    let tags = "<think>|</think>|<tool_call>|</tool_call>|<arg_key>|</arg_key>|<arg_value>|</arg_value>|\
        <minimax:tool_call>|</minimax:tool_call>|<invoke name=\"f\">|</invoke>|<parameter name=\"n\">|\
        </parameter>|<function=f>|</function>|<parameter=s>";
    let starts = r#"{"name": "f", "arguments": {|<tool_call>f<arg_key>n</arg_key><arg_value>"#;
    let letters = "}|]|[|'|True|\"|f|s|n|7|tr|ue| |é|<|</|`|,|\\|\n";
    let pieces: Vec<&str> = [tags, starts, letters].iter().flat_map(|list| list.split('|')).collect();
    for seed in 0..6_000 {
        let mut rng = Rng::with_seed(seed);
        let syntax = SYNTAXES[rng.usize(..SYNTAXES.len())];
        let start = &ping(syntax)[..rng.usize(..ping(syntax).len())];
        let rest: String = (0..rng.usize(..12)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
        check(PHASES[rng.usize(..PHASES.len())], syntax, &format!("{start}{rest}"), seed);
    }
}

#[test]
fn loose_json_in_a_tagged_argument_reads_as_its_strict_form() {
    /// A random value, and a spelling of it with mistakes.
    fn loose(rng: &mut Rng, depth: usize) -> (Value, String) {
        if depth > 0 {
            let (values, texts): (Vec<_>, Vec<_>) =
                (0..rng.usize(1..4)).map(|_| loose(rng, depth - 1)).unzip();
            return (values.into(), format!("[{}{}]", texts.join(", "), if rng.bool() { ",\n" } else { "" }));
        }
        let leaves = [
            (json!(true), "True"),
            (json!(null), "None"),
            (json!(false), "false"),
            (json!(-1e3), "-1e3"),
            (json!("True,]\n"), "\"True,]\n\""),
            (json!("\"a\" \\"), r#"'"a" \\'"#),
            (json!({"it's": 1}), r#"{"it's": 1,}"#),
        ];
        let (value, text) = rng.choice(leaves).unwrap();
        (value, text.into())
    }
    for seed in 0..300 {
        let (value, text) = loose(&mut Rng::with_seed(seed), 1 + seed as usize % 3);
        assert_call(Glm, &format!("<tool_call>fK(list)V({text});</tool_call>"), "f", json!({"list": value}));
        let text = format!(r#"<tool_call>{{"name": "f", "arguments": {{"list": {text}}}}}</tool_call>"#);
        assert_call(Json, &text, "f", json!({"list": value}));
    }
}
