//! The results as Markdown. Text from outside is set as code, so it makes no markup, link or mention.

use super::tables;
use crate::cli::commands::bench::report::Report;
use crate::cli::shared::terminal::printable;

pub fn render(report: &Report) -> String {
    let provenance = &report.provenance;
    let subject = &provenance.subject;
    let machine = if subject.url.is_some() { "Client's machine" } else { "Machine" };
    let facts = [
        ("Model", Some(&*subject.model)),
        ("Device", subject.device.as_deref()),
        ("Server", subject.server.as_deref()),
        ("Address", subject.url.as_deref()),
        (machine, Some(&provenance.machine)),
        ("Version of ruminate", Some(provenance.ruminate_version)),
        ("Date", Some(&provenance.date)),
    ];
    let facts = facts.into_iter().filter_map(|(name, text)| Some(format!("- {name}: {}", code_span(text?))));
    let commands =
        report.commands().into_iter().map(|(task, command)| format!("- Task {task}: {}", code_span(command)));

    let mut blocks = vec![
        "# ruminate bench".to_owned(),
        facts.chain(commands).collect::<Vec<_>>().join("\n"),
        code_block(&provenance.command),
    ];
    blocks.extend(report.sentences());
    for (title, table) in tables::all(report) {
        blocks.push(format!("## {}{}\n\n{table}", title[..1].to_uppercase(), &title[1..]));
    }
    blocks.join("\n\n") + "\n"
}

/// More backticks than any run of them in the text.
fn fence(text: &str, at_least: usize) -> String {
    let longest = text.split(|letter| letter != '`').map(str::len).max().unwrap_or(0);
    "`".repeat(at_least.max(longest + 1))
}

fn code_span(text: &str) -> String {
    let text = printable(text).replace('\n', " ");
    let fence = fence(&text, 1);
    let gap = if fence.len() > 1 || text.is_empty() { " " } else { "" };
    format!("{fence}{gap}{text}{gap}{fence}")
}

fn code_block(text: &str) -> String {
    let text = printable(text);
    let fence = fence(&text, 3);
    format!("{fence}sh\n{text}\n{fence}")
}

#[cfg(test)]
mod tests {
    use pulldown_cmark::{Event, Options, Parser, Tag};

    use super::*;

    #[test]
    fn any_text_stays_text() {
        let pieces = [
            "`", "```", "\n", "\r", "\n\n", " ", "\\", "|", "<b>", "[a](b)", "# ", "*a*", "&amp;", "\u{1b}",
            "~~~", "a",
        ];
        let words = |text: &str| printable(text).split_whitespace().collect::<String>();
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..2000 {
            let text: String = (0..rng.usize(..8)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            for markdown in [format!("- {}", code_span(&text)), code_block(&text)] {
                let mut shown = String::new();
                for event in Parser::new_ext(&markdown, Options::all()) {
                    match event {
                        Event::Code(text) | Event::Text(text) => shown += &text,
                        Event::Start(Tag::List(_) | Tag::Item | Tag::CodeBlock(_)) | Event::End(_) => {}
                        other => panic!("{markdown:?} has {other:?}"),
                    }
                }
                assert_eq!(words(&shown), words(&text), "{markdown:?}");
            }
        }
    }
}
