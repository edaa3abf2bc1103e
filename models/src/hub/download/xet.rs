//! Reads a file from Xet, the store that keeps the hub's large files in chunks.
//!
//! hf-hub's own Xet session sends telemetry unless the environment forbids it, so this one is ours.

use std::ops::Range;

use bytes::Bytes;
use futures_util::Stream;
use reqwest::header::HeaderMap;
use tokio::runtime::Handle;
use xet::XetError;
use xet::xet_session::{XetConfig, XetFileInfo, XetSessionBuilder};

use crate::hub::env;

/// `token_url` is where the hub grants access to the store, to a request with these headers.
pub async fn read(
    token_url: String,
    headers: HeaderMap,
    file: XetFileInfo,
    range: Range<u64>,
) -> Result<impl Stream<Item = Result<Bytes, XetError>>, XetError> {
    let mut config = XetConfig::new();
    config.telemetry.enabled = false;
    // The caller goes on over HTTP, which is better than waiting here.
    config.client.retry_max_attempts = 1;
    let session = XetSessionBuilder::new_with_config(config)
        .with_tokio_handle(Handle::current())
        .with_cache_dir(env::home().join("xet"))
        .build()?;
    let group =
        session.new_download_stream_group()?.with_token_refresh_url(token_url, headers).build().await?;
    let download = group.download_stream(file, Some(range)).await?;
    // The download lasts only as long as its group and its session.
    Ok(futures_util::stream::try_unfold((download, group, session), |mut state| async move {
        Ok(state.0.next().await?.map(|bytes| (bytes, state)))
    }))
}
