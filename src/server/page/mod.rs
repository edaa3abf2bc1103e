//! The chat page: its files, which are in the binary, and the rendering of its Markdown.

mod markdown;

use axum::Router;
use axum::http::header;
use axum::routing::get;
use serde_json::json;

use crate::server::app::App;
use crate::server::error::Result;
use crate::server::json::raw;
use crate::server::reply::action::RouteAction;
use crate::server::request::field::JsonField;

/// Only the page's own files run or load, whatever a model writes.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Each file's path, content type and text.
const FILES: [(&str, &str, &str); 14] = [
    ("/", "text/html; charset=utf-8", include_str!("assets/index.html")),
    ("/page/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("assets/style.css")),
    ("/page/api.js", SCRIPT, include_str!("assets/api.js")),
    ("/page/branches.js", SCRIPT, include_str!("assets/branches.js")),
    ("/page/chat.js", SCRIPT, include_str!("assets/chat.js")),
    ("/page/dom.js", SCRIPT, include_str!("assets/dom.js")),
    ("/page/forgetting.js", SCRIPT, include_str!("assets/forgetting.js")),
    ("/page/main.js", SCRIPT, include_str!("assets/main.js")),
    ("/page/markdown.js", SCRIPT, include_str!("assets/markdown.js")),
    ("/page/monitor.js", SCRIPT, include_str!("assets/monitor.js")),
    ("/page/storage.js", SCRIPT, include_str!("assets/storage.js")),
    ("/page/store.js", SCRIPT, include_str!("assets/store.js")),
    ("/page/turn.js", SCRIPT, include_str!("assets/turn.js")),
];

/// The page's files hold nothing private, and need no key: the page is where a user enters it.
pub fn files<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new(), |router, (path, content_type, text)| {
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}

pub fn render(_: &App, body: &JsonField) -> Result<RouteAction> {
    let html = markdown::to_html(body.get("text").required_text()?);
    Ok(RouteAction::Json(raw(&json!({"html": html}))))
}
