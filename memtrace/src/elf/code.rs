//! Reads the machine code of functions.

use std::ops::Range;

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, OpKind};
use object::LittleEndian;
use object::elf::Rela64;
use object::read::elf::Sym;

use super::symbols::is_definition;
use super::{Binary, Segment};

/// No function that we look into is longer; the interpreter's loop is about 60 KB.
const LONGEST_FUNCTION: u64 = 1 << 20;

const MOST_CONTINUATIONS: usize = 64;
/// Of one function's jumps out of itself, so many are followed.
const MOST_EXITS: usize = 4096;
const MOST_IMPORTS: usize = 16;
const MOST_RELOCATIONS: usize = 4 << 20;
/// An interpreter has about 3 MB of code.
const MOST_SEARCHED_CODE: u64 = 256 << 20;

const LEA: u8 = 0x8d;

/// Stops at the first bytes that are no instruction.
pub fn decode(code: &[u8], address: u64) -> Vec<Instruction> {
    let decoder = Decoder::with_ip(64, code, address, DecoderOptions::NONE);
    decoder.into_iter().take_while(|instruction| !instruction.is_invalid()).collect()
}

/// Where a direct jump goes.
pub fn jump_target(instruction: &Instruction) -> Option<u64> {
    let jumps = matches!(
        instruction.flow_control(),
        FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch
    );
    (jumps && instruction.op0_kind() == OpKind::NearBranch64).then(|| instruction.near_branch_target())
}

impl Binary {
    pub fn instructions(&self, function: &Range<u64>) -> Vec<Instruction> {
        let code = self.code(function).filter(|code| code.len() as u64 <= LONGEST_FUNCTION);
        decode(code.unwrap_or_default(), function.start)
    }

    /// How often the code takes `address` as a value: as an immediate, or relative to the instruction pointer.
    pub fn mentions(&self, address: u64) -> Option<usize> {
        let in_segment = |segment: &Segment| {
            let code = self
                .bytes
                .get(segment.offsets.start as usize..segment.offsets.end as usize)
                .unwrap_or_default();
            let is_mention = |(index, bytes): &(usize, &[u8; 6])| {
                let [opcode, _, operand @ ..] = **bytes;
                let operand = i64::from(i32::from_le_bytes(operand)) as u64;
                operand == address
                    || (opcode == LEA
                        && operand.wrapping_add(segment.addresses.start.wrapping_add(*index as u64 + 6))
                            == address)
            };
            code.array_windows().enumerate().filter(is_mention).count()
        };
        let bytes =
            self.code_segments().map(|it| it.offsets.end - it.offsets.start).fold(0, u64::saturating_add);
        (bytes <= MOST_SEARCHED_CODE).then(|| self.code_segments().map(in_segment).sum())
    }

    /// The function that a GOT slot names, if this binary defines it too.
    fn own_import(&self, slot: u64) -> Option<u64> {
        let mut relocations = self.relocations.iter().flatten().flat_map(|section| {
            let count = (section.len() / size_of::<Rela64<LittleEndian>>()).min(MOST_RELOCATIONS);
            object::slice_from_bytes::<Rela64<LittleEndian>>(section, count).map_or(&[][..], |(all, _)| all)
        });
        let relocation = relocations.find(|relocation| relocation.r_offset.get(LittleEndian) == slot)?;
        let symbol = self.exported.as_ref()?.entries().get(relocation.r_sym(LittleEndian, false) as usize)?;
        is_definition(symbol).then(|| symbol.st_value(LittleEndian))
    }

    /// The GOT slot through which `jump` leaves, directly or by a PLT stub.
    pub fn import_slot(&self, jump: &Instruction) -> Option<u64> {
        let slot = |jump: &Instruction| {
            (jump.code() == Code::Jmp_rm64 && jump.is_ip_rel_memory_operand())
                .then(|| jump.ip_rel_memory_address())
        };
        slot(jump).or_else(|| {
            let target = jump_target(jump)?;
            slot(
                self.instructions(&(target..target.saturating_add(16)))
                    .iter()
                    .find(|it| it.code() != Code::Endbr64)?,
            )
        })
    }

    /// The code that `function` jumps into: its own cold parts, and its tail calls.
    pub fn continuations(&self, function: &Range<u64>) -> Vec<Range<u64>> {
        let (mut found, mut imports): (Vec<Range<u64>>, _) = (Vec::new(), 0..MOST_IMPORTS);
        let target = |jump: &Instruction| match self.import_slot(jump) {
            Some(slot) => imports.next().and_then(|_| self.own_import(slot)),
            None => jump_target(jump),
        };
        let leaves = |jump: &&Instruction| jump_target(jump).is_none_or(|target| !function.contains(&target));
        for target in self.instructions(function).iter().filter(leaves).filter_map(target).take(MOST_EXITS) {
            if found.len() < MOST_CONTINUATIONS
                && !function.contains(&target)
                && !found.iter().any(|known| known.contains(&target))
            {
                found.extend(self.function_at(target));
            }
        }
        found
    }
}
