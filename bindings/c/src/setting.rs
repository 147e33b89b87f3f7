//! Settings by name, which a later release can add to without changing a struct.

use std::ffi::c_char;
use std::str::FromStr;
use std::time::Duration;

use reid_engine::Result;

use crate::arguments::{array, refuse, required, text};

/// A setting that no struct has a field for. Each function that takes some lists their names. If a name is given twice,
/// the last counts.
#[repr(C)]
pub struct ReidSetting {
    /// A name that this library does not know is an error.
    pub name: *const c_char,
    /// As text.
    pub value: *const c_char,
}

#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub name: &'a str,
    pub value: &'a str,
}

/// The pointers must be as the header asks.
pub unsafe fn settings<'a>(start: *const ReidSetting, count: usize) -> Result<Vec<Setting<'a>>> {
    let read = |setting: &ReidSetting| {
        // SAFETY: the caller's promise.
        let (name, value) = unsafe { (text(setting.name, "name")?, text(setting.value, "value")?) };
        Ok(Setting { name: required(name, "name")?, value: required(value, "value")? })
    };
    // SAFETY: the caller's promise.
    unsafe { array(start, count, "settings") }?.iter().map(read).collect()
}

impl Setting<'_> {
    fn is_not<T>(self, expected: &str) -> Result<T> {
        refuse(format!("the setting {:?} is {:?}, not {expected}", self.name, self.value))
    }

    pub fn flag(self) -> Result<bool> {
        self.value.parse().or_else(|_| self.is_not("true or false"))
    }

    pub fn number<T: FromStr>(self) -> Result<T> {
        self.value.parse().or_else(|_| self.is_not("a number of the right kind"))
    }

    pub fn seconds(self) -> Result<Duration> {
        Duration::try_from_secs_f64(self.number()?).or_else(|_| self.is_not("a number of seconds"))
    }

    pub fn unknown<T>(self) -> Result<T> {
        refuse(format!("version {} has no setting {:?}", env!("CARGO_PKG_VERSION"), self.name))
    }
}
