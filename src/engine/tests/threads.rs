//! The engine with its threads: what may block, health, the limit on replies, and its end.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ruminate_kernels::ops::Logits;

use super::fake::{FakeModel, FakeRequest};
use super::harness::{CONFIG, text};
use crate::cache::Roots;
use crate::engine::config::EngineConfig;
use crate::engine::job::{Job, Prewarm, PrewarmRenderer, ReplyHandler, ReplyStats};
use crate::engine::threads::Engine;
use crate::{Error, Result};

fn start(config: EngineConfig) -> Engine {
    Engine::start_with(move || Ok(FakeModel::new(config, Arc::default())), None, config).unwrap()
}

#[track_caller]
fn wait_until(is_done: impl Fn() -> bool) {
    let started = Instant::now();
    while !is_done() {
        assert!(started.elapsed() < Duration::from_secs(60), "it never happens");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn in_an_hour() -> Instant {
    Instant::now() + Duration::from_secs(3600)
}

#[derive(Clone, Copy, PartialEq)]
enum BlockAt {
    Advance,
    Finish,
    Render,
    /// Panics afterwards, where nothing contains it.
    Fatal,
}

/// A handler that blocks at one stage: it says when it has, and goes on when the test lets go of the channel.
#[derive(Clone)]
struct BlockingHandler {
    stage: BlockAt,
    test: flume::Sender<()>,
}

impl BlockingHandler {
    fn submit(engine: &Engine, stage: BlockAt) -> flume::Receiver<()> {
        let (test, blocked) = flume::bounded(0);
        let handler = Box::new(Self { stage, test });
        let job = Job::new(blake3::hash(b""), vec![1], handler);
        engine.submit_all(vec![job]).unwrap();
        blocked.recv().unwrap();
        blocked
    }

    fn reach(&self, stage: BlockAt) {
        if stage == self.stage {
            self.test.send(()).unwrap();
            _ = self.test.send(());
        }
    }
}

impl ReplyHandler for BlockingHandler {
    fn has_hung_up(&self) -> bool {
        self.reach(BlockAt::Fatal);
        assert!(self.stage != BlockAt::Fatal, "the engine dies here");
        false
    }

    fn score(&mut self, _: &[f32], _: u32) {}

    fn advance(&mut self, _: &mut Logits, _: &mut Vec<u32>) -> Result<bool> {
        self.reach(BlockAt::Advance);
        Ok(false)
    }

    fn finish(self: Box<Self>, _: Result<ReplyStats>) -> Option<PrewarmRenderer> {
        self.reach(BlockAt::Finish);
        Some(Box::new(move || {
            self.reach(BlockAt::Render);
            Some(Prewarm { tokens: text(7, 100), ..Prewarm::default() })
        }))
    }
}

#[test]
fn the_cache_is_allocated_on_the_thread_that_computes() {
    let allocate = || Err::<FakeModel, _>(Error::load(std::thread::current().name().unwrap_or_default()));
    let error = Engine::start_with(allocate, None, CONFIG).err().unwrap();
    assert_eq!(error.to_string(), "engine");
}

#[test]
fn rendering_a_prewarm_holds_up_no_reply_and_is_awaited_as_work() {
    let engine = start(CONFIG);
    let blocked = BlockingHandler::submit(&engine, BlockAt::Render);
    let (job, reply) = FakeRequest::new(text(1, 20), 20).job();
    engine.submit_all(vec![job]).unwrap();
    wait_until(|| reply.has_ended());
    assert!(engine.metrics.pending_prewarms.load(Relaxed) > 0);
    drop(blocked);
    engine.await_idle();
    assert_eq!(engine.metrics.prewarm_tokens.load(Relaxed), 100);
    assert_eq!(engine.metrics.pending_prewarms.load(Relaxed), 0);
}

#[test]
fn a_blocked_end_of_a_reply_stops_no_step_but_shows_in_health() {
    let engine = start(CONFIG);
    let blocked = BlockingHandler::submit(&engine, BlockAt::Finish);
    let (job, reply) = FakeRequest::new(text(1, 20), 20).job();
    engine.submit_all(vec![job]).unwrap();
    wait_until(|| reply.rows_seen() == 20);
    assert!(!engine.is_stepping_at(in_an_hour()));
    drop(blocked);
    engine.await_idle();
    reply.exact_stats();
}

#[test]
fn forgetting_waits_for_a_reply_that_is_being_recorded_and_drops_its_prewarm() {
    let engine = start(CONFIG);
    let blocked = BlockingHandler::submit(&engine, BlockAt::Finish);
    std::thread::scope(|scope| {
        let forgetting = scope.spawn(|| engine.forget(Roots::All));
        wait_until(|| engine.metrics.idle_pages.load(Relaxed) == 0);
        assert!(!forgetting.is_finished());
        drop(blocked);
        forgetting.join().unwrap().unwrap();
    });
    engine.await_idle();
    assert_eq!(engine.metrics.prewarm_tokens.load(Relaxed), 0);
}

#[test]
fn health_tells_a_stuck_step_from_a_slow_one_and_from_sleep() {
    let engine = start(CONFIG);
    let blocked = BlockingHandler::submit(&engine, BlockAt::Advance);
    assert!(engine.is_stepping());
    assert!(!engine.is_stepping_at(in_an_hour()));
    drop(blocked);
    engine.await_idle();
    assert!(engine.is_stepping_at(in_an_hour()));
}

#[test]
fn if_the_thread_dies_health_says_so_and_nobody_waits() {
    let engine = start(CONFIG);
    let blocked = BlockingHandler::submit(&engine, BlockAt::Fatal);
    let (job, queued) = FakeRequest::new(text(1, 20), 1).job();
    engine.submit_all(vec![job]).unwrap();
    drop(blocked);
    engine.await_idle();
    assert!(!engine.is_stepping());
    // A handler that is dropped closes its stream.
    wait_until(|| Arc::strong_count(&queued) == 1);
    let (job, _) = FakeRequest::new(text(1, 20), 1).job();
    assert!(matches!(engine.submit_all(vec![job]), Err(Error::Stopped)));
}

#[test]
fn a_request_gets_places_for_all_of_its_replies_or_for_none() {
    let engine = start(EngineConfig { max_running: 2, max_queue: 2, ..CONFIG });
    let submit =
        |count| engine.submit_all((0..count).map(|_| FakeRequest::new(text(1, 5), 1).job().0).collect());
    assert!(matches!(submit(5), Err(Error::InvalidRequest { .. })));
    let blocked = BlockingHandler::submit(&engine, BlockAt::Advance);
    assert!(matches!(submit(4), Err(Error::Busy)));
    submit(3).unwrap();
    assert_eq!(engine.open_requests(), 4);
    drop(blocked);
    engine.await_idle();
    assert_eq!(engine.open_requests(), 0);
}
