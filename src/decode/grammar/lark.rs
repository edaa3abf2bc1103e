//! Writes a grammar in llguidance's Lark: the answer's form, or calls in the model's own syntax.

use std::collections::HashSet;
use std::sync::LazyLock;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::derivre::RegexAst;
use llguidance::regex_to_lark;
use ruminate_models::Tokenizer;
use serde_json::{Map, Value, json};

use super::budget::{GrammarBudget, SchemaProblem};
use super::document::{SchemaDocument, combine, is_enforceable};
use super::spec::{AnswerForm, CallableTool, GrammarSpec};
use crate::chat::parser::{GrammarScope, Tag};
use crate::chat::schema::{Branch, CopySchema, JsonTypes, Resolver};
use crate::{CallSyntax, Error, Grammar, Result};

/// The most steps for resolving one tool's schema.
const SCHEMA_STEPS: usize = 1_000_000;
/// The arguments of a tool that is not strict.
static ANY_ARGUMENTS: LazyLock<Value> = LazyLock::new(|| json!({"additionalProperties": true}));

pub struct LarkGrammar {
    pub grammar: TopLevelGrammar,
    pub bytes: usize,
    /// Whether the grammar admits answers that the response schema does not.
    pub is_answer_loose: bool,
    pub contradiction: Option<String>,
}

pub fn write(
    spec: &GrammarSpec,
    tokenizer: &Tokenizer,
    syntax: CallSyntax,
    python_words: bool,
) -> Result<LarkGrammar> {
    let mut writer =
        LarkWriter { tokenizer, syntax, python_words, rules: Vec::new(), budget: GrammarBudget::default() };
    let mut choices = Vec::new();
    if let Some(form) = &spec.form {
        choices.push(writer.form(form).map_err(|problem| refusal(spec.param(), None, &problem))?);
    }
    let is_answer_loose = writer.budget.is_loose;
    let mut calls = Vec::new();
    for callable in &spec.tools {
        let name = callable.tool.name();
        calls.push(writer.call(callable).map_err(|problem| refusal("tools", Some(name), &problem))?);
    }
    if !calls.is_empty() {
        choices.push(writer.blocks(&calls, spec).map_err(|problem| refusal("tools", None, &problem))?);
    }
    let gap = if spec.scope == GrammarScope::Answer { "GAP? " } else { "" };
    let source =
        format!("start: {gap}({})\nGAP: /\\n{{1,2}}/\n{}", choices.join(" | "), writer.rules.join("\n"));
    let mut bytes = source.len();
    let mut grammar = TopLevelGrammar::from_lark(source);
    if let Some(AnswerForm::Grammar(Grammar::Lark(source))) = &spec.form {
        let name = Some("answer".to_owned());
        grammar.grammars.push(GrammarWithLexer { name, ..GrammarWithLexer::from_lark(source.clone()) });
        bytes += source.len();
    }
    Ok(LarkGrammar { grammar, bytes, is_answer_loose, contradiction: writer.budget.contradiction })
}

pub fn refusal(param: &str, tool: Option<&str>, problem: &str) -> Error {
    let subject = tool.map(|name| format!("has a tool `{name}` whose schema ")).unwrap_or_default();
    Error::invalid(param, format_args!("{subject}cannot be enforced: {problem}"))
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

fn either(options: &[String]) -> String {
    format!("({})", options.join(" | "))
}

fn branches<'a>(resolver: &Resolver<'a>, schemas: &[&'a Value]) -> Result<Vec<Branch<'a>>, SchemaProblem> {
    let problem = "its `$ref`s, `anyOf`s and `oneOf`s combine in too many ways; flatten it";
    resolver.branches(schemas).ok_or_else(|| problem.to_owned())
}

/// A branch's keys in their order, each with whether it is required.
fn arguments<'a>(branch: &Branch<'a>) -> Vec<(&'a str, bool)> {
    let required: HashSet<_> = branch.required().collect();
    let mut seen = branch.excluded_keys();
    let keys = branch.keys().filter(|key| seen.insert(*key));
    keys.map(|key| (key, required.contains(key))).collect()
}

/// The words `True`, `False` and `None`, as far as the branch admits their values.
fn python_words(branch: &Branch) -> Vec<String> {
    let listed = branch.values();
    let admits = |value: &Value| match &listed {
        Some(values) => values.contains(&value),
        None => branch.types().has(JsonTypes::of(value)),
    };
    let words = [("True", json!(true)), ("False", json!(false)), ("None", Value::Null)];
    words.iter().filter(|(_, value)| admits(value)).map(|(word, _)| quoted(word)).collect()
}

/// Each method adds rules, and returns an expression for them.
struct LarkWriter<'a> {
    tokenizer: &'a Tokenizer,
    syntax: CallSyntax,
    /// Whether the model writes `True`, `False` and `None`.
    python_words: bool,
    rules: Vec<String>,
    budget: GrammarBudget,
}

impl LarkWriter<'_> {
    fn define(&mut self, prefix: char, attributes: &str, body: &str) -> Result<String, SchemaProblem> {
        self.budget.spend(body.len())?;
        let name = format!("{prefix}{}", self.rules.len());
        self.rules.push(format!("{name}{attributes}: {body}"));
        Ok(name)
    }

    fn rule(&mut self, body: &str) -> Result<String, SchemaProblem> {
        self.define('r', "", body)
    }

    fn terminal(&mut self, body: &str) -> Result<String, SchemaProblem> {
        self.define('T', "", body)
    }

    fn token(&self, tag: Tag) -> Option<u32> {
        self.tokenizer.added_id(self.syntax.spelling(tag))
    }

    /// A tag as the parser obeys it: its own token, if it has one.
    fn tag(&self, tag: Tag) -> String {
        self.tag_after("", tag)
    }

    fn tag_after(&self, text: &str, tag: Tag) -> String {
        match self.token(tag) {
            Some(id) if text.is_empty() => format!("<[{id}]>"),
            Some(id) => format!("{} <[{id}]>", quoted(text)),
            None => quoted(&[text, self.syntax.spelling(tag)].concat()),
        }
    }

    fn form(&mut self, form: &AnswerForm) -> Result<String, SchemaProblem> {
        match form {
            AnswerForm::Schema(schema) => {
                let resolver = Resolver::new(schema, SCHEMA_STEPS);
                let mut document = SchemaDocument::new(&resolver, &mut self.budget);
                let copy = document.copy(schema)?;
                let json = document.finish(copy);
                self.rule(&json)
            }
            AnswerForm::Grammar(Grammar::Regex(regex)) => {
                self.terminal(&format!("/{}/", regex_to_lark(regex, "")))
            }
            AnswerForm::Grammar(Grammar::Choice(texts)) => {
                self.terminal(&either(&texts.iter().map(|text| quoted(text)).collect::<Vec<_>>()))
            }
            AnswerForm::Grammar(Grammar::Lark(_)) => self.rule("@answer"),
        }
    }

    /// Where only calls are constrained, the grammar starts after a block's opening tag and ends with that block.
    fn blocks(&mut self, calls: &[String], spec: &GrammarSpec) -> Result<String, SchemaProblem> {
        let call = self.rule(&either(calls))?;
        let open = self.tag(Tag::Open);
        let close = self.tag(Tag::Close);
        let holds_several = self.syntax == CallSyntax::Invoke && !spec.is_single;
        let body = format!("{call}{} {close}", if holds_several { "+" } else { "" });
        Ok(match spec.scope {
            GrammarScope::Answer if spec.is_single || holds_several => format!("{open} {body}"),
            GrammarScope::Answer => format!("{open} {body} (GAP? {open} {body})*"),
            _ => body,
        })
    }

    fn call(&mut self, callable: &CallableTool) -> Result<String, SchemaProblem> {
        let schema = if callable.is_strict { callable.tool.parameters() } else { &ANY_ARGUMENTS };
        let resolver = Resolver::new(schema, SCHEMA_STEPS);
        let mut objects = branches(&resolver, &[schema])?;
        objects.retain(|branch| branch.types().has(JsonTypes::OBJECT));
        if objects.is_empty() {
            return Err("its `type` must admit an object".into());
        }
        for object in &objects {
            self.budget.spend_on_object(arguments(object).len())?;
        }
        let name = callable.tool.name();
        if self.syntax == CallSyntax::Json {
            let head = quoted(&format!("\n{{\"name\": {}, \"arguments\": ", quoted(name)));
            return Ok(format!("{head} {} {}", self.json_arguments(&objects, &resolver)?, quoted("}\n")));
        }
        let lists = objects.iter().map(|object| self.tagged_arguments(object, &resolver));
        let arguments = either(&lists.collect::<Result<Vec<_>, _>>()?);
        if self.syntax == CallSyntax::Glm {
            return Ok(format!("{} GAP? {arguments}", quoted(name)));
        }
        let head = self.element(Tag::Call, &quoted(name), "\n");
        Ok(format!(r#""\n"? {head} {arguments} {} "\n""#, self.tag(Tag::CallEnd)))
    }

    /// An opening tag with a name in it, and the text that follows.
    fn element(&self, tag: Tag, name: &str, after: &str) -> String {
        let tag = self.tag(tag);
        match self.syntax {
            CallSyntax::Invoke => format!(r#"{tag} "\"" {name} {}"#, quoted(&format!("\">{after}"))),
            _ => format!(r#"{tag} {name} ">\n""#),
        }
    }

    /// A call has no other keys than the declared ones, unless its schema says so.
    fn json_arguments<'a>(
        &mut self,
        objects: &[Branch<'a>],
        resolver: &Resolver<'a>,
    ) -> Result<String, SchemaProblem> {
        let mut document = SchemaDocument::new(resolver, &mut self.budget);
        let mut copies = Vec::new();
        for object in objects {
            let mut properties = Map::new();
            let mut required = Vec::new();
            for (key, is_required) in arguments(object) {
                properties.insert(key.to_owned(), document.copy_all_of(&object.property(key))?);
                required.extend(is_required.then_some(key));
            }
            let others = object.other_properties();
            let others =
                if others.is_empty() { Value::Bool(false) } else { document.copy_all_of(&others)? };
            copies.push(json!({
                "type": "object",
                "properties": properties,
                "required": required,
                "additionalProperties": others,
            }));
        }
        let json = document.finish(combine("anyOf", copies));
        self.rule(&json)
    }

    fn tagged_arguments<'a>(
        &mut self,
        object: &Branch<'a>,
        resolver: &Resolver<'a>,
    ) -> Result<String, SchemaProblem> {
        let mut list = vec![quoted("")];
        let mut keys = Vec::new();
        for (key, is_required) in arguments(object) {
            match self.argument(&quoted(key), &object.property(key), resolver)? {
                Some(argument) if is_required => list.push(argument),
                Some(argument) => list.push(argument + "?"),
                None if is_required => return Err(format!("`{key}` is `required`, but admits no value")),
                None => {}
            }
            keys.push(quoted(key));
        }
        let others = object.other_properties();
        if !others.is_empty() {
            let taken = if keys.is_empty() { String::new() } else { format!(" & ~{}", either(&keys)) };
            let key = self.terminal(&format!(r#"/[^<>"`\s]{{1,100}}/{taken}"#))?;
            list.extend(self.argument(&key, &others, resolver)?.map(|argument| argument + "*"));
        }
        self.rule(&list.join(" "))
    }

    /// The rule for one tagged argument, or `None` if the schemas admit no value.
    fn argument<'a>(
        &mut self,
        key: &str,
        schemas: &[&'a Value],
        resolver: &Resolver<'a>,
    ) -> Result<Option<String>, SchemaProblem> {
        let values = self.values(&branches(resolver, schemas)?, resolver)?;
        if values.is_empty() {
            return Ok(None);
        }
        let value = either(&values);
        let body = if self.syntax == CallSyntax::Glm {
            let [open, close, start] = [Tag::Key, Tag::KeyEnd, Tag::Value].map(|tag| self.tag(tag));
            format!("{open} {key} {close} GAP? {start} {value} GAP?")
        } else {
            format!(r#"{} {value} "\n""#, self.element(Tag::Key, key, ""))
        };
        self.rule(&body).map(Some)
    }

    /// The forms of a value, each with its closing tag. Strings are written raw, and all else as JSON.
    fn values<'a>(
        &mut self,
        branches: &[Branch<'a>],
        resolver: &Resolver<'a>,
    ) -> Result<Vec<String>, SchemaProblem> {
        let layout = if self.syntax == CallSyntax::Function { "\n" } else { "" };
        let end = self.tag_after(layout, Tag::ValueEnd);
        let mut options = Vec::new();
        let mut literals = Vec::new();
        let mut typed = Vec::new();
        for branch in branches {
            let types = branch.types();
            if self.python_words {
                literals.extend(python_words(branch));
            }
            if let Some(values) = branch.values() {
                let spell = |value: &Value| value.as_str().map_or_else(|| quoted(&value.to_string()), quoted);
                literals.extend(values.into_iter().map(spell));
            } else if types.has(JsonTypes::STRING) {
                let limits = self.string_limits(branch)?;
                if limits.is_empty() {
                    return Ok(vec![self.any_text()?]);
                }
                options.push(self.limited_text(limits, &end)?);
                literals.extend(types.has(JsonTypes::NULL).then(|| quoted("null")));
            } else if types != JsonTypes::NONE {
                typed.push(branch);
            }
        }
        if !literals.is_empty() {
            options.push(format!("{} {end}", self.terminal(&either(&literals))?));
        }
        if !typed.is_empty() {
            let mut document = SchemaDocument::new(resolver, &mut self.budget);
            let copies = typed.iter().map(|branch| document.copy_branch(branch)).collect::<Result<_, _>>()?;
            let json = document.finish(combine("anyOf", copies));
            options.push(format!("{} {end}", self.rule(&json)?));
        }
        Ok(options)
    }

    /// Regular expressions that a raw string must all match.
    fn string_limits(&mut self, branch: &Branch) -> Result<Vec<String>, SchemaProblem> {
        let mut limits = Vec::new();
        for part in &branch.parts {
            let length = |keyword: &str| part[keyword].as_u64().filter(|&length| length <= 1 << 24);
            limits.extend(length("minLength").map(|least| format!("/(?s:.{{{least},}})/")));
            limits.extend(length("maxLength").map(|most| format!("/(?s:.{{0,{most}}})/")));
            if let Some(pattern) = part["pattern"].as_str() {
                self.budget.spend_on_pattern(pattern)?;
                limits.extend(whole_match(pattern).map(|regex| format!("/{regex}/")));
            }
        }
        Ok(limits)
    }

    fn any_text(&mut self) -> Result<String, SchemaProblem> {
        let end = self.tag(Tag::ValueEnd);
        match self.token(Tag::ValueEnd) {
            Some(_) => Ok(format!("/(?s:.+)/? {end}")),
            None => self.define('r', "[lazy]", &format!("/(?s:.*)/ {end}")),
        }
    }

    fn limited_text(&mut self, mut limits: Vec<String>, end: &str) -> Result<String, SchemaProblem> {
        if self.token(Tag::ValueEnd).is_some() {
            return Ok(format!("{} {end}", self.terminal(&limits.join(" & "))?));
        }
        let tag = regex_to_lark(self.syntax.spelling(Tag::ValueEnd), "");
        limits.push(format!("~/(?s:.*){tag}(?s:.*)/"));
        let text = self.terminal(&limits.join(" & "))?;
        self.define('r', "[lazy]", &format!("{text} {end}"))
    }
}

/// A regular expression for whole texts in which `pattern` is found, if a grammar can hold it.
fn whole_match(pattern: &str) -> Option<String> {
    const ANY: &str = "(?s:.*)";
    let (before, pattern) = pattern.strip_prefix('^').map_or((ANY, pattern), |rest| ("", rest));
    let unanchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
    let (pattern, after) = unanchored.map_or((pattern, ANY), |rest| (rest, ""));
    let regex = regex_to_lark(&format!("{before}(?:{pattern}){after}"), "dw");
    is_enforceable(RegexAst::Regex(regex.clone())).then_some(regex)
}
