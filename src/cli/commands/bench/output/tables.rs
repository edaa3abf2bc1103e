//! The results as tables, which read in a terminal and as Markdown.

use comfy_table::{CellAlignment, Table};

use crate::cli::commands::bench::playback::prediction::Prediction;
use crate::cli::commands::bench::playback::results::Totals;
use crate::cli::commands::bench::report::{Report, TaskReport};
use crate::cli::commands::bench::statistics::{Estimate, Spread};
use crate::cli::commands::bench::tasks::Outcome;
use crate::cli::commands::bench::tasks::results::MeanCosts;
use crate::cli::shared::terminal::table;

const UNKNOWN: &str = "-";

/// Each table with its title.
pub fn all(report: &Report) -> Vec<(String, Table)> {
    let mut tables = Vec::new();
    for (policy, totals) in &report.policies {
        let turns = (1..).zip(&totals.turns).map(|(number, turn): (u32, _)| (number.to_string(), turn));
        tables.push((policy.label().into(), session("turn", turns, report.repeats)));
    }
    let totals = report.policies.iter().map(|(policy, totals)| (policy.label().to_owned(), &totals.total));
    tables.push(("in total".into(), session("policy", totals, report.repeats)));
    tables.push(("speed by depth".into(), depths(report)));
    if let Some(prediction) = &report.prediction {
        tables.push(("prediction, from the counts and the speed by depth".into(), predicted(prediction)));
    }
    if let Some(version) = report.cache_test_version {
        tables.push((format!("cache test, version {version}"), events(report)));
    }
    if let Some(tasks) = &report.tasks {
        tables.push(("passes".into(), passes(tasks)));
        tables.push(("the mean run, with 95% confidence intervals".into(), task_costs(tasks)));
    }
    tables.retain(|(_, table)| !table.is_empty());
    for (_, table) in &mut tables {
        table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    }
    tables
}

fn or_unknown<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or(UNKNOWN.into(), show)
}

fn session<'a>(title: &str, rows: impl Iterator<Item = (String, &'a Totals)>, repeats: usize) -> Table {
    let spread = |spread: Option<Spread>, digits: usize| {
        or_unknown(spread, |Spread { median, min, max }| match repeats {
            1 => format!("{median:.digits$}"),
            _ => format!("{median:.digits$} ±{:.digits$}", (max - min) / 2.0),
        })
    };
    let mut table = table([
        title,
        "context",
        "computed",
        "cached",
        "pre-warmed",
        "first token s",
        "decode tok/s",
        "total s",
        "KV MB",
    ]);
    for (label, row) in rows {
        table.add_row([
            label,
            row.context_tokens.to_string(),
            row.computed_tokens.to_string(),
            row.cached_tokens.to_string(),
            row.prewarm_tokens.to_string(),
            spread(row.first_token_seconds, 3),
            spread(row.decode_tokens_per_second, 1),
            spread(row.total_seconds, 2),
            or_unknown(row.kv_bytes, |bytes| format!("{:.1}", bytes as f64 / 1e6)),
        ]);
    }
    table
}

fn depths(report: &Report) -> Table {
    let mut table = table(["depth", "prefill tok/s", "decode tok/s"]);
    for speed in &report.depths {
        table.add_row([
            speed.depth.to_string(),
            format!("{:.1}", speed.prefill_tokens_per_second),
            or_unknown(speed.decode_tokens_per_second, |speed| format!("{speed:.1}")),
        ]);
    }
    table
}

fn predicted(prediction: &Prediction) -> Table {
    let mut table = table(["policy", "first token s", "total s"]);
    for (policy, predicted) in &prediction.policies {
        table.add_row([
            policy.label().to_owned(),
            format!("{:.1}", predicted.total.first_token_seconds),
            format!("{:.1}", predicted.total.total_seconds),
        ]);
    }
    table
}

fn events(report: &Report) -> Table {
    let mut table = table(["event", "prompt", "new", "computed", "needless", "first token s"]);
    for (event, cost) in &report.events {
        table.add_row([
            event.label().to_owned(),
            cost.prompt_tokens.to_string(),
            cost.new_tokens.to_string(),
            or_unknown(cost.computed_tokens, |count| count.to_string()),
            or_unknown(cost.needless_tokens, |count| count.to_string()),
            format!("{:.2}", cost.first_token_seconds),
        ]);
    }
    table
}

fn passes(tasks: &TaskReport) -> Table {
    let mut table = table(["task"].into_iter().chain(tasks.modes.keys().map(|mode| mode.label())));
    let last = tasks.runs.iter().map(|run| run.task).max().unwrap_or(0);
    for task in (1..=last).filter(|_| last > 1) {
        let cells = tasks.modes.keys().map(|&mode| {
            let runs = tasks.runs.iter().filter(|run| run.task == task && run.mode == mode);
            format!(
                "{} of {}",
                runs.clone().filter(|run| run.outcome == Outcome::Passed).count(),
                runs.count()
            )
        });
        table.add_row([task.to_string()].into_iter().chain(cells));
    }
    let cells = tasks.modes.values().map(|mode| {
        let [low, high] = mode.pass_rate.interval.unwrap_or([0.0, 1.0]).map(|share| 100.0 * share);
        format!("{} of {} ({low:.0}% to {high:.0}%)", mode.passes, mode.runs)
    });
    table.add_row(["all, with a 95% interval".to_owned()].into_iter().chain(cells));
    table
}

fn task_costs(tasks: &TaskReport) -> Table {
    let estimate = |estimate: Estimate, digits: usize| match estimate.margin() {
        Some(margin) => format!("{:.digits$} ±{margin:.digits$}", estimate.mean),
        None => format!("{:.digits$}", estimate.mean),
    };
    let modes = tasks.modes.iter().map(|(mode, results)| (mode.label(), &results.per_run));
    let difference = tasks.differences.iter().map(|costs| ("difference, by pair", costs));
    let mut table =
        table(["mode", "requests", "reasoning tokens", "computed", "pre-warmed", "tool calls", "seconds"]);
    for (label, MeanCosts { counts, seconds }) in modes.chain(difference) {
        table.add_row([
            label.to_owned(),
            estimate(counts.requests, 1),
            estimate(counts.reasoning_tokens, 0),
            estimate(counts.computed_tokens, 0),
            estimate(counts.prewarm_tokens, 0),
            estimate(counts.tool_calls, 1),
            estimate(*seconds, 2),
        ]);
    }
    table
}
