//! What a reader needs to judge a result, or to repeat it. That is meant for publishing, so it holds no key.

use std::path::Path;

use serde::Serialize;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use crate::Info;
use crate::cli::commands::bench::endpoint::Endpoint;

const HIDDEN: &str = "HIDDEN";

/// What was measured.
#[derive(Clone, Default, Serialize)]
pub struct Subject {
    pub model: String,
    /// For a model that the benchmark loaded.
    pub device: Option<String>,
    /// For a server: its address, and its name and version if it tells them.
    pub url: Option<String>,
    pub server: Option<String>,
}

#[derive(Default, Serialize)]
pub struct Provenance {
    pub date: String,
    /// The machine that ran the benchmark, which need not be the server's.
    pub machine: String,
    #[serde(flatten)]
    pub subject: Subject,
    pub ruminate_version: &'static str,
    pub command: String,
}

impl Subject {
    pub fn of_model(info: &Info) -> Self {
        let model = Path::new(&info.model).file_name().unwrap_or_default().display().to_string();
        Self { model, device: Some(info.device.clone()), ..Self::default() }
    }

    pub fn of_server(endpoint: &Endpoint) -> Self {
        let url = without_password(&format!("{}/v1", endpoint.client.root));
        Self { model: endpoint.model.clone(), device: None, url: Some(url), server: endpoint.version() }
    }

    pub fn title(&self) -> String {
        match (&self.device, &self.url) {
            (Some(device), _) => format!("{} on {device}", self.model),
            (_, Some(url)) => format!("{} at {url}", self.model),
            _ => String::new(),
        }
    }
}

impl Provenance {
    pub fn new(subject: &Subject) -> Self {
        let variables = std::env::vars_os()
            .map(|(name, value)| (name.display().to_string(), value.display().to_string()));
        let words = std::env::args_os().skip(1).map(|word| word.display().to_string());
        Self {
            date: jiff::ZonedDateTime::now().date().to_string(),
            machine: machine(),
            subject: subject.clone(),
            ruminate_version: env!("CARGO_PKG_VERSION"),
            command: command(variables.collect(), words.collect()),
        }
    }
}

fn machine() -> String {
    let wanted = RefreshKind::nothing()
        .with_cpu(CpuRefreshKind::nothing())
        .with_memory(MemoryRefreshKind::everything());
    let system = System::new_with_specifics(wanted);
    format!(
        "{}, {} logical cores, {:.0} GB of memory, {} {}",
        system.cpus().first().map_or("", |cpu| cpu.brand().trim()),
        system.cpus().len(),
        system.total_memory() as f64 / 1e9,
        std::env::consts::OS,
        std::env::consts::ARCH,
    )
}

/// The command for a POSIX shell, with the variables that set its flags.
fn command(mut variables: Vec<(String, String)>, words: Vec<String>) -> String {
    variables.retain(|(name, _)| name.starts_with("RUMINATE_") && !name.ends_with("_KEY"));
    variables.sort();
    let mut line: Vec<String> =
        variables.iter().map(|(name, value)| format!("{name}={}", shown(name, value))).collect();
    line.push("ruminate".into());
    let mut previous = "";
    for word in &words {
        line.push(match word.split_once('=') {
            Some((flag @ ("--api-key" | "--url"), value)) => format!("{flag}={}", shown(flag, value)),
            _ => shown(previous, word),
        });
        previous = word;
    }
    line.join(" ")
}

/// The value of a flag or a variable, without its secret.
fn shown(setting: &str, value: &str) -> String {
    match setting {
        "--api-key" => HIDDEN.into(),
        "--url" | "RUMINATE_URL" => quote(&without_password(value)),
        _ => quote(value),
    }
}

/// `shlex` alone quotes more than a shell needs, such as a list with commas.
fn quote(word: &str) -> String {
    let is_plain =
        !word.is_empty() && word.chars().all(|ch| ch.is_ascii_alphanumeric() || "-_,.:/=@".contains(ch));
    if is_plain { word.to_owned() } else { shlex::try_quote(word).unwrap_or_default().into_owned() }
}

fn without_password(url: &str) -> String {
    let Some((start, host)) = url.rsplit_once('@') else { return url.to_owned() };
    let scheme = start.find("://").map_or(0, |end| end + "://".len());
    format!("{}{HIDDEN}@{host}", &start[..scheme])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_can_be_pasted_and_holds_no_key() {
        let variables = [("RUMINATE_THREADS", "2"), ("RUMINATE_API_KEY", "sesame"), ("HOME", "/home/me")];
        let words = "bench|--api-key|sesame|--api-key=sesame|--url|http://me:sesame@box:1/v1|--url=me:a=sesame@box\
                     |--depths|0,8|--task|echo $HOME; mail me@box";
        assert_eq!(
            command(
                variables.map(|(name, value)| (name.into(), value.into())).into(),
                words.split('|').map(Into::into).collect()
            ),
            "RUMINATE_THREADS=2 ruminate bench --api-key HIDDEN --api-key=HIDDEN --url http://HIDDEN@box:1/v1 \
             --url=HIDDEN@box --depths 0,8 --task 'echo $HOME; mail me@box'"
        );
    }
}
