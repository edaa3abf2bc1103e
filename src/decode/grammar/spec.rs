//! The part of a request that decides its grammar.

use serde_json::Value;

use crate::cache::Hash;
use crate::chat::parser::GrammarScope;
use crate::{ChatRequest, Error, Grammar, Result, Tool, ToolChoice};

/// The most bytes of a regular expression, a list of choices or a Lark grammar.
const MAX_GRAMMAR_BYTES: usize = 64 << 10;

/// What an answer that is no call must look like.
#[derive(Clone)]
pub enum AnswerForm {
    Schema(Value),
    Grammar(Grammar),
}

#[derive(Clone)]
pub struct CallableTool {
    pub tool: Tool,
    /// Whether the grammar holds the arguments to their schema, and not only the call's name and syntax.
    pub is_strict: bool,
}

#[derive(Clone)]
pub struct GrammarSpec {
    pub scope: GrammarScope,
    pub form: Option<AnswerForm>,
    pub tools: Vec<CallableTool>,
    pub is_single: bool,
}

impl GrammarSpec {
    /// The request's spec, or `None` if the request leaves its reply free.
    pub fn of(request: &ChatRequest) -> Result<Option<Self>> {
        if !request.needs_grammar() {
            return Ok(None);
        }
        let choice = &request.tool_choice;
        let form = form(request)?.filter(|_| !choice.requires_call());
        let constrains_answer = choice.requires_call() || form.is_some();
        let callable = |tool: &Tool| CallableTool {
            tool: tool.clone(),
            is_strict: constrains_answer || request.strict_tools || tool.is_strict(),
        };
        let tools: Vec<_> =
            request.callable_tools().iter().filter(|tool| choice.allows(tool)).map(callable).collect();
        let is_known = |name: &String| tools.iter().any(|callable| callable.tool.name() == name);
        let names_unknown =
            matches!(choice, ToolChoice::Allowed { names, .. } if !names.iter().all(is_known));
        if names_unknown || choice.requires_call() && tools.is_empty() {
            return Err(Error::invalid(
                "tool_choice",
                "asks for a tool that is not in `tools`, or was removed",
            ));
        }
        if form.is_none() && tools.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self {
            scope: if constrains_answer { GrammarScope::Answer } else { GrammarScope::Calls },
            form,
            tools,
            is_single: request.single_tool_call || matches!(choice, ToolChoice::Named(_)),
        }))
    }

    /// The request's field to name in an error that no single part of the spec explains.
    pub fn param(&self) -> &'static str {
        match self.form {
            Some(AnswerForm::Schema(_)) => "response_format",
            Some(AnswerForm::Grammar(_)) => "grammar",
            None => "tools",
        }
    }

    /// The answer's form and each of the tools, as specs of their own.
    pub fn parts(&self) -> impl Iterator<Item = Self> {
        let alone = |form, tools| Self { scope: self.scope, form, tools, is_single: self.is_single };
        let form = self.form.iter().map(move |form| alone(Some(form.clone()), Vec::new()));
        form.chain(self.tools.iter().map(move |tool| alone(None, vec![tool.clone()])))
    }

    /// The spec's cache key. It has the salt, so that no tenant can tell by the clock what another has sent.
    pub fn key(&self, salt: Option<&str>) -> Hash {
        let (schema, grammar) = match &self.form {
            Some(AnswerForm::Schema(schema)) => (Some(schema), None),
            Some(AnswerForm::Grammar(grammar)) => (None, Some(format!("{grammar:?}"))),
            None => (None, None),
        };
        let tools: Vec<_> = self.tools.iter().map(|one| (one.tool.definition(), one.is_strict)).collect();
        let all = (salt, self.scope == GrammarScope::Answer, self.is_single, schema, grammar, tools);
        let mut hasher = blake3::Hasher::new();
        serde_json::to_writer(&mut hasher, &all).expect("a hasher takes any bytes");
        hasher.finalize()
    }
}

fn form(request: &ChatRequest) -> Result<Option<AnswerForm>> {
    let Some(grammar) = &request.grammar else {
        return Ok(request.response_schema.clone().map(AnswerForm::Schema));
    };
    if request.response_schema.is_some() {
        return Err(Error::invalid("grammar", "cannot be combined with a response schema; send only one"));
    }
    let bytes = match grammar {
        Grammar::Choice(texts) if texts.is_empty() => {
            return Err(Error::invalid("grammar", "has no choices; list at least one"));
        }
        Grammar::Choice(texts) => texts.iter().map(|text| text.len() + 1).sum(),
        Grammar::Regex(source) | Grammar::Lark(source) => source.len(),
    };
    if bytes > MAX_GRAMMAR_BYTES {
        let problem = format!("has {bytes} bytes; shorten it to {MAX_GRAMMAR_BYTES}");
        return Err(Error::invalid("grammar", problem));
    }
    Ok(Some(AnswerForm::Grammar(grammar.clone())))
}
