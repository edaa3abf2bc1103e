//! Who may use the server.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, header};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use super::keys::{self, KeyParser, Tenant};
use crate::server::error::{ApiError, Result};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Access")]
pub struct Access {
    /// Require this key on every route but /health and the page's files. Repeat it for several users: two keys share nothing
    #[arg(long, value_name = "KEY", hide_env_values = true, value_parser = KeyParser)]
    pub api_key: Vec<String>,
    /// Let web pages from these origins use the server, such as http://localhost:3000, or * for all
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', value_parser = parse_origin)]
    pub cors_origin: Vec<String>,
    /// Without a key, also answer to these host names, as a proxy or a browser may send, or * for all
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = parse_host)]
    pub allowed_host: Vec<String>,
    #[arg(skip)]
    pub is_loopback: bool,
}

fn parse_origin(text: &str) -> std::result::Result<String, &'static str> {
    let origin = text.trim().trim_end_matches('/').to_lowercase();
    let is_origin = |uri: Uri| uri.scheme().is_some() && uri.path() == "/" && !origin.contains(['*', '?']);
    if matches!(origin.as_str(), "" | "*" | "null") || origin.parse().is_ok_and(is_origin) {
        return Ok(origin);
    }
    Err("write a scheme, a host and any port, such as http://localhost:3000")
}

fn parse_host(text: &str) -> std::result::Result<String, &'static str> {
    host_name(text.trim().as_bytes()).ok_or("write a host name, such as llm.example.com")
}

fn host_name(authority: &[u8]) -> Option<String> {
    let authority = Authority::try_from(authority).ok()?;
    Some(authority.host().trim_matches(['[', ']']).trim_end_matches('.').to_lowercase())
}

impl Access {
    pub fn cors(&self) -> CorsLayer {
        let access = self.clone();
        CorsLayer::new()
            .allow_origin(AllowOrigin::predicate(move |origin, _| access.allows_origin(origin)))
            .allow_methods(AllowMethods::mirror_request())
            .allow_headers(AllowHeaders::mirror_request())
    }

    pub fn check(&self, headers: &HeaderMap) -> Result<Tenant> {
        if !self.api_key.is_empty() {
            return keys::authenticate(&self.api_key, headers);
        }
        let host = headers.get(header::HOST);
        // A browser names the page's origin on every POST.
        let foreign_origin = headers.get(header::ORIGIN).filter(|origin| !self.allows_origin(origin));
        let is_from_our_page =
            foreign_origin.zip(host).is_some_and(|(origin, host)| is_origin_of(origin, host));
        if let Some(origin) = foreign_origin.filter(|_| !is_from_our_page) {
            let message =
                format!("pages from {origin:?} may not use this server; allow them with `--cors-origin`");
            return Err(ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message));
        }
        // Under a name that is not ours, a page that seems to be our own may be anyone's.
        let checks_host = self.is_loopback || is_from_our_page;
        if let Some(host) = host.filter(|host| checks_host && !self.allows_host(host)) {
            let message =
                format!("this server does not answer to {host:?}; add the name with `--allowed-host`");
            return Err(ApiError::new(StatusCode::FORBIDDEN, "host_not_allowed", message));
        }
        Ok(Tenant::default())
    }

    fn allows_origin(&self, origin: &HeaderValue) -> bool {
        let matches =
            |allowed: &String| allowed == "*" || allowed.as_bytes().eq_ignore_ascii_case(origin.as_bytes());
        self.cors_origin.iter().any(matches)
    }

    /// A web page can point a public name of its own at this server. It cannot own an address or a reserved name.
    fn allows_host(&self, host: &HeaderValue) -> bool {
        let Some(name) = host_name(host.as_bytes()) else { return false };
        let is_reserved = matches!(name.rsplit('.').next(), Some("localhost" | "internal"));
        let is_listed = self.allowed_host.iter().any(|allowed| allowed == "*" || *allowed == name);
        is_reserved || is_listed || name.parse::<IpAddr>().is_ok()
    }
}

fn is_origin_of(origin: &HeaderValue, host: &HeaderValue) -> bool {
    let authority = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
    authority.is_some_and(|(_, authority)| authority.as_bytes().eq_ignore_ascii_case(host.as_bytes()))
}
