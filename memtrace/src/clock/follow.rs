//! Follows a log file as `tail -F` does: it may appear later, be cut short or be replaced.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

const MOST_BYTES_A_READ: u64 = 1 << 20;

pub struct FollowedFile {
    path: PathBuf,
    file: Option<File>,
}

impl FollowedFile {
    /// Starts at the file's end. Only its folder has to exist.
    pub fn new(path: &Path) -> io::Result<Self> {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut file = match open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && folder.is_dir() => None,
            file => Some(file?),
        };
        file.as_mut().map(|file| file.seek(SeekFrom::End(0))).transpose()?;
        Ok(Self { path: path.to_owned(), file })
    }

    pub fn read_new(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        if let Some(file) = &mut self.file {
            if file
                .metadata()
                .ok()
                .zip(file.stream_position().ok())
                .is_some_and(|(now, read)| now.len() < read)
            {
                let _ = file.rewind();
            }
            let _ = file.take(MOST_BYTES_A_READ).read_to_end(&mut bytes);
        }
        let identity = |metadata: io::Result<Metadata>| metadata.ok().map(|it| (it.dev(), it.ino()));
        let followed = self.file.as_ref().and_then(|file| identity(file.metadata()));
        if bytes.is_empty() && identity(self.path.metadata()).is_some_and(|named| Some(named) != followed) {
            self.file = open(&self.path).ok();
        }
        bytes
    }
}

fn open(path: &Path) -> io::Result<File> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn only_new_text_is_read_across_truncation_and_rotation() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        std::fs::write(&path, "old line\n").unwrap();
        let mut followed = FollowedFile::new(&path).unwrap();
        let mut read = || String::from_utf8([followed.read_new(), followed.read_new()].concat()).unwrap();
        File::options().append(true).open(&path).unwrap().write_all(b"new\n").unwrap();
        assert_eq!(read(), "new\n");
        std::fs::write(&path, "cut\n").unwrap();
        assert_eq!(read(), "cut\n");
        std::fs::rename(&path, folder.path().join("log.1")).unwrap();
        std::fs::write(&path, "rotated\n").unwrap();
        assert_eq!(read(), "rotated\n");
    }
}
