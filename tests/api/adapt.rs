//! Adding a camera to a model.

use crate::common::{ModelFile, Picture, crops, distance, embed, engine, pictures};
use reid_engine::internal::synthetic;
use reid_engine::{Device, EngineOptions, MIN_ADAPT_CROPS, adapt};

crate::on_both_devices!(the_new_row_holds_the_statistics_of_all_pixels, adapting_changes_only_the_new_camera);

fn the_new_row_holds_the_statistics_of_all_pixels(device: Device) {
    let mut file = ModelFile::tiny();
    file.set("weight", &[8, 3, 1, 1], |i| f32::from(i % 3 == 0));
    file.set("bias", &[8], |_| 0.0);
    file.set("centre", &[8], |_| 0.5);
    file.graph[1]["csbn"]["centre"] = "centre".into();
    // Every channel is the red level as ±2. Half of the crops are all 2, and half have three quarters at -2.
    let picture = |index: usize| {
        let pixels = (0..8).flat_map(|pixel| [if index.is_multiple_of(2) || pixel < 2 { 255 } else { 0 }; 3]).collect();
        Picture { pixels, width: 2, height: 4 }
    };
    let pictures: Vec<_> = (0..MIN_ADAPT_CROPS).map(picture).collect();
    let options = EngineOptions::default().device(device).max_batch(5);
    let adapted = ModelFile::of(&adapt(&file.load().unwrap(), &options, "gate", &crops(&pictures)).unwrap());

    // Centring turns them into 3, 1.5 and -2.5, on a half, an eighth and three eighths of the pixels.
    let mean = 3.0 / 2.0 + 1.5 / 8.0 - 2.5 * 3.0 / 8.0;
    let variance = 9.0 / 2.0 + 2.25 / 8.0 + 6.25 * 3.0 / 8.0 - mean * mean;
    for (name, old, new) in [("ones", 1.0, 1.0), ("zeros", 0.0, 0.0), ("mean", 0.0, mean), ("variance", 1.0, variance)]
    {
        assert!(distance(&adapted.values(name), &[[old; 8], [new; 8]].concat()) < 1e-4, "{name}");
    }
}

fn adapting_changes_only_the_new_camera(device: Device) {
    let (model, pictures) = (synthetic::narrow_model().unwrap(), pictures(MIN_ADAPT_CROPS));
    let adapted =
        adapt(&model, &EngineOptions::default().device(device).max_batch(4), "gate", &crops(&pictures)).unwrap();
    assert_eq!(adapted.fingerprint(), model.fingerprint());
    assert_eq!(adapted.domains().iter().map(|domain| domain.trained).collect::<Vec<_>>(), [true, true, false]);

    let crop = pictures[0].crop();
    let before = embed(&mut engine(&model, device, 4), &[crop, crop.in_domain("outdoor")]);
    let after = embed(&mut engine(&adapted, device, 4), &[crop, crop.in_domain("outdoor"), crop.in_domain("gate")]);
    assert!(before == after[..2] && distance(&after[0], &after[2]) > 0.1);
}

#[test]
fn a_taken_name_too_few_crops_and_a_plain_model_are_refused() {
    let (mut file, pictures) = (ModelFile::tiny(), pictures(MIN_ADAPT_CROPS));
    let refusal = |file: &ModelFile, name, count| {
        let options = EngineOptions::default().device(Device::Cpu);
        adapt(&file.load().unwrap(), &options, name, &crops(&pictures[..count])).unwrap_err().to_string()
    };
    assert!(refusal(&file, "street", 16).contains("already"));
    assert!(refusal(&file, "gate", 15).contains("at least 16"));
    file.graph[1]["csbn"] = serde_json::Value::Null;
    file.tensors.retain(|name, _| !["ones", "zeros", "mean", "variance"].contains(&name.as_str()));
    assert!(refusal(&file, "gate", 16).contains("no per-domain statistics"));
}
