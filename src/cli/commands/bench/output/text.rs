//! The results for a terminal.

use super::tables;
use crate::cli::commands::bench::report::Report;
use crate::cli::shared::terminal::printable;

pub fn render(report: &Report) -> String {
    let commands = report.commands().into_iter().map(|(task, command)| format!("task {task}: {command}"));
    let head: Vec<String> = [report.subject.clone()].into_iter().chain(commands).collect();
    let mut blocks = vec![printable(&head.join("\n"))];
    blocks.extend(tables::all(report).into_iter().map(|(title, table)| format!("{title}\n{table}")));
    blocks.extend(report.sentences());
    blocks.retain(|block| !block.is_empty());
    blocks.join("\n\n") + "\n"
}
