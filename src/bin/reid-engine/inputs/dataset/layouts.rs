//! Recognises a data set by its folders, and reads its labels.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::labels::{self, Labelled};
use super::{Dataset, label_table, splits};
use crate::inputs::{files, table};

/// PRID numbers both cameras' people from 1, and only this many are the same people.
const PRID_SHARED_PEOPLE: i64 = 200;
const PUBLISHED_FOLDERS: [&str; 3] = ["query", "probe", "persons"];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Protocol {
    /// The data set's own; ten splits for VIPeR, PRID, GRID and i-LIDS
    Standard,
    /// For those four, everyone at once in place of the splits
    Full,
}

pub fn read(root: &Path, protocol: Protocol) -> Result<Dataset> {
    if !root.metadata().with_context(|| root.display().to_string())?.is_dir() {
        return Ok(each_against_all("CSV", label_table::read(root)?));
    }
    let has = |name: &str| child(root, name).exists();
    if has("list_query.txt") {
        msmt17(root)
    } else if let Some(gallery) = ["bounding_box_test", "gallery"].into_iter().find(|name| has("query") && has(name)) {
        market(&child(root, "query"), &child(root, gallery))
    } else if has("cam_a") && has("cam_b") {
        let view = |name| view(root, name, "000_45.bmp", |stem| Some(leading_number(stem)?.to_string()));
        Ok(two_views("VIPeR", view("cam_a")?, view("cam_b")?, protocol, true))
    } else if has("single_shot") {
        let view =
            |name: &str| view(&child(root, "single_shot"), name, "person_0001.png", |stem| prid_person(name, stem));
        Ok(two_views("PRID", view("cam_a")?, view("cam_b")?, protocol, false))
    } else if has("probe") && has("gallery") {
        let view = |name| view(root, name, "0001_1_25004.jpeg", |stem| Some(leading_number(stem)?.to_string()));
        Ok(two_views("GRID", view("probe")?, view("gallery")?, protocol, false))
    } else if has("Persons") {
        ilids(&child(root, "Persons"), protocol)
    } else {
        folder_per_person(root)
    }
}

/// The entry of this name, in any case.
fn child(folder: &Path, name: &str) -> PathBuf {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let in_any_case = entries.filter(|entry| entry.file_name().eq_ignore_ascii_case(name)).map(|entry| entry.path());
    let exact = folder.join(name);
    if exact.exists() { exact } else { in_any_case.min().unwrap_or(exact) }
}

/// Labels each image under `folder` from its name in lower case, as (person, camera).
fn labelled(folder: &Path, example: &str, label: impl Fn(&str) -> Option<(String, String)>) -> Result<Vec<Labelled>> {
    let label_one = |files::Input { path, problem }| {
        if let Some(problem) = problem {
            bail!("{}: {problem}", path.display());
        }
        let labels = path.file_stem().and_then(|stem| label(&stem.to_string_lossy().to_lowercase()));
        let (person, camera) = labels.with_context(|| format!("{}: its name is not like {example}", path.display()))?;
        Ok((path, person, camera))
    };
    let images = files::walk(folder).map(label_one).collect::<Result<Vec<_>>>()?;
    ensure!(!images.is_empty(), "{}: it has no images", folder.display());
    Ok(images)
}

fn view(root: &Path, name: &str, example: &str, person: impl Fn(&str) -> Option<String>) -> Result<Vec<Labelled>> {
    labelled(&child(root, name), example, |stem| Some((person(stem)?, name.into())))
}

fn leading_number(stem: &str) -> Option<i64> {
    stem.split('_').next()?.parse().ok()
}

fn prid_person(camera: &str, stem: &str) -> Option<String> {
    let number = leading_number(stem.strip_prefix("person_")?)?;
    Some(if number <= PRID_SHARED_PEOPLE { number.to_string() } else { format!("{camera} {number}") })
}

fn queries_and_gallery(protocol: &str, queries: Vec<Labelled>, gallery: Vec<Labelled>) -> Dataset {
    let mut dataset = Dataset::default();
    let (queries, gallery) = (dataset.add(queries, true), dataset.add(gallery, false));
    dataset.with_one_trial(protocol, queries, gallery)
}

/// From Market-1501's `0001_c1s1_001051_00`, or open-reid's `00000001_00_0000`.
fn market_camera(stem: &str) -> Option<u32> {
    match (stem.split_once("_c"), &stem.split('_').collect::<Vec<_>>()[..]) {
        (Some((_, rest)), _) => rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok(),
        (None, [person, camera, _]) if (person.len(), camera.len()) == (8, 2) => camera.parse().ok(),
        _ => None,
    }
}

fn market(queries: &Path, gallery: &Path) -> Result<Dataset> {
    let label = |stem: &str| Some((leading_number(stem)?.to_string(), market_camera(stem)?.to_string()));
    let without_junk = |folder| -> Result<Vec<_>> {
        Ok(labelled(folder, "0001_c1s1_001051_00.jpg or 00000001_00_0000.jpg", label)?
            .into_iter()
            .filter(|image| image.1 != "-1")
            .collect())
    };
    Ok(queries_and_gallery("Market-1501 rules", without_junk(queries)?, without_junk(gallery)?))
}

fn msmt17(root: &Path) -> Result<Dataset> {
    let images = child(root, if child(root, "mask_test_v2").exists() { "mask_test_v2" } else { "test" });
    let label = |line: &str| {
        let (name, person) = line.trim().rsplit_once(char::is_whitespace)?;
        let camera: u32 = name.rsplit('/').next()?.split('_').nth(2)?.parse().ok()?;
        Some((images.join(name.trim()), person.parse::<u32>().ok()?.to_string(), camera.to_string()))
    };
    let list = |name| -> Result<Vec<_>> {
        let path = child(root, name);
        let text = table::text_of(&std::fs::read(&path).with_context(|| path.display().to_string())?);
        let lines: Vec<_> = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()).collect();
        let expected = "expected a name like 0000/0000_000_01_0303morning_0015_0.jpg, then a person";
        let place = |index: usize| format!("{}:{}", path.display(), lines[index].1);
        let image = |index: usize| label(lines[index].0).with_context(|| format!("{}: {expected}", place(index)));
        let images = (0..lines.len()).map(image).collect::<Result<Vec<_>>>()?;
        labels::check_no_repeats(&images, place).map(|()| images)
    };
    Ok(queries_and_gallery("MSMT17", list("list_query.txt")?, list("list_gallery.txt")?))
}

fn two_views(name: &str, first: Vec<Labelled>, second: Vec<Labelled>, protocol: Protocol, both_ways: bool) -> Dataset {
    if protocol == Protocol::Full {
        return queries_and_gallery(&format!("{name}, everyone, first view to second"), first, second);
    }
    let mut dataset = Dataset::default();
    let (first, second) = (dataset.add(first, true), dataset.add(second, false));
    let trials = splits::two_views(&dataset.items, first, second, both_ways);
    dataset.with_trials(&format!("{name}, ten splits{}", if both_ways { ", both directions" } else { "" }), trials)
}

/// Where cameras are unknown each image is its own, so that a query leaves out only itself.
fn with_own_cameras(images: Vec<Labelled>) -> Vec<Labelled> {
    images.into_iter().enumerate().map(|(index, (path, person, _))| (path, person, index.to_string())).collect()
}

fn ilids(folder: &Path, protocol: Protocol) -> Result<Dataset> {
    let label = |stem: &str| Some((stem.get(..4)?.parse::<u32>().ok()?.to_string(), String::new()));
    let dataset = each_against_all("i-LIDS", with_own_cameras(labelled(folder, "0001001.jpg", label)?));
    if protocol == Protocol::Full {
        return Ok(dataset);
    }
    let trials = splits::image_pairs(&dataset.items);
    Ok(dataset.with_trials("i-LIDS, ten splits", trials))
}

fn each_against_all(name: &str, images: Vec<Labelled>) -> Dataset {
    let mut dataset = Dataset::default();
    let all = dataset.add(images, true);
    dataset.with_one_trial(&format!("{name}, each image against the rest"), all.clone(), all)
}

/// `PERSON/IMAGE`, or `PERSON/CAMERA/IMAGE`.
fn folder_per_person(root: &Path) -> Result<Dataset> {
    let mut images = with_own_cameras(labelled(root, "", |_| Some(Default::default()))?);
    for (path, person, camera) in &mut images {
        let parts: Vec<_> = path
            .strip_prefix(root)?
            .iter()
            .map(|part| reid_engine::source::name_of(part.as_ref()).into_owned())
            .collect();
        (*person, *camera) = match parts.as_slice() {
            [folder, _] => (folder.clone(), camera.clone()),
            // A published set one folder down would otherwise be scored as one person.
            [folder, view, _] if !PUBLISHED_FOLDERS.contains(&view.to_lowercase().as_str()) => {
                (folder.clone(), view.clone())
            }
            _ => bail!(
                "{}: not a known layout. Give the folder that holds query/ and bounding_box_test/, or another published \
                 layout; a folder with one folder of images for each person; or a CSV of path, person and camera",
                root.display()
            ),
        };
    }
    let place = |index: usize| images[index].0.display().to_string();
    labels::check_no_repeats(&images, place)?;
    labels::check_spelling(&images, place)?;
    if images.iter().any(|(path, ..)| path.parent().and_then(Path::parent) == Some(root)) {
        labels::note_no_cameras(root, "its images are not in PERSON/CAMERA/ folders");
    }
    Ok(each_against_all("A folder for each person", images))
}
