//! Adding, removing, saving and searching, on both back ends.

use std::time::{Duration, UNIX_EPOCH};

use reid_engine::internal::synthetic;
use reid_engine::{Device, Error, Gallery, GalleryWriter, Model, similarity};

use crate::common::{ModelFile, forgetting};

crate::on_both_devices!(
    a_search_equals_sorting_every_similarity,
    rows_can_be_added_and_removed_between_searches_and_saves,
    hidden_people_are_not_found_added_or_saved,
);

/// A model that is only good for its embeddings' length.
fn model_of(dimension: usize) -> Model {
    let mut file = ModelFile::tiny();
    file.graph.as_array_mut().unwrap().remove(1);
    file.graph[1]["input"] = "stem".into();
    file.tensors.retain(|name, _| name == "one");
    file.set("weight", &[dimension, 3, 1, 1], |_| 1.0);
    file.set("bias", &[dimension], |_| 0.0);
    file.load().unwrap()
}

fn unit_rows(seed: u64, count: usize, dimension: usize) -> Vec<Vec<f32>> {
    let mut random = fastrand::Rng::with_seed(seed);
    let unit = |_| {
        let row: Vec<_> = (0..dimension).map(|_| random.f32() - 0.5).collect();
        let length = similarity(&row, &row).sqrt();
        row.iter().map(|value| value / length).collect()
    };
    (0..count).map(unit).collect()
}

type Rows = Vec<(String, Vec<f32>)>;

fn numbered(rows: Vec<Vec<f32>>) -> Rows {
    rows.into_iter().enumerate().map(|(index, row)| (index.to_string(), row)).collect()
}

fn gallery_of(model: &Model, device: Device, rows: &[(String, Vec<f32>)]) -> Gallery {
    let mut gallery = Gallery::new(model);
    gallery.set_device(device).unwrap();
    rows.iter().for_each(|(source, row)| assert!(gallery.add(source, row).unwrap()));
    gallery
}

fn assert_exact(gallery: &Gallery, rows: &[(String, Vec<f32>)], queries: &[Vec<f32>], count: usize) {
    let found = gallery.search_many(&queries.concat(), count).unwrap();
    assert_eq!((found.len(), gallery.len()), (queries.len(), rows.len()));
    for (query, found) in queries.iter().zip(&found) {
        let mut expected: Vec<_> = rows.iter().map(|(source, row)| (source.as_str(), similarity(query, row))).collect();
        expected.sort_by(|a, b| b.1.total_cmp(&a.1));
        expected.truncate(count);
        assert!(found.iter().map(|found| (found.source, found.similarity)).eq(expected), "top {count}");
    }
}

fn a_search_equals_sorting_every_similarity(device: Device) {
    // Two whole warps of values and a rest; more rows than one thread or one sort takes, with ties among them.
    let (mut rows, mut queries) = (unit_rows(1, 2101, 72), unit_rows(2, 10, 72));
    for twin in [7, 1500, 2100] {
        rows[twin] = queries[0].clone();
    }
    queries[1].fill(0.0);
    let rows = numbered(rows);
    let gallery = gallery_of(&model_of(72), device, &rows);
    assert_eq!(gallery.device(), device);
    assert_exact(&gallery, &rows, &queries, 10);
    for count in [0, 1, 1024, 1025, usize::MAX] {
        assert_exact(&gallery, &rows, &queries[..1], count);
    }
    assert_eq!(
        gallery.search(&queries[0], 3).iter().map(|found| found.source).collect::<Vec<_>>(),
        ["7", "1500", "2100"]
    );
}

fn rows_can_be_added_and_removed_between_searches_and_saves(device: Device) {
    let (model, folder, queries) = (model_of(8), tempfile::tempdir().unwrap(), unit_rows(2, 2, 8));
    let (path, mut rows) = (folder.path().join("gallery.safetensors"), numbered(unit_rows(1, 20, 8)));
    assert_exact(&gallery_of(&model, device, &[]), &[], &queries, 5);
    gallery_of(&model, device, &rows).save(&path).unwrap();

    let mut gallery = Gallery::load(&path, &model).unwrap();
    gallery.set_device(device).unwrap();
    // The first few fit where the GPU left room, and the next make it grow.
    for (source, count) in [("few", 3), ("many", 100)] {
        let added = unit_rows(count as u64, count, 8);
        assert_eq!(gallery.add_many(&vec![source; count], &added.concat()).unwrap(), count);
        rows.extend(added.into_iter().map(|row| (source.into(), row)));
        assert_exact(&gallery, &rows, &queries, 200);
    }
    // Removing the many moves the rest.
    for (source, count) in [("4", 1), ("4", 0), ("many", 100), ("few", 3)] {
        assert_eq!(gallery.remove(source), count);
        rows.retain(|row| row.0 != source);
        assert_exact(&gallery, &rows, &queries, 200);
    }
    gallery.save(&path).unwrap();
    assert_exact(&Gallery::load(&path, &model).unwrap(), &rows, &queries, 200);
}

fn hidden_people_are_not_found_added_or_saved(device: Device) {
    let (model, folder, rows) = (model_of(8), tempfile::tempdir().unwrap(), numbered(unit_rows(1, 9, 8)));
    let (mut gallery, them) = (gallery_of(&model, device, &rows), [rows[0].1.clone()]);
    assert_exact(&gallery, &rows, &them, 3);
    gallery.hide(&forgetting(&model, &them[0])).unwrap();
    assert!(!gallery.add("again", &them[0]).unwrap());
    assert_exact(&gallery, &rows[1..], &them, 20);
    gallery.save(folder.path().join("gallery")).unwrap();
    assert_exact(&Gallery::load(folder.path().join("gallery"), &model).unwrap(), &rows[1..], &them, 20);
}

#[test]
fn rows_that_differ_by_a_rounding_are_ranked_alike_alone_and_among_other_queries() {
    let (queries, mut random) = (unit_rows(1, 7, 512), fastrand::Rng::with_seed(0));
    let nudged = |_| queries[0].iter().map(|value| value * (1.0 + 1e-6 * random.f32())).collect();
    let rows = numbered((0..300).map(nudged).collect());
    let gallery = gallery_of(&model_of(512), Device::Cpu, &rows);
    assert_exact(&gallery, &rows, &queries, 5);
    assert_exact(&gallery, &rows, &queries[..1], 5);
}

#[test]
fn bad_rows_queries_devices_and_destinations_are_refused_and_change_nothing() {
    let (model, folder, good) = (model_of(8), tempfile::tempdir().unwrap(), unit_rows(1, 1, 8).remove(0));
    let mut gallery = Gallery::new(&model);
    for bad in [vec![0.0; 8], vec![f32::NAN; 8], vec![1.0; 8], vec![1.0]] {
        assert!(gallery.add("bad", &bad).unwrap_err().to_string().starts_with("bad: it is not a unit-length"));
        assert!(gallery.add_many(&["good", "bad"], &[&good[..], &bad].concat()).is_err() && gallery.is_empty());
    }
    assert!(gallery.search_many(&[f32::NAN; 8], 1).is_err() && gallery.search_many(&[0.0; 9], 1).is_err());
    assert!(matches!(gallery.set_device(Device::Cuda(99)), Err(Error::CudaUnavailable(_))));
    assert_eq!(gallery.device(), Device::Cpu);

    let path = folder.path().join("model.safetensors");
    synthetic::narrow_model().unwrap().save(&path).unwrap();
    let whole = std::fs::read(&path).unwrap();
    for other in [&whole[..], &whole[..99], b"PK\x03\x04 an archive"] {
        std::fs::write(&path, other).unwrap();
        assert!(gallery.save(&path).is_err() && GalleryWriter::create(&path, &model).is_err());
        assert_eq!(std::fs::read(&path).unwrap(), other);
    }
    GalleryWriter::overwrite(&path, &model).unwrap().commit().unwrap();
    assert_eq!(Gallery::count_rows(&path).unwrap(), 0);
}

#[test]
fn saving_keeps_the_time_of_embedding_unless_rows_were_added() {
    let (model, folder, rows) = (model_of(8), tempfile::tempdir().unwrap(), numbered(unit_rows(1, 3, 8)));
    let (path, long_ago) = (folder.path().join("gallery"), UNIX_EPOCH + Duration::from_secs(1_000_000));
    gallery_of(&model, Device::Cpu, &rows).save(&path).unwrap();
    std::fs::File::open(&path).unwrap().set_modified(long_ago).unwrap();
    let saved = |gallery: &Gallery| gallery.save(&path).and_then(|()| Gallery::load(&path, &model)).unwrap();

    let mut gallery = Gallery::load(&path, &model).unwrap();
    gallery.remove("0");
    assert_eq!(saved(&gallery).embedded_before(), Some(long_ago));
    gallery.add("new", &rows[0].1).unwrap();
    assert!(saved(&gallery).embedded_before() > Some(long_ago));
}
