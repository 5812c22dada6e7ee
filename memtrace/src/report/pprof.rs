//! The report as a pprof profile. The messages have the numbers of pprof's `profile.proto`.

use std::collections::HashMap;
use std::io::Write;

use flate2::write::GzEncoder;
use prost::Message;

use super::profile::Weighed;
use super::units::inert;
use super::{Report, fold, words};
use crate::series::Frame;

const SAMPLE_TYPES: [(&str, &str); 4] =
    [("inuse_objects", "count"), ("inuse_space", "bytes"), ("growth_per_hour", "bytes"), ("growth", "bytes")];

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, tag = "10")]
    duration_nanos: i64,
    #[prost(uint64, repeated, tag = "13")]
    comments: Vec<u64>,
    #[prost(uint64, tag = "14")]
    default_sample_type: u64,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    name: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(uint64, tag = "1")]
    key: u64,
    #[prost(uint64, tag = "2")]
    text: u64,
}

/// It tells a reader that all is named, and that it need not look for binaries.
#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(uint32, tag = "2")]
    line: u32,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
}

#[derive(Default)]
struct Builder<'a> {
    profile: Profile,
    strings: HashMap<String, u64>,
    functions: HashMap<(u64, u64), u64>,
    locations: HashMap<&'a Frame, u64>,
}

impl<'a> Builder<'a> {
    /// Readers print these to terminals as they are.
    fn string(&mut self, text: &str) -> u64 {
        *self.strings.entry(inert(text)).or_insert_with_key(|text| {
            self.profile.strings.push(text.clone());
            self.profile.strings.len() as u64 - 1
        })
    }

    fn location(&mut self, frame: &'a Frame) -> u64 {
        if let Some(id) = self.locations.get(frame) {
            return *id;
        }
        let name = self.string(&fold::name(frame));
        let file = self.string(frame.file.as_deref().or(frame.module.as_deref()).unwrap_or_default());
        let function = *self.functions.entry((name, file)).or_insert_with(|| {
            let id = self.profile.functions.len() as u64 + 1;
            self.profile.functions.push(Function { id, name, file });
            id
        });
        let (id, line) = (self.profile.locations.len() as u64 + 1, frame.line.unwrap_or(0));
        self.profile.locations.push(Location { id, mapping: 1, lines: vec![Line { function, line }] });
        self.locations.insert(frame, id);
        id
    }

    fn add(&mut self, stack: &'a Weighed) {
        let values = [stack.in_use.blocks, stack.in_use.bytes, stack.growth_per_hour, stack.growth_per_step];
        let labels = [("memory", Some(words::memory(stack.place))), ("site", stack.site.clone())];
        let label = |(key, text): (&str, Option<String>)| {
            Some(Label { key: self.string(key), text: self.string(&text?) })
        };
        let sample = Sample {
            labels: labels.into_iter().filter_map(label).collect(),
            locations: stack.frames.iter().map(|frame| self.location(frame)).collect(),
            values: values.map(|value| value.try_into().unwrap_or(i64::MAX)).into(),
        };
        self.profile.samples.push(sample);
    }
}

pub fn render(report: &Report) -> std::io::Result<Vec<u8>> {
    let mut builder = Builder::default();
    builder.string("");
    let sample_types =
        SAMPLE_TYPES.map(|(name, unit)| ValueType { name: builder.string(name), unit: builder.string(unit) });
    report.profile.iter().for_each(|stack| builder.add(stack));
    let has_growth = report.profile.iter().any(|stack| stack.growth_per_step > 0);
    let comment =
        format!("growth is in bytes a {}; in use is what was allocated since the attach", report.unit());
    let profile = Profile {
        sample_types: sample_types.into(),
        mappings: vec![Mapping { id: 1, has_functions: true }],
        duration_nanos: (report.seconds * 1e9) as i64,
        comments: vec![builder.string(&comment)],
        default_sample_type: builder.string(if has_growth { "growth" } else { "inuse_space" }),
        ..builder.profile
    };
    let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::default());
    gzip.write_all(&profile.encode_to_vec())?;
    gzip.finish()
}
