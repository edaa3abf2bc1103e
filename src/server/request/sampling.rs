//! The sampling settings, which every protocol spells alike.

use super::field::JsonField;
use crate::Sampling;
use crate::server::error::Result;
use crate::server::settings::ServerSettings;

pub const MAX_TOKENS: [&str; 3] = ["max_completion_tokens", "max_output_tokens", "max_tokens"];

pub fn read(body: &JsonField, settings: &ServerSettings) -> Result<Sampling> {
    let mut sampling = Sampling::default();
    let max_tokens = body.first_of(&MAX_TOKENS);
    sampling.max_tokens =
        if max_tokens.is_present() { max_tokens.limit()? } else { settings.defaults.max_tokens };
    sampling.temperature = body.get("temperature").number()?.or(settings.defaults.temperature);
    if body.get("do_sample").flag()? == Some(false) {
        sampling.temperature = Some(0.0);
    }
    sampling.top_p = body.get("top_p").number()?.or(settings.defaults.top_p);
    sampling.top_k = body.get("top_k").integer()?.map(|k| k.max(0) as usize).or(settings.defaults.top_k);
    sampling.min_p = body.get("min_p").number()?.or(settings.defaults.min_p);
    sampling.repetition_penalty = body.first_of(&["repetition_penalty", "repeat_penalty"]).number()?;
    sampling.presence_penalty = body.get("presence_penalty").number()?.unwrap_or(0.0);
    sampling.frequency_penalty = body.get("frequency_penalty").number()?.unwrap_or(0.0);
    sampling.logit_bias = logit_bias(&body.get("logit_bias").object()?)?;
    let seed = body.get("seed");
    sampling.seed = seed.value.as_u64().or(seed.integer()?.map(i64::cast_unsigned));
    sampling.stop = body.first_of(&["stop", "stop_sequences"]).texts()?;
    sampling.ignore_eos = body.get("ignore_eos").is_set()?;
    settings.limits.check_stops(&sampling.stop)?;
    Ok(sampling)
}

fn logit_bias(field: &JsonField) -> Result<Vec<(u32, f32)>> {
    let entries = field.value.as_object().into_iter().flatten();
    let biases = entries.map(|(token, bias)| Some((token.trim().parse().ok()?, bias.as_f64()? as f32)));
    biases.collect::<Option<_>>().ok_or_else(|| field.invalid("must map token ids to numbers"))
}

/// The number of alternatives, if log-probabilities are wanted. Asking for alternatives implies that they are.
pub fn logprobs(body: &JsonField, are_wanted: bool) -> Result<Option<usize>> {
    let alternatives = body.get("top_logprobs").count()?.unwrap_or(0);
    Ok((are_wanted || alternatives > 0).then_some(alternatives))
}
