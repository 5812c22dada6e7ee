//! Applies each event to its process.

use memtrace_ebpf::event::{COPIED_STACK, Call, Header, StackCopy};

use super::Engine;
use super::mappings::may_be_block;
use super::steps::is_clock;
use crate::blocks::Owner;

use crate::clock::StepSource;
use crate::probes::events::Event;
use crate::probes::table::{Role, Row, TABLE};
use crate::series::{Basis, MemoryKind};
use crate::stacks::store::StackId;
use crate::stacks::unwind::{NativeFrame, Words};

/// Bounds the tables that are keyed by thread, in a job that keeps starting threads.
const MOST_REMEMBERED_THREADS: usize = 1 << 16;

fn memory_of(header: &Header) -> MemoryKind {
    TABLE.get(usize::from(header.row)).and_then(|row| row.memory()).unwrap_or(MemoryKind::Heap)
}

impl Engine {
    pub(super) fn handle(&mut self, header: &Header, event: Event) {
        // A probe also fires in a vfork child, which is not one of ours.
        let Some(process) = self.running.get_mut(&header.pid) else { return };
        let (blocks, image) = (&mut process.blocks, &mut process.image);
        match event {
            // A release that fails after all only costs the sample a block.
            Event::Free(release) | Event::FreeBegins(release) if self.bursts.since.is_some() => {
                self.bursts.survivors.free(
                    process.index() as u32,
                    release.address,
                    self.timeline.now().seconds,
                );
            }
            Event::Free(release) => {
                blocks.free(&mut self.tracks, memory_of(header), release.address, header.detail)
            }
            Event::FreeBegins(release) => {
                blocks.begin_free(header.tid, memory_of(header), release.address, header.detail)
            }
            Event::Allocate(call) => self.allocate(call),
            Event::Map(call) => self.map(call),
            Event::UnmapBegins(unmapped) => {
                let range = unmapped.address..unmapped.address.saturating_add(unmapped.size);
                let modules = &image.modules;
                image.modules_changed |=
                    modules.iter().any(|it| it.addresses.start < range.end && range.start < it.addresses.end);
                image.recent_growth.release(&range);
                blocks.begin_unmap(header.tid, range, self.bursts.since.is_some() && may_be_block(unmapped));
            }
            Event::Settle { took_place } => match blocks.settle(&mut self.tracks, header.tid, took_place) {
                Some(track) if image.unmapped.len() < MOST_REMEMBERED_THREADS => {
                    image.unmapped.insert(header.tid, self.tracks.owner(track).memory);
                }
                Some(_) => image.unmapped.clear(),
                None => _ = image.unmapped.remove(&header.tid),
            },
            Event::Fault(call) => self.fault(call),
            Event::Step(call) => self.mark_step(call),
            Event::Cuda(call) => _ = self.cuda_call(call),
            Event::CudaFreeBegins => self.begin_cuda_free(header),
            Event::Cache(report) => _ = self.cache_report(report),
            Event::Output { nanoseconds, text } => {
                let StepSource::Output(pattern) = &self.settings.step_source else { return };
                let (ticker, seconds) = (process.ticker, self.steps.seconds_at(nanoseconds));
                for number in process.output[usize::from(header.row == 2)].feed(text, pattern) {
                    self.processes[ticker.process].0.traits.has_ticked = true;
                    self.tick(ticker, "output", number, seconds);
                }
            }
            Event::StackCopy(copy, pages) => self.learn_stack(copy, Words::of(copy, pages)),
            Event::PythonStack { hash, frames } => {
                if let Some(interpreter) = &mut image.interpreter {
                    image
                        .python_stacks
                        .insert(hash, self.python_stacks.intern(interpreter.frames(&image.memory, frames)));
                }
            }
            Event::Fork => (process.may_have_new_children, process.has_forked) = (true, true),
            Event::CodeMapped => image.modules_changed = true,
            Event::OomKilled { peak_bytes } => self.note_kill(header.pid, peak_bytes),
            Event::Exec => self.begin_after_exec(header.pid),
        }
    }

    fn learn_stack(&mut self, copy: &StackCopy, words: Words) {
        self.refresh_modules(copy.header.pid);
        let Some(process) = self.running.get_mut(&copy.header.pid) else { return };
        if words.0.is_empty() {
            self.quality.stacks_skipped += 1;
            process
                .image
                .copied
                .insert(copy.header.tid, self.known_stacks.only_stack(copy.root_key).unwrap_or_default());
            return;
        }
        let stack = self.known_stacks.find(copy.root_key, words).unwrap_or_else(|| {
            let unwound = self.unwinder.unwind(&process.image.modules, copy, words);
            let is_cut = matches!(unwound.frames.last(), Some(NativeFrame::Cut(_)));
            let stack = self.native_stacks.intern(unwound.frames);
            self.is_cut.resize(self.is_cut.len().max(stack.0 as usize + 1), false);
            self.is_cut[stack.0 as usize] = is_cut;
            let publish = |key, node| self.kernel.maps.set_stack_node(key, node);
            self.known_stacks.learn(copy.root_key, words, &unwound.slots, stack, publish);
            stack
        });
        process.image.copied.insert(copy.header.tid, stack);
    }

    /// Who made a call, if its process is traced.
    pub(super) fn owner(&mut self, call: &Call, memory: MemoryKind, row: u16) -> Option<Owner> {
        let process = self.running.get_mut(&call.header.pid)?;
        let native = match call.header.detail {
            COPIED_STACK => process.image.copied.remove(&call.header.tid).unwrap_or_default(),
            known => StackId(known),
        };
        if native != StackId::EMPTY {
            self.quality.stacks_taken += 1;
            self.quality.incomplete_stacks += u64::from(self.is_cut.get(native.0 as usize) == Some(&true));
        }
        let python = process.image.python_stacks.get(&call.python).copied().unwrap_or_default();
        Some(Owner {
            process: process.index() as u32,
            memory,
            basis: Basis::Blocks,
            device: None,
            row,
            native,
            python,
        })
    }

    fn allocate(&mut self, call: &Call) {
        let owner = self.owner(call, memory_of(&call.header), call.header.row);
        let Some((owner, process)) = owner.zip(self.running.get_mut(&call.header.pid)) else { return };
        let bytes =
            if owner.memory == MemoryKind::Python { call.size.next_multiple_of(16) } else { call.size };
        if self.bursts.since.is_none() {
            let track = self.tracks.find(owner);
            return process.blocks.allocate(&mut self.tracks, owner.memory, call.address, bytes, track);
        }
        let (survivors, now) = (&mut self.bursts.survivors, self.timeline.now());
        survivors.free(owner.process, call.address, now.seconds);
        if let Some(open) = &self.bursts.open {
            survivors.catch(
                Owner { basis: Basis::Survivors, ..owner },
                call.address,
                bytes,
                now,
                open.ticks.len() as u64,
            );
        }
    }

    fn mark_step(&mut self, call: &Call) {
        let Some(row @ Row { role: Role::StepMarker { clock, .. }, .. }) =
            TABLE.get(usize::from(call.header.row))
        else {
            return;
        };
        let Some(owner) = self.owner(call, MemoryKind::Heap, call.header.row) else { return };
        let is_nested = self.native_stacks.frames(owner.native).any(|frame| match frame {
            NativeFrame::Code(binary, address) => {
                self.catalogue.nesting_code(*binary).any(|code| code.contains(address))
            }
            NativeFrame::Cut(_) => false,
        });
        if let Some(process) = self.running.get(&call.header.pid).filter(|_| !is_nested) {
            self.processes[process.index()].0.traits.has_ticked = true;
            if is_clock(row, &self.settings.step_source) {
                self.tick(process.ticker, clock, None, self.steps.seconds_at(call.size));
            }
        }
    }
}
