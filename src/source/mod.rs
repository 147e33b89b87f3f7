//! The text that says where a row came from, as the command line writes it into galleries and reads it back.
//!
//! A whole picture's source is [its path's name](name_of). A box's source is its [`Place`]'s label.
//!
//! ```
//! use reid_engine::source::{self, Place};
//!
//! let (file, place) = Place::from_label("gate.mp4#frame=12&id=3&box=101,51,40,90").unwrap();
//! assert_eq!((source::path_of(file), place.frame, place.id), ("gate.mp4".into(), 12, 3));
//! assert_eq!(place.region((768, 576)).unwrap().left, 100);
//! ```

mod place;

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};

pub use self::place::{Place, Units};

/// Marks a path whose bytes are percent-encoded.
const ENCODED: &str = "bytes:";
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// The path itself, unless it is not UTF-8 or could be taken for one that is encoded.
pub fn name_of(path: &Path) -> Cow<'_, str> {
    match path.to_str() {
        Some(text) if !text.starts_with(ENCODED) => text.into(),
        _ => format!("{ENCODED}{}", percent_encode(path.as_os_str().as_encoded_bytes(), ESCAPED)).into(),
    }
}

/// Undoes [`name_of`].
pub fn path_of(source: &str) -> PathBuf {
    #[cfg(unix)]
    let decode = |text| {
        <std::ffi::OsString as std::os::unix::ffi::OsStringExt>::from_vec(percent_decode_str(text).collect()).into()
    };
    #[cfg(not(unix))]
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned().into();
    source.strip_prefix(ENCODED).map_or_else(|| source.into(), decode)
}
