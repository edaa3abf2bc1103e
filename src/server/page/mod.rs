//! The chat page: its files, which are in the binary, and the rendering of its Markdown.

mod markdown;

use axum::Router;
use axum::http::header;
use axum::routing::get;

pub use markdown::to_html;

/// Only the page's own files run or load, whatever a model writes. Formulas and columns need `style` attributes, and
/// attached images are data URLs.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
                      connect-src 'self'; style-src-attr 'unsafe-inline'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! scripts {
    ($($name:literal),*) => {
        [$((concat!("/page/", $name, ".js"), SCRIPT, include_str!(concat!("assets/", $name, ".js")))),*]
    };
}

/// A file's path, content type and text.
type File = (&'static str, &'static str, &'static str);

const DOCUMENTS: &[File] = &[
    ("/", "text/html; charset=utf-8", include_str!("assets/index.html")),
    ("/page/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("assets/style.css")),
];
const SCRIPTS: &[File] = &scripts! {
    "api", "attachments", "branches", "chat", "chat-list", "chat-settings", "composer", "dom", "forgetting", "main",
    "markdown", "messages", "models", "monitor", "pictures", "question", "storage", "store", "transfer", "turn"
};

/// The page's files hold nothing private, and need no key: the page is where a user enters it.
pub fn files<S: Clone + Send + Sync + 'static>() -> Router<S> {
    DOCUMENTS.iter().chain(SCRIPTS).fold(Router::new(), |router, &(path, content_type, text)| {
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}
