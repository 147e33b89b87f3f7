//! Ctrl-C, SIGTERM and a closed terminal remove unfinished files, and then end the process as they would have.
//! A live run is instead given the time to finish its output, unless a second signal comes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread;
use std::time::{Duration, Instant};

const ONE_REQUEST: Duration = Duration::from_millis(500);

static HAS_ARRIVED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static FINISHES_FIRST: AtomicBool = AtomicBool::new(false);
static PUTTING_IN_PLACE: Mutex<()> = Mutex::new(());

#[cfg(unix)]
pub fn watch() -> std::io::Result<()> {
    use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
    use signal_hook::iterator::Signals;
    use signal_hook::low_level::emulate_default_handler;

    // `nohup`, and a script's `&`, start a program with some of them ignored.
    let wanted: Vec<_> = [SIGHUP, SIGINT, SIGTERM].into_iter().filter(|&signal| !is_ignored(signal)).collect();
    let mut signals = Signals::new(&wanted)?;
    for signal in wanted {
        signal_hook::flag::register(signal, HAS_ARRIVED.clone())?;
    }
    thread::Builder::new().spawn(move || {
        let mut first = None;
        for signal in signals.forever() {
            // `timeout` and some shells send one request as two signals.
            if FINISHES_FIRST.load(Ordering::SeqCst) && first.get_or_insert_with(Instant::now).elapsed() < ONE_REQUEST {
                continue;
            }
            let _turn = PUTTING_IN_PLACE.lock();
            let _ = reid_engine::internal::AtomicFile::abandon_all(|| emulate_default_handler(signal));
        }
    })?;
    Ok(())
}

#[cfg(unix)]
fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only writes the present one into it.
    unsafe {
        let mut present: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut present) == 0 && present.sa_sigaction == libc::SIG_IGN
    }
}

/// From now on the first signal ends nothing. The caller watches for it with [`has_arrived`].
pub fn finish_on_signal() {
    FINISHES_FIRST.store(true, Ordering::SeqCst);
}

pub fn has_arrived() -> bool {
    HAS_ARRIVED.load(Ordering::SeqCst)
}

/// Runs `commit` to its end whatever signal comes, or never if one has come.
///
/// Ctrl-C also stops ffmpeg, and that must not pass for the end of the video while the watcher is waking up.
pub fn all_or_nothing<T>(commit: impl FnOnce() -> T) -> T {
    while has_arrived() && !FINISHES_FIRST.load(Ordering::SeqCst) {
        thread::park();
    }
    let _turn = PUTTING_IN_PLACE.lock();
    commit()
}
