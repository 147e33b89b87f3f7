//! The size of a core's second-level cache, which blocks of a product are cut to fit.

use std::sync::LazyLock;

/// For systems that do not say.
const USUAL_KILOBYTES: usize = 512;

pub(super) static L2_BYTES: LazyLock<usize> = LazyLock::new(|| {
    let reported = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size").unwrap_or_default();
    1024 * reported.trim_end_matches(['K', '\n']).parse().unwrap_or(USUAL_KILOBYTES)
});
