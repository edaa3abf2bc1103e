//! Sizes and times on the command line.

use std::time::Duration;

use bytesize::ByteSize;

/// Below this, a number without a unit was not meant as bytes.
const MIN_BARE_BYTES: u64 = 1_000_000;
const MAX_SECONDS: f64 = 86_400.0;

pub fn size(text: &str) -> Result<ByteSize, String> {
    let text = text.trim();
    let size: ByteSize = text.parse().map_err(|_| "write a size such as 500MB or 20GB")?;
    let has_unit = text.ends_with(char::is_alphabetic);
    if !has_unit && size.0 < MIN_BARE_BYTES {
        return Err(format!("give a unit, such as {text}MB or {text}GB"));
    }
    Ok(size)
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    match text.trim().parse() {
        Ok(seconds @ 0.001..=MAX_SECONDS) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err(format!("write a number of seconds from 0.001 to {MAX_SECONDS}")),
    }
}
