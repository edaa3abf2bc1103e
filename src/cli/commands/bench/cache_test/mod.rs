//! `--cache-test`: counts what any server computes needlessly, after each event that tries a cache.
//!
//! A token is needless if the server had been sent it before. The server's own counts say how many were new, so the
//! test needs no tokenizer, and no extension but the one that sets the mode.

pub mod results;
pub mod script;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::args::Args;
use super::endpoint::{Answer, Chat, Endpoint, Refusal};
use super::progress::Progress;
use super::shell::{self, Shell};
use crate::{Message, ThinkingMode};
use results::CacheResults;
use script::{Request, Step};

/// The first reply is the server's own, as some treat a conversation that they know better than a stranger's.
const FIRST_REPLY_TOKENS: u32 = 16;
/// A pause lasts this many times as long as the turn's tool loop, so that slow hardware changes no count.
const PAUSE_FACTOR: u32 = 2;
const MIN_PAUSE: Duration = Duration::from_secs(1);
/// The limit on the restart command, and then on the wait for the server.
const RESTART_TIME: Duration = Duration::from_secs(600);
const RESTART_POLL: Duration = Duration::from_millis(100);

struct CacheTest<'a> {
    endpoint: &'a Endpoint,
    results: CacheResults,
}

pub fn run(
    endpoint: &Endpoint,
    args: &Args,
    shell: &Shell,
    publish: &mut dyn FnMut(CacheResults),
) -> Result<()> {
    let mut test = CacheTest { endpoint, results: CacheResults::default() };
    let mut progress = Progress::new(script::CONVERSATIONS.len(), "requests");
    progress.stage("cache test: first replies");
    test.results.refuses_modes = test.refuses_modes();
    let [first, second, third] =
        script::CONVERSATIONS.map(|mode| test.open(mode).inspect(|_| progress.advance()));
    drop(progress);
    let probe = Request::opening(&random_mark(), ThinkingMode::Preserved);
    let steps = script::steps([first?, second?, third?], &probe, args.restart_command.is_some());

    let mut progress = Progress::new(2 * steps.len(), "steps");
    progress.stage("cache test: lengths");
    // The probes come first, as between the events they would be side requests.
    let mut new_tokens = Vec::new();
    for step in &steps {
        new_tokens.push(if let Step::Measure { probes, .. } = step { test.difference(probes)? } else { 0 });
        progress.advance();
    }

    progress.stage("cache test: events");
    let mut work_time = Duration::ZERO;
    let mut pause = None;
    let mut last_prompt = 0;
    for (step, new_tokens) in steps.iter().zip(new_tokens) {
        match step {
            Step::Send(request) => _ = test.send(request, 1)?,
            Step::Work(request) => {
                let answer = test.send(request, 1)?;
                work_time += answer.first_token;
                last_prompt = answer.prompt_tokens;
            }
            // Not every server takes a history that ends with a reply, and none has to.
            Step::Show(request) => _ = test.send(request, 1),
            Step::Pause => {
                let scaled = *pause.get_or_insert(MIN_PAUSE + PAUSE_FACTOR * work_time);
                std::thread::sleep(args.pause().unwrap_or(scaled));
            }
            Step::Restart => restart(endpoint, shell, args.restart_command.as_deref().unwrap_or_default())?,
            Step::Measure { event, request, .. } => {
                let answer = test.send(request, 1)?;
                test.results.add(*event, &answer, new_tokens, last_prompt);
                last_prompt = answer.prompt_tokens;
                publish(test.results.clone());
            }
        }
        progress.advance();
    }
    Ok(())
}

impl CacheTest<'_> {
    fn send(&mut self, request: &Request, max_tokens: u32) -> Result<Answer> {
        let mode = (!self.results.refuses_modes).then_some(request.mode);
        let chat = Chat { tools: &request.tools, max_tokens, mode, ..Chat::new(&request.messages) };
        let answer = match self.endpoint.send(chat) {
            Err(error) if error.downcast_ref().is_some_and(Refusal::is_of_length) => {
                return Err(
                    error.context("the context is too short for the cache test, which sends 3,200 words")
                );
            }
            answer => answer?,
        };
        self.results.reports_cache |= answer.cached_tokens.is_some();
        Ok(answer)
    }

    /// A server that is strict about its fields takes a request only without the mode.
    fn refuses_modes(&self) -> bool {
        let messages = [Message::user("Hello.")];
        let is_taken = |mode| self.endpoint.send(Chat { mode, ..Chat::new(&messages) }).is_ok();
        !is_taken(Some(ThinkingMode::Preserved)) && is_taken(None)
    }

    fn open(&mut self, mode: ThinkingMode) -> Result<Request> {
        let mut request = Request::opening(&random_mark(), mode);
        let reply = self.send(&request, FIRST_REPLY_TOKENS)?.message;
        request.messages.push(reply);
        Ok(request)
    }

    fn difference(&mut self, [before, after]: &[Request; 2]) -> Result<usize> {
        let before = self.send(before, 1)?.prompt_tokens;
        Ok(self.send(after, 1)?.prompt_tokens.saturating_sub(before))
    }
}

/// Keeps a conversation apart from all that the server has cached. Digits take the same tokens in every run.
fn random_mark() -> String {
    format!("{:08}", fastrand::u32(..100_000_000))
}

fn restart(endpoint: &Endpoint, shell: &Shell, command: &str) -> Result<()> {
    let seconds = RESTART_TIME.as_secs();
    let status = shell.run_launcher(shell::command(command), RESTART_TIME)?.with_context(|| {
        format!("`--restart-command` still ran after {seconds} s; have it start the server in the background")
    })?;
    ensure!(status.success(), "`--restart-command` ended with {status}; run it by hand to see why");
    let started = Instant::now();
    while !endpoint.client.list_models().is_ok_and(|response| !response.status().is_server_error()) {
        if started.elapsed() > RESTART_TIME {
            bail!(
                "the server did not answer within {seconds} s of `--restart-command`; check that it starts one"
            );
        }
        std::thread::sleep(RESTART_POLL);
    }
    Ok(())
}
