//! Runs the binary on a free loopback port. The benchmarks use this too.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::Value;
use ureq::Body;
use ureq::http::Response;

/// The binary, with the two threads that the smallest CI machine has. It leaves no quantised copy in the user's home.
pub fn ruminate(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ruminate"));
    command.args(args).env("RUMINATE_THREADS", "2").stdin(Stdio::null());
    command.env("RUMINATE_NO_KEEP_QUANTIZED", "true");
    command
}

/// The one line of error of a command that must fail.
pub fn failure(command: &mut Command) -> String {
    let Output { status, stderr, .. } = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&stderr);
    let errors: Vec<&str> = stderr.lines().skip_while(|line| !line.starts_with("error: ")).collect();
    assert_eq!(status.code(), Some(1), "{stderr}");
    assert_eq!(errors.len(), 1, "{stderr}");
    errors[0].to_owned()
}

#[track_caller]
pub fn assert_contains(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} should be in: {text}");
}

#[track_caller]
pub fn wait_for(what: &str, mut is_done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_done() {
        assert!(started.elapsed() < Duration::from_secs(120), "still waiting for {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub struct Server {
    pub url: String,
    pub process: Child,
    pub agent: ureq::Agent,
    log: Arc<Mutex<String>>,
}

impl Server {
    pub fn start(flags: &[&str]) -> Self {
        Self::spawn(ruminate(&["serve", "--port", "0"]).args(flags))
    }

    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_until(command, "listening on ")
    }

    /// Returns as soon as the port is open, while the model is still loading.
    pub fn spawn_loading(command: &mut Command) -> Self {
        Self::spawn_until(command, "until it is ready, ")
    }

    /// `words` stand before the address in the log.
    fn spawn_until(command: &mut Command, words: &str) -> Self {
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let mut text = String::new();
        let url = lines.find_map(|line| {
            text += &format!("{line}\n");
            line.split_once(words).and_then(|(_, rest)| rest.split(['"', ' ']).next()).map(str::to_owned)
        });
        let url = url.unwrap_or_else(|| panic!("the server did not start: {text}"));
        let log = Arc::new(Mutex::new(text));
        let sink = log.clone();
        std::thread::spawn(move || lines.for_each(|line| *sink.lock().unwrap() += &format!("{line}\n")));
        let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().new_agent();
        Self { url, process, agent, log }
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    pub fn send(&self, path: &str, body: impl ToString) -> Response<Body> {
        self.agent.post(format!("{}{path}", self.url)).send(body.to_string()).unwrap()
    }

    pub fn try_post(&self, path: &str, body: impl ToString) -> (u16, Value) {
        let mut response = self.send(path, body);
        (response.status().as_u16(), response.body_mut().with_config().read_json().unwrap())
    }

    pub fn post_as(&self, key: &str, path: &str, body: impl ToString) -> (u16, Value) {
        let request = self.agent.post(format!("{}{path}", self.url)).header("x-api-key", key);
        let mut response = request.send(body.to_string()).unwrap();
        (response.status().as_u16(), response.body_mut().read_json().unwrap())
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: impl ToString) -> Value {
        let (status, reply) = self.try_post(path, body);
        assert_eq!(status, 200, "{reply}");
        reply
    }

    /// The data of each event, as it arrives. `[DONE]` is a string.
    pub fn stream(&self, path: &str, mut body: Value) -> impl Iterator<Item = Value> + use<> {
        body["stream"] = true.into();
        let response = self.send(path, body);
        assert_eq!(response.status(), 200);
        let lines = BufReader::new(response.into_body().into_reader()).lines().map(Result::unwrap);
        lines.filter_map(|line| {
            line.strip_prefix("data: ").map(|data| serde_json::from_str(data).unwrap_or(data.into()))
        })
    }

    pub fn get(&self, path: &str) -> String {
        self.agent.get(format!("{}{path}", self.url)).call().unwrap().body_mut().read_to_string().unwrap()
    }

    pub fn get_json(&self, path: &str) -> Value {
        serde_json::from_str(&self.get(path)).unwrap()
    }

    pub fn metric(&self, name: &str) -> usize {
        let prefix = format!("ruminate_{name} ");
        self.get("/metrics").lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok()).unwrap()
    }

    /// Waits as a user who reads the answer would, so that pre-warming catches up.
    pub fn wait_until_idle(&self) {
        let idle = ["requests_running", "requests_waiting", "prewarms_pending"]
            .map(|name| format!("\nruminate_{name} 0\n"));
        wait_for("an idle engine", || {
            let page = self.get("/metrics");
            idle.iter().all(|line| page.contains(line))
        });
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

pub fn terminate(server: &mut Server) {
    assert!(Command::new("kill").arg(server.process.id().to_string()).status().unwrap().success());
}

pub fn shut_down(mut server: Server) {
    terminate(&mut server);
    assert!(server.process.wait().unwrap().success());
}

/// The standard output of a command that must succeed.
#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    String::from_utf8(output.stdout).unwrap()
}
