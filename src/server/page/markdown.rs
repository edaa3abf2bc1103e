//! A model's Markdown as HTML that can run nothing and load nothing.

use std::sync::LazyLock;

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd, html};

const MAX_BYTES: usize = 256 << 10;
/// Sanitising takes time in proportion to the depth, for each element.
const MAX_DEPTH: usize = 32;

static SANITISER: LazyLock<ammonia::Builder> = LazyLock::new(|| {
    let mut sanitiser = ammonia::Builder::default();
    sanitiser.rm_tags(["img"]);
    sanitiser.url_schemes(["http", "https", "mailto"].into());
    sanitiser.url_relative(ammonia::UrlRelative::Deny);
    sanitiser.set_tag_attribute_value("a", "target", "_blank");
    sanitiser
});

/// `None` for a text past the limits, which the page shows as it is.
pub fn to_html(text: &str) -> Option<String> {
    if text.len() > MAX_BYTES {
        return None;
    }
    let mut events = Vec::new();
    let mut depth = 0;
    for event in Parser::new_ext(text, Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH) {
        depth += usize::from(matches!(event, Event::Start(_)));
        depth -= usize::from(matches!(event, Event::End(_)));
        if depth > MAX_DEPTH {
            return None;
        }
        events.push(inert(event));
    }
    let mut unchecked = String::new();
    html::push_html(&mut unchecked, events.into_iter());
    Some(SANITISER.clean(&unchecked).to_string())
}

/// Shows HTML as the text that it is, and an image as a link. The sanitiser would drop both without a trace.
fn inert(event: Event) -> Event {
    match event {
        Event::Html(text) | Event::InlineHtml(text) => Event::Text(text),
        Event::Start(Tag::HtmlBlock) => Event::Start(Tag::CodeBlock(CodeBlockKind::Indented)),
        Event::End(TagEnd::HtmlBlock) => Event::End(TagEnd::CodeBlock),
        Event::Start(Tag::Image { link_type, dest_url, title, id }) => {
            Event::Start(Tag::Link { link_type, dest_url, title, id })
        }
        Event::End(TagEnd::Image) => Event::End(TagEnd::Link),
        // In a chat, a line ends where it was ended.
        Event::SoftBreak => Event::HardBreak,
        event => event,
    }
}
