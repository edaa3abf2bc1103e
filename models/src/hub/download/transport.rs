//! Asks the hub what a repository has, which version a file is, and for its bytes.
//!
//! hf-hub lists and downloads. It shows no response headers, so a plain request stands in where they decide: a
//! version, which the hub names only in its redirect, the end of a rate limit, and whether a range was honoured.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::LocalBoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use reqwest::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderMap, HeaderValue, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Response, StatusCode, Url};
use xet::xet_session::XetFileInfo;

use super::executor::Executor;
use super::retry::{HubError, Retries, error_for_status};
use super::settings::{self, AccessToken};
use crate::hub::env;
use crate::hub::repository::{MAIN, Repository, is_safe_relative_path};
use crate::hub::selection::FileListing;

const DEFAULT_TIMEOUT_SECONDS: u32 = 60;
/// With pauses that double, this many retries outlast an outage of a minute.
const DEFAULT_RETRIES: u32 = 8;
/// Listing has few retries, as it is the request that finds out that there is no network.
const LISTING_RETRIES: u32 = 2;
const MAX_FILES: usize = 200_000;
const MAX_REDIRECTS: usize = 10;
/// The store refuses to send a very large file in one response.
const MAX_RANGE_BYTES: u64 = 1 << 30;
/// hf-hub looks for a token unless it is given one, and leaves out one that no header can hold.
const NO_TOKEN: &str = "\n";

/// One file at one commit.
pub struct FileVersion {
    pub file: String,
    pub size: u64,
    /// The commit's hash, which is safe in a path.
    pub commit: String,
    /// The file's hash, which names its blob and is safe in a path.
    pub etag: String,
    xet_hash: Option<String>,
}

pub struct Transport {
    repository: Repository,
    endpoint: Url,
    http: reqwest::Client,
    without_redirects: reqwest::Client,
    hub: RefCell<HFRepository<RepoTypeModel>>,
    token: Option<AccessToken>,
    has_token_expired: Cell<bool>,
    uses_xet: Cell<bool>,
    retries: u32,
    executor: Executor,
}

impl Transport {
    pub fn new(repository: &Repository) -> Result<Self, String> {
        let seconds = settings::number("HF_HUB_DOWNLOAD_TIMEOUT", DEFAULT_TIMEOUT_SECONDS, 1)?;
        let unusable = |cause: &(dyn std::error::Error + 'static)| {
            format!("the network cannot be used ({})", HubError::network(cause))
        };
        let endpoint = Url::parse(&env::endpoint()).ok().filter(|url| url.scheme().starts_with("http"));
        let endpoint =
            endpoint.filter(Url::has_host).ok_or("HF_ENDPOINT must begin with https:// or http://")?;
        let client = |redirects| {
            // Ranges count the file's own bytes.
            let headers = HeaderMap::from_iter([(ACCEPT_ENCODING, HeaderValue::from_static("identity"))]);
            let agent = concat!("ruminate/", env!("CARGO_PKG_VERSION"));
            let builder = reqwest::Client::builder().user_agent(agent).default_headers(headers);
            builder.redirect(redirects).build().map_err(|error| unusable(&error))
        };
        let http = client(Policy::limited(MAX_REDIRECTS))?;
        let token = settings::token();
        Ok(Self {
            hub: connect(repository, &http, token.as_ref()).map_err(|error| unusable(&error))?.into(),
            repository: repository.clone(),
            endpoint,
            http,
            without_redirects: client(Policy::none())?,
            token,
            has_token_expired: Cell::new(false),
            uses_xet: Cell::new(!settings::is_on("HF_HUB_DISABLE_XET")),
            retries: settings::number("RUMINATE_HUB_RETRIES", DEFAULT_RETRIES, 0)?,
            executor: Executor::new(Duration::from_secs(seconds.into())).map_err(|error| unusable(&error))?,
        })
    }

    pub fn revision(&self) -> &str {
        self.repository.pinned.as_deref().unwrap_or(MAIN)
    }

    /// Tries again while the failure may pass.
    pub fn retrying<T>(&self, attempt: impl FnMut() -> Result<T, HubError>) -> Result<T, HubError> {
        self.with_token_fallback(Retries { network: self.retries, busy: self.retries }, attempt)
    }

    /// The hub refuses an expired token even for a public model, so the request is then tried without it.
    fn with_token_fallback<T>(
        &self,
        retries: Retries,
        mut attempt: impl FnMut() -> Result<T, HubError>,
    ) -> Result<T, HubError> {
        loop {
            let result = retries.run(&mut attempt);
            let (Err(HubError::Denied(StatusCode::UNAUTHORIZED)), Some(token)) = (&result, &self.token)
            else {
                return result;
            };
            if self.has_token_expired.replace(true) {
                return Err(HubError::TokenExpired(token.source.clone()));
            }
            tracing::info!("the hub refuses the token in {}; going on without it", token.source);
            let anonymous = connect(&self.repository, &self.http, None);
            self.hub.replace(anonymous.map_err(|error| HubError::network(&error))?);
        }
    }

    pub fn list(&self) -> Result<FileListing, HubError> {
        let retries = Retries { network: self.retries.min(LISTING_RETRIES), busy: self.retries };
        self.with_token_fallback(retries, || {
            let hub = self.hub.borrow();
            let entries = hub.list_tree().revision(self.revision()).recursive(true).send();
            let mut entries = std::pin::pin!(entries.map_err(|error| self.failure(error))?);
            let mut listing = FileListing::new();
            for _ in 0..MAX_FILES {
                match self.executor.wait(|| entries.try_next())?.map_err(|error| self.failure(error))? {
                    Some(RepoTreeEntry::File { path, size, .. }) if is_safe_relative_path(&path) => {
                        listing.insert(path, size);
                    }
                    Some(_) => {}
                    None => return Ok(listing),
                }
            }
            Err(HubError::Permanent("the listing has no end".into()))
        })
    }

    fn failure(&self, error: HFError) -> HubError {
        match error {
            HFError::Http { context } => {
                let failure = HubError::from_status(context.status, &HeaderMap::new());
                let may_name_a_wait = matches!(context.status.as_u16(), 429 | 503);
                let url = Url::parse(&context.url).ok().filter(|_| may_name_a_wait);
                let again = url.and_then(|url| self.send(self.http.get(url.clone()), &url).err());
                again.unwrap_or(failure)
            }
            HFError::Request { source, .. } => HubError::network(&source.without_url()),
            other => HubError::Permanent(other.to_string()),
        }
    }

    pub fn version(&self, revision: &str, file: &str, size: u64) -> Result<FileVersion, HubError> {
        let mut url = self.file_url(revision, file);
        for _ in 0..MAX_REDIRECTS {
            let response = self.retrying(|| self.send(self.without_redirects.head(url.clone()), &url))?;
            let etag = header(&response, "x-linked-etag").or(header(&response, "etag"));
            let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            let next = header(&response, "location").and_then(|location| url.join(location).ok());
            match (header(&response, "x-repo-commit"), etag, next) {
                (Some(commit), Some(etag), _) if is_safe_name(commit) && is_safe_name(etag) => {
                    return Ok(FileVersion {
                        file: file.to_owned(),
                        size,
                        commit: commit.to_owned(),
                        etag: etag.to_owned(),
                        xet_hash: header(&response, "x-xet-hash").map(str::to_owned),
                    });
                }
                (_, _, Some(next)) => url = next,
                _ => break,
            }
        }
        Err(HubError::Permanent("the server does not name the file's version, as a hub does".into()))
    }

    /// Gives `sink` a file's bytes from `start`, for as long as it returns true. The bytes may stop early.
    pub fn download(
        &self,
        version: &FileVersion,
        start: u64,
        mut sink: impl FnMut(&[u8]) -> bool,
    ) -> Result<(), HubError> {
        let mut rest = start..version.size;
        let Some(hash) = &version.xet_hash else {
            return match self.open_stream(version, rest.clone())? {
                Some(body) => self.copy_range(body, rest, sink),
                None => self.read(&version.commit, &version.file, rest, sink),
            };
        };
        if self.uses_xet.get() {
            let body = self.open_xet(version, hash, rest.clone());
            let result = body.and_then(|body| {
                self.copy_range(body, rest.clone(), |bytes| {
                    rest.start += bytes.len() as u64;
                    sink(bytes)
                })
            });
            let Err(failure) = result else { return Ok(()) };
            // A firewall or a mirror may let the hub through, and not its store.
            tracing::info!("Xet failed ({failure}); going on over HTTP");
            self.uses_xet.set(false);
        }
        // The fallback avoids hf-hub, which might open a Xet session of its own.
        self.read(&version.commit, &version.file, rest, sink)
    }

    /// Gives `sink` a range of a file, in one plain request.
    pub fn read(
        &self,
        revision: &str,
        file: &str,
        range: Range<u64>,
        sink: impl FnMut(&[u8]) -> bool,
    ) -> Result<(), HubError> {
        let url = self.file_url(revision, file);
        let asked = bounded(&range);
        let request =
            self.http.get(url.clone()).header(RANGE, format!("bytes={}-{}", asked.start, asked.end - 1));
        let response = self.send(request, &url)?;
        let first = match response.status() {
            StatusCode::PARTIAL_CONTENT => first_byte(&response),
            // Some servers ignore ranges.
            _ => Some(0),
        };
        let first = first.filter(|&first| first <= range.start);
        let first = first.ok_or_else(|| HubError::Network("the server sent another range".into()))?;
        self.copy_range(ByteStream::new(first, response.bytes_stream()), range, sink)
    }

    /// Starts a download through hf-hub. Returns `None` if only the response's headers could tell what came.
    fn open_stream(&self, version: &FileVersion, range: Range<u64>) -> Result<Option<ByteStream>, HubError> {
        let hub = self.hub.borrow();
        let request = hub.download_file_stream().filename(&version.file).revision(&version.commit);
        match self.executor.wait(|| request.range(bounded(&range)).send())? {
            Ok((len, stream)) if range.start == 0 || len.is_some_and(|len| len < version.size) => {
                Ok(Some(ByteStream::new(range.start, stream)))
            }
            Err(HFError::RateLimited { retry_after: Some(wait), .. }) => Err(HubError::RateLimited(wait)),
            Err(error @ HFError::Request { .. }) => Err(self.failure(error)),
            _ => Ok(None),
        }
    }

    fn open_xet(&self, version: &FileVersion, hash: &str, range: Range<u64>) -> Result<ByteStream, HubError> {
        let Repository { owner, name, .. } = &self.repository;
        let url = self.url(["api", "models", owner, name, "xet-read-token", &version.commit]);
        let headers = self.authorisation(&url);
        let file = XetFileInfo::new(hash.to_owned(), version.size);
        let stream = self.executor.wait(|| super::xet::read(url.into(), headers, file, range.clone()))?;
        Ok(ByteStream::new(range.start, stream.map_err(|error| HubError::network(&error))?))
    }

    /// Passes on the part of the body that lies in the range.
    fn copy_range(
        &self,
        mut body: ByteStream,
        range: Range<u64>,
        mut sink: impl FnMut(&[u8]) -> bool,
    ) -> Result<(), HubError> {
        while body.position < range.end
            && let Some(bytes) = self.executor.wait(|| body.stream.try_next())??
        {
            let index =
                |position: u64| position.saturating_sub(body.position).min(bytes.len() as u64) as usize;
            if !sink(&bytes[index(range.start)..index(range.end)]) {
                break;
            }
            body.position += bytes.len() as u64;
        }
        Ok(())
    }

    fn send(&self, request: reqwest::RequestBuilder, url: &Url) -> Result<Response, HubError> {
        error_for_status(self.executor.wait(|| request.headers(self.authorisation(url)).send())?)
    }

    /// The token goes to the hub, and to no other address that it names.
    fn authorisation(&self, url: &Url) -> HeaderMap {
        let is_sent = url.origin() == self.endpoint.origin() && !self.has_token_expired.get();
        let token = self.token.as_ref().filter(|_| is_sent);
        let value = token.and_then(|token| HeaderValue::from_str(&format!("Bearer {}", token.secret)).ok());
        value.map(|value| (AUTHORIZATION, value)).into_iter().collect()
    }

    fn file_url(&self, revision: &str, file: &str) -> Url {
        let Repository { owner, name, .. } = &self.repository;
        self.url([owner, name, "resolve", revision].into_iter().chain(file.split('/')))
    }

    fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("the endpoint has a host").pop_if_empty().extend(segments);
        url
    }
}

/// Part of a file, as it arrives.
struct ByteStream {
    /// The file offset of the next byte.
    position: u64,
    stream: LocalBoxStream<'static, Result<Bytes, HubError>>,
}

impl ByteStream {
    fn new<E: std::error::Error + 'static>(
        position: u64,
        stream: impl Stream<Item = Result<Bytes, E>> + 'static,
    ) -> Self {
        Self { position, stream: stream.map_err(|error| HubError::network(&error)).boxed_local() }
    }
}

fn connect(
    repository: &Repository,
    http: &reqwest::Client,
    token: Option<&AccessToken>,
) -> Result<HFRepository<RepoTypeModel>, HFError> {
    let client = HFClient::builder()
        .endpoint(env::endpoint())
        .client(http.clone())
        .token(token.map_or(NO_TOKEN, |token| &token.secret))
        .cache_enabled(false)
        // hf-hub's retries would not wait for a rate limit to end.
        .retry_max_attempts(0)
        .build()?;
    Ok(client.model(&repository.owner, &repository.name))
}

fn bounded(range: &Range<u64>) -> Range<u64> {
    range.start..range.end.min(range.start.saturating_add(MAX_RANGE_BYTES))
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn first_byte(response: &Response) -> Option<u64> {
    header(response, "content-range")?.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
}

fn is_safe_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|letter| letter.is_ascii_alphanumeric() || letter == b'-')
}
