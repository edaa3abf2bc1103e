//! What an operator sees: a log line for each request, the open requests, and Prometheus metrics.

pub mod arrivals;
pub mod metrics;
pub mod request_log;
pub mod watcher;
