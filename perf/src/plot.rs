//! The suite's plots, as SVG.

use std::path::Path;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::report::{Row, show};
use crate::suite::{Figures, SWEEPS};

const OURS: RGBColor = RGBColor(0x1f, 0x6f, 0xb2);
const THEIRS: RGBColor = RGBColor(0x8a, 0x8f, 0x98);
const FONT: &str = "sans-serif";

pub fn draw(out: &Path, figures: &Figures, nats: &str) -> Result<()> {
    let sides = [
        ("MortarMQ publish (syncs)", "publish.rate"),
        ("MortarMQ publish, keys over 1,000 partitions", "keys_1000.rate"),
        ("MortarMQ publish, three nodes", "cluster.rate"),
        ("Redis publish (fsync always)", "redis.publish"),
        (nats, "nats.publish"),
        ("MortarMQ drain, durable ACKs", "drain.rate"),
        ("Redis drain (fsync always)", "redis.drain"),
    ];
    let path = out.join("throughput.svg");
    let page = SVGBackend::new(&path, (900, 300)).into_drawing_area();
    page.fill(&WHITE)?;
    let rows: Vec<_> = sides
        .iter()
        .filter_map(|(label, name)| Some(((*label).to_owned(), figures.median(name)?)))
        .collect();
    bars(&page, "100-byte messages a second, one core", &rows, 390, |label, _| {
        label.starts_with("MortarMQ")
    })?;
    page.present()?;

    let path = out.join("sweeps.svg");
    let page = SVGBackend::new(&path, (900, 340)).into_drawing_area();
    page.fill(&WHITE)?;
    for (panel, (_, name, values)) in page.split_evenly((2, 2)).iter().zip(SWEEPS) {
        let (part, unit) = match name {
            "size" => ("mb_per_s", "MB/s by bytes in a value"),
            "shards" => ("cpu_ns", "CPU ns a message, by shards on one core"),
            "partitions" => ("rate", "Messages a second, by partitions"),
            _ => ("rate", "Messages a second, by connections"),
        };
        let point = |value: &u32| {
            Some((value.to_string(), figures.median(&format!("sweep.{name}.{value}.{part}"))?))
        };
        bars(panel, unit, &values.iter().filter_map(point).collect::<Vec<_>>(), 70, |_, _| true)?;
    }
    Ok(page.present()?)
}

/// One panel for each column but the first, which labels the bars.
pub fn columns(path: &Path, rows: &[Row]) -> Result<()> {
    let page = SVGBackend::new(path, (900, 70 + 30 * rows.len() as u32)).into_drawing_area();
    page.fill(&WHITE)?;
    for (at, panel) in (1..).zip(page.split_evenly((1, rows[0].len() - 1))) {
        let values: Vec<_> = rows.iter().map(|row| (show(row[0].1), row[at].1)).collect();
        bars(&panel, &format!("{}, by {}", rows[0][at].0, rows[0][0].0), &values, 70, |_, _| true)?;
    }
    Ok(page.present()?)
}

/// A bar for each ratio.
pub fn ratios(path: &Path, title: &str, rows: &[(String, f64)]) -> Result<()> {
    let page = SVGBackend::new(path, (900, 50 + 28 * rows.len() as u32)).into_drawing_area();
    page.fill(&WHITE)?;
    bars(&page, title, rows, 390, |_, ratio| ratio >= 1.0)?;
    Ok(page.present()?)
}

/// Horizontal bars from zero, each with its label on the left and its figure at its end. One
/// that `stands_out` is in colour.
fn bars(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    title: &str,
    rows: &[(String, f64)],
    left: i32,
    stands_out: fn(&str, f64) -> bool,
) -> Result<()> {
    let (width, height) = area.dim_in_pixel();
    let text = |size: u32, side| {
        TextStyle::from((FONT, size).into_font()).pos(Pos::new(side, VPos::Center))
    };
    area.draw(&Text::new(title.to_owned(), (12, 20), text(20, HPos::Left)))?;
    let (most, step) = (
        rows.iter().map(|(_, value)| *value).fold(1.0, f64::max),
        (height as i32 - 50) / rows.len().max(1) as i32,
    );
    for (at, (label, value)) in (0..).zip(rows) {
        let (middle, right) = (
            42 + at * step + step / 2,
            left + (value / most * f64::from(width as i32 - left - 80)) as i32,
        );
        let colour = if stands_out(label, *value) { OURS } else { THEIRS };
        area.draw(&Rectangle::new(
            [(left, middle - step / 3), (right, middle + step / 3)],
            colour.filled(),
        ))?;
        area.draw(&Text::new(label.clone(), (left - 8, middle), text(16, HPos::Right)))?;
        area.draw(&Text::new(show(*value), (right + 8, middle), text(16, HPos::Left)))?;
    }
    Ok(())
}
