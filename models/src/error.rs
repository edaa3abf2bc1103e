use std::fmt::Display;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or repository is missing, damaged, or asks for something that is not supported.
    #[error("{location}: {cause}")]
    Checkpoint { location: String, cause: String },
    #[error("{0}")]
    DoesNotFit(String),
    #[error("{0}")]
    Tokenizer(String),
    #[error("{0}")]
    Compute(String),
}

impl Error {
    pub(crate) fn at(location: impl Display, cause: impl Display) -> Self {
        Self::Checkpoint { location: location.to_string(), cause: first_line(cause) }
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::Compute(first_line(error))
    }
}

/// Drops the backtrace that candle may append.
fn first_line(cause: impl Display) -> String {
    cause.to_string().lines().next().unwrap_or_default().to_owned()
}
