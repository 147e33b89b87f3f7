//! Models from the Hugging Face hub.
//!
//! `hf_hub` knows the cache. Its own client is not used, because it needs headers on a ranged request that mirrors omit.

use std::env;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use hf_hub::{Cache, Repo};

use crate::atomic_file::AtomicFile;
use crate::error::{Error, Result};

const HUB: &str = "https://huggingface.co";
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

/// The path of `OWNER/REPO/FILE` in the hub's standard cache, where it is downloaded if it is not there yet.
///
/// `HF_HOME` and `HF_HUB_CACHE` move that cache, `HF_ENDPOINT` names a mirror, and `HF_TOKEN` opens private repositories.
pub fn fetch(name: &str) -> Result<PathBuf> {
    let is_plain = |part: &str| !matches!(part, "" | "." | "..") && !part.contains(['\\', '?', '#', '%']);
    let (true, &[owner, repository, file]) =
        (name.split('/').all(is_plain), &name.splitn(3, '/').collect::<Vec<_>>()[..])
    else {
        return Err(Error::InvalidInput(format!("{name:?} is not OWNER/REPO/FILE")));
    };
    let cache = env::var_os("HF_HUB_CACHE").map_or_else(Cache::from_env, |folder| Cache::new(folder.into()));
    let repository = format!("{owner}/{repository}");
    match cache.model(repository.clone()).get(file) {
        Some(path) => Ok(path),
        None => download(&cache, repository, file).map_err(Error::io(format!("hf:{name}"))),
    }
}

fn download(cache: &Cache, repository: String, file: &str) -> io::Result<PathBuf> {
    let (hub, token) =
        (env::var("HF_ENDPOINT").unwrap_or(HUB.into()), env::var("HF_TOKEN").ok().or_else(|| cache.token()));
    let ask = |method: &str, revision: &str, redirects: u32| {
        let agent = ureq::builder().redirects(redirects).timeout_read(LONGEST_SILENCE).build();
        let request = agent.request(method, &format!("{hub}/{repository}/resolve/{revision}/{file}"));
        let request =
            token.iter().fold(request, |request, token| request.set("Authorization", &format!("Bearer {token}")));
        request.call().map_err(io::Error::other)
    };
    let description = ask("HEAD", "main", 0)?;
    let is_hash = |text: &&str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let commit = description.header("x-repo-commit").filter(is_hash);
    let commit = commit.ok_or_else(|| io::Error::other("the hub names no commit for it; it may have moved"))?;

    let path =
        cache.path().join(Repo::model(repository.clone()).folder_name()).join("snapshots").join(commit).join(file);
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    let mut target = AtomicFile::create(&path).map_err(io::Error::other)?;
    io::copy(&mut ask("GET", commit, 5)?.into_reader(), &mut target)?;
    target.commit().map_err(io::Error::other)?;
    cache.model(repository).create_ref(commit).map(|()| path)
}
