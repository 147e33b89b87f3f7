//! A box file is refused, or each of its boxes is rejected or lies inside the frame. It is text, so bytes are mutated.
#![no_main]
#![allow(dead_code, reason = "the command line uses more of these modules")]

// The same paths as in the command line, so that the modules find each other.
#[path = "../../src/bin/reid-engine/inputs"]
mod inputs {
    pub mod table;
    pub mod boxes {
        pub mod columns;
        pub mod json;
        pub mod plausibility;
        pub mod rows;
    }
}

use inputs::boxes::{columns::BoxFormat, json, plausibility, rows};
use inputs::table;
use libfuzzer_sys::fuzz_target;
use reid_engine::source::{Place, Units};
use reid_engine_fuzz::with_file;

fuzz_target!(|bytes: &[u8]| {
    // The length chooses the flags.
    let format = BoxFormat::ALL.get(bytes.len() % 5).copied();
    let size = [None, Some([1, 1]), Some([320, 240])][bytes.len() % 3];
    let units = Units { has_frame_zero: bytes.len().is_multiple_of(2), size };
    let mut file = with_file(bytes, |path| rows::read(table::Text::open(path)?, format, units)).unwrap_or_default();
    assert!(file.has_header || !file.lacks_ids);
    let (text, mut boxes) = (table::text_of(bytes), json::JsonBoxes::new(format, units));
    let places = text.lines().flat_map(|line| boxes.read(line).unwrap_or_default().0);
    file.rows.extend(places.map(|place| rows::Row { line: 1, place }));
    let _ = plausibility::check(&file.rows, true, format);
    for rows::Row { line, place } in file.rows {
        assert!(line >= 1 && place.frame_from_one() >= 1);
        if let Ok(region) = place.region((640, 480)) {
            assert!(region.width > 0 && region.left + region.width <= 640);
            assert!(region.height > 0 && region.top + region.height <= 480);
        }
        let label = place.label("a#frame=1.mp4");
        assert_eq!(Place::from_label(&label).map(|(source, place)| place.label(source)), Some(label));
    }
});
