//! Unwinds a copied stack by `.eh_frame`, since libc, CPython and PyTorch have no frame pointers.

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress, Unwinder as _};
use memtrace_ebpf::PAGE;
use memtrace_ebpf::event::StackCopy;

use crate::elf::Section;
use crate::target::modules::{BinaryId, Module, module_at};

const MOST_FRAMES: usize = 2048;

/// The same in every process that maps the binary, wherever it is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NativeFrame {
    /// An address in the file, within the calling instruction.
    Code(BinaryId, u64),
    /// The outermost frame of a stack that could not be followed to its thread's first frame.
    Cut(Cut),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cut {
    /// Generated code, or a wrong guess after code without unwind information.
    UnknownCode,
    NoUnwindInformation,
    TooDeep,
}

/// A stack's words as the probe saw them, from the stack pointer up.
#[derive(Clone, Copy)]
pub struct Words<'a>(pub &'a [u64]);

impl<'a> Words<'a> {
    pub fn of(copy: &StackCopy, pages: &'a [u8]) -> Self {
        let bytes = pages.get((copy.caller.sp % PAGE) as usize..).unwrap_or_default();
        Self(bytemuck::try_cast_slice(bytes).unwrap_or_default())
    }

    pub fn get(self, slot: u16) -> Option<u64> {
        self.0.get(usize::from(slot)).copied()
    }
}

pub struct Unwound {
    /// Innermost first.
    pub frames: Vec<NativeFrame>,
    /// The slots that hold the return addresses.
    pub slots: Vec<u16>,
}

#[derive(Default)]
pub struct Cache(CacheX86_64);

/// The code of one process.
#[derive(Default)]
pub struct Unwinder {
    modules: Vec<Module>,
    inner: UnwinderX86_64<Section>,
    /// Handing a module to framehop can mean indexing it, so only those on a stack are.
    added: Vec<u64>,
}

impl Unwinder {
    pub fn modules(&self) -> &[Module] {
        &self.modules
    }

    pub fn set_modules(&mut self, modules: Vec<Module>) {
        let is_kept = |start: u64| {
            let (old, new) = (module_at(&self.modules, start), module_at(&modules, start));
            old.zip(new).is_some_and(|(old, new)| (old.id, &old.addresses) == (new.id, &new.addresses))
        };
        for start in self.added.extract_if(.., |start| !is_kept(*start)) {
            self.inner.remove_module(start);
        }
        self.modules = modules;
    }

    pub fn unwind(&mut self, copy: &StackCopy, words: Words, cache: &mut Cache) -> Unwound {
        let caller = copy.caller;
        let slot_at = |address: u64| u16::try_from(address.checked_sub(caller.sp)? / 8).ok();
        let mut registers = UnwindRegsX86_64::new(caller.ip, caller.sp, caller.bp);
        let mut unwound = Unwound { frames: Vec::new(), slots: Vec::new() };
        let mut address = caller.ip;
        let cut = loop {
            let (Some(frame), Some(module)) = (
                FrameAddress::from_return_address(address),
                module_at(&self.modules, address.wrapping_sub(1)),
            ) else {
                break Cut::UnknownCode;
            };
            if unwound.frames.len() == MOST_FRAMES {
                break Cut::TooDeep;
            }
            if !self.added.contains(&module.addresses.start) {
                self.added.push(module.addresses.start);
                self.inner.add_module(for_framehop(module));
            }
            let in_file = frame.address_for_lookup().wrapping_sub(module.bias);
            unwound.frames.push(NativeFrame::Code(module.id, in_file));
            // framehop reads the return address last.
            let mut last_read = None;
            let mut read = |address: u64| {
                last_read = Some(address);
                let word = slot_at(address).and_then(|slot| words.get(slot)).ok_or(())?;
                Ok(if address == copy.hidden_slot { copy.hidden_return } else { word })
            };
            match self.inner.unwind_frame(frame, &mut registers, &mut cache.0, &mut read) {
                Ok(Some(return_address)) => {
                    unwound.slots.extend(last_read.and_then(slot_at));
                    address = return_address;
                }
                // A thread's first frame says that it has no caller. A zero that was read proves nothing.
                Ok(None) if last_read.is_none() && module.binary.function_at(in_file).is_some() => {
                    return unwound;
                }
                _ if module.binary.function_at(in_file).is_none() => break Cut::NoUnwindInformation,
                _ => break Cut::TooDeep,
            }
        };
        unwound.frames.push(NativeFrame::Cut(cut));
        unwound
    }
}

fn for_framehop(module: &Module) -> framehop::Module<Section> {
    let binary = &module.binary;
    let sections = ExplicitModuleSectionInfo {
        eh_frame_svma: binary.eh_frame.as_ref().map(Section::addresses),
        eh_frame: binary.eh_frame.clone(),
        eh_frame_hdr_svma: binary.eh_frame_hdr.as_ref().map(Section::addresses),
        eh_frame_hdr: binary.eh_frame_hdr.clone(),
        base_svma: 0,
        text_svma: None,
        text: None,
        stubs_svma: None,
        stub_helper_svma: None,
        got_svma: None,
        unwind_info: None,
        debug_frame: None,
        text_segment_svma: None,
        text_segment: None,
    };
    framehop::Module::new(binary.name.clone(), module.addresses.clone(), module.bias, sections)
}
