//! A model's Markdown as HTML that can run nothing and load nothing.
//!
//! Invariants:
//! - Only the elements that `sanitise` lists are written. The text chooses no attribute but a link's address and
//!   title, and a list's first number.
//! - Memory and time are linear in the text. What would expand further is left as plain text.

use pulldown_cmark::{CodeBlockKind, Event, LinkType, Options, Parser, Tag, TagEnd, html};
use pulldown_cmark_escape::{escape_href, escape_html};

/// How an address must start, in any letter case. Without its slashes, `http:` may be relative to this server.
const ALLOWED_SCHEMES: [&str; 3] = ["http://", "https://", "mailto:"];
const MAX_BYTES: usize = 256 << 10;
const MAX_DEPTH: usize = 32;
/// The parser walks all open quotes and lists at each later line. This leaves room for a rule of spaced dashes.
const MAX_MARKERS: usize = 4 * MAX_DEPTH;
/// The most events in one top-level block: enough for a table of 5,000 cells.
const MAX_BLOCK_EVENTS: usize = 1 << 14;
/// The HTML's size over the text's. A link's address is defined once, and can be used any number of times.
const MAX_GROWTH: usize = 16;
/// What any text may grow by, however short it is.
const ALLOWANCE: usize = 4 << 10;

/// Returns `None` for a text past the limits, which the page shows as it is.
pub fn to_html(text: &str) -> Option<String> {
    if text.len() > MAX_BYTES || max_table_cells(text) > text.len() + ALLOWANCE {
        return None;
    }
    if text.split(['\n', '\r']).any(|line| container_markers(line) > MAX_MARKERS) {
        return None;
    }
    let mut html = String::new();
    let mut block = Vec::new();
    let mut depth = 0;
    for event in Parser::new_ext(text, Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH) {
        depth += usize::from(matches!(event, Event::Start(_)));
        depth -= usize::from(matches!(event, Event::End(_)));
        if depth > MAX_DEPTH || block.len() > MAX_BLOCK_EVENTS {
            return None;
        }
        block.push(sanitise(event)?);
        if depth == 0 {
            html::push_html(&mut html, block.drain(..));
        }
    }
    (html.len() <= MAX_GROWTH * text.len() + ALLOWANCE).then_some(html)
}

/// Shows HTML as the text that it is, and an image as a link. Returns `None` for an element that is not allowed.
fn sanitise(event: Event) -> Option<Event> {
    Some(match event {
        Event::Html(text) | Event::InlineHtml(text) => Event::Text(text),
        Event::Start(
            Tag::Link { link_type, dest_url, title, .. } | Tag::Image { link_type, dest_url, title, .. },
        ) => {
            let scheme = if link_type == LinkType::Email { "mailto:" } else { "" };
            Event::InlineHtml(link_start_tag(&format!("{scheme}{dest_url}"), &title)?.into())
        }
        Event::End(TagEnd::Image) => Event::End(TagEnd::Link),
        // A fence's language would become a `class`.
        Event::Start(Tag::HtmlBlock | Tag::CodeBlock(_)) => {
            Event::Start(Tag::CodeBlock(CodeBlockKind::Indented))
        }
        Event::End(TagEnd::HtmlBlock) => Event::End(TagEnd::CodeBlock),
        // A column's alignment would become a `style`.
        Event::Start(Tag::Table(_)) => Event::Start(Tag::Table(Vec::new())),
        Event::Start(Tag::Heading { level, .. }) => {
            Event::Start(Tag::Heading { level, id: None, classes: Vec::new(), attrs: Vec::new() })
        }
        // In a chat, a line ends where it was ended.
        Event::SoftBreak => Event::HardBreak,
        Event::Start(Tag::Paragraph | Tag::BlockQuote(None) | Tag::List(_) | Tag::Item)
        | Event::Start(Tag::TableHead | Tag::TableRow | Tag::TableCell)
        | Event::Start(Tag::Emphasis | Tag::Strong | Tag::Strikethrough)
        | Event::End(_)
        | Event::Text(_)
        | Event::Code(_)
        | Event::HardBreak
        | Event::Rule => event,
        _ => return None,
    })
}

/// A link opens in a new tab, which learns nothing of this one. An address that is not allowed is left out.
fn link_start_tag(address: &str, title: &str) -> Option<String> {
    let has_scheme =
        |scheme: &&str| address.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme));
    let mut tag = String::from("<a ");
    if ALLOWED_SCHEMES.iter().any(has_scheme) {
        tag += "href=\"";
        escape_href(&mut tag, address).ok()?;
        tag += "\" ";
    }
    if !title.is_empty() {
        tag += "title=\"";
        escape_html(&mut tag, title).ok()?;
        tag += "\" ";
    }
    Some(tag + r#"target="_blank" rel="noopener noreferrer">"#)
}

/// How many quotes and list items a line may open.
fn container_markers(line: &str) -> usize {
    let mut markers = 0;
    for word in line.split_whitespace() {
        let rest = word.trim_start_matches('>');
        markers += word.len() - rest.len();
        match rest.trim_start_matches(|letter: char| letter.is_ascii_digit()) {
            "-" | "+" | "*" | "." | ")" => markers += 1,
            _ if rest.is_empty() => {}
            _ => break,
        }
    }
    markers
}

/// An upper bound on the cells, needed beforehand: the parser pads every row to its table's width before it gives the
/// first event. Each line counts as a row, from anything that could be a delimiter row until a blank line.
fn max_table_cells(text: &str) -> usize {
    let could_be_delimiter = |row: &str| {
        row.contains('-') && row.chars().all(|letter| letter.is_whitespace() || "|-:>".contains(letter))
    };
    let mut cells = 0;
    let mut width = 0;
    for line in text.lines() {
        if line.trim_matches([' ', '\t', '\r']).is_empty() {
            width = 0;
        }
        for row in line.split('\r') {
            if could_be_delimiter(row) {
                width = width.max(row.matches('|').count() + 1);
            }
            cells += width;
        }
    }
    cells
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_markers_that_start_a_line_count() {
        for (line, markers) in [(">>> >a > b", 4), ("\t- 12. >* 3) a - b", 5), ("1 2 3 - 4", 0), ("-----", 0)]
        {
            assert_eq!(container_markers(line), markers, "{line}");
        }
    }

    fn link(attributes: &str, text: &str) -> Option<String> {
        Some(format!("<p><a {attributes}target=\"_blank\" rel=\"noopener noreferrer\">{text}</a></p>\n"))
    }

    #[test]
    fn links_and_images_keep_only_web_and_mail_addresses() {
        let forms = |address: &str| {
            [format!("[a](<{address}>)"), format!("![a](<{address}>)"), format!("[a]\n\n[a]: <{address}>")]
        };
        for address in ["http://b.example", "HTTPS://b.example/c?d#e", "MailTo:b@c.example"] {
            for text in forms(address) {
                assert_eq!(to_html(&text), link(&format!("href=\"{address}\" "), "a"), "{text}");
            }
        }
        for address in [
            "javascript:f()",
            "jAvAsCrIpT:f()//http://",
            " javascript:f()",
            "\u{1}javascript:f()",
            "java\tscript:f()",
            "java&#10;script:f()",
            "&#106;avascript&colon;f()",
            "ht\ttp://b.example",
            "httpé://b.example",
            "vbscript:f",
            "data:text/html,b",
            "blob:http://b.example/c",
            "file:///b",
            "http:/v1/models",
            "//b.example",
            "/v1/models",
            "#b",
            "",
        ] {
            for text in forms(address) {
                assert_eq!(to_html(&text), link("", "a"), "{text}");
            }
        }
        assert_eq!(to_html("<javascript:f()>"), link("", "javascript:f()"));
        assert_eq!(to_html("<b@c.example>"), link("href=\"mailto:b@c.example\" ", "b@c.example"));
    }

    #[test]
    fn an_address_or_a_title_cannot_leave_its_attribute() {
        let text = r#"[a](<http://b.example/" onclick="f()\>> '" onclick="f()"><b>')"#;
        let address = "http://b.example/%22%20onclick=%22f()%3E";
        let title = "&quot; onclick=&quot;f()&quot;&gt;&lt;b&gt;";
        assert_eq!(to_html(text), link(&format!("href=\"{address}\" title=\"{title}\" "), "a"));
    }

    #[test]
    fn the_text_chooses_no_class_style_or_id() {
        for text in
            ["```notice\na\n```", "| a | b |\n|:-:|--:|\n| 1 | 2 |", "# a {#key .notice}", "> [!NOTE]\n> a"]
        {
            let html = to_html(text).unwrap();
            assert!(!html.contains('='), "{html}");
        }
    }
}
