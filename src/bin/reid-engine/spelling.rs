//! Tells when two names are one name, written in two ways.

use unicode_normalization::UnicodeNormalization;

/// Pasted text brings these along, and nothing shows them.
const INVISIBLE: [char; 6] = ['\u{AD}', '\u{200B}', '\u{200E}', '\u{200F}', '\u{2060}', '\u{FEFF}'];

/// The same for names that differ only in case, spacing, leading zeros or Unicode form.
pub fn folded(label: &str) -> String {
    let visible = label.nfkc().filter(|c| !c.is_whitespace() && !INVISIBLE.contains(c));
    // By way of capitals, ß is ss.
    let text = visible.collect::<String>().to_uppercase().to_lowercase();
    // Spreadsheets turn 007 into 7, and pandas turns it into 7.0.
    text.strip_suffix(".0").unwrap_or(&text).parse::<i64>().map_or(text.clone(), |number| number.to_string())
}
