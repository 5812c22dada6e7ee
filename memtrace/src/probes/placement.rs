//! Chooses the instructions that carry probes.
//!
//! The kernel emulates a few instructions. Any other it single-steps, which costs seven times as much.

use std::ops::Range;

use iced_x86::{Code, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register};
use memtrace_ebpf::recipe::{Recipe, flag, layer};

use crate::elf::Binary;
use crate::elf::code::jump_target;

const ARGUMENTS: [Register; 5] = [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8];
const LONGEST_PROLOGUE: usize = 16;
const MOST_CONTINUATIONS: usize = 16;
const MOST_PIECES: usize = 128;

/// The first emulated instruction that every relevant call reaches exactly once, with the stack and
/// the recipe's arguments as they were at the entry. `None` if there is none.
pub fn emulated_entry(function: &[Instruction], recipe: Recipe) -> Option<u64> {
    let optional_block = argument(recipe.old_block).filter(|_| recipe.has(flag::FREES_AT_ONCE));
    for (index, instruction) in function.iter().enumerate().take(LONGEST_PROLOGUE) {
        if index > 0 && is_jumped_to(function, instruction) {
            return None;
        }
        // `free(NULL)` is common and need not trap.
        let previous = index.checked_sub(1).map(|previous| &function[previous]);
        if previous.zip(optional_block).is_some_and(|(test, block)| leaves_on_null(test, instruction, block))
        {
            continue;
        }
        if is_emulated(instruction) {
            return Some(instruction.ip());
        }
        if !leaves_call_intact(instruction, recipe) {
            return None;
        }
    }
    None
}

/// An entry other than `taken`, and whether a `push` precedes it.
///
/// The kernel arms a return probe for whoever hits its instruction, even if it is scoped to another
/// process. So a process that must have none is probed elsewhere.
pub fn entry_beside(function: &[Instruction], recipe: Recipe, taken: u64) -> Option<(u64, bool)> {
    let [first, second] = function.first_chunk()?;
    if first.ip() != taken {
        return Some((first.ip(), false));
    }
    let is_push = first.code() == Code::Push_r64;
    let is_safe = (is_push || leaves_call_intact(first, recipe)) && !is_jumped_to(function, second);
    is_safe.then_some((second.ip(), is_push))
}

fn argument(position: u8) -> Option<Register> {
    ARGUMENTS.get(usize::from(position)).copied()
}

fn is_jumped_to(function: &[Instruction], instruction: &Instruction) -> bool {
    function.iter().any(|other| jump_target(other) == Some(instruction.ip()))
}

/// Whether the next instruction follows it, and sees the same stack and arguments.
fn leaves_call_intact(instruction: &Instruction, recipe: Recipe) -> bool {
    let arguments = match recipe.layer {
        layer::GPU => ARGUMENTS.map(Some).to_vec(),
        _ => [recipe.size, recipe.count, recipe.old_block, recipe.out_pointer].map(argument).to_vec(),
    };
    let is_needed =
        |register| matches!(register, Register::RSP | Register::RBP) || arguments.contains(&Some(register));
    let overwrites_needed =
        InstructionInfoFactory::new().info(instruction).used_registers().iter().any(|used| {
            !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
                && is_needed(used.register().full_register())
        });
    !overwrites_needed && instruction.flow_control() == FlowControl::Next
}

fn leaves_on_null(test: &Instruction, branch: &Instruction, block: Register) -> bool {
    let tests_block =
        test.mnemonic() == Mnemonic::Test && [test.op0_register(), test.op1_register()] == [block; 2];
    tests_block && branch.mnemonic() == Mnemonic::Je
}

/// As in the kernel's `branch_setup_xol_ops` and `push_setup_xol_ops` (Linux 4.16 on).
fn is_emulated(instruction: &Instruction) -> bool {
    match instruction.code() {
        Code::Push_r64 => instruction.len() == 1 || instruction.op0_register() >= Register::R8,
        Code::Nopd => instruction.len() == 1,
        Code::Call_rel32_64 | Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => true,
        _ => instruction.is_jcc_short_or_near(),
    }
}

/// Where the loader stores the offset of the first thread-local variable that `function` reads.
pub fn first_thread_local(function: &[Instruction]) -> Option<u64> {
    function.iter().enumerate().find_map(|(index, read)| {
        let is_load = |instruction: &Instruction| instruction.code() == Code::Mov_r64_rm64;
        let base =
            Some(read.memory_base()).filter(|_| is_load(read) && read.segment_prefix() == Register::FS)?;
        let offset_load =
            function[..index].iter().rfind(|earlier| is_load(earlier) && earlier.op0_register() == base)?;
        offset_load.is_ip_rel_memory_operand().then(|| offset_load.ip_rel_memory_address())
    })
}

/// The `ret` instructions by which `function` can return, those of its tail calls included.
pub fn returns(binary: &Binary, function: &Range<u64>) -> Vec<u64> {
    let mut pieces = vec![function.clone()];
    let mut next = 0;
    while next < pieces.len().min(MOST_CONTINUATIONS) {
        for piece in binary.continuations(&pieces[next]) {
            if !pieces.contains(&piece) {
                pieces.push(piece);
            }
        }
        next += 1;
    }
    let instructions = pieces.iter().take(MOST_PIECES).flat_map(|piece| binary.instructions(piece));
    instructions.filter(|instruction| instruction.code() == Code::Retnq).map(|ret| ret.ip()).collect()
}

/// The jumps by which `function` leaves through the PLT or GOT, where its `ret` cannot be found.
pub fn imported_tail_calls(binary: &Binary, function: &[Instruction]) -> Vec<u64> {
    let leaves = |jump: &&Instruction| {
        jump.flow_control() != FlowControl::ConditionalBranch && binary.import_slot(jump).is_some()
    };
    function.iter().filter(leaves).map(Instruction::ip).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::elf::code::decode;
    use crate::probes::table::TABLE;

    const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    const PUSH_RBX: &[u8] = &[0x53];
    const PUSH_R12: &[u8] = &[0x41, 0x54];
    const TEST_RDI: &[u8] = &[0x48, 0x85, 0xff];
    const JE_FAR: &[u8] = &[0x74, 0x70];
    const XOR_EDI: &[u8] = &[0x31, 0xff];
    const XOR_ESI: &[u8] = &[0x31, 0xf6];
    const SUB_RSP: &[u8] = &[0x48, 0x83, 0xec, 0x18];
    const RET: &[u8] = &[0xc3];

    fn place(name: &str, code: &[&[u8]]) -> Option<u64> {
        let row = TABLE.iter().find(|row| row.name.matches(name)).unwrap();
        emulated_entry(&decode(&code.concat(), 0), row.recipe)
    }

    #[test]
    fn the_first_emulated_instruction_is_taken() {
        assert_eq!(place("malloc", &[PUSH_R12, PUSH_RBX]), Some(0));
        assert_eq!(place("malloc", &[ENDBR64, PUSH_RBX]), Some(4));
        assert_eq!(place("malloc", &[XOR_ESI, PUSH_RBX]), Some(2));
    }

    #[test]
    fn only_free_may_skip_its_null_check() {
        assert_eq!(place("free", &[TEST_RDI, JE_FAR, PUSH_RBX]), Some(5));
        assert_eq!(place("realloc", &[TEST_RDI, JE_FAR, PUSH_RBX]), Some(3));
    }

    #[test]
    fn a_changed_argument_or_stack_rules_out_what_follows() {
        assert_eq!(place("malloc", &[XOR_EDI, PUSH_RBX]), None);
        assert_eq!(place("calloc", &[XOR_ESI, PUSH_RBX]), None);
        assert_eq!(place("cuMemMap", &[XOR_ESI, PUSH_RBX]), None);
        assert_eq!(place("malloc", &[SUB_RSP, PUSH_RBX]), None);
        assert_eq!(place("malloc", &[RET, PUSH_RBX]), None);
    }

    #[test]
    fn a_process_without_return_probes_gets_another_instruction() {
        let beside = |code: &[&[u8]], taken| entry_beside(&decode(&code.concat(), 0), TABLE[0].recipe, taken);
        assert_eq!(beside(&[PUSH_R12, PUSH_RBX], 0), Some((2, true)));
        assert_eq!(beside(&[ENDBR64, PUSH_RBX], 4), Some((0, false)));
        assert_eq!(beside(&[XOR_EDI, PUSH_RBX], 0), None);
    }

    #[test]
    fn an_instruction_in_a_loop_is_not_taken() {
        let back_to_the_push = &[0xeb, 0xfd];
        assert_eq!(place("malloc", &[ENDBR64, PUSH_RBX, back_to_the_push]), None);
    }
}
