//! Talks to a running server, ours or any other with OpenAI's API.

use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Value, json};
use ureq::Body;
use ureq::http::{Response, Uri};

use super::progress::WaitLine;
use super::terminal::printable;
use crate::server::Catalog;

const LOADING_POLL: Duration = Duration::from_millis(200);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const LISTING_TIMEOUT: Duration = Duration::from_secs(30);

pub struct ApiClient {
    agent: ureq::Agent,
    /// The address without `/v1`.
    pub root: String,
    authorization: String,
}

impl ApiClient {
    /// The address may lack its scheme, and may end in `/v1` or the chat route.
    pub fn new(url: &str, api_key: Option<&str>) -> Result<Self> {
        let root =
            url.trim().trim_end_matches('/').trim_end_matches("/chat/completions").trim_end_matches("/v1");
        let scheme = if root.contains("://") { "" } else { "http://" };
        let root = format!("{scheme}{root}");
        let uri: Uri = root
            .parse()
            .map_err(|_| anyhow!("{url:?} is no address; write one such as http://127.0.0.1:8080"))?;
        let mut config =
            ureq::Agent::config_builder().http_status_as_error(false).timeout_connect(Some(CONNECT_TIMEOUT));
        if is_loopback(&uri) {
            config = config.proxy(None);
        }
        let authorization = format!("Bearer {}", api_key.unwrap_or("none"));
        Ok(Self { agent: config.build().new_agent(), root, authorization })
    }

    pub fn list_models(&self) -> Result<Response<Body>> {
        self.get("/v1/models")
    }

    pub fn get(&self, route: &str) -> Result<Response<Body>> {
        let request =
            self.agent.get(format!("{}{route}", self.root)).header("authorization", &self.authorization);
        request
            .config()
            .timeout_global(Some(LISTING_TIMEOUT))
            .build()
            .call()
            .with_context(|| self.no_server_message())
    }

    /// The server's models, of which there is at least one. While the server starts, this waits and shows its progress.
    pub fn wait_for_models(&self) -> Result<Vec<Value>> {
        let mut response = self.list_models()?;
        if response.status() == 503 {
            self.wait_while_loading()?;
            response = self.list_models()?;
        }
        let listing: Value = require_success(response)?.body_mut().read_json().unwrap_or_default();
        let models = listing["data"].as_array().filter(|models| !models.is_empty());
        models.cloned().with_context(|| format!("the server at {} lists no model; check `--url`", self.root))
    }

    fn wait_while_loading(&self) -> Result<()> {
        let mut line = WaitLine::new();
        loop {
            let health: Value = self.get("/health")?.body_mut().read_json().unwrap_or_default();
            let error = &health["error"];
            if error["code"] != "loading" {
                return Ok(());
            }
            let message = error["message"].as_str().unwrap_or_default();
            line.show(&format!("waiting, as {}", printable(message.split(';').next().unwrap_or_default())));
            std::thread::sleep(LOADING_POLL);
        }
    }

    /// Has the server load a model, which knows its context only then.
    pub fn context_once_loaded(&self, model: &str) -> Option<u64> {
        let mut line = WaitLine::new();
        line.show(&format!("waiting for the server to load {}", printable(model)));
        let response =
            self.post("/tokenize", &json!({"model": model, "prompt": ""})).and_then(require_success);
        let mut response = response.inspect_err(|error| tracing::warn!("{error:#}")).ok()?;
        response.body_mut().read_json::<Value>().ok()?["max_model_len"].as_u64()
    }

    pub fn chat(&self, body: &Value) -> Result<Response<Body>> {
        self.post("/v1/chat/completions", body)
    }

    fn post(&self, route: &str, body: &Value) -> Result<Response<Body>> {
        let request = self.agent.post(format!("{}{route}", self.root));
        request
            .header("authorization", &self.authorization)
            .send_json(body)
            .with_context(|| self.no_server_message())
    }

    fn no_server_message(&self) -> String {
        format!("no server answers at {}/v1; start one with `ruminate serve`, or check `--url`", self.root)
    }
}

/// The model that `--model` names, or else the first. The only model answers to any name.
pub fn choose_model<'a>(models: &'a [Value], name: Option<&str>) -> Result<&'a Value> {
    let Some(name) = name.filter(|_| models.len() > 1) else { return Ok(&models[0]) };
    let ids: Vec<String> =
        models.iter().map(|model| model["id"].as_str().unwrap_or_default().into()).collect();
    let index = Catalog::new(&ids, &[]).ok().and_then(|catalog| catalog.pick(name));
    let advice = || format!("the server has no model {name:?}; give `--model` one of: {}", ids.join(", "));
    Ok(&models[index.with_context(advice)?])
}

/// Whether a listed model takes images. One that has not been loaded yet may, and its server then decides.
pub fn may_see_images(model: &Value) -> bool {
    model.get("sees_images").is_some_and(|sees| *sees != false)
}

fn is_loopback(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// A refusal becomes an error in the server's own words.
pub fn require_success(mut response: Response<Body>) -> Result<Response<Body>> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    if status == 401 {
        bail!("the server's API key is missing or wrong; give it with `--api-key`");
    }
    let text = response.body_mut().read_to_string().unwrap_or_default();
    let body: Value = serde_json::from_str(&text).unwrap_or_default();
    bail!("the server answered {status}: {:.300}", body["error"]["message"].as_str().unwrap_or(&text))
}

/// The chunks of a streamed reply. Any other line, such as a keep-alive, is `null`.
pub fn chunks(response: Response<Body>) -> impl Iterator<Item = Result<Value>> {
    BufReader::new(response.into_body().into_reader()).lines().map(|line| {
        let line = line.context("the server's reply broke off")?;
        let data = line.strip_prefix("data:").and_then(|data| serde_json::from_str::<Value>(data).ok());
        let chunk = data.unwrap_or_default();
        match chunk.get("error") {
            Some(error) => bail!("the server failed: {}", error.get("message").unwrap_or(error)),
            None => Ok(chunk),
        }
    })
}
