//! What a row may say beside its source, and the numbers that stand for it in a file.

use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::centre::Centre;
use crate::error::{Error, FormatError, Result};
use crate::file_stamp::FileStamp;

/// The most cameras that one gallery names, and the most means that its rows were centred on.
pub(super) const MAX_CAMERAS: usize = 4096;
const ABSENT: i64 = i64::MIN;

/// Where and when a row's picture was taken. Start from `default()`, which says nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Details<'a> {
    /// The camera's name.
    pub camera: Option<&'a str>,
    /// When the picture was taken.
    pub time: Option<SystemTime>,
    /// When its track began and ended, if the row is one of a few that stand for all of it.
    pub visit: Option<[SystemTime; 2]>,
    /// The tracker's id. Rows of one track, camera and source file are one visit.
    pub track: Option<i64>,
    /// The source's file as it was when the row was embedded.
    pub file: Option<FileStamp>,
    /// Which of a centred gallery's means was subtracted, if that is known.
    pub(super) centre: Option<&'a Centre>,
}

impl Details<'_> {
    /// The times that the row stands for.
    pub fn span(&self) -> Option<RangeInclusive<SystemTime>> {
        self.visit.or(self.time.map(|time| [time; 2])).map(|[first, last]| first..=last)
    }
}

/// A row of the `details` tensor.
#[derive(Clone, Copy, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Record {
    centre: i64,
    camera: i64,
    time: i64,
    visit: [i64; 2],
    track: i64,
    file_size: i64,
    file_modified: i64,
}

impl Record {
    pub const COLUMNS: usize = size_of::<Self>() / size_of::<i64>();
    pub const BLANK: Self = Self {
        centre: ABSENT,
        camera: ABSENT,
        time: ABSENT,
        visit: [ABSENT; 2],
        track: ABSENT,
        file_size: ABSENT,
        file_modified: ABSENT,
    };
}

/// What a gallery's records point to.
#[derive(Clone, Debug, Default)]
pub(super) struct Legend {
    pub cameras: Vec<String>,
    /// The rows are centred if there are any. A row that does not say which was subtracted had one of them.
    pub centres: Vec<Centre>,
}

impl Legend {
    pub fn include_centres(&mut self, centres: &[Centre]) -> Result<()> {
        centres.iter().try_for_each(|centre| index_in(&mut self.centres, centre).map(drop))
    }

    /// Details that were copied from a centred gallery's row say that the row is centred.
    pub fn check_kind(&self, source: &str, details: &Details) -> Result<()> {
        if details.centre.is_some() && self.centres.is_empty() {
            return Err(Error::InvalidInput(format!("{source}: it is centred, and the gallery's rows are not")));
        }
        Ok(())
    }

    pub fn record(&mut self, details: &Details) -> Result<Record> {
        let time = |time: Option<SystemTime>| time.map_or(Ok(ABSENT), nanoseconds);
        Ok(Record {
            centre: details.centre.map_or(Ok(ABSENT), |centre| index_in(&mut self.centres, centre))?,
            camera: details.camera.map_or(Ok(ABSENT), |camera| index_in(&mut self.cameras, camera))?,
            time: time(details.time)?,
            visit: [time(details.visit.map(|visit| visit[0]))?, time(details.visit.map(|visit| visit[1]))?],
            track: details.track.unwrap_or(ABSENT),
            file_size: details.file.map_or(ABSENT, |file| file.size as i64),
            file_modified: time(details.file.map(|file| file.modified))?,
        })
    }

    pub fn details(&self, record: Record) -> Details<'_> {
        let stamp = |modified| FileStamp { size: record.file_size as u64, modified };
        Details {
            camera: self.cameras.get(record.camera as usize).map(String::as_str),
            time: time_of(record.time),
            visit: time_of(record.visit[0]).zip(time_of(record.visit[1])).map(Into::into),
            track: Some(record.track).filter(|&track| track != ABSENT),
            file: time_of(record.file_modified).map(stamp),
            centre: self.centres.get(record.centre as usize),
        }
    }

    pub fn check(&self, record: Record) -> Result<(), FormatError> {
        let is_known = |index: i64, count: usize| index == ABSENT || (0..count as i64).contains(&index);
        if is_known(record.camera, self.cameras.len()) && is_known(record.centre, self.centres.len()) {
            return Ok(());
        }
        let cause = "names a camera or a mean that the gallery lacks".into();
        Err(FormatError::TensorValues { name: "details".into(), cause })
    }

    /// The means that may have been subtracted from a row.
    pub fn centres_of<'a>(&'a self, details: &Details<'a>) -> &'a [Centre] {
        details.centre.map_or(&self.centres, std::slice::from_ref)
    }
}

fn index_in<T: ToOwned<Owned: PartialEq<T>> + ?Sized>(known: &mut Vec<T::Owned>, value: &T) -> Result<i64> {
    let index = known.iter().position(|other| other == value).unwrap_or(known.len());
    if index == MAX_CAMERAS {
        return Err(Error::InvalidInput(format!("a gallery holds rows of at most {MAX_CAMERAS} cameras")));
    }
    if index == known.len() {
        known.push(value.to_owned());
    }
    Ok(index as i64)
}

fn nanoseconds(time: SystemTime) -> Result<i64> {
    let since = match time.duration_since(UNIX_EPOCH) {
        Ok(after) => i64::try_from(after.as_nanos()),
        Err(before) => i64::try_from(before.duration().as_nanos()).map(|count| -count),
    };
    since.map_err(|_| Error::InvalidInput("a gallery holds times from the year 1678 to 2261".into()))
}

fn time_of(nanoseconds: i64) -> Option<SystemTime> {
    let distance = Duration::from_nanos(nanoseconds.unsigned_abs());
    match nanoseconds {
        ABSENT => None,
        0.. => UNIX_EPOCH.checked_add(distance),
        _ => UNIX_EPOCH.checked_sub(distance),
    }
}
