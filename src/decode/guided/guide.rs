//! Overrides the sampler to open and close the reasoning, and where a grammar constrains the answer or calls.

use std::collections::VecDeque;

use llguidance::Matcher;
use ruminate_kernels::ops::Logits;

use super::forced;
use super::loop_detector::LoopDetector;
use crate::chat::Turn;
use crate::chat::parser::{GrammarScope, OpenBlock, THINK_CLOSE, THINK_OPEN};
use crate::decode::Vocabulary;
use crate::decode::grammar::CompiledGrammar;
use crate::decode::sampling::{Sampler, whole_row};
use crate::{Error, Parser, Phase, Result};

/// The tail is longer than any marker.
const TAIL_BYTES: usize = 32;

#[derive(Clone, Default)]
pub struct Guide {
    /// Tokens that come next, whatever the logits say.
    forced: VecDeque<u32>,
    /// The most tokens of reasoning.
    budget: Option<usize>,
    /// Watches the reasoning, unless the request sets its length.
    loop_detector: Option<LoopDetector>,
    /// The token that opens a call, if the request forbids calls.
    banned: Option<u32>,
    thinks: bool,
    ignores_stops: bool,
    grammar: Option<CompiledGrammar>,
    /// Where only calls are constrained: the number of the last block, and the grammar's state within it.
    block: Option<(usize, Matcher)>,
    /// The last bytes of the reply.
    tail: Vec<u8>,
}

/// What it takes to sample one token.
pub struct SampleContext<'a> {
    pub logits: &'a mut Logits,
    pub sampler: &'a mut Sampler,
    pub vocabulary: &'a Vocabulary,
}

impl Guide {
    /// Blocks while the request's grammar is compiled, if it needs one.
    pub fn new(turn: &Turn, vocabulary: &Vocabulary) -> Result<Self> {
        let request = turn.request();
        let mut grammar = vocabulary.grammars.grammar_for(request)?;
        if let Some(CompiledGrammar { matcher, scope: GrammarScope::Answer, .. }) = &mut grammar
            && let Some(last) = request.messages.last().filter(|_| request.continue_final_message)
        {
            let written = vocabulary.tokenizer.encode_plain(&last.content).map_err(Error::compute)?;
            let problem = "ends in a message that cannot go on to match the schema";
            matcher.consume_tokens(&written).map_err(|_| Error::invalid("messages", problem))?;
        }
        let forbids_calls = request.tool_choice.forbids_calls();
        let sets_length = request.thinking_budget.is_some() || request.sampling.ignore_eos;
        Ok(Self {
            forced: vocabulary.spell_all(&turn.reasoning_opening())?.into(),
            budget: request.thinking_budget,
            loop_detector: (!sets_length).then(LoopDetector::default),
            banned: vocabulary
                .opener()
                .filter(|_| forbids_calls)
                .and_then(|tag| vocabulary.marker_token(tag)),
            thinks: turn.thinking.enabled,
            ignores_stops: request.sampling.ignore_eos,
            grammar,
            ..Self::default()
        })
    }

    /// A parser for the turn's reply that knows what the grammar constrains.
    pub fn parser(&self, turn: &Turn) -> Parser {
        match &self.grammar {
            Some(grammar) => turn.parser().with_grammar(grammar.scope, grammar.validators.clone()),
            None => turn.parser(),
        }
    }

    /// Whether the answer must wait until it is whole, as only then is it known to meet its schema.
    pub fn withholds_answer(&self) -> bool {
        self.grammar.as_ref().is_some_and(|grammar| grammar.is_answer_loose)
    }

    /// How this answer fails the response schema, if there is one and it does.
    pub fn answer_violation(&self, answer: &str) -> Option<String> {
        self.grammar.as_ref()?.validators.answer.as_ref()?.violation(answer)
    }

    /// Whether the reasoning was caught in a loop, and so is closed.
    pub fn has_looped(&self) -> bool {
        self.loop_detector.as_ref().is_some_and(LoopDetector::is_loop)
    }

    pub fn passed_over(&self) -> Vec<String> {
        self.grammar.as_ref().map(|grammar| grammar.passed_over.to_vec()).unwrap_or_default()
    }

    /// Chooses the next token. `parser` has read all tokens so far, of which `reasoning_tokens` were reasoning.
    pub fn choose(
        &mut self,
        mut context: SampleContext,
        parser: &mut Parser,
        reasoning_tokens: usize,
    ) -> Result<u32> {
        let token = match self.forced.pop_front() {
            Some(token) => token,
            None => self.sample_guided(&mut context, parser, reasoning_tokens)?,
        };
        if let Some(loop_detector) = &mut self.loop_detector
            && parser.phase() == Phase::Reasoning
            && !loop_detector.is_loop()
        {
            loop_detector.observe(token);
        }
        self.tail.extend(context.vocabulary.shown_bytes(token));
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        Ok(token)
    }

    /// The tokens that a budget or grammar leaves as the only way on. Asking changes no later choice.
    pub fn forced_tokens(&mut self, parser: &Parser, vocabulary: &Vocabulary) -> Vec<u32> {
        let Some(grammar) = self.grammar.as_mut().filter(|_| self.forced.is_empty()) else {
            return self.forced.iter().copied().collect();
        };
        let matcher = match (grammar.scope, parser.phase(), parser.open_block()) {
            (GrammarScope::Answer, Phase::Reasoning, _) => return Vec::new(),
            (GrammarScope::Answer, Phase::Undecided, _) if self.thinks => return Vec::new(),
            (GrammarScope::Answer, ..) => &mut grammar.matcher,
            (.., Some(OpenBlock { number, is_tentative: false })) => match &mut self.block {
                Some((last, matcher)) if *last == number => matcher,
                _ => &mut grammar.matcher,
            },
            _ => return Vec::new(),
        };
        forced::continuation(matcher, vocabulary)
    }

    fn sample_guided(
        &mut self,
        context: &mut SampleContext,
        parser: &mut Parser,
        reasoning_tokens: usize,
    ) -> Result<u32> {
        let vocabulary = context.vocabulary;
        let phase = parser.phase();
        let is_spent = self.budget.is_some_and(|budget| reasoning_tokens >= budget);
        if phase == Phase::Reasoning && (is_spent || self.has_looped()) {
            return self.force_tokens(vocabulary.reasoning_end(&self.tail)?);
        }
        context.sampler.adjust(context.logits)?;
        if let Some(banned) = self.banned {
            whole_row(context.logits)?[banned as usize] = f32::NEG_INFINITY;
        }
        let token = context.sampler.sample(context.logits)?;
        // A turn that ended here would have no answer.
        let ends_turn = vocabulary.stop_tokens.contains(&token) && !self.ignores_stops;
        if phase == Phase::Reasoning && ends_turn && !parser.has_tentative_call() {
            return self.force_tokens(vocabulary.reasoning_end(&self.tail)?);
        }
        let Some(grammar) = &mut self.grammar else { return Ok(token) };
        match (grammar.scope, phase) {
            (GrammarScope::Answer, Phase::Undecided) if self.thinks => self.force(THINK_OPEN, vocabulary),
            (GrammarScope::Answer, Phase::Reasoning) => self.keep_in_reasoning(token, vocabulary),
            (GrammarScope::Answer, _) => constrain(&mut grammar.matcher, token, context, grammar.param),
            _ => self.constrain_calls(token, context, parser),
        }
    }

    /// Holds each block of calls to the grammar, and leaves all else free.
    fn constrain_calls(
        &mut self,
        token: u32,
        context: &mut SampleContext,
        parser: &mut Parser,
    ) -> Result<u32> {
        let (Some(OpenBlock { number, is_tentative }), Some(grammar)) = (parser.open_block(), &self.grammar)
        else {
            return self.stop_at(context.vocabulary.opener().unwrap_or_default(), token, context.vocabulary);
        };
        self.block.take_if(|(last, _)| *last != number);
        let (_, matcher) = self.block.get_or_insert_with(|| (number, grammar.matcher.clone()));
        if !is_tentative {
            return constrain(matcher, token, context, grammar.param);
        }
        // A tentative call stays free. But if the turn ends with it, it runs only if it met the grammar.
        if !matcher.try_consume_tokens(&[token]).is_ok_and(|count| count == 1) {
            parser.refuse_tentative_calls();
        }
        Ok(token)
    }

    /// The only way out of the reasoning must be its closing tag, so that all of the answer meets the grammar.
    fn keep_in_reasoning(&mut self, token: u32, vocabulary: &Vocabulary) -> Result<u32> {
        let is_opener = vocabulary.opener().is_some_and(|tag| vocabulary.marker_token(tag) == Some(token));
        if is_opener {
            return self.force(THINK_CLOSE, vocabulary);
        }
        self.stop_at(THINK_CLOSE, token, vocabulary)
    }

    /// Where a marker is spelled, one token can end it and start what a grammar must hold. Such a token is
    /// cut at the marker's end.
    fn stop_at(&mut self, marker: &str, token: u32, vocabulary: &Vocabulary) -> Result<u32> {
        if vocabulary.marker_token(marker).is_some() {
            return Ok(token);
        }
        let bytes = vocabulary.shown_bytes(token);
        let joined = [&self.tail[..], bytes].concat();
        let end = (1..bytes.len()).find(|end| joined[..self.tail.len() + end].ends_with(marker.as_bytes()));
        match end.and_then(|end| str::from_utf8(&bytes[..end]).ok()) {
            Some(up_to_marker) => self.force(up_to_marker, vocabulary),
            None => Ok(token),
        }
    }

    fn force(&mut self, text: &str, vocabulary: &Vocabulary) -> Result<u32> {
        self.force_tokens(vocabulary.spell(text)?)
    }

    fn force_tokens(&mut self, tokens: Vec<u32>) -> Result<u32> {
        self.forced = tokens.into();
        self.forced.pop_front().ok_or_else(|| Error::compute("the tokenizer cannot spell a marker"))
    }
}

/// Keeps `token` if the grammar allows it, and else draws again among those that it allows. So a model
/// that keeps to its syntax never pays for a mask. Where no setting cuts off unlikely tokens, this is exactly
/// the distribution of masking first.
fn constrain(matcher: &mut Matcher, mut token: u32, context: &mut SampleContext, param: &str) -> Result<u32> {
    let is_stop = |token| context.vocabulary.stop_tokens.contains(&token);
    let failed = |error: &dyn std::fmt::Display| {
        let cause = error.to_string().replace('\n', " ");
        Error::invalid(param, format_args!("is too complex to enforce; simplify it ({cause:.200})"))
    };
    let has_text = !context.vocabulary.bytes(token).is_empty();
    let is_allowed = has_text && matcher.validate_tokens(&[token]).map_err(|error| failed(&error))? == 1;
    if !is_allowed {
        let mask = matcher.compute_mask_or_eos().map_err(|error| failed(&error))?;
        for (token, logit) in (0..).zip(whole_row(context.logits)?) {
            if !mask.is_allowed(token) {
                *logit = f32::NEG_INFINITY;
            }
        }
        token = context.sampler.sample(context.logits)?;
    }
    if !is_stop(token) {
        matcher.consume_token(token).map_err(|error| failed(&error))?;
    }
    Ok(token)
}
