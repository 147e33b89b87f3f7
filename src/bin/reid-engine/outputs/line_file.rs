//! A file of lines that can be read while a live run adds to it.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use reid_engine::internal::AtomicFile;

use crate::interrupt;

/// Where lines go. A file replaces an older one when it is whole, or in a live run when the first lines are flushed.
pub enum LineFile {
    Stdout(io::BufWriter<io::Stdout>),
    Whole(AtomicFile),
    Starting(Option<AtomicFile>),
    /// Lines wait for a flush, so that a reader never sees part of a frame.
    Growing(PathBuf, File, Vec<u8>),
}

impl LineFile {
    pub fn create(path: Option<&Path>, is_live: bool) -> Result<Self> {
        Ok(match path.map(AtomicFile::create).transpose()? {
            None => Self::Stdout(io::BufWriter::new(io::stdout())),
            Some(file) if is_live => Self::Starting(Some(file)),
            Some(file) => Self::Whole(file),
        })
    }

    pub fn finish(mut self) -> Result<()> {
        self.flush()?;
        if let Self::Whole(file) = self { Ok(interrupt::all_or_nothing(|| file.commit())?) } else { Ok(()) }
    }

    fn named(&self, cause: io::Error) -> io::Error {
        let path = match self {
            Self::Whole(file) | Self::Starting(Some(file)) => file.destination(),
            Self::Growing(path, ..) => path,
            Self::Stdout(_) | Self::Starting(None) => return cause,
        };
        io::Error::new(cause.kind(), format!("{}: {cause}", path.display()))
    }
}

impl Write for LineFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = match self {
            Self::Stdout(out) => out.write(bytes),
            Self::Whole(file) | Self::Starting(Some(file)) => file.write(bytes),
            Self::Starting(None) => Err(io::Error::other("the output could not be started")),
            Self::Growing(_, _, waiting) => waiting.write(bytes),
        };
        written.map_err(|cause| self.named(cause))
    }

    fn flush(&mut self) -> io::Result<()> {
        let flushed = match self {
            Self::Stdout(out) => out.flush(),
            Self::Whole(_) => Ok(()),
            Self::Starting(file) => {
                let file = file.take().ok_or(io::Error::other("the output could not be started"))?;
                let path = file.destination().to_owned();
                file.commit().map_err(io::Error::other)?;
                File::options().append(true).open(&path).map(|file| *self = Self::Growing(path, file, Vec::new()))
            }
            Self::Growing(_, file, waiting) => file.write_all(waiting).map(|()| waiting.clear()),
        };
        flushed.map_err(|cause| self.named(cause))
    }
}
