//! A box file is refused, or each of its boxes is rejected or lies inside the frame. It is text, so bytes are mutated.
#![no_main]
#![allow(dead_code, reason = "the command line uses more of these modules")]

#[path = "../../src/bin/reid-engine/boxes/columns.rs"]
mod columns;
#[path = "../../src/bin/reid-engine/boxes/json.rs"]
mod json;
#[path = "../../src/bin/reid-engine/boxes/place.rs"]
mod place;
#[path = "../../src/bin/reid-engine/boxes/plausibility.rs"]
mod plausibility;
#[path = "../../src/bin/reid-engine/boxes/rows.rs"]
mod rows;
#[path = "../../src/bin/reid-engine/table.rs"]
mod table;

use columns::BoxFormat;
use libfuzzer_sys::fuzz_target;
use place::{FRACTIONS, Place, Units};
use reid_engine_fuzz::with_file;

fuzz_target!(|bytes: &[u8]| {
    // The length chooses the flags.
    let format = BoxFormat::ALL.get(bytes.len() % 5).copied();
    let size = [None, Some(FRACTIONS), Some([320, 240])][bytes.len() % 3];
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
