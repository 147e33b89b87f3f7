//! Error codes and their messages, and the guard that keeps panics from crossing into C.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind, set_hook};
use std::sync::Once;

use reid_engine::{Error, Result};

/// How a call ended. After anything but `REID_OK`, `reid_last_error` says why.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReidStatus {
    /// It worked.
    ReidOk = 0,
    /// A pointer, frame, option or domain cannot be used.
    ReidErrorArgument = 1,
    /// A file could not be read or written.
    ReidErrorIo = 2,
    /// A model, gallery or policy file is not valid.
    ReidErrorFormat = 3,
    /// The forget policy is missing, or does not suit the model.
    ReidErrorPolicy = 4,
    /// This build or machine cannot use the GPU that was asked for.
    ReidErrorNoCuda = 5,
    /// The GPU, its driver or a thread failed.
    ReidErrorDevice = 6,
    /// The queue had no room, and the call was not to wait.
    ReidErrorQueueFull = 7,
    /// A bug in the library.
    ReidErrorInternal = 8,
}

impl From<&Error> for ReidStatus {
    fn from(error: &Error) -> Self {
        match error {
            Error::InvalidInput(_) | Error::UnknownDomain { .. } => Self::ReidErrorArgument,
            Error::Io { .. } => Self::ReidErrorIo,
            Error::Format { .. } => Self::ReidErrorFormat,
            Error::Policy(_) => Self::ReidErrorPolicy,
            Error::CudaUnavailable(_) => Self::ReidErrorNoCuda,
            Error::Device(_) => Self::ReidErrorDevice,
            Error::QueueFull => Self::ReidErrorQueueFull,
            _ => Self::ReidErrorInternal,
        }
    }
}

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).unwrap_or_default()
}

/// Runs the body of an exported function.
pub fn guard(work: impl FnOnce() -> Result<()>) -> ReidStatus {
    // The usual hook would print on the host's stderr.
    static QUIET: Once = Once::new();
    QUIET.call_once(|| set_hook(Box::new(|panic| log::error!("{panic}"))));

    let (status, message) = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => return ReidStatus::ReidOk,
        Ok(Err(error)) => ((&error).into(), error.to_string()),
        Err(panic) => {
            let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            (ReidStatus::ReidErrorInternal, format!("internal error: {}", cause.unwrap_or("no message")))
        }
    };
    // A thread that is ending has nowhere to keep it.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(&message)));
    status
}

/// Why this thread's last failed call failed, or "". It is valid until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn reid_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn reid_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_code_and_a_message() {
        assert_eq!(guard(|| panic!("row {}", std::hint::black_box(7))), ReidStatus::ReidErrorInternal);
        assert_eq!(LAST_ERROR.with_borrow(CString::clone), c"internal error: row 7");
    }
}
