//! The registers and the recipe of a probed call.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::pt_regs;
use aya_ebpf::helpers::generated::bpf_get_attach_cookie;
use memtrace_ebpf::event::Caller;
use memtrace_ebpf::recipe::{NO_ARGUMENT, Recipe, flag};
use memtrace_ebpf::settings::counter;

use crate::{ring, task};

/// What a session's entry program answers.
#[derive(PartialEq, Eq)]
pub enum Exit {
    Needed,
    NotNeeded,
}

/// A probe's view of the interrupted function.
pub struct Hit {
    pub registers: &'static pt_regs,
    pub recipe: Recipe,
    /// Copied out, because the verifier allows only constant offsets into the registers.
    pub arguments: [u64; 4],
    pub result: u64,
}

impl Hit {
    #[inline(always)]
    pub fn new(context: &impl EbpfContext) -> Self {
        // SAFETY: a uprobe's context is the registers.
        let registers = unsafe { &*context.as_ptr().cast::<pt_regs>() };
        // SAFETY: the helper takes the program's context.
        let recipe = bytemuck::cast(unsafe { bpf_get_attach_cookie(context.as_ptr()) });
        Self {
            registers,
            recipe,
            arguments: [registers.rdi, registers.rsi, registers.rdx, registers.rcx],
            result: registers.rax,
        }
    }

    #[inline(always)]
    pub fn argument(&self, position: u8, absent: u64) -> u64 {
        if position == NO_ARGUMENT { absent } else { self.arguments[usize::from(position) % 4] }
    }

    #[inline(always)]
    pub fn caller_after_return(&self) -> Caller {
        Caller { ip: self.registers.rip, sp: self.registers.rsp, bp: self.registers.rbp }
    }

    /// Where the return address is, at an entry or a `ret`.
    #[inline(always)]
    pub fn return_slot(&self) -> u64 {
        self.registers.rsp.wrapping_add(if self.recipe.has(flag::AFTER_PUSH) { 8 } else { 0 })
    }

    #[inline(always)]
    pub fn caller_before_return(&self) -> Caller {
        let slot = self.return_slot();
        Caller { ip: task::return_address(slot), sp: slot.wrapping_add(8), bp: self.registers.rbp }
    }

    /// The counter that stands for `usual` on this probe's account.
    #[inline(always)]
    pub fn counter(&self, usual: u32) -> u32 {
        if self.recipe.has(flag::IN_GPU_BURSTS) { usual + counter::OF_GPU_BURSTS } else { usual }
    }

    #[inline(always)]
    pub fn count_trap(&self) {
        let usual = if self.recipe.has(flag::IS_STEPPED) { counter::STEPPED_TRAPS } else { counter::TRAPS };
        ring::count(self.counter(usual), 1);
    }
}
