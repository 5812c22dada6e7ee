//! Reads the offsets of kernel structures from the running kernel's BTF.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use btf_rs::{Btf, Struct, Type};
use memtrace_ebpf::settings::Kernel;

use super::kernel::KernelError;
use crate::target::inner_pid_namespace;

pub const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

pub fn describe_kernel(path: &Path, has_accounts: bool) -> Result<Kernel, KernelError> {
    let unusable = |why: String| KernelError::NoBtf(path.to_owned(), why);
    let bytes = std::fs::read(path).map_err(|error| unusable(error.to_string()))?;
    let btf = Btf::from_bytes(&bytes).map_err(|error| unusable(error.to_string()))?;
    let offset = |structure: &str, field: &str| {
        let types = btf.resolve_types_by_name(structure).unwrap_or_default();
        let found = types.iter().find_map(|found| field_offset(&btf, as_struct(found)?, field));
        found.ok_or_else(|| unusable(format!("it lacks {structure}.{field}")))
    };
    let namespace = inner_pid_namespace();
    // The kernel's own encoding of a device differs from `stat`'s.
    let device = |device| u64::from(libc::major(device) << 20 | libc::minor(device));
    Ok(Kernel {
        pid_namespace_device: namespace.as_ref().map_or(0, |it| device(it.dev())),
        pid_namespace_inode: namespace.map_or(0, |it| it.ino()),
        task_fsbase: offset("task_struct", "thread")? + offset("thread_struct", "fsbase")?,
        task_mm: offset("task_struct", "mm")?,
        mm_brk: offset("mm_struct", "brk")?,
        mm_start_stack: offset("mm_struct", "start_stack")?,
        task_signal: offset("task_struct", "signal")?,
        signal_live: offset("signal_struct", "live")?,
        signal_oom_mm: offset("signal_struct", "oom_mm")?,
        signal_maxrss: offset("signal_struct", "maxrss")?,
        task_uprobes: offset("task_struct", "utask")?,
        uprobes_returns: offset("uprobe_task", "return_instances")?,
        return_slot: offset("return_instance", "stack")?,
        return_address: offset("return_instance", "orig_ret_vaddr")?,
        has_accounts: has_accounts.into(),
    })
}

fn as_struct(found: &Type) -> Option<&Struct> {
    match found {
        Type::Struct(structure) | Type::Union(structure) => Some(structure),
        _ => None,
    }
}

fn field_offset(btf: &Btf, structure: &Struct, field: &str) -> Option<u64> {
    structure.members.iter().find_map(|member| {
        let offset = u64::from(member.bit_offset() / 8);
        match btf.resolve_name(member).unwrap_or_default().as_str() {
            "" => {
                Some(offset + field_offset(btf, as_struct(&btf.resolve_chained_type(member).ok()?)?, field)?)
            }
            name => (name == field).then_some(offset),
        }
    })
}
