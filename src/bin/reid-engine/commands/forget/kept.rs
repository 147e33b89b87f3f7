//! The pictures that `add --keep-pictures` keeps beside a policy: a folder for each person, and in it one for each `add`.

use std::fs::DirBuilder;
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use image::{ImageFormat, RgbImage};
use reid_engine::Policy;
use reid_engine::internal::AtomicFile;
use xxhash_rust::xxh3::Xxh3;

use crate::inputs::decode::decode;
use crate::inputs::files::walk;

/// Only their owner can read them. Keeping the same pictures again changes nothing.
pub fn keep(policy: &Path, name: &str, pictures: &[RgbImage]) -> Result<()> {
    let mut hash = Xxh3::new();
    pictures.iter().for_each(|picture| hash.update(picture));
    let folder = Policy::pictures_folder(policy, name).join(format!("{:016x}", hash.digest()));
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(&folder).with_context(|| folder.display().to_string())?;
    for (index, picture) in pictures.iter().enumerate() {
        let (path, mut png) = (folder.join(format!("{index:05}.png")), Vec::new());
        picture.write_to(&mut Cursor::new(&mut png), ImageFormat::Png)?;
        let mut file = AtomicFile::create_private_among_many(&path)?;
        file.write_all(&png).with_context(|| path.display().to_string())?;
        file.commit()?;
    }
    Ok(())
}

/// The files of each `add` that kept its pictures.
pub fn enrolments(policy: &Path, name: &str) -> Vec<Vec<PathBuf>> {
    let folder = Policy::pictures_folder(policy, name);
    let files: Vec<_> = walk(&folder).filter(|found| found.problem.is_none()).map(|found| found.path).collect();
    files.chunk_by(|a, b| a.parent() == b.parent()).map(<[_]>::to_vec).collect()
}

pub fn read(files: &[PathBuf]) -> Result<Vec<RgbImage>> {
    files.iter().map(|path| decode(path).with_context(|| path.display().to_string())).collect()
}
