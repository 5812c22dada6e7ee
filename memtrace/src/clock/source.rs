//! The values of `--step-on`.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use regex::Regex;

const SHORTEST_PERIOD: Duration = Duration::from_millis(10);
const STEP_PATTERN: &str = r"step (\d+)";

#[derive(Clone, Debug)]
pub enum StepSource {
    Auto,
    Output(Regex),
    File(PathBuf, Regex),
    Symbol(String),
    Every(Duration),
}

impl StepSource {
    /// What tells two clocks of one kind apart.
    pub fn setting(&self) -> String {
        match self {
            Self::Auto => String::new(),
            Self::Output(pattern) | Self::File(_, pattern) => pattern.to_string(),
            Self::Symbol(name) => name.clone(),
            Self::Every(period) => humantime::format_duration(*period).to_string(),
        }
    }
}

impl PartialEq for StepSource {
    fn eq(&self, other: &Self) -> bool {
        let is_same_kind = match (self, other) {
            (Self::File(path, _), Self::File(other, _)) => path == other,
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        };
        is_same_kind && self.setting() == other.setting()
    }
}

impl FromStr for StepSource {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once(':') {
            None if text == "auto" => Ok(Self::Auto),
            Some(("output", pattern)) => Ok(Self::Output(parse_regex(pattern, STEP_PATTERN)?)),
            Some(("file", rest)) => match rest.split_once(':') {
                Some((path, pattern)) if !path.is_empty() => {
                    Ok(Self::File(path.into(), parse_regex(pattern, STEP_PATTERN)?))
                }
                _ => Err(r"a path and a regex are needed, as in 'file:train.log:step (\d+)'".into()),
            },
            Some(("symbol", "")) => Err("a function's name is needed, as in symbol:train_step".into()),
            Some(("symbol", name)) => Ok(Self::Symbol(name.into())),
            Some(("every", period)) => match parse_duration(period)? {
                period if period < SHORTEST_PERIOD => Err("the period is too short; use 10ms or more".into()),
                period => Ok(Self::Every(period)),
            },
            _ => {
                Err("unknown source; use auto, output:REGEX, file:PATH:REGEX, symbol:NAME or every:DURATION"
                    .into())
            }
        }
    }
}

pub fn parse_regex(pattern: &str, example: &str) -> Result<Regex, String> {
    let cure = format!("write one like '{example}', in single quotes");
    if pattern.is_empty() {
        return Err(format!("the regex is empty; {cure}"));
    }
    Regex::new(pattern).map_err(|error| {
        // The message draws the pattern over several lines, and ends with the cause.
        let message = error.to_string();
        format!("bad regex ({}); {cure}", message.lines().last().unwrap_or("").trim_start_matches("error: "))
    })
}

/// A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let in_seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    match in_seconds.or_else(|| humantime::parse_duration(text).ok()) {
        Some(duration) if !duration.is_zero() => Ok(duration),
        _ => Err("not a positive duration; write one like 90s, 10m or 1h30m".into()),
    }
}
