//! `POST /page/markdown`, which needs no model.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use serde_json::{Value, json};

use super::upload;
use crate::server::app::App;
use crate::server::error::Result;
use crate::server::page;
use crate::server::request::field::JsonField;

pub async fn render(State(app): State<Arc<App>>, body: Body) -> Result<Json<Value>> {
    let limits = app.settings.limits;
    let bytes = upload::receive(body, &limits).await?;
    let work = move || {
        let (body, _) = limits.parse(&bytes)?;
        let body = JsonField::new(&body, "");
        let html = page::to_html(body.get("text").required_text()?, body.get("highlight").is_set()?);
        Ok(Json(json!({"html": html})))
    };
    app.pools.page.run(work).await?
}
