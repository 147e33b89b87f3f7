//! `convert --try`: finds a network's preprocessing by scoring each known one on labelled pictures.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use indicatif::ProgressBar;
use reid_engine::eval::{Sample, Scores};
use reid_engine::onnx::Preprocessing;
use reid_engine::{Engine, Model};
use serde_json::json;

use crate::commands::model_source::PreprocessingFlags;
use crate::commands::settings::{Hardware, warn_of};
use crate::inputs::dataset::Dataset;
use crate::inputs::dataset::layouts::{self, Protocol};
use crate::inputs::decode::as_crop;
use crate::inputs::files::Input;
use crate::pipeline::{self, report_failure};
use crate::terminal::{note, print_json, printable};
use reid_engine::source;

struct Candidate {
    preset: &'static str,
    is_bgr: bool,
    /// Rank-1 and mAP as percentages, or why it has none.
    score: Result<[f64; 2], String>,
}

impl Candidate {
    fn flags(&self) -> String {
        format!("--preset {} --{}", self.preset, if self.is_bgr { "bgr" } else { "rgb" })
    }
}

pub struct Trial {
    /// The best is first.
    candidates: Vec<Candidate>,
    /// How many pictures were left out.
    pub unreadable: usize,
}

impl Trial {
    pub fn run(file: &Path, flags: &PreprocessingFlags, root: &Path, hardware: &Hardware) -> Result<Self> {
        // Each preset's own order comes first, and so wins a tie.
        let mut choices = Vec::new();
        for &preset in Preprocessing::PRESET_NAMES {
            let is_bgr = Preprocessing::preset(preset)?.is_bgr;
            choices.extend([(preset, is_bgr), (preset, !is_bgr)]);
        }
        let dataset = layouts::read(root, Protocol::Full)?;
        hardware.start_decoders()?;
        let progress = pipeline::progress_bar(|| choices.len() * dataset.items.len())?;
        let mut bench = Bench { is_readable: vec![true; dataset.items.len()], dataset, progress };
        let mut candidates = Vec::new();
        for (preset, is_bgr) in choices {
            let model = match flags.trying(preset, is_bgr).load(Some(file)) {
                // The first fails for the file's own faults, and the rest only for their channel order.
                Err(cause) if !candidates.is_empty() => {
                    candidates.push(Candidate { preset, is_bgr, score: Err(cause.to_string()) });
                    continue;
                }
                model => model?,
            };
            let mut engine = Engine::new(&model, &hardware.options())?;
            if candidates.is_empty() {
                hardware.announce(engine.device_description(), engine.fallback_reason());
                warn_of(engine.step_down_reason());
            }
            let score = match bench.scores(&mut engine)? {
                Some(scores) => {
                    ensure!(
                        scores.scored_queries() > 0,
                        "{}: no query has a match from another camera",
                        root.display()
                    );
                    ensure!(scores.different_people.total() > 0, "{}: it shows only one person", root.display());
                    Ok([scores.rank_k(1), scores.mean_average_precision()].map(|share| 100.0 * share))
                }
                None => Err("some pictures got no embedding".into()),
            };
            candidates.push(Candidate { preset, is_bgr, score });
        }
        let precision = |candidate: &Candidate| candidate.score.as_ref().map_or(-1.0, |&[_, precision]| precision);
        candidates.sort_by(|a, b| precision(b).total_cmp(&precision(a)));
        if let Err(cause) = &candidates[0].score {
            bail!("{}: no preset could be scored: {cause}", file.display());
        }
        let trial =
            Self { candidates, unreadable: bench.is_readable.iter().filter(|&&is_readable| !is_readable).count() };
        bench.progress.finish_and_clear();
        trial.warn_of_a_tie();
        Ok(trial)
    }

    /// A set that is too easy, or too hard, gives every choice the same score.
    fn warn_of_a_tie(&self) {
        let ties = self.candidates.iter().filter(|other| other.score == self.candidates[0].score).count();
        if ties > 1 {
            note(format!("warning: {ties} choices share the best score, so try more people to tell them apart"));
        }
    }

    pub fn best(&self, file: &Path, flags: &PreprocessingFlags) -> Result<Model> {
        let best = &self.candidates[0];
        note(format!("taking {}", best.flags()));
        flags.trying(best.preset, best.is_bgr).load(Some(file))
    }

    pub fn print(&self, is_json: bool) -> io::Result<()> {
        if is_json {
            let row = |Candidate { preset, is_bgr, score }: &Candidate| match score {
                Ok([rank_1, map]) => json!({"preset": preset, "bgr": is_bgr, "rank1": rank_1, "mAP": map}),
                Err(cause) => json!({"preset": preset, "bgr": is_bgr, "error": cause}),
            };
            return print_json(&self.candidates.iter().map(row).collect());
        }
        let width = self.candidates.iter().map(|candidate| candidate.flags().len()).max().unwrap_or(0);
        writeln!(io::stdout(), "{:width$}  Rank-1     mAP", "")?;
        self.candidates.iter().try_for_each(|candidate| {
            let score = candidate
                .score
                .as_ref()
                .map_or_else(|cause| printable(cause), |[rank_1, map]| format!("{rank_1:6.2}  {map:6.2}"));
            writeln!(io::stdout(), "{:width$}  {score}", candidate.flags())
        })
    }
}

/// Unlike `eval`, it names an unreadable picture once for all its models, and blames a model for a rejected one.
struct Bench {
    dataset: Dataset,
    is_readable: Vec<bool>,
    progress: ProgressBar,
}

impl Bench {
    /// None if a picture got no embedding, since a model must not win by leaving out the hard ones.
    fn scores(&mut self, engine: &mut Engine) -> Result<Option<Scores>> {
        let items = &self.dataset.items;
        let mut rows = vec![Vec::new(); items.len()];
        let readable: Vec<_> = (0..items.len()).filter(|&item| self.is_readable[item]).collect();
        for call in readable.chunks(pipeline::call_len(engine)) {
            let inputs: Vec<Input> = call.iter().map(|&item| items[item].path.clone().into()).collect();
            let mut images = Vec::new();
            for (&item, decoded) in call.iter().zip(pipeline::decode_all(engine.model().input(), &inputs)) {
                match decoded {
                    Ok(image) => images.push((item, image)),
                    Err(cause) => {
                        self.progress.suspend(|| report_failure(source::name_of(&items[item].path), &cause));
                        self.is_readable[item] = false;
                    }
                }
            }
            let crops = images.iter().map(|(_, image)| as_crop(image)).collect::<Result<Vec<_>, _>>()?;
            for ((item, _), row) in images.iter().zip(engine.embed(&crops)?.iter()) {
                let Ok(row) = row else { return Ok(None) };
                rows[*item] = row.to_vec();
            }
            self.progress.inc(call.len() as u64);
        }
        let samples = |side: &[usize]| {
            let sample = |&item: &usize| Sample {
                embedding: &rows[item],
                person: items[item].person,
                camera: items[item].camera,
            };
            side.iter().filter(|&&item| self.is_readable[item]).map(sample).collect::<Vec<_>>()
        };
        let of_trials =
            self.dataset.trials.iter().map(|trial| Scores::new(&samples(&trial.queries), &samples(&trial.gallery)));
        Ok(Some(of_trials.fold(Scores::default(), Scores::followed_by)))
    }
}
