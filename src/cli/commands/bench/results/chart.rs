//! The results as an SVG chart.

use anyhow::Result;
use plotters::prelude::*;

use super::{Results, Totals};
use crate::cli::commands::bench::players::BenchPolicy;
use crate::cli::shared::terminal::printable;

const FONT: &str = "sans-serif";

struct Panel {
    title: &'static str,
    measure: fn(&Totals) -> f64,
    /// Without a cache the costs are so much higher that, on one scale, they would flatten the others.
    shows_no_cache: bool,
}

const PANELS: [Panel; 4] = [
    Panel {
        title: "Tokens prefilled while you wait",
        measure: |turn| turn.computed_tokens as f64,
        shows_no_cache: false,
    },
    Panel {
        title: "The same, beside no cache",
        measure: |turn| turn.computed_tokens as f64,
        shows_no_cache: true,
    },
    Panel {
        title: "Seconds to first token, summed",
        measure: |turn| turn.first_token_seconds.median,
        shows_no_cache: false,
    },
    Panel {
        title: "Decode speed, tokens a second",
        measure: |turn| turn.decode_tokens_per_second.median,
        shows_no_cache: true,
    },
];

/// Colours that stay apart for colour-blind readers, and widths that show one line under another.
fn pen(policy: BenchPolicy) -> ShapeStyle {
    match policy {
        BenchPolicy::Preserved => RGBColor(0, 114, 178).stroke_width(5),
        BenchPolicy::Interleaved => RGBColor(240, 170, 0).stroke_width(2),
        BenchPolicy::InterleavedCold => RGBColor(200, 50, 60).stroke_width(2),
        BenchPolicy::NoCache => RGBColor(130, 130, 130).stroke_width(2),
    }
}

pub fn draw(results: &Results) -> Result<String> {
    let mut svg = String::new();
    let canvas = SVGBackend::with_string(&mut svg, (880, 640)).into_drawing_area();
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
    let last_turn = results.policies.values().map(|totals| totals.turns.len()).max().unwrap_or(0).max(2);
    for (area, Panel { title, measure, shows_no_cache }) in body.split_evenly((2, 2)).iter().zip(PANELS) {
        let shown = || {
            results.policies.iter().filter(|&(&policy, _)| shows_no_cache || policy != BenchPolicy::NoCache)
        };
        let top = shown().flat_map(|(_, totals)| &totals.turns).map(measure).fold(1e-6, f64::max) * 1.08;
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
        for (&policy, totals) in shown() {
            chart.draw_series(
                LineSeries::new((1..).zip(totals.turns.iter().map(measure)), pen(policy).filled())
                    .point_size(pen(policy).stroke_width / 2 + 2),
            )?;
        }
    }
    canvas.present()?;
    drop((head, body, canvas));
    Ok(svg)
}
