//! The monitor's settings: its flags, over its TOML file, over the defaults.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use clap::{Args, ValueEnum};
use regex::Regex;
use serde::{Deserialize, Deserializer};

use crate::clock::{FollowedFile, StepSource, parse_duration, parse_regex};
use crate::governor::Overhead;
use crate::probes::hub::MOST_BRANCHES;
use crate::target::{Pid, parse_pid};

const PORT: u16 = 19767;
const LEAST_SIZE: u64 = 100_000;
const LARGEST_FILE: u64 = 1 << 20;

#[derive(Args, Clone)]
pub struct Flags {
    /// A TOML file with these flags as keys, such as state_dir. SIGHUP reads it again. Flags win over it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

#[derive(Args, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    /// The most that the node's jobs may be slowed, all added up, or full to keep every probe on [default: 1%]
    #[arg(long, value_name = "N%|full", allow_hyphen_values = true)]
    overhead: Option<Text<Overhead>>,
    /// What a step is: auto, output:REGEX, file:PATH:REGEX, symbol:NAME or every:DURATION [default: auto]
    #[arg(long, value_name = "SOURCE")]
    step_on: Option<Text<StepSource>>,
    /// Where to serve /metrics and /healthz. With port 0, the log says which was free [default: 127.0.0.1:19767]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Text<Address>>,
    /// Where to keep a recording of each job [default: /var/lib/memtrace]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Remove a recording this long after its job's end [default: 14d]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    max_age: Option<Text<Age>>,
    /// Remove the oldest recordings when all together are larger [default: 2GB]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    max_size: Option<Text<Size>>,
    /// Watch no more jobs than this at once [default: 64]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    max_jobs: Option<JobCount>,
    /// What makes a process a job [default: slurm,kubernetes,libraries]
    #[arg(long, value_name = "WAY", value_enum, value_delimiter = ',', num_args = 0..=1)]
    find: Option<Vec<Finder>>,
    /// Also watch processes whose command line matches. May be repeated
    #[arg(long, value_name = "REGEX")]
    command: Option<Vec<Text<Pattern>>>,
    /// Never watch processes whose command line matches. May be repeated
    #[arg(long, value_name = "REGEX")]
    exclude: Option<Vec<Text<Pattern>>>,
    /// Skip the search for what keeps each leak alive
    #[arg(long)]
    #[serde(default)]
    no_holders: bool,
    /// Look for jobs only in this process and its descendants
    #[arg(long, value_name = "PID", value_parser = parse_pid, conflicts_with = "cgroup")]
    under: Option<Pid>,
    /// Look for jobs only in this cgroup and below it: its folder, or its path as in /proc/PID/cgroup
    #[arg(long, value_name = "PATH")]
    cgroup: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finder {
    /// It is in the cgroup of a Slurm job
    Slurm,
    /// It is in the cgroup of a pod's container
    Kubernetes,
    /// It has loaded an ML or CUDA library
    Libraries,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Confinement {
    None,
    Under(Pid),
    Cgroup(PathBuf),
}

/// Which processes are jobs.
#[derive(Clone, Debug)]
pub struct Rules {
    pub finders: Vec<Finder>,
    pub commands: Vec<Regex>,
    pub excluded: Vec<Regex>,
}

impl PartialEq for Rules {
    fn eq(&self, other: &Self) -> bool {
        let are_same = |a: &[Regex], b: &[Regex]| a.iter().map(Regex::as_str).eq(b.iter().map(Regex::as_str));
        self.finders == other.finders
            && are_same(&self.commands, &other.commands)
            && are_same(&self.excluded, &other.excluded)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// `None` keeps every probe on.
    pub budget: Option<f64>,
    pub step_source: StepSource,
    pub listen: SocketAddr,
    pub state_dir: PathBuf,
    pub max_age: Duration,
    pub max_size: u64,
    pub max_jobs: usize,
    pub seeks_holders: bool,
    pub rules: Rules,
    pub confinement: Confinement,
}

impl Flags {
    /// Reads the file. The error says what is wrong where, and how to mend it.
    pub fn config(&self) -> Result<Config, String> {
        let file = self.config.as_deref().map(read).transpose()?.unwrap_or_default();
        let config = self.options.clone().over(file);
        if let StepSource::File(path, _) = &config.step_source
            && let Err(error) = FollowedFile::new(path)
        {
            return Err(format!("cannot follow {}: {error}; give step_on the path of a log", path.display()));
        }
        Ok(config)
    }
}

impl Options {
    fn confinement(&self) -> Option<Confinement> {
        self.under.map(Confinement::Under).or(self.cgroup.clone().map(Confinement::Cgroup))
    }

    fn over(self, file: Self) -> Config {
        let patterns = |all: Option<Vec<Text<Pattern>>>| all.into_iter().flatten().map(|it| it.0.0).collect();
        let all_finders = || Finder::value_variants().to_vec();
        Config {
            confinement: self.confinement().or(file.confinement()).unwrap_or(Confinement::None),
            budget: self.overhead.or(file.overhead).map_or(Overhead::Percent(1.0), |it| it.0).budget(),
            step_source: self.step_on.or(file.step_on).map_or(StepSource::Auto, |it| it.0),
            listen: self.listen.or(file.listen).map_or((Ipv4Addr::LOCALHOST, PORT).into(), |it| it.0.0),
            state_dir: self.state_dir.or(file.state_dir).unwrap_or("/var/lib/memtrace".into()),
            max_age: self.max_age.or(file.max_age).map_or(Duration::from_hours(14 * 24), |it| it.0.0),
            max_size: self.max_size.or(file.max_size).map_or(2_000_000_000, |it| it.0.0),
            max_jobs: self.max_jobs.or(file.max_jobs).map_or(64, |it| it.0),
            seeks_holders: !(self.no_holders || file.no_holders),
            rules: Rules {
                finders: self.find.or(file.find).unwrap_or_else(all_finders),
                commands: patterns(self.command.or(file.command)),
                excluded: patterns(self.exclude.or(file.exclude)),
            },
        }
    }
}

fn read(path: &Path) -> Result<Options, String> {
    let name = path.display();
    let cannot_read = |why: String| format!("cannot read {name}: {why}; give --config a TOML file");
    // Opening a pipe would wait for its writer.
    let file = path.metadata().map_err(|error| cannot_read(error.to_string()))?;
    if !file.is_file() || file.len() > LARGEST_FILE {
        return Err(cannot_read("it is no regular file of up to a megabyte".into()));
    }
    let bytes = std::fs::read(path).map_err(|error| cannot_read(error.to_string()))?;
    parse(&bytes).map_err(|(at, problem)| {
        format!("{name}, line {}: {problem}", 1 + bytes[..at].iter().filter(|byte| **byte == b'\n').count())
    })
}

/// An error comes with the byte at which it is.
fn parse(bytes: &[u8]) -> Result<Options, (usize, String)> {
    /// Where its two ways of confining stand.
    #[derive(Deserialize)]
    struct Places {
        under: Option<toml::Spanned<NonZeroU32>>,
        cgroup: Option<toml::Spanned<String>>,
    }

    let text = str::from_utf8(bytes)
        .map_err(|error| (error.valid_up_to(), "this is not UTF-8; save the file as UTF-8".to_owned()))?;
    let locate = |error: toml::de::Error| {
        (error.span().map_or(0, |span| span.start.min(text.len())), error.message().replace('\n', "; "))
    };
    let options = toml::from_str(text).map_err(locate)?;
    match toml::from_str(text).map_err(locate)? {
        Places { under: Some(under), cgroup: Some(cgroup) } => Err((
            under.span().start.max(cgroup.span().start),
            "under and cgroup are both set; keep one".into(),
        )),
        _ => Ok(options),
    }
}

/// A value that the file spells as its flag does.
#[derive(Clone)]
struct Text<T>(T);

impl<T: FromStr<Err: ToString>> FromStr for Text<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self).map_err(|error: T::Err| error.to_string())
    }
}

impl<'de, T: FromStr<Err: ToString>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
    }
}

#[derive(Clone)]
struct Address(SocketAddr);

impl FromStr for Address {
    type Err = &'static str;

    /// Without a host it is loopback, so that nothing is opened to the network by a slip.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let port = text.strip_prefix("localhost:").or(text.strip_prefix(':')).unwrap_or(text);
        let on_loopback = port.parse::<u16>().map(|port| (Ipv4Addr::LOCALHOST, port).into());
        (on_loopback.or(text.parse()).map(Self))
            .map_err(|_| "not an address; write 127.0.0.1:19767, or 0.0.0.0:19767 for every interface")
    }
}

#[derive(Clone)]
struct Age(Duration);

impl FromStr for Age {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_duration(text).map(Self)
    }
}

#[derive(Clone)]
struct Size(u64);

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = text.parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64());
        bytes
            .filter(|bytes| *bytes >= LEAST_SIZE)
            .map(Self)
            .ok_or("not a size of 100KB or more; write one like 500MB or 2GiB")
    }
}

#[derive(Clone)]
struct Pattern(Regex);

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_regex(text, r"train\.py").map(Self)
    }
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "i64")]
struct JobCount(usize);

impl TryFrom<i64> for JobCount {
    type Error = String;

    fn try_from(count: i64) -> Result<Self, String> {
        let count = usize::try_from(count).ok().filter(|count| (1..=MOST_BRANCHES).contains(count));
        count.map(Self).ok_or(format!("not a count of jobs; write a whole number from 1 to {MOST_BRANCHES}"))
    }
}

impl FromStr for JobCount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().unwrap_or(0i64).try_into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(text: &[u8], flags: Options) -> Result<Config, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Flags { config: Some(file.path().into()), options: flags }.config()
    }

    #[test]
    fn without_settings_it_listens_on_loopback_within_one_percent() {
        let config = config(b"", Options::default()).unwrap();
        assert!(config.listen.ip().is_loopback() && config.budget == Some(0.01));
        assert_eq!((config.confinement, config.rules.finders.len()), (Confinement::None, 3));
    }

    #[test]
    fn flags_win_over_the_file() {
        let flags = Options { overhead: "2%".parse().ok(), under: Some(7), ..Options::default() };
        let config =
            config(b"overhead = '3%'\ncgroup = '/a'\nmax_size = '1GiB'\nlisten = ':80'", flags).unwrap();
        assert_eq!((config.budget, config.max_size), (Some(0.02), 1 << 30));
        assert_eq!((config.confinement, config.listen), (Confinement::Under(7), ([127, 0, 0, 1], 80).into()));
    }

    #[test]
    fn each_fault_names_its_line() {
        for (line, problem) in [
            (&b"overhead = 'much'"[..], "not a budget"),
            (b"overhead = 1", "expected a string"),
            (b"overhed = '1%'", "unknown field `overhed`"),
            (b"overhead = '1%", "invalid literal string"),
            (b"max_jobs = 0", "from 1 to 256"),
            (b"max_size = '2 apples'", "not a size"),
            (b"max_age = '-1d'", "not a positive duration"),
            (b"listen = 'example.org:80'", "not an address"),
            (b"find = ['slurm', 'pbs']", "unknown variant `pbs`"),
            (b"command = ['(']", "bad regex"),
            (b"cgroup = '/a'", "keep one"),
            (b"under = 2", "duplicate key"),
            (b"state_dir = '\xff'", "not UTF-8"),
        ] {
            let error = config(&[b"# \xc3\xa4\r\nunder = 1\n", line, b"\n\n"].concat(), Options::default())
                .unwrap_err();
            assert!(error.contains(", line 3: ") && error.contains(problem), "{error}");
        }
    }

    #[test]
    fn the_shipped_file_holds_the_defaults() {
        let shipped = include_str!("../../../deploy/monitor.toml");
        let [shipped, defaults] =
            [shipped.as_bytes(), b""].map(|text| config(text, Options::default()).unwrap());
        assert_eq!(shipped, defaults);
    }
}
