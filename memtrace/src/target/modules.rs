//! Finds the code that a process has mapped.

use std::fs::File;
use std::io::Cursor;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use procfs::FromBufRead;
use procfs::process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps};
use rustc_hash::FxHashMap;

use super::files::{FileView, open_if_regular};
use super::{Pid, Target};
use crate::elf::Binary;

/// An index into [`Binaries`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BinaryId(u32);

/// One executable mapping of a binary.
#[derive(Clone)]
pub struct Module {
    pub id: BinaryId,
    pub binary: Arc<Binary>,
    pub addresses: Range<u64>,
    /// What the loader added to the file's addresses.
    pub bias: u64,
    /// The program itself, as against a library.
    pub is_main: bool,
}

/// Every binary seen in any target, by device and inode.
#[derive(Clone, Default)]
pub struct Binaries {
    ids: FxHashMap<((i32, i32), u64), Option<BinaryId>>,
    all: Vec<Arc<Binary>>,
}

impl Binaries {
    pub fn get(&self, id: BinaryId) -> &Arc<Binary> {
        &self.all[id.0 as usize]
    }

    pub fn count(&self) -> usize {
        self.ids.len().max(self.all.len())
    }

    pub fn release_pages(&self) {
        self.all.iter().for_each(|binary| binary.release_pages());
    }

    /// The target's modules in the order of their addresses; none once it has gone.
    pub fn modules_of(&mut self, target: &Target) -> Vec<Module> {
        let program = std::fs::read_link(target.path("exe")).ok();
        let mut modules = Vec::new();
        for map in mappings(target.pid).into_iter().filter(|map| map.perms.contains(MMPermissions::EXECUTE)) {
            let MMapPath::Path(path) = &map.pathname else { continue };
            let Some(id) = self.identify(target, &map, &path.to_string_lossy()) else { continue };
            let (binary, addresses) = (self.get(id).clone(), map.address.0..map.address.1);
            if let Some(bias) = binary.bias(&addresses, map.offset) {
                modules.push(Module { id, binary, addresses, bias, is_main: program.as_ref() == Some(path) });
            }
        }
        modules
    }

    fn identify(&mut self, target: &Target, map: &MemoryMap, path: &str) -> Option<BinaryId> {
        let key = (map.dev, map.inode);
        if let Some(known) =
            self.ids.get(&key).filter(|known| known.is_none_or(|id| !self.get(id).has_changed()))
        {
            return *known;
        }
        // The first reaches deleted files too, but needs CAP_SYS_ADMIN.
        let exact = target.path(&format!("map_files/{:x}-{:x}", map.address.0, map.address.1));
        let handle = open(exact.as_str(), OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty());
        let is_mapped_file = |file: &File| file.metadata().is_ok_and(|it| it.ino() == map.inode);
        let by_name = || FileView::of(target)?.open(Path::new(path));
        let file = handle.ok().and_then(open_if_regular).or_else(|| by_name().filter(is_mapped_file))?;
        let id = Binary::new(file, path).map(|binary| {
            self.all.push(Arc::new(binary));
            BinaryId(self.all.len() as u32 - 1)
        });
        self.ids.insert(key, id);
        id
    }
}

pub fn mappings(pid: Pid) -> Vec<MemoryMap> {
    // procfs gives up on the whole file over one path that is not UTF-8.
    let text = std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let maps = MemoryMaps::from_buf_read(Cursor::new(String::from_utf8_lossy(&text).as_bytes()));
    maps.map(|maps| maps.0).unwrap_or_default()
}

/// The paths of the libraries whose code is mapped, and is not among `modules`.
pub fn unopened_libraries(pid: Pid, modules: &[Module]) -> Vec<String> {
    let is_missing = |map: &MemoryMap| {
        map.perms.contains(MMPermissions::EXECUTE) && module_at(modules, map.address.0).is_none()
    };
    let paths = mappings(pid).into_iter().filter(is_missing).filter_map(|map| match map.pathname {
        MMapPath::Path(path) => Some(path.to_string_lossy().into_owned()),
        _ => None,
    });
    paths.filter(|path| path.contains(".so")).collect()
}

/// The module that holds `address`, among modules in the order of their addresses.
pub fn module_at(modules: &[Module], address: u64) -> Option<&Module> {
    let index = modules.partition_point(|module| module.addresses.end <= address);
    modules.get(index).filter(|module| module.addresses.contains(&address))
}

/// Like `module_at`, but also for its constants and variables.
pub fn module_around(modules: &[Module], address: u64) -> Option<&Module> {
    let index =
        modules.partition_point(|module| module.binary.addresses.end.wrapping_add(module.bias) <= address);
    modules.get(index).filter(|module| module.binary.addresses.contains(&address.wrapping_sub(module.bias)))
}
