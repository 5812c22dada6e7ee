//! Unwinds a copied stack by `.eh_frame`, since libc, CPython and PyTorch have no frame pointers.

use memtrace_ebpf::PAGE;
use memtrace_ebpf::event::StackCopy;
use rustc_hash::FxHashMap;

use crate::elf::frames::{Base, Rule, Slot};
use crate::target::modules::{BinaryId, Module, module_at};

const MOST_FRAMES: usize = 2048;
const MOST_RULES: usize = 1 << 16;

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

/// Remembers the rules that it has looked up.
#[derive(Default)]
pub struct Unwinder {
    rules: FxHashMap<NativeFrame, Option<Rule>>,
}

struct Registers {
    ip: u64,
    sp: u64,
    bp: u64,
}

impl Unwinder {
    pub fn unwind(&mut self, modules: &[Module], copy: &StackCopy, words: Words) -> Unwound {
        if self.rules.len() > MOST_RULES {
            self.rules.clear();
        }
        let slot_at = |address: u64| u16::try_from(address.checked_sub(copy.caller.sp)? / 8).ok();
        let read = |address: u64| {
            let word = words.get(slot_at(address)?)?;
            Some(if address == copy.hidden_slot { copy.hidden_return } else { word })
        };
        let mut registers = Registers { ip: copy.caller.ip, sp: copy.caller.sp, bp: copy.caller.bp };
        let mut unwound = Unwound { frames: Vec::new(), slots: Vec::new() };
        let cut = loop {
            let in_call = registers.ip.wrapping_sub(1);
            let Some(module) = module_at(modules, in_call) else { break Cut::UnknownCode };
            if unwound.frames.len() == MOST_FRAMES {
                break Cut::TooDeep;
            }
            let in_file = in_call.wrapping_sub(module.bias);
            let frame = NativeFrame::Code(module.id, in_file);
            unwound.frames.push(frame);
            let known = *self.rules.entry(frame).or_insert_with(|| module.binary.rule_at(in_file));
            let rule = known.unwrap_or(Rule::BY_FRAME_POINTER);
            if rule.return_address.is_none() {
                return unwound;
            }
            let Some((caller, slot)) = registers.of_caller(rule, read) else {
                break if known.is_some() { Cut::TooDeep } else { Cut::NoUnwindInformation };
            };
            unwound.slots.extend(slot_at(slot));
            registers = caller;
        };
        unwound.frames.push(NativeFrame::Cut(cut));
        unwound
    }
}

impl Registers {
    /// With the address of the return address.
    fn of_caller(&self, rule: Rule, read: impl Fn(u64) -> Option<u64>) -> Option<(Self, u64)> {
        let address = |Slot(base, offset), callers: Option<u64>| match base {
            Base::Stack => self.sp.checked_add_signed(offset),
            Base::Frame => self.bp.checked_add_signed(offset),
            Base::CallersStack => callers?.checked_add_signed(offset),
        };
        let sp = address(rule.stack_pointer, None)?;
        let sp = Some(if rule.is_indirect { read(sp)? } else { sp }).filter(|sp| *sp > self.sp)?;
        let slot = address(rule.return_address?, Some(sp))?;
        let bp = rule.frame_pointer.and_then(|saved| read(address(saved, Some(sp))?)).unwrap_or(self.bp);
        Some((Self { ip: read(slot).filter(|ip| *ip != 0)?, sp, bp }, slot))
    }
}
