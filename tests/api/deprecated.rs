//! What was released under these names keeps working.

#![expect(deprecated, reason = "that is what is tested")]

use std::io::Write;

use reid_engine::onnx::Preprocessing;
use reid_engine::{AtomicFile, Device, Engine, EngineOptions, StepInfo, synthetic};

#[test]
fn the_old_names_work() {
    let folder = tempfile::tempdir().unwrap();
    let mut file = AtomicFile::create(folder.path().join("picture")).unwrap();
    file.write_all(&synthetic::picture(0, 2, 3)).unwrap();
    file.commit().unwrap();
    assert_eq!(folder.path().join("picture").metadata().unwrap().len(), 2 * 3 * 3);

    let model = synthetic::narrow_model().unwrap();
    model.check_domain(synthetic::DOMAINS[1]).unwrap();
    let engine = Engine::new(&model, &EngineOptions::default().device(Device::Cpu)).unwrap();
    assert!(engine.steps().iter().any(|StepInfo { flops, .. }| *flops > 0));

    let presets: [&str; 4] = Preprocessing::PRESETS;
    assert!(presets.iter().all(|name| Preprocessing::PRESET_NAMES.contains(name)));
}
