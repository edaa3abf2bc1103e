//! The results as terminal tables.

use comfy_table::{CellAlignment, Table};

use super::{Results, Spread, Totals};
use crate::cli::shared::terminal::{printable, table};

pub fn render(results: &Results) -> String {
    let mut sections = vec![printable(&results.subject)];
    for (policy, totals) in &results.policies {
        let turns = (1..).zip(&totals.turns).map(|(number, turn): (u32, _)| (number.to_string(), turn));
        sections.push(format!("{}\n{}", policy.label(), rows("turn", turns, results.repeats)));
    }
    let totals = results.policies.iter().map(|(policy, totals)| (policy.label().to_owned(), &totals.total));
    sections.push(format!("in total\n{}", rows("policy", totals, results.repeats)));
    sections.extend(results.notes.iter().chain([&results.conclusion]).cloned());
    sections.join("\n\n") + "\n"
}

fn rows<'a>(title: &str, rows: impl Iterator<Item = (String, &'a Totals)>, repeats: usize) -> Table {
    let spread = |Spread { median, min, max }: Spread, digits: usize| match repeats {
        1 => format!("{median:.digits$}"),
        _ => format!("{median:.digits$} ±{:.digits$}", (max - min) / 2.0),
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
        let counts = [row.context_tokens, row.computed_tokens, row.cached_tokens, row.prewarm_tokens]
            .map(|count| count.to_string());
        let times = [
            spread(row.first_token_seconds, 3),
            spread(row.decode_tokens_per_second, 1),
            spread(row.total_seconds, 2),
        ];
        let memory = row.kv_bytes.map_or("-".into(), |bytes| format!("{:.1}", bytes as f64 / 1e6));
        table.add_row([label].into_iter().chain(counts).chain(times).chain([memory]).collect::<Vec<_>>());
    }
    table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table
}
