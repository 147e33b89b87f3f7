//! Policies, routing and galleries. The adapters' numbers are checked against PyTorch in `python/tests/engine`.

#![expect(deprecated, reason = "the engine's steps and their times are exported for this")]

use std::path::Path;

use reid_engine::internal::synthetic;
use reid_engine::{
    Device, Engine, EngineOptions, Enrolment, Error, Gallery, GalleryWriter, Model, Policy, Rejection, similarity,
};
use serde_json::json;

use crate::common::{ModelFile, crops, distance, embed, engine, pictures};

crate::on_both_devices!(
    a_forgotten_person_is_suppressed_and_nobody_else_changes,
    each_image_takes_its_own_route_whatever_its_neighbours_take,
    a_cosine_must_be_above_the_threshold,
);

fn enrol(policy: &mut Policy, name: &str, rows: &[Vec<f32>], trained: bool) -> reid_engine::Result<()> {
    policy.add(Enrolment { name, frozen: rows, stored: rows, trained })
}

fn under(model: &Model, device: Device, policy: &Policy) -> reid_engine::Result<Engine> {
    Engine::new(model, &EngineOptions::default().device(device).max_batch(4).forget(policy.clone()))
}

/// The tiny model, with an adapted linear layer before its pooling.
fn with_adapters() -> ModelFile {
    let mut file = ModelFile::tiny();
    file.set("linear", &[8, 8], |i| f32::from(i.is_multiple_of(9)));
    file.set("down", &[1, 8], |_| 0.25);
    file.set("retain", &[8, 1], |i| i as f32 / 8.0);
    file.set("forget", &[8, 1], |i| 1.0 - i as f32 / 8.0);
    let linear = json!({"name": "linear", "op": "linear", "input": "cfd", "weight": "linear", "bias": "bias"});
    file.graph.as_array_mut().unwrap().insert(2, linear);
    file.graph[3]["input"] = "linear".into();
    let adapter = |up| json!({"down": "down", "up": up, "scale": 2.0});
    file.metadata.insert(
        "adapters".into(),
        json!({"linear": {"retain": adapter("retain"), "forget": adapter("forget")}}).to_string(),
    );
    file
}

/// A unit vector at `degrees` in the plane of axes `plane` and `plane + 1`.
fn at(plane: usize, degrees: f32) -> Vec<f32> {
    let mut row = vec![0.0; 8];
    (row[plane + 1], row[plane]) = degrees.to_radians().sin_cos();
    row
}

fn tiny() -> Model {
    ModelFile::tiny().load().unwrap()
}

fn a_forgotten_person_is_suppressed_and_nobody_else_changes(device: Device) {
    let (model, pictures) = (synthetic::narrow_model().unwrap(), pictures(6));
    let rows = embed(&mut engine(&model, device, 4), &crops(&pictures));
    let mut policy = Policy::new(&model);
    policy.set_threshold(0.9999).unwrap();
    enrol(&mut policy, "ann", &rows[4..5], false).unwrap();
    let embeddings = under(&model, device, &policy).unwrap().embed(&crops(&pictures)).unwrap();
    for (index, row) in rows.iter().enumerate() {
        assert!(embeddings.row(index) == if index == 4 { Err(Rejection::Suppressed) } else { Ok(&row[..]) });
    }
    assert_eq!(format!("{policy:?} {embeddings:?}"), "Policy(revision 0) Embeddings(6x256)");
}

fn each_image_takes_its_own_route_whatever_its_neighbours_take(device: Device) {
    let (model, pictures) = (with_adapters().load().unwrap(), pictures(5));
    let (crops, options) = (crops(&pictures), EngineOptions::default().device(device));
    assert!(matches!(Engine::new(&model, &options), Err(Error::Policy(_))), "adapters need a policy");
    let frozen = embed(&mut Engine::new(&model, &options.max_batch(4).frozen()).unwrap(), &crops);
    let retained = embed(&mut under(&model, device, &Policy::new(&model)).unwrap(), &crops);

    let mut policy = Policy::new(&model);
    policy.set_threshold(0.9999).unwrap();
    // The last picture matches a trained person and a later one, and the later one wins.
    for (name, index, trained) in [("late", 3, false), ("ann", 1, true), ("bob", 4, true), ("also late", 4, false)] {
        enrol(&mut policy, name, &frozen[index..=index], trained).unwrap();
    }
    let mut routed = under(&model, device, &policy).unwrap();
    let mixed = routed.embed(&crops).unwrap();
    assert_eq!((0..5).map(|index| mixed.matched_policy(index)).collect::<Vec<_>>(), [false, true, false, true, true]);
    assert!(mixed.row(0).unwrap() == retained[0] && distance(&retained[0], &frozen[0]) > 0.05);
    assert!(distance(mixed.row(1).unwrap(), &retained[1]) > 0.05 && distance(mixed.row(1).unwrap(), &frozen[1]) > 0.05);
    assert_eq!((mixed.row(3), mixed.row(4)), (Err(Rejection::Suppressed), Err(Rejection::Suppressed)));
    for (index, &crop) in crops.iter().enumerate() {
        assert!(routed.embed(&[crop]).unwrap().row(0) == mixed.row(index));
    }
    let runs_of = |node| routed.steps().iter().filter(|step| step.node == node).count();
    assert_eq!((runs_of("stem"), runs_of("linear")), (1, 2), "steps before the first adapter run once");
}

/// A score 1e-5 from τ is routed rightly, which fp16 could not do.
fn a_cosine_must_be_above_the_threshold(device: Device) {
    let (model, pictures) = (tiny(), pictures(2));
    let rows = embed(&mut engine(&model, device, 4), &crops(&pictures));
    for (margin, is_matched) in [(-1e-5, true), (1e-5, false)] {
        let mut policy = Policy::new(&model);
        policy.set_threshold(similarity(&rows[0], &rows[1]) + margin).unwrap();
        enrol(&mut policy, "ann", &rows[..1], false).unwrap();
        assert_eq!(
            under(&model, device, &policy).unwrap().embed(&[pictures[1].crop()]).unwrap().matched_policy(0),
            is_matched
        );
    }
}

#[test]
fn adapters_change_the_fingerprint_but_not_the_frozen_one() {
    let mut base = with_adapters();
    base.metadata.remove("adapters");
    base.tensors.retain(|name, _| !["down", "retain", "forget"].contains(&name.as_str()));
    let (base, adapted) = (base.load().unwrap(), with_adapters().load().unwrap());
    assert!(adapted.frozen_fingerprint() == base.fingerprint() && adapted.fingerprint() != base.fingerprint());
    assert!(under(&adapted, Device::Cpu, &Policy::new(&base)).unwrap_err().to_string().contains("other adapters"));
    assert!(under(&tiny(), Device::Cpu, &Policy::new(&base)).unwrap_err().to_string().contains("another model"));
}

#[test]
fn bad_adapters_are_refused() {
    let fault = |change: fn(&mut ModelFile)| {
        let mut file = with_adapters();
        change(&mut file);
        file.load().unwrap_err().to_string()
    };
    assert!(fault(|file| file.set("down", &[17, 8], |_| 0.0)).contains("at most 16"));
    assert!(fault(|file| file.set("forget", &[8, 2], |_| 0.0)).contains("[8, 1]"));
    let on_the_stem = |file: &mut ModelFile| {
        *file.metadata.get_mut("adapters").unwrap() = file.metadata["adapters"].replace("linear", "stem")
    };
    assert!(fault(on_the_stem).contains("not a linear node"));
}

#[test]
fn the_threshold_is_the_highest_cosine_between_two_people_and_one_person_has_none() {
    let mut policy = Policy::new(&tiny());
    enrol(&mut policy, "ann", &[at(0, 0.0)], false).unwrap();
    enrol(&mut policy, "ann", &[at(0, -5.0)], false).unwrap();
    assert!(policy.threshold().is_none() && under(&tiny(), Device::Cpu, &policy).is_err());
    enrol(&mut policy, "bob", &[at(0, 60.0)], false).unwrap();
    enrol(&mut policy, "cy", &[at(0, 105.0)], false).unwrap();
    let is = |policy: &Policy, degrees: f32| (policy.threshold().unwrap() - degrees.to_radians().cos()).abs() < 1e-6;
    assert!(is(&policy, 60.0));
    policy.use_paper_threshold().unwrap();
    assert!(is(&policy, 45.0));
    for name in ["cy", "bob"] {
        policy.remove(name).unwrap();
        assert!(is(&policy, 60.0));
    }
    assert!(policy.remove("bob").is_err() && enrol(&mut policy, "dee", &[at(2, 0.0)], true).is_err());
    assert!(enrol(&mut policy, "dee", &[], false).is_err() && policy.set_threshold(f32::NAN).is_err());
}

#[test]
fn calibration_lets_through_the_chosen_share() {
    let mut policy = Policy::with_one_mean(&tiny());
    enrol(&mut policy, "ann", &[at(0, -10.0), at(0, 10.0)], false).unwrap();
    let retained: Vec<_> = (1..=100).map(|degrees| at(0, degrees as f32)).collect();
    assert!(policy.calibrate(&retained, 0.001).unwrap_err().to_string().contains("1000 pictures"));
    // Each enrolled picture is 20° from the other, so a threshold of 31° recalls both and one of 6° neither.
    for (rate, false_routes, recall) in [(0.3, 30, 1.0), (0.05, 5, 0.0)] {
        assert_eq!(policy.calibrate(&retained, rate).unwrap(), false_routes);
        assert!((policy.threshold().unwrap() - at(0, false_routes as f32 + 1.0)[0]).abs() < 1e-6);
        assert_eq!(policy.people()[0].recall, Some(recall));
    }
}

fn add_to_file(path: &Path, name: &str, rows: &[Vec<f32>]) -> reid_engine::Result<Policy> {
    let add = |policy: &mut Policy| enrol(policy, name, rows, false).and_then(|()| policy.use_paper_threshold());
    Policy::edit(path, Some(&tiny()), 0.5, add).map(|(policy, ())| policy)
}

#[test]
fn a_change_that_would_end_forgetting_is_refused_and_leaves_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("policy");
    add_to_file(&path, "ann", &[at(0, -20.0), at(0, 20.0)]).unwrap();
    add_to_file(&path, "bob", &[at(2, 0.0), at(2, 10.0)]).unwrap();
    let before = std::fs::read(&path).unwrap();
    assert!(add_to_file(&path, "bob again", &[at(2, 8.0)]).unwrap_err().to_string().contains("use one name"));
    // 30° from Bob is no look-alike, but Ann's pictures are 40° apart and would stop being recognised.
    assert!(
        add_to_file(&path, "cy", &[at(2, 35.0)]).unwrap_err().to_string().contains("0% of the pictures of \"ann\"")
    );
    assert!(std::fs::read(&path).unwrap() == before);
}

#[test]
fn eight_writers_lose_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("policy");
    std::thread::scope(|scope| {
        for index in 0..8 {
            scope.spawn(move || {
                add_to_file(path, &index.to_string(), &[at(index / 2 * 2, 90.0 * (index % 2) as f32)]).unwrap()
            });
        }
    });
    let policy = Policy::load(path).unwrap();
    assert_eq!((policy.people().len(), policy.revision()), (8, 8));
}

#[test]
#[cfg(unix)]
fn a_policy_is_private_and_a_link_to_it_stays_a_link() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = tempfile::tempdir().unwrap();
    let (path, link) = (folder.path().join("policy"), folder.path().join("link"));
    add_to_file(&path, "ann", &[at(0, 0.0)]).unwrap();
    symlink(&path, &link).unwrap();
    add_to_file(&link, "bob", &[at(2, 0.0)]).unwrap();
    assert_eq!(
        (Policy::load(&path).unwrap().people().len(), path.metadata().unwrap().permissions().mode() & 0o777),
        (2, 0o600)
    );
}

#[test]
fn no_damage_to_a_policy_goes_unnoticed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("policy");
    assert!(Policy::load(&path).is_err());
    add_to_file(&path, "ann", &[at(0, 0.0)]).unwrap();
    let bytes = std::fs::read(&path).unwrap();
    for index in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[index] ^= 1;
        for damaged in [&flipped, &bytes[..index]] {
            std::fs::write(&path, damaged).unwrap();
            assert!(Policy::load(&path).is_err(), "byte {index}");
        }
    }
    assert!(add_to_file(&path, "bob", &[at(2, 0.0)]).is_err(), "a damaged policy is not started afresh");
}

#[test]
fn stored_rows_are_hidden_and_purged_by_the_stored_prototype() {
    let (folder, model) = (tempfile::tempdir().unwrap(), tiny());
    let path = folder.path().join("gallery");
    let mut writer = GalleryWriter::create(&path, &model).unwrap();
    for (source, degrees) in [("ann", 0.0), ("other", 50.0), ("bob", 100.0), ("twin", 50.0)] {
        writer.push(source, &at(0, degrees)).unwrap();
    }
    writer.commit().unwrap();
    let found = |gallery: &Gallery, count| {
        gallery.search(&at(0, 10.0), count).iter().map(|found| found.source).collect::<Vec<_>>().join(" ")
    };
    let stored = || Gallery::load(&path, &model).unwrap();
    assert_eq!((found(&stored(), 2), found(&stored(), 9)), ("ann other".into(), "ann other twin bob".into()));
    assert!(Gallery::load(&path, &with_adapters().load().unwrap()).unwrap_err().to_string().contains("another model"));

    let mut policy = Policy::new(&model);
    policy.set_threshold(0.9).unwrap();
    for (name, degrees) in [("ann", 5.0), ("bob", 95.0)] {
        policy.add(Enrolment { name, frozen: &[at(4, degrees)], stored: &[at(0, degrees)], trained: false }).unwrap();
    }
    let mut hidden = stored();
    hidden.hide(&policy).unwrap();
    assert_eq!(found(&hidden, 9), "other twin");
    assert_eq!(
        (Gallery::purge(&path, &policy, Some("bob")).unwrap(), found(&stored(), 9)),
        (1, "ann other twin".into())
    );
    assert!(Gallery::purge(&path, &Policy::new(&with_adapters().load().unwrap()), None).is_err());
    assert_eq!((Gallery::purge(&path, &policy, None).unwrap(), found(&stored(), 9)), (1, "other twin".into()));
}
