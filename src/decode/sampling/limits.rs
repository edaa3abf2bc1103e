//! Refuses sampling settings that are out of range.

use crate::{Error, Result, Sampling};

const MAX_BIASES: usize = 32_768;
const MAX_STOPS: usize = 1024;
const MAX_STOP_BYTES: usize = 64 << 10;

pub fn within(param: &str, value: f32, low: f32, high: f32) -> Result<f32> {
    if !(low..=high).contains(&value) {
        return Err(Error::invalid(param, format_args!("is {value}; it must be from {low} to {high}")));
    }
    Ok(value)
}

/// Each reply of a request holds these lists, and walks them for every token.
pub fn check_lists(asked: &Sampling, vocab_size: usize) -> Result<()> {
    let stop_bytes: usize = asked.stop.iter().map(String::len).sum();
    if asked.stop.len() > MAX_STOPS || stop_bytes > MAX_STOP_BYTES {
        let problem =
            format!("is too long; send at most {MAX_STOPS} strings, of {MAX_STOP_BYTES} bytes in all");
        return Err(Error::invalid("stop", problem));
    }
    if asked.logit_bias.len() > MAX_BIASES {
        return Err(Error::invalid(
            "logit_bias",
            format_args!("is too long; name at most {MAX_BIASES} tokens"),
        ));
    }
    for &(token, bias) in &asked.logit_bias {
        if token as usize >= vocab_size {
            let problem = format!("names token {token}, but the ids end at {}", vocab_size - 1);
            return Err(Error::invalid("logit_bias", problem));
        }
        within("logit_bias", bias, -1e6, 1e6)?;
    }
    Ok(())
}
