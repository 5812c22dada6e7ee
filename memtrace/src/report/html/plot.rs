//! Draws a chart with plotters. Its colours are the page's variables, so it follows light and dark.
//! No name goes into the drawing: they stand in a legend, which also shows the values under the pointer.

use anyhow::Result;
use maud::{Markup, PreEscaped, html};
use plotters::prelude::*;

use crate::report::units::{binary_bytes, bytes, duration, inert, number};

/// plotters draws on whole pixels, so it draws this many times too large and the browser scales it down.
const FINENESS: u32 = 4;
const WIDTH: u32 = 500;
pub const TALL: u32 = 230;
pub const LOW: u32 = 170;

/// The names of the page's variables.
const COLOURS: [&str; 17] = [
    "grid", "quiet", "ink", "bad", "hot-1", "hot-2", "hot-3", "cool-0", "cool-1", "cool-2", "cool-3",
    "cool-4", "cool-5", "cool-6", "cool-7", "cool-8", "cool-9",
];

#[derive(Clone, Copy, PartialEq)]
pub struct Colour(usize);

impl Colour {
    const GRID: Self = Self(0);
    pub const QUIET: Self = Self(1);
    pub const INK: Self = Self(2);
    pub const BAD: Self = Self(3);
    pub const HOT: [Self; 4] = [Self::BAD, Self(4), Self(5), Self(6)];

    pub fn cool(number: usize) -> Self {
        Self(7 + number % 10)
    }

    /// Stands for the variable until the drawing is done.
    fn marker(self) -> RGBColor {
        RGBColor(1, 2, self.0 as u8)
    }

    fn variable(self) -> String {
        format!("var(--{})", COLOURS[self.0])
    }

    pub fn swatch(self) -> Markup {
        html! { i .swatch style={ "background:" (self.variable()) } {} }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Count,
    Bytes,
    BinaryBytes,
    /// With the word for one: a step or a second.
    Steps(&'static str),
    /// From the end of the watch.
    Seconds,
}

impl Unit {
    /// What the ticks of an axis of this length are round numbers of, and its name.
    fn tick(self, length: f64) -> (f64, &'static str) {
        let units: &[(f64, &str)] = match self {
            Self::Count | Self::Steps(_) => &[(1.0, "")],
            Self::Bytes => &[(1.0, " B"), (1e3, " KB"), (1e6, " MB"), (1e9, " GB"), (1e12, " TB")],
            Self::BinaryBytes => {
                &[(1.0, " B"), (1024.0, " KiB"), (1_048_576.0, " MiB"), (1_073_741_824.0, " GiB")]
            }
            Self::Seconds => &[(1.0, " s"), (60.0, " min"), (3600.0, " h"), (86400.0, " days")],
        };
        *units.iter().rfind(|(size, _)| length >= 2.0 * size).unwrap_or(&units[0])
    }

    fn describe(self, value: f64) -> String {
        match self {
            Self::Count => number(value),
            Self::Bytes => bytes(value),
            Self::BinaryBytes => binary_bytes(value as u64),
            Self::Steps(word) => format!("{word} {value:.0}"),
            Self::Seconds if value < 0.0 => format!("{} before the end", duration(-value)),
            Self::Seconds => format!("{} after the end", duration(value)),
        }
    }
}

pub enum Look {
    Line,
    Dashed,
    /// A line, shaded down to the axis.
    Shaded,
    /// On top of the earlier ones, which must have the same steps.
    Stacked,
    /// The points are its outline.
    Zone,
}

pub struct Trace {
    /// Without one it is not in the legend.
    pub name: String,
    pub colour: Colour,
    pub look: Look,
    pub points: Vec<(f64, f64)>,
}

pub struct Chart {
    pub title: String,
    pub units: (Unit, Unit),
    pub height: u32,
    pub traces: Vec<Trace>,
}

/// The value at `x` on the line through the points, if they reach there.
pub fn value_at(points: &[(f64, f64)], x: f64) -> Option<f64> {
    let next = points.partition_point(|point| point.0 < x);
    match (next.checked_sub(1).map(|before| points[before]), *points.get(next)?) {
        (_, (at, y)) if at == x => Some(y),
        (before, (x1, y1)) => before.map(|(x0, y0)| y0 + (y1 - y0) * (x - x0) / (x1 - x0)),
    }
}

fn extent(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::INFINITY, f64::NEG_INFINITY), |(low, high), value| (low.min(value), high.max(value)))
}

impl Chart {
    /// Nothing, if there are too few points.
    pub fn render(&self) -> Result<Markup> {
        let outlines = self.outlines();
        let (left, right) = extent(outlines.iter().flatten().map(|point| point.0));
        let (bottom, top) = extent(outlines.iter().flatten().map(|point| point.1).chain([0.0, 1.0]));
        let is_drawable = outlines.iter().flatten().all(|(x, y)| x.abs() < 1e18 && y.abs() < 1e21);
        if !is_drawable || right - left <= right.abs() * 1e-9 {
            return Ok(html! {});
        }
        let (svg, pixels) = self.draw(&outlines, (left, right), (bottom, top + (top - bottom) * 0.04))?;
        let named = || self.traces.iter().filter(|trace| !trace.name.is_empty());
        let has_values = self.units.0 != Unit::Seconds;
        let values_at = |x| {
            named().map(move |it| value_at(&it.points, x).map_or(String::new(), |y| self.units.1.describe(y)))
        };
        let columns = self.traces.iter().max_by_key(|it| it.points.len()).filter(|_| has_values);
        let columns = columns.iter().flat_map(|trace| &trace.points).map(|(x, _)| {
            let share = pixels.0 + (pixels.1 - pixels.0) * (x - left) / (right - left);
            ((share * 1e4).round() / 1e4, self.units.0.describe(*x), values_at(*x).collect::<Vec<_>>())
        });
        Ok(html! {
            figure data-columns=(serde_json::to_string(&columns.collect::<Vec<_>>())?) {
                figcaption { (inert(&self.title)) span .pointer {} }
                .plot role="img" aria-label=(inert(&self.title)) { (PreEscaped(svg)) .cursor {} }
                ul .legend {
                    @for (trace, value) in named().zip(values_at(right)) {
                        li { (trace.colour.swatch()) (inert(&trace.name)) @if has_values { " " b { (value) } } }
                    }
                }
            }
        })
    }

    /// The points to draw for each trace.
    fn outlines(&self) -> Vec<Vec<(f64, f64)>> {
        let mut base: Vec<(f64, f64)> = Vec::new();
        let outline = |trace: &Trace| match trace.look {
            Look::Stacked => {
                base.extend(trace.points.iter().skip(base.len()).map(|(x, _)| (*x, 0.0)));
                let below = base.clone();
                base.iter_mut().zip(&trace.points).for_each(|(sum, point)| sum.1 += point.1);
                base.iter().copied().chain(below.into_iter().rev()).collect()
            }
            _ => trace.points.clone(),
        };
        self.traces.iter().map(outline).collect()
    }

    /// Returns the drawing, and the shares of its width at which the x axis begins and ends.
    fn draw(
        &self,
        outlines: &[Vec<(f64, f64)>],
        xs: (f64, f64),
        ys: (f64, f64),
    ) -> Result<(String, (f64, f64))> {
        let ((x_size, x_name), (y_size, y_name)) =
            (self.units.0.tick(xs.1 - xs.0), self.units.1.tick(ys.1 - ys.0));
        let (mut svg, size) = (String::new(), (WIDTH * FINENESS, self.height * FINENESS));
        let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin_top(8 * FINENESS)
            .margin_right(18 * FINENESS)
            .x_label_area_size(22 * FINENESS)
            .y_label_area_size(58 * FINENESS)
            .build_cartesian_2d(xs.0 / x_size..xs.1 / x_size, ys.0 / y_size..ys.1 / y_size)?;
        let label = |value: f64, name: &str| match (value * 1e3).round() / 1e3 {
            0.0 => "0".to_owned(),
            value => format!("{value}{name}"),
        };
        chart
            .configure_mesh()
            .disable_x_mesh()
            .x_labels(7)
            .y_labels(6)
            .max_light_lines(0)
            .bold_line_style(Colour::GRID.marker().stroke_width(FINENESS))
            .axis_style(TRANSPARENT)
            .set_all_tick_mark_size(3 * FINENESS)
            .label_style(("sans-serif", 14 * FINENESS).into_font().color(&Colour::QUIET.marker()))
            .x_label_formatter(&|x| label(*x, x_name))
            .y_label_formatter(&|y| label(*y, y_name))
            .draw()?;
        for (trace, outline) in self.traces.iter().zip(outlines) {
            let points: Vec<(f64, f64)> = outline.iter().map(|(x, y)| (x / x_size, y / y_size)).collect();
            let (colour, area) = (trace.colour.marker(), chart.plotting_area());
            let stroke = colour.stroke_width(FINENESS * 7 / 4);
            match trace.look {
                Look::Stacked => area.draw(&Polygon::new(points, colour.mix(0.85)))?,
                Look::Zone => area.draw(&Polygon::new(points, colour.mix(0.15)))?,
                Look::Dashed => {
                    _ = chart.draw_series(DashedLineSeries::new(
                        points,
                        5 * FINENESS,
                        4 * FINENESS,
                        stroke,
                    ))?
                }
                Look::Shaded => {
                    _ = chart
                        .draw_series(AreaSeries::new(points, 0.0, colour.mix(0.14)).border_style(stroke))?
                }
                Look::Line => area.draw(&PathElement::new(points, stroke))?,
            }
        }
        let pixels = chart.plotting_area().get_pixel_range().0;
        area.present()?;
        drop((chart, area));
        let recolour =
            |svg: String, index| svg.replace(&format!("#0102{index:02X}"), &Colour(index).variable());
        let svg =
            (0..COLOURS.len()).fold(svg, recolour).replace(r#" xmlns="http://www.w3.org/2000/svg""#, "");
        Ok((svg, (f64::from(pixels.start) / f64::from(size.0), f64::from(pixels.end) / f64::from(size.0))))
    }
}
