//! Writes the grammar that an answer must follow: a JSON schema, or calls in the model's own syntax.

use std::fmt::Write;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::Vocabulary;
use crate::chat::parser::value_types;
use crate::{CallSyntax, ChatRequest, Error, Result, Tool, ToolChoice};

/// Bounded, or a model can pad until its limit.
const JSON_WHITESPACE: &str = r"[\x20\x0A\x09]{1,20}";

struct Tokens(TokTrie);

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.0
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.0.greedy_tokenize(bytes)
    }

    /// So the model spells fixed text in the tokens that it prefers.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

fn factory(vocabulary: &Vocabulary) -> Result<ParserFactory> {
    let mut words: Vec<Vec<u8>> =
        vocabulary.tokenizer.token_bytes().iter().map(|bytes| bytes.to_vec()).collect();
    // Marked tokens are allowed only where the grammar names them.
    for token in vocabulary.tokenizer.added_tokens() {
        words[token.id as usize].insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
    }
    let first_stop = vocabulary
        .stop_tokens
        .first()
        .ok_or_else(|| Error::invalid("response_format", "needs a model that has a stop token"))?;
    let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, *first_stop), &words)
        .with_eos_tokens(&vocabulary.stop_tokens);
    let mut factory =
        ParserFactory::new_simple(&(Arc::new(Tokens(trie)) as TokEnv)).map_err(Error::compute)?;
    factory.quiet();
    Ok(factory)
}

/// `None` if the request leaves the answer free.
pub fn compile(request: &ChatRequest, vocabulary: &Vocabulary) -> Result<Option<Matcher>> {
    let must_call = request.tool_choice.requires_call();
    let is_allowed = |tool: &&Tool| request.tool_choice.allows(tool);
    let tools: Vec<&Tool> = request.tools.iter().filter(is_allowed).collect();
    if must_call && tools.is_empty() {
        return Err(Error::invalid("tool_choice", "asks for a tool that is not in `tools`"));
    }
    if !must_call && request.response_schema.is_none() {
        return Ok(None);
    }
    let (mut writer, mut choices) = (Writer { vocabulary, rules: String::new(), count: 0 }, Vec::new());
    if let Some(schema) = request.response_schema.as_ref().filter(|_| !must_call) {
        choices.push(writer.json(schema, &Value::Null, false));
    }
    if let Some(syntax) = vocabulary.syntax.filter(|_| !tools.is_empty()) {
        let is_single = request.single_tool_call || matches!(request.tool_choice, ToolChoice::Named(_));
        choices.push(writer.calls(syntax, &tools, is_single));
    }
    let lark = format!("start: GAP? ({})\nGAP: /\\n{{1,2}}/\n{}", choices.join(" | "), writer.rules);
    let factory = vocabulary.grammars.get_or_init(|| factory(vocabulary)).as_ref().map_err(Clone::clone)?;
    let parser = factory.create_parser(TopLevelGrammar::from_lark(lark)).map_err(|error| {
        let cause = error.to_string().lines().next().unwrap_or_default().to_owned();
        Error::invalid(
            if must_call { "tools" } else { "response_format" },
            format_args!("has a schema that cannot be enforced: {cause}"),
        )
    })?;
    Ok(Some(Matcher::new(Ok(parser))))
}

/// Each method adds rules in llguidance's Lark, and returns an expression for them.
struct Writer<'a> {
    vocabulary: &'a Vocabulary,
    rules: String,
    count: usize,
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

impl Writer<'_> {
    fn rule(&mut self, attributes: &str, body: &str) -> String {
        self.count += 1;
        writeln!(self.rules, "r{}{attributes}: {body}", self.count).expect("a string takes any text");
        format!("r{}", self.count)
    }

    fn marker(&self, text: &str) -> String {
        self.vocabulary.tokenizer.added_id(text).map_or_else(|| quoted(text), |id| format!("<[{id}]>"))
    }

    /// A tool's schema is `lenient`: a keyword that cannot be enforced there does not stop the call.
    fn json(&mut self, schema: &Value, root: &Value, lenient: bool) -> String {
        let mut schema = if schema.is_object() {
            schema.clone()
        } else {
            json!({"allOf": [schema.as_bool().unwrap_or(true)]})
        };
        for key in ["$defs", "definitions"].into_iter().filter(|&key| root[key].is_object()) {
            schema[key] = root[key].clone();
        }
        schema["x-guidance"] =
            json!({"whitespace_pattern": JSON_WHITESPACE, "lenient": lenient, "coerce_one_of": lenient});
        self.rule("", &format!("%json {schema}"))
    }

    fn calls(&mut self, syntax: CallSyntax, tools: &[&Tool], is_single: bool) -> String {
        let calls: Vec<String> = tools.iter().map(|tool| self.call(syntax, tool)).collect();
        let (call, [open, close]) =
            (self.rule("", &calls.join(" | ")), [0, 1].map(|index| self.marker(syntax.markers()[index])));
        match (syntax, is_single) {
            (_, true) => format!("{open} {call} {close}"),
            (CallSyntax::Invoke, false) => format!("{open} {call} {call}* {close}"),
            (_, false) => format!("{open} {call} {close} (GAP? {open} {call} {close})*"),
        }
    }

    fn call(&mut self, syntax: CallSyntax, tool: &Tool) -> String {
        let (name, parameters) = (tool.name(), tool.parameters());
        if syntax == CallSyntax::Json {
            let mut object = if parameters.is_object() { parameters.clone() } else { json!({}) };
            object["type"] = "object".into();
            object["additionalProperties"] =
                object.get("additionalProperties").cloned().unwrap_or(false.into());
            let head = quoted(&format!("\n{{\"name\": {}, \"arguments\": ", quoted(name)));
            return format!("{head} {} {}", self.json(&object, &Value::Null, true), quoted("}\n"));
        }
        let mut arguments = String::new();
        for (key, schema) in parameters["properties"].as_object().into_iter().flatten() {
            let argument = if syntax == CallSyntax::Glm {
                let [open, close, value] =
                    ["<arg_key>", "</arg_key>", "<arg_value>"].map(|marker| self.marker(marker));
                format!(
                    "{open} {} {close} GAP? {value} {} GAP?",
                    quoted(key),
                    self.value(schema, parameters, "</arg_value>")
                )
            } else {
                format!(
                    "{} {} \"\\n\"",
                    quoted(&format!("<parameter name=\"{key}\">")),
                    self.value(schema, parameters, "</parameter>")
                )
            };
            let is_required = parameters["required"]
                .as_array()
                .is_some_and(|required| required.iter().any(|name| name == key));
            arguments += &format!(" {}{}", self.rule("", &argument), if is_required { "" } else { "?" });
        }
        match syntax {
            CallSyntax::Glm => format!("{} GAP?{arguments}", quoted(name)),
            _ => format!(
                "\"\\n\"? {}{arguments} \"</invoke>\\n\"",
                quoted(&format!("<invoke name=\"{name}\">\n"))
            ),
        }
    }

    /// A value and its closing marker. Strings are written raw, and all else as JSON.
    fn value(&mut self, schema: &Value, root: &Value, close: &str) -> String {
        let schema = schema["$ref"]
            .as_str()
            .and_then(|target| root.pointer(target.strip_prefix('#')?))
            .unwrap_or(schema);
        let listed: Vec<&Value> =
            schema["enum"].as_array().into_iter().flatten().chain(schema.get("const")).collect();
        let end = self.marker(close);
        if !listed.is_empty() {
            let spell = |value: &&Value| value.as_str().map_or_else(|| quoted(&value.to_string()), quoted);
            return format!("({}) {end}", listed.iter().map(spell).collect::<Vec<_>>().join(" | "));
        }
        if !value_types(schema, root).contains(&"string") {
            return format!("{} {end}", self.json(schema, root, true));
        }
        if self.vocabulary.tokenizer.added_id(close).is_none() {
            return self.rule("[lazy]", &format!("/(?s:.*)/ {end}"));
        }
        if !self.rules.contains("TEXT:") {
            // The parser reads text, so the marker must not be spelled out in a value either.
            self.rules += &format!("TEXT: /(?s:.+)/ & ~/(?s:.*){}(?s:.*)/\n", close.replace('/', r"\/"));
        }
        format!("TEXT? {end}")
    }
}
