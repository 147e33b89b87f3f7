//! Takes out of a call the boxes that an earlier run has embedded.

use std::path::Path;

use super::frames::Wanted;
use crate::inputs::boxes::Row;
use crate::inputs::footage::Footage;
use crate::outputs::crops::CropFolder;
use crate::pipeline::{Journal, Key};
use crate::record::Embedded;
use reid_engine::source;

#[derive(Default)]
pub struct Recalled {
    /// Each one's index, source and result.
    pub rows: Vec<(usize, String, Embedded)>,
    /// For each box that is left in the call.
    pub keys: Vec<Option<Key>>,
}

impl Recalled {
    pub fn take(
        call: &mut Vec<Wanted>,
        rows: &[Row],
        footage: &Footage,
        crops: Option<&CropFolder>,
        journal: &Journal,
    ) -> Self {
        let mut recalled = Self::default();
        for (number, indices) in call.iter_mut() {
            let path = footage.path_of(*number);
            let (of_file, source) = (path.and_then(|path| journal.key(0, path)), path.map(source::name_of));
            indices.retain(|&index| {
                // A row counts as done only with the crop that was saved from the same box.
                let crop = crops.map(|crops| crops.path_of(&rows[index]));
                let crop_name = crop.as_deref().map(Path::to_string_lossy).unwrap_or_default();
                let key = of_file.map(|key| key.of_part(index, &rows[index].place.label(&crop_name)));
                let is_whole = |row: &Embedded| row.is_suppressed() || crop.as_deref().is_none_or(Path::exists);
                let embedded = key.and_then(|key| journal.recall(key)).filter(is_whole);
                let Some((embedded, source)) = embedded.zip(source.as_deref()) else {
                    recalled.keys.push(key);
                    return true;
                };
                recalled.rows.push((index, source.into(), embedded));
                false
            });
        }
        // A video is decoded all the same, since only that counts its frames and finds its damage.
        call.retain(|(_, indices)| !indices.is_empty() || matches!(footage, Footage::Video(..)));
        recalled
    }
}
