//! Colours code, with a few classes that the page's style sheet knows.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pulldown_cmark_escape::escape_html;
use syntect::easy::ScopeRegionIterator;
use syntect::parsing::{ParseState, Scope, ScopeStack, SyntaxSet};
use syntect::util::LinesWithEndings;

/// Each kind of scope, with its class. The first that fits counts, and an empty class is plain.
const CLASSES: [(&str, &str); 11] = [
    ("comment", "comment"),
    ("string", "string"),
    ("constant", "constant"),
    ("keyword.operator", ""),
    ("keyword", "keyword"),
    ("storage", "keyword"),
    ("entity", "name"),
    ("support", "name"),
    ("variable.function", "name"),
    ("markup.inserted", "string"),
    ("markup.deleted", "keyword"),
];
/// The syntaxes' patterns may backtrack, so a longer line, or code past this time, stays plain.
const MAX_LINE_BYTES: usize = 1000;
const MAX_TIME: Duration = Duration::from_secs(2);
/// A syntax's patterns are compiled as they are needed, and take tens of megabytes. They are kept while answers follow
/// each other closely, as when a chat is opened.
const KEPT_FOR: Duration = Duration::from_secs(5);

static RECENT: Mutex<Option<Arc<SyntaxSet>>> = Mutex::new(None);

/// Colours the code of one text.
pub struct Highlighter {
    syntaxes: Option<Arc<SyntaxSet>>,
    deadline: Instant,
}

impl Highlighter {
    pub fn new() -> Self {
        Self { syntaxes: None, deadline: Instant::now() + MAX_TIME }
    }

    /// `fence` is what follows the opening fence. Gives `None` for code that is to stay plain.
    pub fn html(&mut self, code: &str, fence: &str) -> Option<String> {
        let language =
            fence.split([' ', ',', ':', '{']).next().filter(|name| !name.is_empty())?.to_lowercase();
        let language = match language.as_str() {
            "shell" | "console" => "sh",
            "jsx" => "tsx",
            "csharp" => "cs",
            "golang" => "go",
            other => other,
        };
        let syntaxes = &**self.syntaxes.get_or_insert_with(recent_syntaxes);
        let mut parser = ParseState::new(syntaxes.find_syntax_by_token(language)?);
        let classes: Vec<_> =
            CLASSES.iter().filter_map(|&(kind, class)| Some((Scope::new(kind).ok()?, class))).collect();
        let class_of = |scope: &Scope| {
            classes.iter().find(|(kind, _)| kind.is_prefix_of(*scope)).map(|&(_, class)| class)
        };
        let mut scopes = ScopeStack::new();
        let mut html = String::new();
        let mut open = "";
        for line in LinesWithEndings::from(code) {
            if line.len() > MAX_LINE_BYTES || Instant::now() > self.deadline {
                return None;
            }
            let changes = parser.parse_line(line, syntaxes).ok()?;
            for (text, change) in ScopeRegionIterator::new(&changes, line) {
                scopes.apply(change).ok()?;
                if !text.is_empty() {
                    let class = scopes.as_slice().iter().rev().find_map(class_of).unwrap_or_default();
                    switch_class(&mut html, &mut open, class);
                    escape_html(&mut html, text).ok()?;
                }
            }
        }
        switch_class(&mut html, &mut open, "");
        Some(html)
    }
}

fn switch_class(html: &mut String, open: &mut &'static str, class: &'static str) {
    if *open == class {
        return;
    }
    if !open.is_empty() {
        *html += "</span>";
    }
    if !class.is_empty() {
        *html += &format!("<span class=\"{class}\">");
    }
    *open = class;
}

fn recent_syntaxes() -> Arc<SyntaxSet> {
    let mut recent = RECENT.lock();
    if let Some(syntaxes) = &*recent {
        return syntaxes.clone();
    }
    let syntaxes = Arc::new(two_face::syntax::extra_newlines());
    let expiry = std::thread::Builder::new().name("syntaxes".into()).spawn(|| {
        std::thread::sleep(KEPT_FOR);
        *RECENT.lock() = None;
    });
    if expiry.is_ok() {
        *recent = Some(syntaxes.clone());
    }
    syntaxes
}
