//! Reads `.eh_frame`, which stripping keeps: where each function lies, and how to find its caller.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset, EndianSlice, FrameDescriptionEntry,
    LittleEndian, Operation, RegisterRule, UnwindContext, UnwindExpression, UnwindSection, X86_64,
};

use super::{Binary, Section};

/// The interpreter's loop has a few thousand bytes of rules.
const LONGEST_RULES: usize = 256 << 10;
/// An index of our own is at most as large as the section.
const LARGEST_UNINDEXED: usize = 16 << 20;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// The pointer from which an offset counts.
#[derive(Clone, Copy)]
pub enum Base {
    Stack,
    Frame,
    CallersStack,
}

#[derive(Clone, Copy)]
pub struct Slot(pub Base, pub i64);

/// How to get from one instruction to its caller's registers.
#[derive(Clone, Copy)]
pub struct Rule {
    pub stack_pointer: Slot,
    /// The stack pointer is what its slot holds, and not the slot's address.
    pub is_indirect: bool,
    /// `None` in a thread's first frame.
    pub return_address: Option<Slot>,
    /// `None` if it stays as it is.
    pub frame_pointer: Option<Slot>,
}

impl Rule {
    pub const BY_FRAME_POINTER: Self = Self {
        stack_pointer: Slot(Base::Frame, 16),
        is_indirect: false,
        return_address: Some(Slot(Base::Frame, 8)),
        frame_pointer: Some(Slot(Base::Frame, 0)),
    };
}

fn slot(register: gimli::Register, offset: i64) -> Option<Slot> {
    match register {
        X86_64::RSP => Some(Slot(Base::Stack, offset)),
        X86_64::RBP => Some(Slot(Base::Frame, offset)),
        _ => None,
    }
}

/// Each function's start, in order, and where its rules are. It stands in for `.eh_frame_hdr`, which static programs lack.
pub struct Index(Vec<(u64, EhFrameOffset)>);

impl Index {
    fn of(section: &Section) -> Self {
        let frames = EhFrame::new(section, LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(section.address);
        let mut entries = frames.entries(&bases);
        let mut starts = Vec::new();
        while let Ok(Some(entry)) = entries.next() {
            let CieOrFde::Fde(entry) = entry else { continue };
            let entry = entry.parse(EhFrame::cie_from_offset).ok().filter(|entry| entry.len() > 0);
            starts.extend(entry.map(|entry| (entry.initial_address(), EhFrameOffset(entry.offset()))));
        }
        starts.sort_unstable_by_key(|(start, _)| *start);
        Self(starts)
    }

    fn last_up_to(&self, address: u64) -> Option<EhFrameOffset> {
        self.0[..self.0.partition_point(|(start, _)| *start <= address)].last().map(|(_, offset)| *offset)
    }
}

impl Binary {
    /// Made on first use, for a file that brings none.
    pub fn own_frame_index(&self) -> Option<&Index> {
        let section = self.eh_frame.as_ref().filter(|section| section.len() <= LARGEST_UNINDEXED)?;
        self.eh_frame_hdr.is_none().then(|| self.frame_index.get_or_init(|| Index::of(section)))
    }

    fn rules_at(
        &self,
        address: u64,
    ) -> Option<(EhFrame<Bytes<'_>>, BaseAddresses, FrameDescriptionEntry<Bytes<'_>>)> {
        let section = self.eh_frame.as_ref()?;
        let frames = EhFrame::new(section, LittleEndian);
        let mut bases = BaseAddresses::default().set_eh_frame(section.address);
        let entry = match &self.eh_frame_hdr {
            Some(index) => {
                bases = bases.set_eh_frame_hdr(index.address);
                let index = EhFrameHdr::new(index, LittleEndian).parse(&bases, 8).ok()?;
                index.table()?.fde_for_address(&frames, &bases, address, EhFrame::cie_from_offset)
            }
            None => {
                let offset = self.own_frame_index()?.last_up_to(address)?;
                frames.fde_from_offset(&bases, offset, EhFrame::cie_from_offset)
            }
        };
        Some((frames, bases, entry.ok().filter(|entry| entry.contains(address))?))
    }

    /// The extent of the function around `address`.
    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        let (.., entry) = self.rules_at(address)?;
        Some(entry.initial_address()..entry.end_address()).filter(|function| !function.is_empty())
    }

    /// `None` where there is none, or it needs other registers.
    pub fn rule_at(&self, address: u64) -> Option<Rule> {
        let (frames, bases, entry) = self.rules_at(address)?;
        if entry.entry_len() + entry.cie().entry_len() > LONGEST_RULES {
            return None;
        }
        let mut context = UnwindContext::new();
        let row = entry.unwind_info_for_address(&frames, &bases, &mut context, address).ok()?;
        // An expression is a program, which may never end. So only those of realigned and signal frames are known.
        let known_form = |expression: &UnwindExpression<usize>| {
            let mut operations = expression.get(&frames).ok()?.operations(entry.cie().encoding());
            let Operation::RegisterOffset { register, offset, .. } = operations.next().ok()?? else {
                return None;
            };
            let is_indirect = match [operations.next().ok()?, operations.next().ok()?] {
                [None, _] => false,
                [Some(Operation::Deref { size: 8, .. }), None] => true,
                _ => return None,
            };
            Some((slot(register, offset)?, is_indirect))
        };
        let saved = |rule: &RegisterRule<usize>| match rule {
            RegisterRule::Offset(offset) => Some(Slot(Base::CallersStack, *offset)),
            RegisterRule::Expression(expression) => known_form(expression).filter(|it| !it.1).map(|it| it.0),
            _ => None,
        };
        let (stack_pointer, is_indirect) = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => (slot(*register, *offset)?, false),
            CfaRule::Expression(expression) => known_form(expression)?,
        };
        let return_address = match row.register(X86_64::RA) {
            None | Some(RegisterRule::Undefined) => None,
            Some(rule) => Some(saved(&rule)?),
        };
        let frame_pointer = row.register(X86_64::RBP).and_then(|rule| saved(&rule));
        Some(Rule { stack_pointer, is_indirect, return_address, frame_pointer })
    }
}
