//! The report's two charts, as inline SVG.

use maud::{Markup, html};
use reid_engine::eval::{Histogram, Scores};

const CMC_RANKS: usize = 20;
const BIN_WIDTH: f64 = 0.02;

/// Maps data to a plot area of 400 by 220.
struct Axes {
    x: [f64; 2],
    top: f64,
}

impl Axes {
    fn place(&self, x: f64, y: f64) -> (f64, f64) {
        let round = |value: f64| (10.0 * value).round() / 10.0;
        (round(400.0 * (x - self.x[0]) / (self.x[1] - self.x[0])), round(220.0 * (1.0 - y / self.top)))
    }

    fn points(&self, points: impl IntoIterator<Item = (f64, f64)>) -> String {
        points.into_iter().map(|(x, y)| self.place(x, y)).map(|(x, y)| format!("{x},{y} ")).collect()
    }

    fn draw(&self, label: &str, x_title: &str, x_ticks: &[f64], content: Markup) -> Markup {
        html! {
            svg viewBox="-44 -12 460 276" role="img" aria-label=(label) {
                @for percent in (0..=4).map(|step| self.top * f64::from(step) / 4.0) {
                    @let y = self.place(0.0, percent).1;
                    line.grid x1="0" x2="400" y1=(y) y2=(y) {}
                    text x="-6" y=(y + 4.0) text-anchor="end" { (percent) "%" }
                }
                @for &tick in x_ticks { text x=(self.place(tick, 0.0).0) y="238" text-anchor="middle" { (tick) } }
                text x="200" y="258" text-anchor="middle" { (x_title) }
                (content)
            }
        }
    }
}

pub fn cmc(scores: &Scores) -> Markup {
    let axes = Axes { x: [1.0, CMC_RANKS as f64], top: 100.0 };
    let curve = axes.points((1..=CMC_RANKS).map(|k| (k as f64, 100.0 * scores.rank_k(k))));
    axes.draw("CMC curve", "rank", &[1.0, 5.0, 10.0, 15.0, 20.0], html! { polyline.curve points=(curve) {} })
}

pub fn histograms(scores: &Scores, threshold: Option<f64>) -> Markup {
    let [same, different] = [&scores.same_person, &scores.different_people].map(bins);
    let lowest = same.iter().chain(&different).filter(|bin| bin.1 > 0.0).map(|bin| bin.0).fold(0.8, f64::min);
    let tallest = same.iter().chain(&different).map(|bin| bin.1).fold(0.0, f64::max);
    let first_tick = (lowest * 5.0).floor() as i32;
    let axes = Axes { x: [f64::from(first_tick) / 5.0, 1.0], top: (tallest / 4.0).ceil() * 4.0 };
    let outline = |bins: &[(f64, f64)]| {
        let shown = bins.iter().filter(|bin| bin.0 >= lowest);
        let steps = shown.flat_map(|&(start, percent)| [(start, percent), (start + BIN_WIDTH, percent)]);
        axes.points([(lowest, 0.0)].into_iter().chain(steps).chain([(1.0, 0.0)]))
    };
    let content = html! {
        polygon.different points=(outline(&different)) {}
        polygon.same points=(outline(&same)) {}
        @if let Some(threshold) = threshold {
            polyline.threshold points=(axes.points([(threshold, 0.0), (threshold, axes.top)])) {}
        }
    };
    let ticks: Vec<_> = (first_tick..=5).map(|tick| f64::from(tick) / 5.0).collect();
    axes.draw("Histograms of similarity", "cosine similarity", &ticks, content)
}

/// Each bin's start, and its percent of the pairs.
fn bins(histogram: &Histogram) -> Vec<(f64, f64)> {
    let per_unit = BIN_WIDTH.recip().round() as i32;
    let from = |bin: i32| if bin == per_unit { 0.0 } else { histogram.share_from(f64::from(bin) * BIN_WIDTH) };
    (-per_unit..per_unit).map(|bin| (f64::from(bin) * BIN_WIDTH, 100.0 * (from(bin) - from(bin + 1)))).collect()
}
