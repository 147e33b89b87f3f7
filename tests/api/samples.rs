//! Files of each format version, as the release that brought it in wrote them. They must always open, so never write them again.

use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use reid_engine::{Device, Engine, EngineOptions, Gallery, Model, Policy};

use crate::common::{Picture, distance, embed};
use crate::on_both_devices;

on_both_devices!(the_model_gives_the_first_releases_embeddings);

const ROWS: [(&str, [f32; 8]); 3] = [
    ("person1_view1.png", [-0.283698, -0.222591, -0.230078, 0.185884, 0.4704, 0.45517, -0.490684, 0.336532]),
    ("person3_view1.png", [-0.306159, -0.227375, -0.211735, 0.167857, 0.44832, 0.472885, -0.497216, 0.331248]),
    ("é 4.png", [-0.279167, -0.268409, -0.169348, 0.231725, 0.437666, 0.282191, -0.589467, 0.385996]),
];
const ENROLLED_AS_BO: [f32; 8] = [-0.372027, -0.359835, -0.165264, 0.246005, 0.411869, 0.474529, -0.307185, 0.393837];
const STORED_AS_BO: [f32; 8] = [-0.240438, -0.324842, -0.221325, 0.272619, 0.391434, 0.492273, -0.381591, 0.414964];

fn sample(kind: &str) -> PathBuf {
    format!("{}/tests/samples/{kind}-v1.safetensors", env!("CARGO_MANIFEST_DIR")).into()
}

fn model() -> Model {
    Model::load(sample("model")).unwrap()
}

fn policy() -> Policy {
    Policy::load(sample("policy")).unwrap()
}

#[test]
fn the_model_opens() {
    let model = model();
    let domains: Vec<_> = model.domains().iter().map(|domain| (domain.name.as_str(), domain.trained)).collect();
    assert_eq!(domains, [("indoor", true), ("outdoor", true), ("gate", false)]);
    assert_eq!((model.architecture(), model.dimension(), model.parameter_count()), ("sample", 8, 4393));
    assert_eq!((model.input().height, model.input().width, model.input().std), (16, 8, [0.25; 3]));
    assert_eq!(model.fingerprint(), "9104d91774c7641e7122ea7c5ec212a9");
    assert_eq!(model.frozen_fingerprint(), "1533f5be7f484f2da081064ab889728a");
}

/// It has every operator, and adapters.
fn the_model_gives_the_first_releases_embeddings(device: Device) {
    let expected = [
        [-0.210742, -0.040034, -0.205096, 0.183087, 0.459294, 0.325175, -0.711671, 0.235019],
        [0.063328, 0.618753, -0.218214, -0.095892, 0.152667, -0.169925, -0.631595, -0.324387],
    ];
    let ramp = Picture { pixels: (0..384).map(|index| (index * 7 % 256) as u8).collect(), width: 8, height: 16 };
    let options = EngineOptions::default().device(device).max_batch(2).forget(policy());
    let found = embed(&mut Engine::new(&model(), &options).unwrap(), &[ramp.crop(), ramp.crop().in_domain("gate")]);
    let bound = if device == Device::Cpu { 2e-4 } else { 1e-2 };
    assert!(found.iter().zip(expected).all(|(found, expected)| distance(found, &expected) < bound), "{found:?}");
}

#[test]
fn the_gallery_opens() {
    let gallery = Gallery::load(sample("gallery"), &model()).unwrap();
    assert_eq!(gallery.len(), ROWS.len());
    for ((source, row), (expected_source, expected)) in gallery.iter().zip(ROWS) {
        assert!(source == expected_source && distance(row, &expected) < 1e-5, "{source}: {row:?}");
        assert_eq!(gallery.search(&expected, 1)[0].source, source);
    }
}

#[test]
fn the_policy_opens() {
    let policy = policy();
    let people = policy.people();
    let people: Vec<_> = people.iter().map(|person| (person.name.as_str(), person.trained, person.images)).collect();
    assert_eq!(people, [("Bo", false, 2), ("Zoë", true, 3)]);
    assert_eq!((policy.revision(), policy.threshold()), (2, Some(0.995)));
    assert_eq!(policy.fingerprint(), "825d3816ba4456cc0a2f244076761e37");
    assert!(policy.was_enrolled(&ENROLLED_AS_BO) && !policy.was_enrolled(&ROWS[2].1));

    let mut gallery = Gallery::new(&model());
    gallery.hide(&policy).unwrap();
    assert!(!gallery.add("bo", &STORED_AS_BO).unwrap() && gallery.add("other", &ROWS[2].1).unwrap());
}

/// Version 2 of each kind: a model with a centred camera, its gallery with details, and a policy that matches every picture.
#[test]
fn files_of_version_2_open() {
    let path = |kind: &str| format!("{}/tests/samples/{kind}-v2.safetensors", env!("CARGO_MANIFEST_DIR"));
    let (centred, policy) = (Model::load(path("model")).unwrap(), Policy::load(path("policy")).unwrap());
    assert_eq!((centred.fingerprint(), centred.cameras()[0].name.as_str()), (model().fingerprint(), "yard"));
    let mut gallery = Gallery::load(path("gallery"), &centred).unwrap();
    let details: Vec<_> = gallery.rows().map(|row| (row.details.camera, row.details.time)).collect();
    assert_eq!(details, [(Some("yard"), Some(UNIX_EPOCH + Duration::from_secs(1_772_355_600))); 3]);
    assert!(Gallery::load(path("gallery"), &model()).is_err() && !policy.has_one_mean());
    policy.check_covers(&centred, Some("gate")).unwrap();
    gallery.hide(&policy).unwrap();
    assert_eq!(
        gallery.iter().map(|(source, _)| source).collect::<Vec<_>>(),
        ["person3_view1.png", "person4_view1.png"]
    );
}
