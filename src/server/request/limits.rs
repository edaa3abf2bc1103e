//! Checks a body against the server's limits. Each refusal names the flag to raise.

use serde_json::Value;

use super::field::JsonField;
use crate::server::error::{ApiError, Result};
use crate::server::json::{BARE_ITEM_SHARE, JsonBudget, JsonError, TokenLists};
use crate::server::settings::limits::Limits;
use crate::{Message, Sampling};

const MAX_STOP_BYTES: usize = 1024;
/// The deepest nesting that serde_json reads.
const MAX_DEPTH: u8 = 127;
/// The chat template copies tools, schemas and past arguments several times, so they get a part of the limit.
const COPIED_SHARE: usize = 4;

pub fn check_limit(param: &str, count: usize, most: usize, flag: &str) -> Result<()> {
    if count > most {
        let problem = format!("comes to {count}, but the limit is {most}; send less, or raise `{flag}`");
        return Err(ApiError::invalid(param, problem));
    }
    Ok(())
}

impl Limits {
    pub fn parse(&self, body: &[u8]) -> Result<(Value, TokenLists)> {
        let text = str::from_utf8(body).map_err(|error| {
            let problem =
                format!("is not UTF-8, from byte {} on; send it in that encoding", error.valid_up_to());
            ApiError::invalid("body", problem)
        })?;
        let budget = JsonBudget::new(self.max_json_depth, self.max_json_values);
        let problem = match budget.parse_body(text.trim_start_matches('\u{feff}')) {
            Ok(parsed @ (Value::Object(_), _)) => return Ok(parsed),
            Ok(_) => "must be a JSON object".to_owned(),
            Err(JsonError::Syntax(cause)) => format!("is not valid JSON: {cause}"),
            Err(JsonError::TooDeep) => {
                let most = self.max_json_depth;
                format!("is nested more than {most} deep; flatten it, or raise `--max-json-depth`")
            }
            Err(JsonError::TooManyItems) => {
                let most = self.max_json_values / BARE_ITEM_SHARE;
                format!(
                    "has more than {most} list items that are neither objects nor token ids; \
                     send them as text, or raise `--max-json-values`"
                )
            }
            Err(JsonError::TooManyValues) => {
                let most = self.max_json_values;
                format!("has more than {most} keys and values; send less, or raise `--max-json-values`")
            }
        };
        Err(ApiError::invalid("body", problem))
    }

    pub fn max_copied_values(&self) -> usize {
        self.max_json_values / COPIED_SHARE
    }

    /// Checks the JSON that will be copied as trees: `fields`, and the arguments of past calls. Those are JSON
    /// inside a string, so their lone surrogates are mended here.
    pub fn check_copied_json(&self, fields: &[JsonField], messages: &mut [Message]) -> Result<()> {
        let most = self.max_copied_values();
        let too_many_values = |param: &str| {
            let problem = format!(
                "brings the tools, schemas and past arguments to more than {most} keys and values; \
                 send less, or raise `--max-json-values`"
            );
            ApiError::invalid(param, problem)
        };
        let mut budget = JsonBudget::new(MAX_DEPTH, most);
        for field in fields.iter().filter(|field| field.is_present()) {
            budget.charge_tree(field.value).map_err(|_| too_many_values(field.path()))?;
        }
        for call in messages.iter_mut().flat_map(|message| &mut message.tool_calls) {
            match budget.parse(&call.arguments) {
                Ok(arguments) if call.arguments.contains("\\u") => call.arguments = arguments.to_string(),
                Err(JsonError::TooManyValues) => return Err(too_many_values("messages")),
                _ => {}
            }
        }
        Ok(())
    }

    pub fn check_stops(&self, stops: &[String]) -> Result<()> {
        if stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            let problem = format!("has a string of more than {MAX_STOP_BYTES} bytes; shorten it");
            return Err(ApiError::invalid("stop", problem));
        }
        check_limit("stop", stops.len(), self.max_stops, "--max-stops")
    }

    /// `tokens` is the most that may be scored, over all replies.
    pub fn check_logprobs(&self, sampling: &Sampling, tokens: usize) -> Result<()> {
        let Some(alternatives) = sampling.logprobs else { return Ok(()) };
        let count = tokens.saturating_mul(alternatives.saturating_add(1));
        if count > self.max_logprobs {
            let problem = format!(
                "may come to {count} log-probabilities, but the limit is {}; \
                 lower it, `n` or `max_tokens`, or raise `--max-logprobs`",
                self.max_logprobs
            );
            return Err(ApiError::invalid("top_logprobs", problem));
        }
        Ok(())
    }

    /// Reads `n`, the number of replies to each of `prompts` prompts.
    pub fn choices(&self, n: &JsonField, prompts: usize) -> Result<usize> {
        let count = n.count()?.unwrap_or(1);
        if count == 0 {
            return Err(n.invalid("must be at least 1"));
        }
        check_limit("n", count.saturating_mul(prompts), self.max_choices, "--max-choices")?;
        Ok(count)
    }
}
