//! `embed --resume`: keeps each finished row beside the output, so that a run that was cut off need not repeat it.
//!
//! After a header, input N has the Nth slot: a checksum, then its embedding. The checksum covers what was embedded too,
//! so a slot that is torn, was never written or belongs to a file that has changed is simply not found.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use reid_engine::internal::synthetic;
use reid_engine::{Crop, Engine, Image, PixelFormat, Policy};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::record::Embedded;
use crate::terminal::note;

const MAGIC: &str = "reid-engine resume ";

/// Names one input as it is now.
#[derive(Clone, Copy)]
pub struct Key {
    slot: usize,
    hash: u64,
}

impl Key {
    /// The key of a part of the same file.
    pub fn of_part(self, slot: usize, part: &str) -> Self {
        Self { slot, hash: xxh3_64_with_seed(part.as_bytes(), self.hash) }
    }
}

pub struct Journal {
    path: PathBuf,
    file: Mutex<File>,
    header_len: usize,
    dimension: usize,
}

impl Journal {
    /// Opens the journal of `output`, or starts it.
    pub fn open(output: &Path, engine: &mut Engine, domain: Option<&str>, policy: Option<&Policy>) -> Result<Self> {
        let mut path = output.as_os_str().to_owned();
        path.push(".resume");
        let (path, header) = (PathBuf::from(path), header(engine, domain, policy)?);
        let file = start(&path, header.as_bytes()).with_context(|| path.display().to_string())?;
        Ok(Self { path, file: Mutex::new(file), header_len: header.len(), dimension: engine.model().dimension() })
    }

    /// There is none for a pipe, or for a file that cannot be looked at. Take it before the file is read.
    pub fn key(&self, slot: usize, path: &Path) -> Option<Key> {
        let metadata = path.metadata().ok().filter(|metadata| metadata.is_file())?;
        let modified = metadata.modified().ok()?.duration_since(UNIX_EPOCH).ok();
        Some(Key { slot, hash: xxh3_64(format!("{path:?} {} {modified:?}", metadata.len()).as_bytes()) })
    }

    /// What an earlier run made of this input.
    pub fn recall(&self, key: Key) -> Option<Embedded> {
        let (mut checksum, mut embedding) = ([0; 8], vec![0.0f32; self.dimension]);
        let read = |file: &mut File| {
            file.read_exact(&mut checksum).and_then(|()| file.read_exact(bytemuck::cast_slice_mut(&mut embedding)))
        };
        self.at_slot(key, read).ok()?;
        if u64::from_le_bytes(checksum) != xxh3_64_with_seed(bytemuck::cast_slice(&embedding), key.hash) {
            return None;
        }
        let is_suppressed = embedding.iter().all(|&value| value == 0.0);
        Some(if is_suppressed { Embedded::Suppressed } else { Embedded::Row { embedding, matched_policy: false } })
    }

    /// Failures are not kept, so the next run tries them again. Nor are the forget adapter's rows, which count for their track.
    pub fn keep(&self, key: Key, embedded: &Embedded) -> Result<()> {
        if matches!(embedded, Embedded::Failed(_) | Embedded::Row { matched_policy: true, .. }) {
            return Ok(());
        }
        let zeros = vec![0.0; self.dimension];
        let row: &[u8] = bytemuck::cast_slice(embedded.row().unwrap_or(&zeros));
        let slot = [&xxh3_64_with_seed(row, key.hash).to_le_bytes(), row].concat();
        self.at_slot(key, |file| file.write_all(&slot)).with_context(|| self.path.display().to_string())
    }

    /// Call it once the output is in its place. The journal goes only if no later run could want its rows.
    pub fn close(self, inputs: usize, has_failures: bool) -> Result<()> {
        let path = self.path.display();
        // A disk that is not mounted looks like an empty folder, and so fails nothing.
        let has_more_rows = self.path.metadata().is_ok_and(|file| file.len() > self.start_of(inputs));
        match (has_failures, has_more_rows) {
            (false, false) => return std::fs::remove_file(&self.path).with_context(|| path.to_string()),
            (true, _) => note(format!("kept {path}, so that the same command embeds only what failed")),
            (_, true) => note(format!("kept {path}, since an earlier run had more inputs; delete it if they are gone")),
        }
        Ok(())
    }

    fn start_of(&self, slot: usize) -> u64 {
        (self.header_len + slot * (size_of::<u64>() + self.dimension * size_of::<f32>())) as u64
    }

    fn at_slot(&self, key: Key, work: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(self.start_of(key.slot))).and_then(|_| work(&mut file))
    }
}

/// Covers all that a row depends on, apart from its input.
fn header(engine: &mut Engine, domain: Option<&str>, policy: Option<&Policy>) -> Result<String> {
    // A fingerprint leaves out adapted cameras and the device's rounding, and one embedding shows both.
    let pixels = synthetic::picture(0, 16, 32);
    let probe = Crop::whole(Image::new(&pixels, 16, 32, PixelFormat::Rgb)?);
    let probe = engine.embed(&[domain.into_iter().fold(probe, Crop::in_domain)])?;
    let settings = (
        env!("CARGO_PKG_VERSION"),
        engine.model().fingerprint(),
        domain,
        policy.map(Policy::fingerprint),
        probe.values(),
    );
    Ok(format!("{MAGIC}{:016x}\n", xxh3_64(format!("{settings:?}").as_bytes())))
}

fn start(path: &Path, header: &[u8]) -> Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let mut file = options.read(true).write(true).create(true).truncate(false).open(path)?;
    ensure!(!matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)), "another run is using it");
    ensure!(file.metadata()?.is_file(), "not a regular file");

    let mut found = Vec::new();
    (&file).take(header.len() as u64 + 1).read_to_end(&mut found)?;
    ensure!(found.iter().zip(MAGIC.as_bytes()).all(|(a, b)| a == b), "`embed` did not write it, so it is not replaced");
    if found.len() > header.len() {
        ensure!(
            found.starts_with(header),
            "its rows are of another model, domain, policy, device or version; use those again, or delete it"
        );
        note(format!("resuming from {}", path.display()));
    } else {
        file.rewind()?;
        file.write_all(header)?;
    }
    Ok(file)
}
