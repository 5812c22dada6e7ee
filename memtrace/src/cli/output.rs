//! Where the report goes.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};

use super::arguments::WatchOptions;
use super::launch;
use crate::report::{Report, text};

pub enum JsonOutput {
    None,
    Stdout,
    File(ReportFile),
}

/// Opened before the watch, so that a bad path is found early, but left as it was until there is a report.
pub struct ReportFile {
    path: PathBuf,
    file: File,
    is_ours_and_empty: bool,
}

impl JsonOutput {
    pub fn open(path: Option<&Path>) -> Result<Self> {
        match path {
            None => Ok(Self::None),
            Some(path) if path == Path::new("-") => Ok(Self::Stdout),
            Some(path) => Ok(Self::File(ReportFile::open(path).map_err(|error| cannot_write(path, &error))?)),
        }
    }
}

fn cannot_write(path: &Path, error: &io::Error) -> anyhow::Error {
    anyhow!(
        "cannot write {}: {error}; give --json a file in a writable folder with free space",
        path.display()
    )
}

impl ReportFile {
    fn open(path: &Path) -> io::Result<Self> {
        let (file, is_new) = match File::create_new(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                (File::options().write(true).open(path)?, false)
            }
            file => (file?, true),
        };
        if let Some((user, group)) = launch::caller().filter(|_| is_new) {
            // Some file systems have no owners.
            let _ = std::os::unix::fs::fchown(&file, Some(user.as_raw()), Some(group.as_raw()));
        }
        Ok(Self { path: path.to_owned(), file, is_ours_and_empty: is_new })
    }

    fn write(&mut self, text: &str) -> io::Result<()> {
        if self.file.metadata()?.is_file() {
            self.file.set_len(0)?;
        }
        self.file.write_all(text.as_bytes())?;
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

/// Tries every output, even if one fails.
pub fn write(report: &Report, options: &WatchOptions, json_output: JsonOutput) -> Result<()> {
    let json = || serde_json::to_string_pretty(report).map(|json| json + "\n");
    let text = |colour| text::render(report, text::Options { all_frames: options.all_frames, colour });
    let saved = match json_output {
        JsonOutput::Stdout => {
            let _ = io::stderr().write_all(text(console::colors_enabled_stderr()).as_bytes());
            return print(&json()?);
        }
        JsonOutput::File(mut file) => file.write(&json()?).map_err(|error| cannot_write(&file.path, &error)),
        JsonOutput::None => Ok(()),
    };
    print(&text(console::colors_enabled())).and(saved)
}

pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(anyhow!("cannot write the report to stdout: {error}; redirect it to a writable file"))
        }
        _ => Ok(()),
    }
}
