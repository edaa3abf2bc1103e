//! The hub's HTTP interface: what a repository has, which version a file is, and its bytes.

use std::fmt;
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Duration;

use backon::{BlockingRetryable, ExponentialBuilder};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use super::cache;
use super::choice::Listing;
use super::repository::Repository;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u32 = 60;
/// With pauses that double, these outlast an outage of a minute.
const DEFAULT_RETRIES: u32 = 8;
/// Few, as the first request also finds out that there is no network.
const LISTING_RETRIES: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAGES: usize = 1000;
const MAX_REDIRECTS: usize = 10;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// Another try may succeed.
    #[error("{0}")]
    Passing(String),
    #[error("{0}")]
    Lasting(String),
    #[error("access is denied")]
    Denied,
}

impl Failure {
    pub fn passing(cause: impl fmt::Display) -> Self {
        Self::Passing(cause.to_string())
    }
}

/// Both names are safe in a path.
pub struct Version {
    pub commit: String,
    /// The name of its blob. For a large file, that is its SHA-256.
    pub etag: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
}

pub struct Client {
    agent: Agent,
    endpoint: String,
    repository: String,
    token: Option<String>,
    retries: u32,
}

impl Client {
    pub fn new(repository: &Repository) -> Result<Self, String> {
        let seconds = number("HF_HUB_DOWNLOAD_TIMEOUT", DEFAULT_TIMEOUT_SECONDS, 1)?;
        let silence = Some(Duration::from_secs(seconds.into()));
        let config = Agent::config_builder()
            .user_agent(concat!("ruminate/", env!("CARGO_PKG_VERSION")))
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            // Ranges count the file's own bytes.
            .accept_encoding("identity")
            .timeout_resolve(silence)
            .timeout_connect(silence)
            .timeout_per_read(silence);
        let endpoint = cache::variable("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into());
        Ok(Self {
            agent: config.build().new_agent(),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            repository: repository.to_string(),
            token: token(),
            retries: number("RUMINATE_HUB_RETRIES", DEFAULT_RETRIES, 0)?,
        })
    }

    /// Tries again, with growing pauses, while the failure may pass.
    pub fn retrying<T>(&self, attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
        retrying(self.retries, attempt)
    }

    pub fn list(&self) -> Result<Listing, Failure> {
        let mut listing = Listing::new();
        let mut url = format!("{}/api/models/{}/tree/main?recursive=true", self.endpoint, self.repository);
        for _ in 0..MAX_PAGES {
            let (entries, next) = retrying(self.retries.min(LISTING_RETRIES), || self.page(&url))?;
            let files =
                entries.into_iter().filter(|entry| entry.r#type == "file" && stays_inside(&entry.path));
            listing.extend(files.map(|entry| (entry.path, entry.size)));
            match next {
                Some(next) => url = self.absolute(&next),
                None => return Ok(listing),
            }
        }
        Err(Failure::Lasting("the listing has no end".into()))
    }

    /// With the address of the next one.
    fn page(&self, url: &str) -> Result<(Vec<TreeEntry>, Option<String>), Failure> {
        let mut response = checked(self.authorised(self.agent.get(url), url).call())?;
        let link = header(&response, "link").unwrap_or_default();
        let next = link.split(',').find(|link| link.contains("rel=\"next\""));
        let next = next.and_then(|link| Some(link.split_once('<')?.1.split_once('>')?.0.to_owned()));
        Ok((response.body_mut().read_json().map_err(Failure::passing)?, next))
    }

    pub fn version(&self, revision: &str, file: &str) -> Result<Version, Failure> {
        let mut url = self.url(revision, file);
        for _ in 0..MAX_REDIRECTS {
            // The hub names the version in its redirect. The store that it points to does not know it.
            let head = || self.agent.head(&url).config().max_redirects(0).build();
            let response = self.retrying(|| checked(self.authorised(head(), &url).call()))?;
            let etag = header(&response, "x-linked-etag").or(header(&response, "etag"));
            let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            match (header(&response, "x-repo-commit"), etag, header(&response, "location")) {
                (Some(commit), Some(etag), _) if is_plain(commit) && is_plain(etag) => {
                    return Ok(Version { commit: commit.to_owned(), etag: etag.to_owned() });
                }
                (_, _, Some(location)) => url = self.absolute(location),
                _ => break,
            }
        }
        Err(Failure::Lasting("the server does not name the file's version, as a hub does".into()))
    }

    /// A file's bytes from `start`, and up to `end` if there is one. They may stop early.
    pub fn read(
        &self,
        revision: &str,
        file: &str,
        start: u64,
        end: Option<u64>,
    ) -> Result<impl Read, Failure> {
        let url = self.url(revision, file);
        let mut request = self.authorised(self.agent.get(&url), &url);
        if start > 0 || end.is_some() {
            let last = end.map(|end| end.saturating_sub(1).to_string()).unwrap_or_default();
            request = request.header("range", format!("bytes={start}-{last}"));
        }
        let response = checked(request.call())?;
        let first = match response.status() {
            StatusCode::PARTIAL_CONTENT => first_byte(&response),
            // Some servers ignore ranges.
            _ => Some(0),
        };
        let unwanted = first.and_then(|first| start.checked_sub(first));
        let unwanted = unwanted.ok_or_else(|| Failure::passing("the server sent another range"))?;
        let mut body = response.into_body().into_reader();
        io::copy(&mut body.by_ref().take(unwanted), &mut io::sink()).map_err(Failure::passing)?;
        Ok(body.take(end.map_or(u64::MAX, |end| end - start)))
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let file = utf8_percent_encode(file, ESCAPED);
        format!("{}/{}/resolve/{revision}/{file}", self.endpoint, self.repository)
    }

    fn absolute(&self, location: &str) -> String {
        if !location.starts_with('/') {
            return location.to_owned();
        }
        let origin: Vec<&str> = self.endpoint.split('/').take(3).collect();
        origin.join("/") + location
    }

    /// The token goes to the hub, and to no other address that it names.
    fn authorised<B>(&self, request: RequestBuilder<B>, url: &str) -> RequestBuilder<B> {
        match &self.token {
            Some(token) if url.starts_with(&self.absolute("/")) => {
                request.header("authorization", format!("Bearer {token}"))
            }
            _ => request,
        }
    }
}

fn retrying<T>(retries: u32, attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    attempt
        .retry(ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_times(retries as usize))
        .when(|failure| matches!(failure, Failure::Passing(_)))
        .notify(|failure, pause| {
            if pause.as_secs() > 0 {
                tracing::warn!("the hub failed ({failure}); trying again in {} s", pause.as_secs());
            }
        })
        .call()
}

fn checked(response: Result<Response<Body>, ureq::Error>) -> Result<Response<Body>, Failure> {
    let response = response.map_err(Failure::passing)?;
    let status = response.status();
    match status.as_u16() {
        401 | 403 => Err(Failure::Denied),
        408 | 429 | 500.. => Err(Failure::passing(status)),
        400.. => Err(Failure::Lasting(status.to_string())),
        _ => Ok(response),
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn first_byte(response: &Response<Body>) -> Option<u64> {
    header(response, "content-range")?.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
}

fn is_plain(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|letter| letter.is_ascii_alphanumeric() || letter == b'-')
}

/// Whether a path from the server leads below the folder that it is joined to, on every system.
fn stays_inside(path: &str) -> bool {
    !path.contains(['\\', ':']) && path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

/// From the environment, or where `hf auth login` keeps it.
fn token() -> Option<String> {
    if cache::is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let file = cache::variable("HF_TOKEN_PATH").map_or_else(|| cache::home().join("token"), PathBuf::from);
    let token = cache::variable("HF_TOKEN").or_else(|| std::fs::read_to_string(file).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

fn number(variable: &str, default: u32, least: u32) -> Result<u32, String> {
    let number = cache::variable(variable).map_or(Some(default), |text| text.trim().parse().ok());
    number.filter(|&number| number >= least).ok_or(format!("{variable} must be a whole number, from {least}"))
}
