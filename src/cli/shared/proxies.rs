//! Agents send even their requests for loopback to the user's HTTP proxy, unless they are told not to.

use std::net::IpAddr;

use ureq::http::Uri;

const NAMES: [&str; 2] = ["NO_PROXY", "no_proxy"];

/// The variables that exempt a server on loopback, and all that `inherited` exempts.
pub fn bypass(root: &str, inherited: &[(String, String)]) -> Vec<(String, String)> {
    let Some(host) = loopback_host(root) else { return Vec::new() };
    let lists = inherited.iter().filter(|(name, _)| NAMES.contains(&name.as_str()));
    let mut hosts = vec![host.as_str()];
    for other in lists.flat_map(|(_, list)| list.split(',')).map(str::trim) {
        if !other.is_empty() && !hosts.contains(&other) {
            hosts.push(other);
        }
    }
    // Some programs understand the wildcard only if it stands alone.
    let list = if hosts.contains(&"*") { "*".into() } else { hosts.join(",") };
    NAMES.map(|name| (name.to_owned(), list.clone())).into()
}

/// This process's variables, but for those that are not text.
pub fn environment() -> Vec<(String, String)> {
    let all = std::env::vars_os();
    all.filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?))).collect()
}

fn loopback_host(root: &str) -> Option<String> {
    let host = root.parse::<Uri>().ok()?.host()?.trim_matches(['[', ']']).to_lowercase();
    let is_own = |address: IpAddr| address.is_loopback() || address.is_unspecified();
    (host == "localhost" || host.parse().is_ok_and(is_own)).then_some(host)
}
