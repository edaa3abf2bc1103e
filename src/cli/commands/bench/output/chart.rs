//! The results as an SVG chart.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::cli::commands::bench::depths::DepthSpeed;
use crate::cli::commands::bench::playback::prediction::Prediction;
use crate::cli::commands::bench::playback::results::Totals;
use crate::cli::commands::bench::policy::BenchPolicy;
use crate::cli::commands::bench::report::Report;

const FONT: &str = "sans-serif";
const WIDTH: u32 = 880;
const HEAD_HEIGHT: u32 = 70;
const PANEL_HEIGHT: u32 = 285;

struct Panel {
    title: &'static str,
    x_name: &'static str,
    lines: Vec<(ShapeStyle, Vec<(usize, f64)>)>,
    /// The turns from which another mode is ahead.
    crossings: Vec<usize>,
}

/// Colours that stay apart for colour-blind readers, and widths that show one line under another.
fn pen(policy: BenchPolicy) -> ShapeStyle {
    match policy {
        BenchPolicy::Preserved => RGBColor(0, 114, 178).stroke_width(5),
        BenchPolicy::Interleaved => RGBColor(240, 170, 0).stroke_width(2),
        BenchPolicy::InterleavedCold => RGBColor(200, 50, 60).stroke_width(2),
        BenchPolicy::NoCache => RGBColor(130, 130, 130).stroke_width(2),
    }
}

impl Panel {
    /// Without a cache the costs are so much higher that they would flatten the others. So it is shown only alone.
    fn by_turn(title: &'static str, mut lines: Vec<(BenchPolicy, Vec<f64>)>, shows_no_cache: bool) -> Self {
        if !shows_no_cache && lines.len() > 1 {
            lines.retain(|&(policy, _)| policy != BenchPolicy::NoCache);
        }
        let lines = lines.into_iter().map(|(policy, values)| (pen(policy), (1..).zip(values).collect()));
        Self { title, x_name: "turn", lines: lines.collect(), crossings: Vec::new() }
    }

    fn points(&self) -> impl Iterator<Item = (usize, f64)> {
        self.lines.iter().flat_map(|(_, points)| points).copied()
    }

    fn draw(&self, area: &DrawingArea<SVGBackend, Shift>) -> Result<()> {
        let left = self.points().map(|(x, _)| x).min().unwrap_or(0);
        let right = self.points().map(|(x, _)| x).fold(left + 1, usize::max);
        let bottom = self.points().map(|(_, y)| y).fold(0.0, f64::min) * 1.08;
        let top = self.points().map(|(_, y)| y).fold(1e-6 - bottom / 10.0, f64::max) * 1.08;
        let mut chart = ChartBuilder::on(area)
            .caption(self.title, (FONT, 18))
            .margin(12)
            .margin_right(26)
            .x_label_area_size(40)
            .y_label_area_size(64)
            .build_cartesian_2d(left..right, bottom..top)?;
        let digits = (1.0 - (top - bottom).log10().floor()).max(0.0) as usize;
        let tick = |value: &f64| format!("{value:.digits$}");
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(self.x_name).x_labels(8).y_labels(6).y_label_formatter(&tick).label_style((FONT, 15));
        mesh.light_line_style(TRANSPARENT).disable_x_mesh().bold_line_style(BLACK.mix(0.1)).draw()?;
        for (pen, points) in &self.lines {
            chart.draw_series(
                LineSeries::new(points.clone(), pen.filled()).point_size(pen.stroke_width / 2 + 2),
            )?;
        }
        for &turn in &self.crossings {
            chart.draw_series([PathElement::new([(turn, bottom), (turn, top)], BLACK.mix(0.6))])?;
            let shift = if turn - left > (right - left) / 2 { -112 } else { 6 };
            let label = Text::new(format!("crossed in turn {turn}"), (shift, 2), (FONT, 15));
            chart.draw_series([EmptyElement::at((turn, top)) + label])?;
        }
        Ok(())
    }
}

fn session_panels(report: &Report) -> Vec<Panel> {
    let panel = |title, shows_no_cache, measure: fn(&Totals) -> Option<f64>| {
        let lines = report.policies.iter();
        let lines =
            lines.map(|(&policy, results)| (policy, results.turns.iter().filter_map(measure).collect()));
        Panel::by_turn(title, lines.collect(), shows_no_cache)
    };
    let computed = |turn: &Totals| Some(turn.computed_tokens as f64);
    let second = if report.policies.contains_key(&BenchPolicy::NoCache) {
        panel("The same, beside no cache", true, computed)
    } else {
        panel("Tokens of context", true, |turn| Some(turn.context_tokens as f64))
    };
    vec![
        panel("Tokens prefilled while you wait", false, computed),
        second,
        panel("Seconds to first token, summed", false, |turn| Some(turn.first_token_seconds?.median)),
        panel("Decode speed, tokens a second", true, |turn| Some(turn.decode_tokens_per_second?.median)),
    ]
}

fn depth_panels(depths: &[DepthSpeed]) -> [Panel; 2] {
    let panel = |title, speed: fn(&DepthSpeed) -> Option<f64>| {
        let points = depths.iter().filter_map(|point| Some((point.depth, speed(point)?))).collect();
        Panel { title, x_name: "depth", lines: vec![(BLACK.stroke_width(2), points)], crossings: Vec::new() }
    };
    [
        panel("Prefill speed, tokens a second", |point| Some(point.prefill_tokens_per_second)),
        panel("Decode speed, tokens a second", |point| point.decode_tokens_per_second),
    ]
}

fn prediction_panels(prediction: &Prediction) -> Vec<Panel> {
    let so_far: Vec<_> =
        prediction.policies.iter().map(|(&policy, times)| (policy, times.seconds_so_far())).collect();
    let mut panels = vec![Panel::by_turn("Prediction: seconds so far", so_far.clone(), false)];
    if let [(BenchPolicy::Preserved, preserved), _, ..] = &so_far[..] {
        let excess = |seconds: &[f64]| seconds.iter().zip(preserved).map(|(own, kept)| own - kept).collect();
        let lines = so_far.iter().map(|(policy, seconds)| (*policy, excess(seconds))).collect();
        let crossings = prediction.crossings.iter().map(|crossing| crossing.turn).collect();
        panels.push(Panel {
            crossings,
            ..Panel::by_turn("Prediction: seconds more than preserved", lines, false)
        });
    }
    panels
}

pub fn draw(report: &Report) -> Result<String> {
    let mut panels = session_panels(report);
    panels.extend(depth_panels(&report.depths));
    panels.extend(report.prediction.iter().flat_map(prediction_panels));
    panels.retain(|panel| panel.points().next().is_some());
    let rows = panels.len().div_ceil(2).max(1);

    let mut svg = String::new();
    let canvas = SVGBackend::with_string(&mut svg, (WIDTH, HEAD_HEIGHT + rows as u32 * PANEL_HEIGHT))
        .into_drawing_area();
    canvas.fill(&WHITE)?;
    let (head, body) = canvas.split_vertically(HEAD_HEIGHT);
    // The back end escapes markup, but XML has no way to hold these characters.
    let subject = report
        .subject
        .replace(|letter: char| letter.is_control() || matches!(letter, '\u{fffe}' | '\u{ffff}'), " ");
    head.draw(&Text::new(subject, (20, 14), (FONT, 22)))?;
    let mut left = 20;
    for &policy in report.policies.keys() {
        head.draw(&PathElement::new([(left, 52), (left + 26, 52)], pen(policy)))?;
        head.draw(&Text::new(policy.label(), (left + 34, 46), (FONT, 17)))?;
        left += 70 + 8 * policy.label().len() as i32;
    }
    for (area, panel) in body.split_evenly((rows, 2)).iter().zip(&panels) {
        panel.draw(area)?;
    }
    canvas.present()?;
    drop((head, body, canvas));
    Ok(svg)
}
