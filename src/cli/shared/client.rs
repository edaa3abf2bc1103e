//! Talks to a running server, ours or any other with OpenAI's API.

use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;
use ureq::Body;
use ureq::http::{Response, Uri};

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

    /// The first entry of the server's list of models.
    pub fn first_model(&self) -> Result<Value> {
        let mut listing: Value =
            require_success(self.list_models()?)?.body_mut().read_json().unwrap_or_default();
        let model = listing.pointer_mut("/data/0").map(Value::take);
        model.with_context(|| format!("the server at {} lists no model; check `--url`", self.root))
    }

    pub fn chat(&self, body: &Value) -> Result<Response<Body>> {
        let request = self.agent.post(format!("{}/v1/chat/completions", self.root));
        request
            .header("authorization", &self.authorization)
            .send_json(body)
            .with_context(|| self.no_server_message())
    }

    fn no_server_message(&self) -> String {
        format!("no server answers at {}/v1; start one with `ruminate serve`, or check `--url`", self.root)
    }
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
