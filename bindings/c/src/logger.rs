//! Hands the `log` facade's records to a C function.

use std::ffi::{c_char, c_int, c_void};

use crate::arguments::{refuse, required};
use crate::status::{ReidStatus, c_string, guard};

/// Receives a message, on any thread. `level` is 1 for errors, 2 for warnings, 3 for information and 4 for detail.
pub type ReidLogger = Option<unsafe extern "C" fn(level: c_int, message: *const c_char, context: *mut c_void)>;

struct Forward {
    logger: unsafe extern "C" fn(c_int, *const c_char, *mut c_void),
    context: usize,
}

impl log::Log for Forward {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let message = c_string(&record.args().to_string());
        // SAFETY: `reid_set_logger`'s caller promised that any thread may call it, at any time.
        unsafe { (self.logger)(record.level() as c_int, message.as_ptr(), self.context as *mut c_void) }
    }

    fn flush(&self) {}
}

/// Sets where messages go, once for the life of the process. Until then they are discarded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reid_set_logger(logger: ReidLogger, context: *mut c_void) -> ReidStatus {
    guard(|| {
        let forward = Forward { logger: required(logger, "logger")?, context: context as usize };
        log::set_logger(Box::leak(Box::new(forward))).or_else(|_| refuse("a logger has been set already"))?;
        log::set_max_level(log::LevelFilter::Debug);
        Ok(())
    })
}
