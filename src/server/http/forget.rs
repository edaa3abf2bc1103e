//! `DELETE /cache`. Without a salt it forgets the most, so a request that may have meant to name one is refused.

use std::io;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};

use super::upload;
use crate::server::app::App;
use crate::server::error::{ApiError, Result};
use crate::server::settings::keys::Tenant;
use crate::server::store::{StoreOwner, StoreScope};
use crate::{Error, Runtime};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ForgetQuery {
    cache_salt: Option<String>,
}

pub async fn forget(
    State(app): State<Arc<App>>,
    Extension(tenant): Extension<Tenant>,
    query: std::result::Result<Query<ForgetQuery>, QueryRejection>,
    body: Body,
) -> Result<Json<Value>> {
    let refuse = |problem| ApiError::invalid("cache_salt", format_args!("{problem}; nothing was forgotten"));
    let Query(query) = query.map_err(|_| refuse("is the only parameter of this route, and may come once"))?;
    if !upload::receive(body, &app.settings.limits).await?.is_empty() {
        return Err(refuse("goes in the query, as this route takes no body"));
    }
    app.runtime()?;

    // Once the work has begun, it goes on to its end even if the client hangs up.
    let shared = app.clone();
    let work = move || {
        let salt = query.cache_salt.and_then(|asked| tenant.salt(Some(&asked)));
        forget_everywhere(&shared, shared.runtime()?, tenant, salt.as_deref()).map_err(not_deleted)
    };
    app.pools.forgetting.run(work).await??;
    Ok(Json(json!({"object": "cache", "deleted": true})))
}

fn forget_everywhere(app: &App, runtime: &Runtime, tenant: Tenant, salt: Option<&str>) -> io::Result<()> {
    let scope =
        salt.map_or(StoreScope::of_tenant(tenant), |salt| StoreScope::Salt(StoreOwner::new(Some(salt))));
    // A request that is being read may have taken a stored history. No later one can, and it is forgotten below.
    _ = app.store.forget(scope);
    app.arrivals.wait_for_earlier(tenant);

    let stored = app.store.forget(scope);
    let cached = match (salt, tenant.name()) {
        (Some(salt), _) => runtime.forget_salt(salt),
        (None, Some(owner)) => runtime.forget_owner(&owner),
        (None, None) => runtime.forget_all(),
    };
    stored.and(cached)
}

fn not_deleted(cause: io::Error) -> ApiError {
    let cause = match cause.downcast::<Error>() {
        Ok(stopped) => return stopped.into(),
        Err(cause) => cause,
    };
    let message = format!(
        "files in the cache folder could not be deleted ({cause}); check its permissions, and send the request again"
    );
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "not_deleted", message)
}
