//! Lays series out along the steps, or along time where that stands in for them.

use std::ops::Range;

use super::statistics::median;
use crate::series::{Level, Moment, Series, Timeline};

/// Until then, each block of a step merely takes the place of one from before the attach.
const SETTLING_POINTS: usize = 2;

#[derive(Clone, Debug)]
pub struct Point {
    /// The step, or the second.
    pub x: f64,
    pub seconds: f64,
    pub lost_events: bool,
    buckets: Range<usize>,
}

pub struct Axis<'a> {
    timeline: &'a Timeline,
    pub by_steps: bool,
    pub points: Vec<Point>,
}

impl<'a> Axis<'a> {
    pub fn new(timeline: &'a Timeline, by_steps: bool) -> Self {
        let mut axis = Self { timeline, by_steps, points: Vec::new() };
        for (index, bucket) in timeline.buckets().iter().enumerate() {
            let (x, lost_events) = (axis.x(bucket.start), bucket.lost_events);
            match axis.points.last_mut() {
                Some(point) if point.x == x => {
                    point.buckets.end += 1;
                    point.lost_events |= lost_events;
                }
                _ => axis.points.push(Point {
                    x,
                    seconds: bucket.start.seconds,
                    lost_events,
                    buckets: index..index + 1,
                }),
            }
        }
        // What follows the last step may be the job's shutdown.
        if by_steps {
            axis.points.pop();
        }
        let settling = SETTLING_POINTS.div_ceil(1 << timeline.width());
        axis.points.drain(..settling.min(axis.points.len()));
        axis
    }

    /// Drops crowded points, so that the end of the watch weighs as much as its start, but keeps `fewest`.
    pub fn even_out(&mut self, fewest: usize) {
        let late = &self.points[self.points.len() * 3 / 4..];
        let mut gap = 0.7 * median(late.windows(2).map(|pair| pair[1].x - pair[0].x).collect());
        while self.points.len() > fewest {
            let mut points = self.points.clone();

            points.dedup_by(|later, earlier| later.x - earlier.x < gap);
            if points.len() >= fewest {
                self.points = points;
                return;
            }
            gap *= 0.8;
        }
    }

    /// Merges neighbours into their floor, so that points that come in clusters lie about evenly, but keeps `fewest`.
    pub fn merge_crowded(&mut self, fewest: usize) {
        let span = self.points.first().zip(self.points.last()).map_or(0.0, |(first, last)| last.x - first.x);
        let merged = |halvings: i32| {
            let (mut points, gap) = (self.points.clone(), span / (2 * fewest) as f64 / 2f64.powi(halvings));
            points.dedup_by(|later, earlier| {
                let is_near = later.x - earlier.x < gap;
                earlier.buckets.end = if is_near { later.buckets.end } else { earlier.buckets.end };
                is_near
            });
            points
        };
        if let Some(points) = (0..12).map(merged).find(|points| points.len() >= fewest) {
            self.points = points;
        }
    }

    /// For blocks that were followed only in these seconds.
    pub fn keep_within(&mut self, seconds: Range<f64>) {
        self.points.retain(|point| seconds.contains(&point.seconds));
        // The last bucket may go on beyond them.
        self.points.pop();
        self.points.drain(..SETTLING_POINTS.min(self.points.len()));
    }

    pub fn x(&self, moment: Moment) -> f64 {
        if self.by_steps { moment.step as f64 } else { moment.seconds }
    }

    /// The sum of the series' floors at each point.
    pub fn curve<'s>(&self, all: impl IntoIterator<Item = &'s Series>) -> Curve {
        let mut sum = Curve { bytes: vec![0.0; self.points.len()], blocks: vec![0.0; self.points.len()] };
        for series in all {
            let floors = series.floors(self.timeline);
            for (index, point) in self.points.iter().enumerate() {
                let floor =
                    floors[point.buckets.clone()].iter().copied().reduce(Level::floor).unwrap_or_default();
                sum.bytes[index] += floor.bytes as f64;
                sum.blocks[index] += floor.blocks as f64;
            }
        }
        sum
    }
}

#[derive(Clone, Debug)]
pub struct Curve {
    pub bytes: Vec<f64>,
    pub blocks: Vec<f64>,
}

/// A stretch of one curve.
#[derive(Clone, Copy)]
pub struct Stretch<'a> {
    pub points: &'a [Point],
    pub y: &'a [f64],
}

impl Stretch<'_> {
    pub fn len(self) -> usize {
        self.points.len()
    }

    pub fn part(self, range: Range<usize>) -> Self {
        Self { points: &self.points[range.clone()], y: &self.y[range] }
    }

    pub fn from(self, start: usize) -> Self {
        self.part(start..self.len())
    }

    pub fn x(self, index: usize) -> f64 {
        self.points[index].x
    }

    pub fn span(self) -> f64 {
        self.points.first().zip(self.points.last()).map_or(0.0, |(first, last)| last.x - first.x)
    }

    pub fn lowest(self) -> f64 {
        self.y[..self.len()].iter().copied().fold(f64::INFINITY, f64::min)
    }

    pub fn highest(self) -> f64 {
        self.y[..self.len()].iter().copied().fold(0.0, f64::max)
    }

    /// The farthest that it ever falls below an earlier high.
    pub fn deepest_fall(self) -> f64 {
        let (mut high, mut fall) = (f64::NEG_INFINITY, 0f64);
        for y in &self.y[..self.len()] {
            high = high.max(*y);
            fall = fall.max(high - y);
        }
        fall
    }

    /// The floors of up to `count` windows of equal span, to be drawn. An empty one lies on the line between points.
    pub fn drawn_floors(self, count: usize) -> Vec<f64> {
        let count = count.min(self.len());
        let edge = |window: usize| self.x(0) + self.span() * window as f64 / count as f64;
        let index =
            |window: usize| self.points.partition_point(|point| point.x < edge(window)).min(self.len() - 1);
        let floor = |window: usize| match (index(window), index(window + 1)) {
            (from, to) if from < to || from == 0 => self.part(from..to.max(1)).lowest(),
            (next, _) => {
                let share = (edge(window) - self.x(next - 1)) / (self.x(next) - self.x(next - 1));
                self.y[next - 1] + share * (self.y[next] - self.y[next - 1])
            }
        };
        (0..count).map(floor).collect()
    }

    /// The start and the floor of up to `count` equal windows.
    pub fn window_floors(self, count: usize) -> Vec<(f64, f64)> {
        let count = count.min(self.len());
        let edge = |window: usize| window * self.len() / count;
        (0..count)
            .map(|window| self.part(edge(window)..edge(window + 1)))
            .map(|it| (it.x(0), it.lowest()))
            .collect()
    }
}
