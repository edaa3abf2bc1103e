//! Prometheus metrics: the library's counts, and the times of the replies that went out.

use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::server::models::ModelsStatus;
use crate::{Reply, Stats};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = [(&'static str, &'static str); 1];

pub struct ServerMetrics {
    queue_time: Histogram,
    first_token_time: Histogram,
    token_time: Histogram,
    broken_calls: Counter,
}

impl Default for ServerMetrics {
    fn default() -> Self {
        // From a millisecond, in doublings: to 35 minutes for a wait, and to 8 seconds for a token.
        let histogram = |buckets| Histogram::new(exponential_buckets(0.001, 2.0, buckets));
        Self {
            queue_time: histogram(22),
            first_token_time: histogram(22),
            token_time: histogram(14),
            broken_calls: Counter::default(),
        }
    }
}

impl ServerMetrics {
    pub fn observe(&self, reply: &Reply) {
        let usage = &reply.usage;
        self.queue_time.observe(usage.queue_time.as_secs_f64());
        if usage.completion_tokens > 0 {
            self.first_token_time.observe((usage.queue_time + usage.prefill_time).as_secs_f64());
        }
        if usage.completion_tokens > 1 {
            self.token_time
                .observe(usage.generation_time.as_secs_f64() / (usage.completion_tokens - 1) as f64);
        }
        self.broken_calls.inc_by(reply.broken_calls as u64);
    }

    pub fn encode(&self, models: &ModelsStatus) -> String {
        let mut registry = Registry::with_prefix("ruminate");
        register_counters(&mut registry, &models.stats);
        register_gauges(&mut registry, &models.stats, models.latest_info().page_tokens);
        registry.register("model_loads", "Times that a model was loaded", ConstCounter::new(models.loads));
        registry.register(
            "model_loaded",
            "1 while a model is in memory",
            ConstGauge::new(i64::from(models.is_loaded)),
        );
        registry.register(
            "broken_calls",
            "Tool calls that were cut off or beyond repair",
            self.broken_calls.clone(),
        );
        for (name, help, histogram) in [
            (
                "queue_time_seconds",
                "From a reply's arrival at the engine to its first step",
                &self.queue_time,
            ),
            ("time_to_first_token_seconds", "From that arrival to its first token", &self.first_token_time),
            ("time_per_output_token_seconds", "A reply's mean time between two tokens", &self.token_time),
        ] {
            registry.register(name, help, histogram.clone());
        }
        let mut page = String::new();
        text::encode(&mut page, &registry).expect("a string takes any text");
        page
    }
}

/// The encoder adds `_total` to a counter's name.
fn register_counters(registry: &mut Registry, stats: &Stats) {
    let family = |label, series: &[(&'static str, u64)]| {
        let family = Family::<Labels, Counter>::default();
        for &(value, count) in series {
            family.get_or_create(&[(label, value)]).inc_by(count);
        }
        family
    };
    let kinds = [("request", stats.prefill_tokens), ("prewarm", stats.prewarm_tokens)];
    registry.register("prefill_tokens", "Prompt tokens computed", family("kind", &kinds));
    let outcomes = [("finished", stats.finished), ("cancelled", stats.cancelled), ("failed", stats.failed)];
    registry.register("requests", "Replies that have ended", family("outcome", &outcomes));
    for (name, help, count) in [
        ("cached_tokens", "Prompt tokens of requests that were not computed", stats.cached_tokens),
        ("disk_tokens", "Tokens read back from the disk cache for requests", stats.disk_tokens),
        ("generated_tokens", "Tokens generated", stats.generated_tokens),
        ("draft_tokens", "Tokens that were drafted, and checked by the model", stats.draft_tokens),
        ("accepted_draft_tokens", "Drafted tokens that replies went on with", stats.accepted_draft_tokens),
        ("decoded_images", "Images that were decoded for a request, as they were new", stats.decoded_images),
        ("encoded_images", "Images that went through the vision tower", stats.encoded_images),
        ("preemptions", "Times that a reply gave up its pages, to resume later", stats.preemptions),
    ] {
        registry.register(name, help, ConstCounter::new(count));
    }
}

fn register_gauges(registry: &mut Registry, stats: &Stats, page_tokens: usize) {
    let pages = Family::<Labels, Gauge>::default();
    for (state, count) in
        [("held", stats.held_pages), ("cached", stats.cached_pages), ("free", stats.free_pages)]
    {
        pages.get_or_create(&[("state", state)]).set(count as i64);
    }
    registry.register("kv_pages", format!("Pages of {page_tokens} tokens"), pages);
    for (name, help, value) in [
        ("requests_running", "Replies being written", stats.running),
        ("requests_waiting", "Replies in the queue", stats.waiting),
        ("prewarms_pending", "Pre-warms that have not finished", stats.pending_prewarms),
        ("snapshots", "Snapshots of recurrent state that are kept in memory", stats.snapshots),
        ("ledger_bytes", "Memory taken by remembered replies", stats.ledger_bytes),
        (
            "tokenized_bytes",
            "Memory taken by the tokens of texts that may be sent again",
            stats.tokenized_bytes,
        ),
        ("feature_bytes", "Memory taken by the features of images", stats.feature_bytes),
        ("disk_bytes", "Size of the disk cache", stats.disk_bytes),
    ] {
        registry.register(name, help, ConstGauge::new(value as i64));
    }
}
