//! Models from the Hugging Face hub.

use std::path::PathBuf;

use hf_hub::api::sync::ApiBuilder;

use crate::error::{Error, Result};

/// The path of `OWNER/REPO/FILE` in the hub's standard cache, where it is downloaded if it is not there yet.
///
/// `HF_HOME` and `HF_HUB_CACHE` move that cache, and `HF_ENDPOINT` names a mirror.
pub fn fetch(name: &str) -> Result<PathBuf> {
    let is_plain = |part: &str| !matches!(part, "" | "." | "..") && !part.contains(['\\', '?', '#']);
    let (true, &[owner, repository, file]) =
        (name.split('/').all(is_plain), &name.splitn(3, '/').collect::<Vec<_>>()[..])
    else {
        return Err(Error::InvalidInput(format!("{name:?} is not OWNER/REPO/FILE")));
    };
    let builder = ApiBuilder::from_env().with_progress(false);
    let builder =
        std::env::var_os("HF_HUB_CACHE").into_iter().map(PathBuf::from).fold(builder, ApiBuilder::with_cache_dir);
    let path = builder.build().and_then(|hub| hub.model(format!("{owner}/{repository}")).get(file));
    path.map_err(|cause| Error::Io {
        path: format!("hf:{name}").into(),
        cause: std::io::Error::other(cause.to_string()),
    })
}
