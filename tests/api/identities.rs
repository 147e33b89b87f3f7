//! Lasting ids, on embeddings that the tests make up: each person is an axis.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use reid_engine::internal::synthetic;
use reid_engine::{BoundingBox, Enrolment, Identities, IdentityOptions, Model, Policy, Rejection, Sighting};

fn model() -> Model {
    synthetic::narrow_model().unwrap()
}

fn look(person: usize) -> Vec<f32> {
    (0..model().dimension()).map(|axis| f32::from(axis == person)).collect()
}

fn options() -> IdentityOptions {
    IdentityOptions::default().threshold(0.6).evidence(2)
}

/// Feeds frames at ten a second.
struct Site {
    identities: Identities,
    looks: Vec<Vec<f32>>,
    frame: u64,
}

impl Site {
    fn new(options: IdentityOptions) -> Self {
        let looks = (0..8).map(look).collect();
        Self { identities: Identities::new(&model(), &options).unwrap(), looks, frame: 0 }
    }

    fn time(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(100 * self.frame)
    }

    /// Shows (track, person) pairs for some frames, and returns the last frame's ids, with 0 for none.
    fn show(&mut self, camera: &str, frames: usize, seen: &[(i64, usize)]) -> Vec<u64> {
        let mut found = Vec::new();
        for _ in 0..frames {
            self.frame += 1;
            let sighting =
                |&(track, person): &(i64, usize)| Sighting::of_track(track).embedded(Ok(&self.looks[person]));
            found =
                self.identities.update(camera, self.time(), &seen.iter().map(sighting).collect::<Vec<_>>()).unwrap();
            let given: Vec<_> = found.iter().filter_map(|identity| identity.person).collect();
            assert!((0..given.len()).all(|index| !given[..index].contains(&given[index])), "{found:?}");
        }
        found.iter().map(|identity| identity.person.unwrap_or(0)).collect()
    }

    fn wait(&mut self, seconds: u64) {
        self.frame += 10 * seconds;
        self.show("gate", 1, &[]);
    }
}

#[test]
fn a_person_keeps_their_id_across_returns_and_cameras() {
    let mut site = Site::new(options());
    assert_eq!(site.show("gate", 5, &[(1, 0), (2, 1)]), [0, 0]);
    assert_eq!(site.show("gate", 1, &[(1, 0), (2, 1)]), [1, 2]);
    assert_eq!(site.show("yard", 1, &[(1, 1)]), [0]);
    assert_eq!(site.show("yard", 1, &[(1, 1)]), [2]);
    site.wait(60);
    assert_eq!(site.show("gate", 6, &[(1, 2), (9, 0)]), [3, 1]);
    let counts = site.identities.statistics();
    assert_eq!((counts.people, counts.new_people, counts.returns, counts.splits), (3, 3, 2, 0));
    let ended: Vec<_> = site.identities.take_visits().into_iter().map(|visit| (visit.track, visit.person)).collect();
    assert_eq!(ended, [(1, Some(1)), (2, Some(2))]);
}

#[test]
fn twins_who_are_in_one_camera_together_never_share_an_id() {
    let mut site = Site::new(options());
    assert_eq!(site.show("gate", 6, &[(1, 0), (2, 0)]), [1, 2]);
    site.wait(60);
    assert_eq!(site.show("gate", 6, &[(3, 0), (4, 0), (5, 0)]), [1, 2, 3]);

    // The first is hidden for a moment, and their id goes to the twin until they are back.
    let mut site = Site::new(options());
    site.show("gate", 6, &[(1, 0)]);
    assert_eq!(site.show("gate", 2, &[(2, 0)]), [1]);
    assert_eq!(site.show("gate", 6, &[(2, 0), (1, 0)]), [2, 1]);

    let mut site = Site::new(options().hindsight(true));
    assert_eq!(site.show("gate", 9, &[(1, 0), (2, 0)]), [0, 0]);
    site.show("yard", 1, &[(1, 0)]);
    let people: Vec<_> = site.identities.settle().into_iter().filter_map(|visit| visit.person).collect();
    assert!(people[0] != people[1] && people[..2].contains(&people[2]));
}

#[test]
fn a_track_is_split_only_when_it_changes_for_good() {
    let mut site = Site::new(options());
    site.show("gate", 12, &[(1, 0), (2, 1)]);
    site.show("gate", 3, &[(1, 1), (2, 1)]);
    assert_eq!(site.show("gate", 9, &[(1, 0), (2, 1)]), [1, 2]);
    let swapped_at = site.time();
    assert_eq!(site.show("gate", 4, &[(1, 1), (2, 0)]), [2, 1]);
    let visits = site.identities.settle();
    let parts: Vec<_> = visits.iter().filter(|visit| visit.track == 1).collect();
    assert_eq!((parts[0].person, parts[0].last, parts[1].person), (Some(1), swapped_at, Some(2)));
    assert_eq!((visits.len(), parts[1].first), (4, swapped_at + Duration::from_millis(100)));
}

#[test]
fn a_second_look_is_remembered_beside_the_first() {
    let mut site = Site::new(options());
    let turned = |angle: f32| look(0).iter().zip(look(1)).map(|(a, b)| a * angle.cos() + b * angle.sin()).collect();
    site.looks = (0..8).map(|step| turned(0.19 * step as f32)).collect();
    (0..8).for_each(|step| assert_eq!(site.show("gate", 12, &[(1, step)]), [1]));
    assert_eq!((site.show("yard", 2, &[(1, 0)]), site.show("hall", 2, &[(1, 7)])), (vec![1], vec![1]));
}

#[test]
fn people_are_forgotten_after_their_time_and_past_the_limit() {
    let mut site = Site::new(options().forget_after(Duration::from_secs(100)).max_people(2));
    site.show("gate", 6, &[(1, 0)]);
    site.wait(90);
    assert_eq!(site.show("gate", 6, &[(2, 0)]), [1]);
    site.wait(101);
    assert_eq!(site.identities.statistics().people, 0);
    for (person, id) in [(0, 2), (1, 3), (2, 4), (1, 3), (0, 5)] {
        assert_eq!(site.show("gate", 6, &[(site.frame as i64, person)]), [id]);
    }
    assert_eq!(site.identities.statistics().people, 2);
}

#[test]
fn nobody_is_matched_until_a_threshold_has_been_measured() {
    let mut site = Site::new(IdentityOptions::default().evidence(2));
    site.show("gate", 1100, &[(1, 0), (2, 1)]);
    assert_eq!((site.identities.threshold(), site.show("yard", 6, &[(1, 0)])), (None, vec![3]));
    site.show("gate", 6, &[(1, 0), (2, 1), (3, 2), (4, 3), (5, 4)]);
    assert_eq!((site.identities.threshold(), site.show("yard", 2, &[(2, 1)])), (Some(0.0001), vec![2]));
}

#[test]
fn boxes_with_no_ids_are_followed_through_a_crossing() {
    let (mut site, mut tracks) = (Site::new(options()), Vec::new());
    for step in 0..21 {
        let sighting = |person: usize, left: i32| {
            let area = BoundingBox::from_size(left as f32, 0.0, 40.0, 100.0);
            Sighting::of_track(-1).at(area).embedded(Ok(&site.looks[person]))
        };
        // They meet and turn back, so going on at their pace would swap them.
        let apart = 6 * i32::abs(step - 10);
        let found = site.identities.update("gate", site.time(), &[sighting(1, 100 + apart), sighting(0, 100 - apart)]);
        tracks.push(found.unwrap().iter().map(|identity| identity.track).collect::<Vec<_>>());
    }
    assert!(tracks.iter().all(|found| found == &[-2, -3]), "{tracks:?}");
}

fn forgetting(person: usize) -> Policy {
    let (mut policy, rows) = (Policy::new(&model()), [look(person)]);
    policy.set_threshold(0.9).unwrap();
    policy.add(Enrolment { name: "them", frozen: &rows, stored: &rows, trained: false }).unwrap();
    policy
}

#[test]
fn the_policy_reaches_known_people_and_whole_tracks() {
    let mut site = Site::new(options());
    site.show("gate", 6, &[(1, 0), (2, 1), (3, 2)]);
    site.identities.hide(&forgetting(0)).unwrap();
    assert_eq!(site.show("gate", 6, &[(1, 0), (2, 1), (3, 2)]), [0, 2, 3]);
    assert_eq!(site.show("yard", 9, &[(1, 0)]), [0]);

    // The engine suppresses some of the third person's crops, and misses the rest.
    for _ in 0..5 {
        let suppressed = Sighting::of_track(3).embedded(Err(Rejection::Suppressed));
        assert!(site.identities.update("gate", site.time(), &[suppressed]).unwrap()[0].is_suppressed);
    }
    assert_eq!(site.show("gate", 30, &[(2, 1), (3, 2)]), [2, 0]);
    let visits = site.identities.settle();
    assert!(
        visits
            .iter()
            .all(|visit| visit.is_suppressed == (visit.track != 2) && visit.is_suppressed == visit.person.is_none())
    );
    assert_eq!(site.identities.statistics().people, 1);
}

#[test]
fn saved_people_are_known_again_and_reserved_ids_are_skipped() {
    let (folder, mut site) = (tempfile::tempdir().unwrap(), Site::new(options()));
    let path = folder.path().join("people.safetensors");
    site.show("gate", 6, &[(1, 0), (2, 1)]);
    site.identities.save_reserving(&path, 100).unwrap();
    assert_eq!(reid_engine::Gallery::purge(&path, &forgetting(0), None).unwrap(), 1);
    site.identities = Identities::load(&path, &model(), &options()).unwrap();
    assert_eq!(site.show("gate", 6, &[(1, 1), (2, 0)]), [2, 103]);

    reid_engine::Gallery::new(&model()).save(&path).unwrap();
    assert!(site.identities.save(&path).is_err() && Identities::load(&path, &model(), &options()).is_err());
}

#[test]
fn a_bad_row_is_refused_and_changes_nothing() {
    let mut site = Site::new(options());
    for bad in [vec![0.0; model().dimension()], vec![1.0], vec![f32::NAN; model().dimension()]] {
        let sightings = [Sighting::of_track(1).embedded(Ok(&site.looks[0])), Sighting::of_track(2).embedded(Ok(&bad))];
        let error = site.identities.update("gate", site.time(), &sightings).unwrap_err();
        assert!(error.to_string().contains("row 1 is not a unit-length embedding"));
    }
    assert_eq!(site.identities.statistics().tracks, 0);
    assert!(Identities::new(&model(), &options().threshold(f32::NAN)).is_err());
}
