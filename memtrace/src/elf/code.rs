//! Reads the machine code of functions.

use std::ops::Range;

use gimli::{BaseAddresses, EhFrame, EhFrameHdr, LittleEndian, UnwindSection};
use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, OpKind};

use super::{Binary, Segment};

/// No function that we look into is longer; the interpreter's loop is about 60 KB.
const LONGEST_FUNCTION: u64 = 1 << 20;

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

    /// The extent of the function around `address`, by its unwind information, which stripping keeps.
    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        let section = self.eh_frame.as_ref()?;
        let frames = EhFrame::new(section, LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(section.address);
        let entry = match &self.eh_frame_hdr {
            Some(index) => {
                let bases = bases.set_eh_frame_hdr(index.address);
                let index = EhFrameHdr::new(index, LittleEndian).parse(&bases, 8).ok()?;
                index.table()?.fde_for_address(&frames, &bases, address, EhFrame::cie_from_offset)
            }
            None => frames.fde_for_address(&bases, address, EhFrame::cie_from_offset),
        };
        entry.ok().map(|entry| entry.initial_address()..entry.end_address())
    }

    /// How often the code takes `address` as a value: as an immediate, or relative to the instruction pointer.
    pub fn mentions(&self, address: u64) -> usize {
        let in_segment = |segment: &Segment| {
            let code = self
                .bytes
                .get(segment.offsets.start as usize..segment.offsets.end as usize)
                .unwrap_or_default();
            let is_mention = |(index, bytes): &(usize, &[u8; 6])| {
                let [opcode, _, operand @ ..] = **bytes;
                let operand = i64::from(i32::from_le_bytes(operand)) as u64;
                operand == address
                    || (opcode == LEA && operand.wrapping_add(segment.address + *index as u64 + 6) == address)
            };
            code.array_windows().enumerate().filter(is_mention).count()
        };
        self.code_segments().map(in_segment).sum()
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
        let mut found: Vec<Range<u64>> = Vec::new();
        let target = |jump: &Instruction| match self.import_slot(jump) {
            Some(slot) => self.own_import(slot),
            None => jump_target(jump),
        };
        let leaves = |jump: &&Instruction| jump_target(jump).is_none_or(|target| !function.contains(&target));
        for target in self.instructions(function).iter().filter(leaves).filter_map(target) {
            if !function.contains(&target) && !found.iter().any(|known| known.contains(&target)) {
                found.extend(self.function_at(target));
            }
        }
        found
    }
}
