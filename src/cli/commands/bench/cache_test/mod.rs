//! `--cache-test`: counts what any server computes needlessly, after each event that tries a cache.
//!
//! A token is needless if the server had been sent it before. The server's own counts say how many were new, so the
//! test needs no tokenizer, and no extension but the one that sets the mode.

pub mod script;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::args::Args;
use super::endpoint::{Answer, Chat, Endpoint, Refusal};
use super::progress::Progress;
use super::shell::{self, Shell};
use crate::{Message, ThinkingMode};
use script::{CacheEvent, Request, Step};

/// The first reply is the server's own, as some treat a conversation that they know better than a stranger's.
const FIRST_REPLY_TOKENS: u32 = 16;
/// A template may respell the tokens that opened a reply, such as `<think>`. No cache could have saved those.
const OPENING_TAG_TOKENS: usize = 4;
/// A pause lasts this many times as long as the turn's tool loop, so that slow hardware changes no count.
const PAUSE_FACTOR: u32 = 2;
const MIN_PAUSE: Duration = Duration::from_secs(1);
/// The limit on the restart command, and then on the wait for the server.
const RESTART_TIME: Duration = Duration::from_secs(600);
const RESTART_POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Default)]
pub struct CacheResults {
    rows: BTreeMap<CacheEvent, Row>,
    /// Whether any reply stated its cached tokens. Some servers leave out a zero.
    reports_cache: bool,
    refuses_modes: bool,
}

#[derive(Clone, Default)]
struct Row {
    prompt_tokens: usize,
    new_tokens: usize,
    computed_tokens: usize,
    needless_tokens: usize,
    wait: Duration,
    /// How much longer the prompt was than the conversation's one before.
    growth: isize,
}

/// The counts of computed tokens are `None` if the server does not report its cache.
#[derive(Serialize)]
pub struct EventCost {
    pub prompt_tokens: usize,
    pub new_tokens: usize,
    pub computed_tokens: Option<usize>,
    pub needless_tokens: Option<usize>,
    pub first_token_seconds: f64,
}

impl CacheResults {
    pub fn events(&self) -> BTreeMap<CacheEvent, EventCost> {
        let cost = |row: &Row| EventCost {
            prompt_tokens: row.prompt_tokens,
            new_tokens: row.new_tokens,
            computed_tokens: self.reports_cache.then_some(row.computed_tokens),
            needless_tokens: self.reports_cache.then_some(row.needless_tokens),
            first_token_seconds: row.wait.as_secs_f64(),
        };
        self.rows.iter().map(|(&event, row)| (event, cost(row))).collect()
    }

    pub fn notes(&self) -> Vec<String> {
        let growth = |event| self.rows.get(&event).map(|row| row.growth);
        let preserved = growth(CacheEvent::NextTurnPreserved);
        let mut notes = Vec::new();
        if self.refuses_modes || (preserved.is_some() && preserved == growth(CacheEvent::NextTurnInterleaved))
        {
            let verb = if self.refuses_modes { "refuses" } else { "ignores" };
            notes.push(format!(
                "This server {verb} `clear_thinking`, so both next turns are in its own mode."
            ));
        }
        // Both rows add a question, and one also a tool, which is far longer.
        let new_tokens = |event| self.rows.get(&event).map(|row| row.new_tokens);
        if let (Some(with_tool), Some(question)) =
            (new_tokens(CacheEvent::ToolsChanged), new_tokens(CacheEvent::Edit))
            && with_tool < 2 * question
        {
            notes.push(
                "This server leaves the tools out of the prompt, so their change tested nothing.".into(),
            );
        }
        if !self.reports_cache {
            notes.push(
                "This server reports no cached tokens, so only the waits show what it computed.".into(),
            );
        }
        notes
    }

    pub fn conclusion(&self) -> Option<String> {
        let needless: usize = self.rows.values().map(|row| row.needless_tokens).sum();
        let events = self.rows.len();
        self.reports_cache
            .then(|| format!("Over {events} events, the server computed {needless} needless tokens."))
    }
}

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
                test.results.rows.entry(*event).or_default().add(&answer, new_tokens, last_prompt);
                last_prompt = answer.prompt_tokens;
                publish(test.results.clone());
            }
        }
        progress.advance();
    }
    Ok(())
}

impl Row {
    fn add(&mut self, answer: &Answer, new_tokens: usize, last_prompt: usize) {
        self.prompt_tokens += answer.prompt_tokens;
        self.new_tokens += new_tokens;
        self.computed_tokens += answer.computed_tokens();
        let excess = answer.computed_tokens().saturating_sub(new_tokens);
        if excess > OPENING_TAG_TOKENS {
            self.needless_tokens += excess;
        }
        self.wait += answer.first_token;
        self.growth = answer.prompt_tokens.cast_signed() - last_prompt.cast_signed();
    }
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
