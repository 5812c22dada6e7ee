//! `uprobe_multi` links (Linux 6.6), which aya 0.14 lacks.
//!
//! One link carries many probes and closes in milliseconds, where each perf link takes over a hundred.

use std::collections::HashSet;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aya::Ebpf;
use aya::maps::Map;
use aya_obj::Object;
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_type};

use super::plan::Point;
use crate::target::Pid;

const RETURN_PROBES: u32 = 1;

/// When a program runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum When {
    AtInstruction,
    OnReturn,
    /// At the instruction, and on return if it asks for that (Linux 6.13).
    Session,
}

impl When {
    fn attach_type(self) -> u32 {
        /// `BPF_TRACE_UPROBE_SESSION`
        const SESSION: u32 = 57;
        if self == Self::Session { SESSION } else { bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32 }
    }
}

/// The object's programs, bound to the maps that aya has made.
pub struct Linked {
    object: Object,
    /// Tells the verifier which functions to check on their own.
    btf: OwnedFd,
}

impl Linked {
    pub fn new(bytes: &[u8], ebpf: &Ebpf) -> io::Result<Self> {
        let mut object = Object::parse(bytes).map_err(io::Error::other)?;
        let btf = aya::features().btf().map(|features| object.fixup_and_sanitize_btf(features));
        let btf = btf
            .transpose()
            .map_err(io::Error::other)?
            .flatten()
            .ok_or(io::ErrorKind::Unsupported)?
            .to_bytes();
        let btf = bpf(bpf_cmd::BPF_BTF_LOAD, |attributes| {
            attributes.__bindgen_anon_7.btf = btf.as_ptr() as u64;
            attributes.__bindgen_anon_7.btf_size = btf.len() as u32;
        })?;
        let definitions = std::mem::take(&mut object.maps);
        let maps = definitions.iter().filter_map(|(name, definition)| match ebpf.map(name)? {
            Map::Array(map)
            | Map::HashMap(map)
            | Map::LruHashMap(map)
            | Map::PerCpuArray(map)
            | Map::RingBuf(map) => Some((name.as_str(), map.fd().as_fd().as_raw_fd(), definition)),
            _ => None,
        });
        let code_sections: HashSet<usize> = object.functions.keys().map(|(section, _)| *section).collect();
        object.relocate_maps(maps, &code_sections).map_err(io::Error::other)?;
        object.relocate_calls(&code_sections).map_err(io::Error::other)?;
        Ok(Self { object, btf })
    }

    /// The kernel must be told at load time that a program is for multi links.
    pub fn load(&self, name: &str, when: When) -> io::Result<OwnedFd> {
        let program = self.object.programs.get(name).ok_or(io::ErrorKind::NotFound)?;
        let function = self.object.functions.get(&program.function_key()).ok_or(io::ErrorKind::NotFound)?;
        let functions = function.func_info.func_info_bytes();
        bpf(bpf_cmd::BPF_PROG_LOAD, |attributes| {
            // SAFETY: all zeroes are a valid value of each of the union's fields.
            let load = unsafe { &mut attributes.__bindgen_anon_3 };
            load.prog_type = bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32;
            load.expected_attach_type = when.attach_type();
            load.insns = function.instructions.as_ptr() as u64;
            load.insn_cnt = function.instructions.len() as u32;
            load.prog_btf_fd = self.btf.as_raw_fd() as u32;
            load.func_info = functions.as_ptr() as u64;
            load.func_info_cnt = function.func_info.len() as u32;
            load.func_info_rec_size = function.func_info_rec_size as u32;
            load.license = program.license.as_ptr() as u64;
            for (letter, byte) in load.prog_name.iter_mut().zip(name.bytes().take(15)) {
                *letter = byte as _;
            }
        })
    }
}

pub fn attach(
    program: BorrowedFd,
    file: &Path,
    points: &[Point],
    pid: Pid,
    when: When,
) -> io::Result<OwnedFd> {
    let path = CString::new(file.as_os_str().as_bytes())?;
    let offsets: Vec<u64> = points.iter().map(|point| point.offset).collect();
    let cookies: Vec<u64> = points.iter().map(|point| bytemuck::cast(point.recipe)).collect();
    bpf(bpf_cmd::BPF_LINK_CREATE, |attributes| {
        // SAFETY: all zeroes are a valid value of each of the union's fields.
        let create = unsafe { &mut attributes.link_create };
        create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
        create.attach_type = when.attach_type();
        // SAFETY: as above.
        let multi = unsafe { &mut create.__bindgen_anon_3.uprobe_multi };
        multi.path = path.as_ptr() as u64;
        multi.offsets = offsets.as_ptr() as u64;
        multi.cookies = cookies.as_ptr() as u64;
        multi.cnt = points.len() as u32;
        multi.flags = if when == When::OnReturn { RETURN_PROBES } else { 0 };
        multi.pid = pid;
    })
}

fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: the union holds integers only.
    let mut attributes: bpf_attr = unsafe { std::mem::zeroed() };
    fill(&mut attributes);
    // SAFETY: the kernel only reads `attributes` and what it points to, which the callers keep alive.
    match unsafe {
        libc::syscall(libc::SYS_bpf, command as u32, &raw const attributes, size_of::<bpf_attr>())
    } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: each of the commands returns a new descriptor.
        descriptor => Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) }),
    }
}
