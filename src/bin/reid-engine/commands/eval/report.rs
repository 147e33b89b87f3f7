//! One self-contained page: the scores, the CMC curve, the histograms and the worst queries.

use std::collections::HashSet;
use std::path::Path;

use maud::{Markup, html};
use reid_engine::eval::{Ranking, Scores};
use reid_engine::similarity;

use super::charts;
use super::evaluation::Evaluation;
use super::summary::Summary;
use crate::inputs::dataset::Trial;
use crate::inputs::decode::decode;
use crate::outputs::html::{document, thumbnail};
use reid_engine::source;

const WORST_QUERIES: usize = 12;
const SHOWN_RESULTS: usize = 10;

pub fn render(name: &str, architecture: &str, evaluation: &Evaluation, scores: &Scores, summary: &Summary) -> String {
    let body = html! {
        table { @for (field, value) in summary.fields() { tr { th { (field) } td { (value) } } } }
        .charts {
            section {
                h2 { "CMC curve" }
                p { "Queries with a match at or before each rank." }
                (charts::cmc(scores))
            }
            section {
                h2 { "Similarity of pairs" }
                p { b.different { "Different people" } " and " b.same { "the same person" } ". Dashed: threshold." }
                (charts::histograms(scores, summary.threshold))
            }
        }
        h2 { "Worst queries" }
        p { "By average precision. Each query is followed by its first results, then by its best true match." }
        @for (trial, query, ranking) in worst_queries(evaluation, scores) { (query_row(evaluation, trial, query, ranking)) }
    };
    document(&format!("{architecture} on {name}"), include_str!("report.css"), body)
}

fn worst_queries<'a>(evaluation: &'a Evaluation, scores: &'a Scores) -> Vec<(&'a Trial, usize, &'a Ranking)> {
    let with_trial = |(trial, query, ranking)| (&evaluation.dataset.trials[trial], query, ranking);
    let mut ranked: Vec<(&Trial, _, &Ranking)> = evaluation.rankings(scores).map(with_trial).collect();
    ranked.sort_by(|a, b| a.2.average_precision.total_cmp(&b.2.average_precision));
    // Splits repeat queries.
    let mut seen = HashSet::new();
    ranked.into_iter().filter(|&(_, query, _)| seen.insert(query)).take(WORST_QUERIES).collect()
}

fn query_row(evaluation: &Evaluation, trial: &Trial, query: usize, ranking: &Ranking) -> Markup {
    let wanted = evaluation.sample(query);
    let is_same = |item| evaluation.sample(item).person == wanted.person;
    let closeness = |item| similarity(wanted.embedding, evaluation.sample(item).embedding);
    let counted =
        trial.gallery.iter().copied().filter(|&item| !is_same(item) || evaluation.sample(item).camera != wanted.camera);
    let mut results: Vec<_> = counted.map(|item| (closeness(item), item)).collect();
    results.sort_by(|a, b| b.0.total_cmp(&a.0));

    let path = |item: usize| evaluation.dataset.items[item].path.as_path();
    let result = |item| {
        let (class, mark) = if is_same(item) { ("same", "✓") } else { ("different", "✗") };
        figure(path(item), class, &format!("{mark} {:.2}", closeness(item)))
    };
    html! {
        .query {
            p {
                code { (source::name_of(path(query))) }
                (format!(": AP {:.1}%, first match at rank {}", 100.0 * ranking.average_precision, ranking.first_rank))
            }
            .strip {
                (figure(path(query), "wanted", "query"))
                @for &(_, item) in results.iter().take(SHOWN_RESULTS) { (result(item)) }
                (result(trial.gallery[ranking.first_match]))
            }
        }
    }
}

fn figure(path: &Path, class: &str, caption: &str) -> Markup {
    let (picture, name) = (decode(path).ok().as_ref().and_then(thumbnail), source::name_of(path));
    html! { figure.(class) { img src=[picture] alt=(name) title=(name); figcaption { (caption) } } }
}
