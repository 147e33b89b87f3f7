//! One test for each way that a model file can be wrong.

use crate::common::{ModelFile, Picture, distance, embed, engine};
use reid_engine::{Device, Error, FormatError, Model};
use serde_json::json;

fn fault(change: impl FnOnce(&mut ModelFile)) -> FormatError {
    let mut file = ModelFile::tiny();
    change(&mut file);
    match file.load() {
        Err(Error::Format { path, fault }) if path.as_os_str() == "test.safetensors" => fault,
        other => panic!("{other:?}"),
    }
}

#[track_caller]
fn assert_says(fault: FormatError, words: &[&str]) {
    assert!(words.iter().all(|word| fault.to_string().contains(word)), "{fault}");
}

fn set_metadata(key: &str, from: &str, to: &str) -> FormatError {
    fault(|file| *file.metadata.get_mut(key).unwrap() = file.metadata[key].replace(from, to))
}

#[test]
fn a_version_1_file_gives_the_embedding_worked_out_by_hand() {
    let model = ModelFile::tiny().load().unwrap();
    let red = Picture { pixels: [255, 0, 0].repeat(8), width: 2, height: 4 };
    let found = &embed(&mut engine(&model, Device::Cpu, 1), &[red.crop()])[0];
    // The input is (2, -2, -2). Channel c is (stem + c/8) * sigmoid(0.5 + c/8), floored at 0, scaled to unit length.
    let stem = [-0.5, 0.5, -1.0, 2.5, -1.5, -0.5, 0.5, -1.0];
    let gated = (0..8).map(|c| (stem[c] + c as f32 / 8.0).max(0.0) / (1.0 + (-0.5 - c as f32 / 8.0).exp()));
    let length = gated.clone().map(|x| x * x).sum::<f32>().sqrt();
    assert!(distance(found, &gated.map(|x| x / length).collect::<Vec<_>>()) < 1e-5, "{found:?}");
}

#[test]
fn the_fingerprint_follows_weights_and_preprocessing_but_not_labels() {
    let fingerprint = |change: fn(&mut ModelFile)| {
        let mut file = ModelFile::tiny();
        change(&mut file);
        file.load().unwrap().fingerprint()
    };
    // Stored galleries hold fingerprints, so this value can never change.
    let original = "49c23852b5720c48eb286b1f1ded125d";
    assert_eq!(fingerprint(|_| {}), original);
    assert_eq!(fingerprint(|file| drop(file.metadata.insert("architecture".into(), "other".into()))), original);
    assert_ne!(fingerprint(|file| file.set("bias", &[8], |_| 0.0)), original);
    assert_ne!(fingerprint(|file| file.set("mean", &[1, 8], |_| 0.5)), original);
    assert_ne!(
        fingerprint(|file| *file.metadata.get_mut("input").unwrap() = file.metadata["input"].replace("4", "6")),
        original
    );
}

#[test]
fn a_missing_file_or_a_folder_is_named() {
    for path in ["no-such-model.safetensors", "src"] {
        assert!(matches!(Model::load(path), Err(error @ Error::Io { .. }) if error.to_string().starts_with(path)));
    }
}

#[test]
fn every_truncation_is_refused() {
    let bytes = ModelFile::tiny().bytes();
    for len in 0..bytes.len() {
        let result = Model::from_bytes(bytes[..len].to_vec(), "cut");
        assert!(matches!(result, Err(Error::Format { fault: FormatError::Container(_), .. })), "{len}");
    }
}

#[test]
fn a_checkpoint_is_not_a_model() {
    assert_says(fault(|file| file.metadata.clear()), &["not a reid-engine-model", "missing"]);
}

#[test]
fn a_newer_version_is_refused_by_name() {
    assert_eq!(set_metadata("format_version", "1", "3"), FormatError::Version { found: "3".into(), supported: 2 });
}

#[test]
fn a_missing_tensor_is_named() {
    assert_eq!(fault(|file| drop(file.tensors.remove("fc2"))), FormatError::MissingTensor("fc2".into()));
}

#[test]
fn an_unused_tensor_is_named() {
    assert_eq!(fault(|file| file.set("extra", &[1], |_| 0.0)), FormatError::UnusedTensor("extra".into()));
}

#[test]
fn a_misshapen_tensor_is_named_with_both_shapes() {
    assert_says(
        fault(|file| file.set("weight", &[8, 4, 1, 1], |_| 0.0)),
        &["\"weight\"", "[8, 4, 1, 1]", "[_, 3, _, _]"],
    );
    assert_says(fault(|file| file.set("weight", &[0, 3, 1, 1], |_| 0.0)), &["\"weight\"", "[0, 3, 1, 1]"]);
    assert_says(fault(|file| file.set("mean", &[2, 8], |_| 0.0)), &["\"mean\"", "[2, 8]", "[1, 8]"]);
}

#[test]
fn impossible_values_are_named() {
    assert_says(fault(|file| file.set("bias", &[8], |i| if i == 7 { f32::NAN } else { 0.0 })), &["\"bias\"", "NaN"]);
    assert_says(fault(|file| file.set("weight", &[8, 3, 1, 1], |_| f32::INFINITY)), &["\"weight\"", "infinity"]);
    assert_says(fault(|file| file.set("variance", &[1, 8], |_| -1.0)), &["\"variance\"", "negative"]);
    assert_says(fault(|file| file.set("one", &[1], |_| 0.0)), &["\"one\"", "positive"]);
    assert_says(fault(|file| file.tensors.get_mut("bias").unwrap().0 = safetensors::Dtype::I32), &["\"bias\"", "I32"]);
}

#[test]
fn bad_preprocessing_is_refused() {
    assert_says(set_metadata("input", "0.25", "0"), &["input", "std"]);
    assert_says(set_metadata("input", ":4", ":400000"), &["input", "400000"]);
    assert_says(set_metadata("input", "pillow-bilinear", "lanczos"), &["input", "lanczos"]);
}

#[test]
fn bad_domains_are_refused() {
    assert_says(set_metadata("domains", "true", "false"), &["domains", "trained"]);
    assert_says(set_metadata("domains", "]", r#", {"name": "street", "trained": true}]"#), &["street", "repeated"]);
}

#[test]
fn a_bad_graph_is_refused() {
    let with = |node: usize, field: &str, value| fault(|file| file.graph[node][field] = value);
    assert_says(with(2, "op", json!("softmax")), &["graph", "softmax"]);
    assert_says(with(0, "spacing", json!(2)), &["graph", "spacing"]);
    assert_says(with(1, "input", json!("pool")), &["\"cfd\"", "\"pool\" is not an earlier node"]);
    assert_says(with(1, "input", json!("image")), &["\"cfd\"", "not a feature map"]);
    assert_says(with(2, "input", json!("stem")), &["\"cfd\"", "nothing reads it"]);
    assert_says(with(3, "input", json!("cfd")), &["\"out\"", "pooled"]);
    assert_says(with(1, "name", json!("stem")), &["\"stem\"", "same name"]);
    assert_says(with(1, "splits", json!([])), &["\"cfd\"", "one split or two"]);
    assert_says(with(0, "stride", json!(0)), &["\"stem\"", "stride"]);
    assert_says(with(0, "padding", json!(u64::MAX)), &["\"stem\"", "padding"]);
    assert_says(with(0, "residual", json!("image")), &["\"stem\"", "residual"]);
    assert_says(fault(|file| file.graph = json!([])), &["graph", "embedding"]);
    assert_says(fault(|file| file.set("weight", &[8, 3, 3, 3], |_| 0.0)), &["\"stem\"", "4x2 input is smaller"]);
    assert_says(fault(|file| file.set("weight", &[12, 3, 1, 1], |_| 0.0)), &["\"stem\"", "multiple of 8"]);
}
