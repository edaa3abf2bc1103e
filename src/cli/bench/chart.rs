//! The results as an SVG chart.

use anyhow::Result;
use plotters::prelude::*;

use super::player::Policy;
use super::results::{Results, Totals};
use crate::cli::printable;

const FONT: &str = "sans-serif";
type Measure = fn(&Totals) -> f64;
const PANELS: [(&str, Measure); 3] = [
    ("Tokens prefilled while you wait", |turn| turn.computed_tokens as f64),
    ("Seconds to first token, summed", |turn| turn.first_token_seconds.median),
    ("Decode speed, tokens a second", |turn| turn.decode_tokens_per_second.median),
];

/// Colours that stay apart for colour-blind readers, and widths that show one line under another.
fn pen(policy: Policy) -> ShapeStyle {
    match policy {
        Policy::Preserved => RGBColor(0, 114, 178).stroke_width(5),
        Policy::Interleaved => RGBColor(240, 170, 0).stroke_width(2),
        Policy::InterleavedCold => RGBColor(200, 50, 60).stroke_width(2),
        Policy::NoCache => RGBColor(130, 130, 130).stroke_width(2),
    }
}

pub fn draw(results: &Results) -> Result<String> {
    let mut svg = String::new();
    let canvas = SVGBackend::with_string(&mut svg, (1020, 400)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let (head, body) = canvas.split_vertically(70);
    head.draw(&Text::new(
        format!("Cost of each turn: {}", printable(&results.subject)),
        (20, 14),
        (FONT, 22),
    ))?;
    for (&policy, left) in results.policies.keys().zip([20, 170, 330, 570]) {
        head.draw(&PathElement::new([(left, 52), (left + 26, 52)], pen(policy)))?;
        head.draw(&Text::new(policy.label(), (left + 34, 46), (FONT, 17)))?;
    }
    let turns = || results.policies.values().map(|outcome| &outcome.turns);
    let last_turn = turns().map(Vec::len).max().unwrap_or(0).max(2);
    for (area, (title, measure)) in body.split_evenly((1, PANELS.len())).iter().zip(PANELS) {
        let top = turns().flatten().map(measure).fold(1e-6, f64::max) * 1.08;
        let mut chart = ChartBuilder::on(area)
            .caption(title, (FONT, 18))
            .margin(12)
            .x_label_area_size(40)
            .y_label_area_size(50)
            .build_cartesian_2d(1..last_turn, 0.0..top)?;
        let digits = (1.0 - top.log10().floor()).max(0.0) as usize;
        let tick = |value: &f64| format!("{value:.digits$}");
        let mut mesh = chart.configure_mesh();
        mesh.x_desc("turn").y_labels(6).y_label_formatter(&tick).label_style((FONT, 15));
        mesh.light_line_style(TRANSPARENT).disable_x_mesh().bold_line_style(BLACK.mix(0.1)).draw()?;
        for (&policy, outcome) in &results.policies {
            chart.draw_series(
                LineSeries::new((1..).zip(outcome.turns.iter().map(measure)), pen(policy).filled())
                    .point_size(pen(policy).stroke_width / 2 + 2),
            )?;
        }
    }
    canvas.present()?;
    drop((head, body, canvas));
    Ok(svg)
}
