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
use crate::Error;
use crate::server::app::App;
use crate::server::error::{ApiError, Result};
use crate::server::settings::keys::Tenant;
use crate::server::store::{StoreOwner, StoreScope};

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
    app.models.check_open()?;

    // Once the work has begun, it goes on to its end even if the client hangs up.
    let salt = query.cache_salt.and_then(|asked| tenant.salt(Some(&asked)));
    tokio::spawn(forget_everywhere(app, tenant, salt)).await.map_err(ApiError::internal)??;
    Ok(Json(json!({"object": "cache", "deleted": true})))
}

async fn forget_everywhere(app: Arc<App>, tenant: Tenant, salt: Option<String>) -> Result<()> {
    let of_salt = |salt: &str| StoreScope::Salt(StoreOwner::new(Some(salt)));
    let scope = salt.as_deref().map_or(StoreScope::of_tenant(tenant), of_salt);
    let shared = app.clone();
    let forget_stored = move || {
        // A request that is being read may have taken a stored history. No later one can, and it is forgotten below.
        _ = shared.store.forget(scope);
        shared.arrivals.wait_for_earlier(tenant);
        shared.store.forget(scope)
    };
    let stored = app.pools.arrivals.run(forget_stored).await?;

    // The lease comes only now, as one of those requests may have waited for a switch. Any model's runtime forgets
    // what the others stored.
    let runtime = app.models.lease(None).await?;
    let forget_cached = move || match (salt, tenant.name()) {
        (Some(salt), _) => runtime.forget_salt(&salt),
        (None, Some(owner)) => runtime.forget_owner(&owner),
        (None, None) => runtime.forget_all(),
    };
    stored.and(app.pools.forgetting.run(forget_cached).await?).map_err(not_deleted)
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
