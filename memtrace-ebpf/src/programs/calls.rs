//! The probes on functions. The same few programs serve every row of the probe table.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::pt_regs;
use aya_ebpf::helpers::generated::bpf_get_attach_cookie;
use aya_ebpf::macros::{uprobe, uretprobe};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use memtrace_ebpf::PAGE;
use memtrace_ebpf::event::{Call, Caller, Release, kind};
use memtrace_ebpf::recipe::{NO_ARGUMENT, Recipe, flag, layer};
use memtrace_ebpf::settings::counter;

use crate::thread::{self, Ids, Pending, Thread};
use crate::{read, ring};

/// A probe's view of the interrupted function.
struct Hit<'a> {
    registers: &'a pt_regs,
    recipe: Recipe,
    /// Copied out, because the verifier allows only constant offsets into the registers.
    arguments: [u64; 4],
}

impl Hit<'_> {
    #[inline(always)]
    fn new(context: &impl EbpfContext) -> Self {
        // SAFETY: a uprobe's context is the registers.
        let registers = unsafe { &*context.as_ptr().cast::<pt_regs>() };
        // SAFETY: the helper takes the program's context.
        let recipe = bytemuck::cast(unsafe { bpf_get_attach_cookie(context.as_ptr()) });
        Self { registers, recipe, arguments: [registers.rdi, registers.rsi, registers.rdx, registers.rcx] }
    }

    #[inline(always)]
    fn argument(&self, position: u8, absent: u64) -> u64 {
        if position == NO_ARGUMENT { absent } else { self.arguments[usize::from(position) % 4] }
    }

    /// The caller of a function whose return address is on top of the stack.
    #[inline(always)]
    fn caller_before_return(&self) -> Caller {
        let slot = self.registers.rsp;
        Caller { ip: read::user_word(slot), sp: slot.wrapping_add(8), bp: self.registers.rbp }
    }

    #[inline(always)]
    fn send_release(&self, kind: u16, address: u64) {
        let has_header = self.recipe.has(flag::SIZE_HEADER);
        let size = if has_header { read::user_word(address.wrapping_sub(8)) & !0xf } else { 0 };
        let header = Ids::current().header(kind, self.recipe.row, size.min(u32::MAX.into()) as u32);
        ring::send(Release { header, address });
    }
}

#[uprobe]
pub fn call_entry(context: ProbeContext) -> u32 {
    let hit = Hit::new(&context);
    let old_block = hit.argument(hit.recipe.old_block, 0);
    if hit.recipe.has(flag::FREES_AT_ONCE) {
        if old_block != 0 {
            hit.send_release(kind::FREE, old_block);
        }
    } else if let Some(thread) = Thread::current() {
        if hit.recipe.has(flag::MARKS_STEP) {
            let header = Ids::current().header(kind::STEP, hit.recipe.row, 0);
            let step = Call { header, address: 0, size: thread::now(), python: 0 };
            thread.send_with_stacks(step, &hit.caller_before_return());
        } else {
            begin_call(&hit, thread, old_block);
        }
    }
    0
}

#[inline(always)]
fn begin_call(hit: &Hit, thread: &mut Thread, old_block: u64) {
    let recipe = hit.recipe;
    let pending = &mut thread.pending[usize::from(recipe.layer) % layer::COUNT];
    let slot = hit.registers.rsp;
    // An allocator calls or jumps to another. Any other pending call is one whose exit was missed.
    if slot < pending.slot || (slot == pending.slot && recipe.row != pending.recipe.row) {
        return;
    }
    let mut size = hit.argument(recipe.size, 0);
    let count = hit.argument(recipe.count, 1);
    // An overflow must not look like `realloc(block, 0)`, which frees.
    let overflows = count > 1 && size > read::opaque(u64::MAX / count);
    size = if overflows { u64::MAX } else { size.wrapping_mul(count) };
    if recipe.has(flag::WHOLE_PAGES) {
        size = size.wrapping_add(PAGE - 1) & !(PAGE - 1);
    }
    let return_address = if recipe.layer == layer::GPU { read::user_word(slot) } else { 0 };
    let out_pointer = hit.argument(recipe.out_pointer, 0);
    *pending = Pending { slot, return_address, size, old_block, out_pointer, recipe };
    if old_block != 0 {
        // Once the call has run, another thread may already have been given this address.
        hit.send_release(kind::FREE_BEGINS, old_block);
    }
}

#[uretprobe]
pub fn call_return(context: RetProbeContext) -> u32 {
    let hit = Hit::new(&context);
    end_call(&hit, &Caller { ip: hit.registers.rip, sp: hit.registers.rsp, bp: hit.registers.rbp });
    0
}

/// Sits on each `ret` instruction, where return probes are unsafe.
#[uprobe]
pub fn call_ret(context: ProbeContext) -> u32 {
    let hit = Hit::new(&context);
    end_call(&hit, &hit.caller_before_return());
    0
}

#[inline(always)]
fn end_call(hit: &Hit, caller: &Caller) {
    let Some(thread) = Thread::known() else { return };
    let pending = &mut thread.pending[usize::from(hit.recipe.layer) % layer::COUNT];
    if pending.slot != caller.sp.wrapping_sub(8) {
        return;
    }
    pending.slot = 0;
    pending.return_address = 0;
    let Pending { size, old_block, out_pointer, recipe, .. } = *pending;
    let result = hit.registers.rax;
    let (succeeded, address) = if !recipe.has(flag::RETURNS_STATUS) {
        (result != 0 || size == 0, result)
    } else if result as u32 == 0 && out_pointer != 0 {
        (true, read::user_word(out_pointer))
    } else {
        (result as u32 == 0, 0)
    };
    let ids = Ids::current();
    if old_block != 0 {
        ring::send(ids.header(kind::SETTLE, recipe.row, succeeded.into()));
    }
    if address != 0 {
        let header = ids.header(kind::ALLOCATE, recipe.row, 0);
        thread.send_with_stacks(Call { header, address, size, python: 0 }, caller);
    }
}

/// Counts its hits, for memtrace to try the kernel's features on itself.
#[uprobe]
pub fn self_test(_: ProbeContext) -> u32 {
    ring::count(counter::SELF_TEST_HITS, 1);
    0
}

#[uretprobe]
pub fn self_test_return(_: RetProbeContext) -> u32 {
    ring::count(counter::SELF_TEST_HITS, 1);
    0
}
