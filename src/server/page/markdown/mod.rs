//! A model's Markdown as HTML that can run nothing and load nothing.
//!
//! Invariants:
//! - Only the elements that `sanitise` lists are written, and MathML. The text chooses no attribute but a link's
//!   address and title, a list's first number, a column's alignment and a formula's layout.
//! - Memory and time are linear in the text. What would expand further is left as plain text.

mod code;
mod limits;
mod math;
#[cfg(test)]
mod tests;

use linkify::{LinkFinder, LinkKind};
use pulldown_cmark::{CodeBlockKind, Event, LinkType, Options, Parser, Tag, TagEnd, TextMergeStream, html};
use pulldown_cmark_escape::{escape_href, escape_html};

use code::Highlighter;
use limits::{ALLOWANCE, MAX_DEPTH};
use math::{Formulas, Piece};

const SYNTAX: Options = Options::ENABLE_TABLES.union(Options::ENABLE_STRIKETHROUGH);
/// How an address must start, in any letter case. Without its slashes, `http:` may be relative to this server.
const ALLOWED_SCHEMES: [&str; 3] = ["http://", "https://", "mailto:"];
/// The most events in one top-level block: enough for a table of 5,000 cells.
const MAX_BLOCK_EVENTS: usize = 1 << 14;
/// The HTML's size over the text's. A link's address is defined once, and can be used any number of times.
const MAX_GROWTH: usize = 16;

/// Returns `None` for a text past the limits, which the page shows as it is. Colouring code is slow, so a reply that
/// is still being written goes without.
pub fn to_html(text: &str, colours_code: bool) -> Option<String> {
    if !limits::may_parse(text) {
        return None;
    }
    let (formulas, marked) = Formulas::take_from(text, SYNTAX);
    if !limits::may_parse(&marked) {
        return None;
    }
    let mut writer =
        TextWriter { formulas, highlighter: colours_code.then(Highlighter::new), language: None, links: 0 };
    let mut html = String::new();
    let mut block = Vec::new();
    let mut depth = 0;
    for event in TextMergeStream::new(Parser::new_ext(&marked, SYNTAX)) {
        depth += usize::from(matches!(event, Event::Start(_)));
        depth -= usize::from(matches!(event, Event::End(_)));
        if depth > MAX_DEPTH || block.len() > MAX_BLOCK_EVENTS {
            return None;
        }
        block.push(match event {
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => {
                Event::InlineHtml(writer.html(&text)?.into())
            }
            Event::Code(text) => Event::Code(writer.formulas.put_back(&text).into()),
            event => sanitise(writer.follow(event))?,
        });
        if depth == 0 {
            html::push_html(&mut html, block.drain(..));
        }
    }
    (html.len() <= MAX_GROWTH * text.len() + ALLOWANCE).then_some(html)
}

/// Escapes all text, HTML included, and marks up the code, formulas and bare addresses in it.
struct TextWriter<'a> {
    formulas: Formulas<'a>,
    highlighter: Option<Highlighter>,
    /// The language of the open code block, which may be empty.
    language: Option<String>,
    /// How many links and images are open.
    links: usize,
}

impl TextWriter<'_> {
    fn follow<'e>(&mut self, event: Event<'e>) -> Event<'e> {
        match &event {
            Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))) => {
                self.language = Some(language.to_string())
            }
            Event::Start(Tag::CodeBlock(_) | Tag::HtmlBlock) => self.language = Some(String::new()),
            Event::End(TagEnd::CodeBlock | TagEnd::HtmlBlock) => self.language = None,
            Event::Start(Tag::Link { .. } | Tag::Image { .. }) => self.links += 1,
            Event::End(TagEnd::Link | TagEnd::Image) => self.links -= 1,
            _ => {}
        }
        event
    }

    fn html(&mut self, text: &str) -> Option<String> {
        let mut html = String::new();
        if let Some(language) = &self.language {
            let code = self.formulas.put_back(text);
            let coloured =
                self.highlighter.as_mut().and_then(|highlighter| highlighter.html(&code, language));
            return coloured.or_else(|| escape_html(&mut html, &code).ok().map(|()| html));
        }
        for piece in self.formulas.pieces(text) {
            match piece {
                Piece::Formula(formula) if let Some(mathml) = formula.to_mathml() => html += &mathml,
                Piece::Formula(formula) => escape_html(&mut html, formula.source).ok()?,
                Piece::Text(text) if self.links > 0 => escape_html(&mut html, text).ok()?,
                Piece::Text(text) => write_with_links(&mut html, text)?,
            }
        }
        Some(html)
    }
}

fn write_with_links(html: &mut String, text: &str) -> Option<()> {
    for span in LinkFinder::new().kinds(&[LinkKind::Url]).spans(text) {
        let is_link = span.kind().is_some() && is_allowed(span.as_str());
        if is_link {
            *html += &link_start_tag(span.as_str(), "")?;
        }
        escape_html(&mut *html, span.as_str()).ok()?;
        if is_link {
            *html += "</a>";
        }
    }
    Some(())
}

/// Shows an image as a link. Returns `None` for an element that is not allowed.
fn sanitise(event: Event) -> Option<Event> {
    Some(match event {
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
        Event::Start(Tag::Heading { level, .. }) => {
            Event::Start(Tag::Heading { level, id: None, classes: Vec::new(), attrs: Vec::new() })
        }
        // In a chat, a line ends where it was ended.
        Event::SoftBreak => Event::HardBreak,
        Event::Start(Tag::Paragraph | Tag::BlockQuote(None) | Tag::List(_) | Tag::Item)
        | Event::Start(Tag::Table(_) | Tag::TableHead | Tag::TableRow | Tag::TableCell)
        | Event::Start(Tag::Emphasis | Tag::Strong | Tag::Strikethrough)
        | Event::End(_)
        | Event::HardBreak
        | Event::Rule => event,
        _ => return None,
    })
}

fn is_allowed(address: &str) -> bool {
    let has_scheme =
        |scheme: &&str| address.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme));
    ALLOWED_SCHEMES.iter().any(has_scheme)
}

/// A link opens in a new tab, which learns nothing of this one. An address that is not allowed is left out.
fn link_start_tag(address: &str, title: &str) -> Option<String> {
    let mut tag = String::from("<a ");
    if is_allowed(address) {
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
