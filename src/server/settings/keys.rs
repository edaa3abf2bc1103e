//! API keys, and the tenant that each one is.
//!
//! Invariant: all that the server keeps is found through a salt, and no salt of one tenant is another's.

use std::collections::HashSet;
use std::ffi::OsStr;

use axum::http::{HeaderMap, StatusCode};
use blake3::Hash;
use clap::builder::TypedValueParser;
use clap::error::ErrorKind;

use crate::server::error::{ApiError, Result};

/// The user that a request belongs to. With one key or none, everyone is the same tenant.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Tenant(Option<Hash>);

impl Tenant {
    /// The salt that stands for a request's `cache_salt`.
    pub fn salt(self, asked: Option<&str>) -> Option<String> {
        match self.0 {
            Some(key) => Some(format!("key:{key}:{}", asked.unwrap_or_default())),
            None => asked.map(str::to_owned),
        }
    }

    /// The tenant that [`Self::salt`] made this salt for.
    pub fn of_salt(salt: &str) -> Self {
        Self(salt.strip_prefix("key:").and_then(|rest| rest.split_once(':')?.0.parse().ok()))
    }

    /// The owner that the library finds in this tenant's salts. The tenant that is everyone has no name.
    pub fn name(self) -> Option<String> {
        self.0.map(|key| key.to_string())
    }
}

/// The tenant whose key the request has.
pub fn authenticate(keys: &[String], headers: &HeaderMap) -> Result<Tenant> {
    let text = |name| headers.get(name)?.to_str().ok();
    let bearer = text("authorization")
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map(|(_, token)| token);
    // Hashes compare in constant time, whatever the key's length.
    let digest = |key: &str| blake3::hash(key.trim().as_bytes());
    let known: HashSet<Hash> = keys.iter().map(|key| digest(key)).collect();
    let mut offered = bearer.into_iter().chain(text("x-api-key")).map(digest);
    match offered.find(|key| known.contains(key)) {
        Some(key) => Ok(Tenant((known.len() > 1).then_some(key))),
        None => {
            let message =
                "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
            Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
        }
    }
}

/// Reads `--api-key`. Unlike clap's own parsers, it does not quote a value that it refuses.
#[derive(Clone)]
pub struct KeyParser;

impl TypedValueParser for KeyParser {
    type Value = String;

    fn parse_ref(
        &self,
        _: &clap::Command,
        _: Option<&clap::Arg>,
        value: &OsStr,
    ) -> std::result::Result<String, clap::Error> {
        // An environment file may leave a carriage return or spaces around the key.
        let key = value.to_string_lossy().trim().to_owned();
        let problem = match key.chars().zip(1..).find(|(letter, _)| !matches!(letter, ' '..='~')) {
            None if key.is_empty() => "is blank; give one, or leave the flag out".to_owned(),
            None => return Ok(key),
            Some((letter, place)) => format!(
                "has U+{:04X} as its character {place}, which clients cannot send in a header; \
                 type the key again, in printable ASCII",
                u32::from(letter)
            ),
        };
        Err(clap::Error::raw(ErrorKind::InvalidValue, format!("`--api-key` {problem}\n")))
    }
}
