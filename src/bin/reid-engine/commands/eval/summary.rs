//! The figures that `eval` prints.

use reid_engine::eval::Scores;

use super::evaluation::Evaluation;
use super::forgetting::Forgetting;

/// Scores and the true-match rate are in percent. Counts of queries and gallery are those of one split.
#[derive(serde::Serialize)]
pub struct Summary {
    protocol: String,
    queries: usize,
    skipped_queries: usize,
    gallery: usize,
    failed_images: usize,
    rank1: f64,
    rank5: f64,
    rank10: f64,
    #[serde(rename = "mAP")]
    map: f64,
    #[serde(rename = "mINP")]
    minp: f64,
    false_match_rate: f64,
    pub threshold: Option<f64>,
    true_match_percent: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    forgetting: Option<Forgetting>,
}

impl Summary {
    pub fn new(
        evaluation: &Evaluation,
        scores: &Scores,
        false_match_rate: f64,
        forgetting: Option<Forgetting>,
    ) -> Self {
        let trials = &evaluation.dataset.trials;
        let threshold = scores.different_people.threshold_for(false_match_rate);
        Self {
            protocol: evaluation.dataset.protocol.clone(),
            queries: scores.scored_queries() / trials.len(),
            skipped_queries: (scores.rankings.len() - scores.scored_queries()) / trials.len(),
            gallery: trials[0].gallery.len(),
            failed_images: evaluation.failures(),
            rank1: 100.0 * scores.rank_k(1),
            rank5: 100.0 * scores.rank_k(5),
            rank10: 100.0 * scores.rank_k(10),
            map: 100.0 * scores.mean_average_precision(),
            minp: 100.0 * scores.mean_inverse_negative_penalty(),
            false_match_rate,
            forgetting,
            threshold,
            true_match_percent: threshold.map(|threshold| 100.0 * scores.same_person.share_from(threshold)),
        }
    }

    pub fn fields(&self) -> Vec<(&'static str, String)> {
        let rate = self.false_match_rate;
        let threshold = match self.threshold.zip(self.true_match_percent) {
            Some((at, kept)) => {
                format!("{at:.4} for a false-match rate of {rate}; {kept:.1}% of true matches reach it")
            }
            None => format!("too few pairs to measure a false-match rate of {rate}"),
        };
        let mut images = format!("{} queries against {}", self.queries, self.gallery);
        for (count, what) in
            [(self.skipped_queries, "queries skipped, having no match"), (self.failed_images, "images failed")]
        {
            if count > 0 {
                images += &format!("; {count} {what}");
            }
        }
        let scores = [
            ("Rank-1", self.rank1),
            ("Rank-5", self.rank5),
            ("Rank-10", self.rank10),
            ("mAP", self.map),
            ("mINP", self.minp),
        ];
        let mut fields = vec![("Protocol", self.protocol.clone()), ("Images", images)];
        fields.extend(scores.map(|(name, percent)| (name, format!("{percent:.2}%"))));
        fields.push(("Threshold", threshold));
        fields.extend(self.forgetting.iter().flat_map(Forgetting::fields));
        fields
    }
}
