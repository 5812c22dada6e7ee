//! Where a report goes.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use console::Term;
use nix::unistd::geteuid;

use super::arguments::{ViewOptions, WatchOptions};
use super::{WrongUsage, launch};
use crate::recording;
use crate::report::{Report, html, text};

/// Narrower terminals get lines of this width.
const LEAST_WIDTH: usize = 20;

pub enum Output {
    Stdout,
    File(ReportFile),
}

/// Opened before the watch, so that a bad path is found early, but left as it was until there is a report.
pub struct ReportFile {
    path: PathBuf,
    flag: &'static str,
    file: File,
    is_ours_and_empty: bool,
}

impl Output {
    /// `flag` is the one that named it.
    pub fn open(path: &Path, flag: &'static str) -> Result<Self> {
        if path == Path::new("-") {
            return Ok(Self::Stdout);
        }
        ensure!(
            !recording::is_recording(path),
            "{} is a recording, which a report never overwrites; give {flag} another file",
            path.display()
        );
        Ok(Self::File(ReportFile::open(path, flag).map_err(|error| cannot_write(path, flag, &error))?))
    }

    pub fn write(&mut self, content: &[u8]) -> Result<()> {
        match self {
            Self::Stdout => print(content),
            Self::File(file) => {
                file.write(content).map_err(|error| cannot_write(&file.path, file.flag, &error))
            }
        }
    }

    fn is_same(&self, other: &Self) -> bool {
        let identity = |it: &ReportFile| {
            it.file.metadata().ok().filter(|it| it.is_file()).map(|it| (it.dev(), it.ino()))
        };
        match (self, other) {
            (Self::File(a), Self::File(b)) => identity(a).is_some() && identity(a) == identity(b),
            pair => matches!(pair, (Self::Stdout, Self::Stdout)),
        }
    }
}

fn cannot_write(path: &Path, flag: &str, error: &io::Error) -> anyhow::Error {
    anyhow!(
        "cannot write {}: {error}; give {flag} a file in a writable folder with free space",
        path.display()
    )
}

/// In a folder of the job's user, a link could lead root to any file.
fn open_existing(path: &Path) -> io::Result<File> {
    let is_trusted = |owner| {
        owner == 0 || owner == geteuid().as_raw() || launch::caller().is_some_and(|it| it.0.as_raw() == owner)
    };
    match File::options().write(true).custom_flags(libc::O_NOFOLLOW).open(path) {
        Err(error) if error.raw_os_error() == Some(libc::ELOOP) => {
            let link = path.symlink_metadata()?;
            if !(link.is_symlink() && is_trusted(link.uid())) {
                return Err(io::Error::other("it is another user's symbolic link"));
            }
            File::options().write(true).open(path)
        }
        file => file,
    }
}

impl ReportFile {
    fn open(path: &Path, flag: &'static str) -> io::Result<Self> {
        let (file, is_new) = match File::create_new(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => (open_existing(path)?, false),
            file => (file?, true),
        };
        if let Some((user, group)) = launch::caller().filter(|_| is_new) {
            // Some file systems have no owners.
            let _ = std::os::unix::fs::fchown(&file, Some(user.as_raw()), Some(group.as_raw()));
        }
        Ok(Self { path: path.to_owned(), flag, file, is_ours_and_empty: is_new })
    }

    fn write(&mut self, content: &[u8]) -> io::Result<()> {
        if self.file.metadata()?.is_file() {
            self.file.set_len(0)?;
        }
        self.file.write_all(content)?;
        self.is_ours_and_empty = false;
        Ok(())
    }
}

impl Drop for ReportFile {
    fn drop(&mut self) {
        if self.is_ours_and_empty {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

/// Where the report of a watch goes, besides its text.
pub struct Outputs {
    json: Option<Output>,
    html: Option<Output>,
}

impl Outputs {
    pub fn open(options: &WatchOptions) -> Result<Self> {
        let open =
            |path: &Option<PathBuf>, flag| path.as_deref().map(|path| Output::open(path, flag)).transpose();
        let (json, html) = (open(&options.json, "--json")?, open(&options.html, "--html")?);
        let is_shared = json.as_ref().zip(html.as_ref()).is_some_and(|(json, html)| json.is_same(html));
        ensure!(!is_shared, WrongUsage("--json and --html name the same output; give each its own".into()));
        Ok(Self { json, html })
    }

    /// Tries every output, even if one fails.
    pub fn write(mut self, report: &Report, view: &ViewOptions) -> Result<()> {
        let json = self.json.as_mut().map_or(Ok(()), |output| output.write(report.json()?.as_bytes()));
        let html = self.html.as_mut().map_or(Ok(()), |output| output.write(html::render(report)?.as_bytes()));
        if [&self.json, &self.html].iter().any(|output| matches!(output, Some(Output::Stdout))) {
            let _ = io::stderr().write_all(text::render(report, style(Term::stderr(), view)).as_bytes());
        } else {
            print(text::render(report, style(Term::stdout(), view)))?;
        }
        json.and(html)
    }
}

pub fn style(terminal: Term, view: &ViewOptions) -> text::Options {
    let is_stdout = matches!(terminal.target(), console::TermTarget::Stdout);
    let colour = if is_stdout { console::colors_enabled() } else { console::colors_enabled_stderr() };
    text::Options {
        all_frames: view.all_frames,
        colour: colour && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
        width: terminal.size_checked().map(|(_, columns)| usize::from(columns).max(LEAST_WIDTH)),
    }
}

pub fn print(content: impl AsRef<[u8]>) -> Result<()> {
    match io::stdout().write_all(content.as_ref()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(anyhow!("cannot write the report to stdout: {error}; redirect it to a writable file"))
        }
        _ => Ok(()),
    }
}
