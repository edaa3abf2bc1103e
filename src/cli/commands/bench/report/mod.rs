//! What the benchmark has found. [`Report`] is also the JSON that `--json` writes.
//!
//! Invariant: the user's and a server's text is only in `subject`, `provenance` and the tasks' commands. Each writer
//! escapes those, and the tables and sentences need nothing.

mod provenance;

use std::collections::BTreeMap;

use serde::Serialize;

use super::cache_test::results::{CacheResults, EventCost};
use super::cache_test::script::{self, CacheEvent};
use super::depths::DepthSpeed;
use super::depths::curve::SpeedCurve;
use super::playback::prediction::Prediction;
use super::playback::results::Policies;
use super::playback::{self, Playback};
use super::policy::BenchPolicy;
use super::tasks::results::{MeanCosts, ModeResults};
use super::tasks::verdict::Verdict;
use super::tasks::{self, TaskRun};
use crate::ThinkingMode;
use provenance::Provenance;
pub use provenance::Subject;

const FORMAT_VERSION: u32 = 1;

/// The measurements so far.
#[derive(Default)]
pub struct Findings {
    pub subject: Subject,
    pub playback: Option<Playback>,
    pub depths: Vec<DepthSpeed>,
    pub curve: Option<SpeedCurve>,
    pub cache_test: Option<CacheResults>,
    pub task_runs: Vec<TaskRun>,
}

#[derive(Default, Serialize)]
pub struct Report {
    version: u32,
    pub subject: String,
    /// False after Ctrl-C or an error.
    complete: bool,
    pub provenance: Provenance,
    pub repeats: usize,
    pub policies: Policies,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub depths: Vec<DepthSpeed>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prediction: Option<Prediction>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_test_version: Option<u32>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub events: BTreeMap<CacheEvent, EventCost>,
    #[serde(flatten)]
    pub tasks: Option<TaskReport>,
    notes: Vec<String>,
    conclusion: String,
}

#[derive(Serialize)]
pub struct TaskReport {
    #[serde(rename = "tasks")]
    pub modes: BTreeMap<BenchPolicy, ModeResults>,
    #[serde(rename = "task_differences")]
    pub differences: Option<MeanCosts>,
    #[serde(rename = "task_runs")]
    pub runs: Vec<TaskRun>,
    better_mode: Option<ThinkingMode>,
}

impl Report {
    pub fn new(findings: &Findings, complete: bool) -> Self {
        let mut report = Self {
            version: FORMAT_VERSION,
            subject: findings.subject.title(),
            complete,
            provenance: Provenance::new(&findings.subject),
            repeats: 1,
            depths: findings.depths.clone(),
            ..Self::default()
        };
        if !complete {
            report.notes.push("The benchmark was cut short, and these are its results so far.".into());
        }
        let conclusions = [
            findings.playback.as_ref().map(|playback| report.add_session(playback, findings.curve.as_ref())),
            findings.cache_test.as_ref().and_then(|results| report.add_cache_test(results)),
            (!findings.task_runs.is_empty()).then(|| report.add_tasks(&findings.task_runs)),
        ];
        report.conclusion = conclusions.into_iter().flatten().collect::<Vec<_>>().join(" ");
        report
    }

    pub fn is_empty(&self) -> bool {
        self.policies.is_empty() && self.depths.is_empty() && self.events.is_empty() && self.tasks.is_none()
    }

    /// Each task's command, by its number.
    pub fn commands(&self) -> BTreeMap<usize, &str> {
        self.tasks.iter().flat_map(|tasks| &tasks.runs).map(|run| (run.task, &*run.command)).collect()
    }

    pub fn sentences(&self) -> impl Iterator<Item = String> {
        self.notes.iter().chain([&self.conclusion]).filter(|text| !text.is_empty()).cloned()
    }

    /// Each of these three returns its conclusion.
    fn add_session(&mut self, playback: &Playback, curve: Option<&SpeedCurve>) -> String {
        self.policies = playback.results();
        self.repeats = playback.repeats();
        self.notes.extend(playback.notes(&self.policies));
        self.prediction = curve.and_then(|curve| Prediction::new(playback, curve));
        if let Some(prediction) = &self.prediction {
            self.notes.extend(prediction.notes());
            return prediction.conclusion();
        }
        if curve.is_some() {
            self.notes.push("It takes two `--depths` or more to predict the session's time.".into());
        }
        playback::verdict::conclude(playback, &self.policies)
    }

    fn add_cache_test(&mut self, results: &CacheResults) -> Option<String> {
        self.cache_test_version = Some(script::VERSION);
        self.events = results.events();
        self.notes.extend(results.notes());
        results.conclusion()
    }

    fn add_tasks(&mut self, runs: &[TaskRun]) -> String {
        let Verdict { better_mode, text } = Verdict::new(runs);
        if self.policies.is_empty() {
            self.repeats = runs.chunk_by(|one, next| one.seed == next.seed).count();
        }
        self.notes.extend(tasks::verdict::notes(runs));
        self.tasks = Some(TaskReport {
            modes: tasks::results::by_mode(runs),
            differences: tasks::results::differences(&tasks::results::pairs(runs)),
            runs: runs.to_vec(),
            better_mode,
        });
        text
    }
}
