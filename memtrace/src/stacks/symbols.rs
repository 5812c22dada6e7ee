//! Gives native frames their functions, files and lines.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::debug_file;
use super::dwarf::{self, Call};
use super::unwind::{Cut, NativeFrame};
use crate::elf::{Binary, demangle};
use crate::series::{Frame, Language, Origin};
use crate::sync::turn_at_large_files;
use crate::target::files::FileView;
use crate::target::modules::{Binaries, BinaryId};

/// The frames at each address, innermost first: more than one where functions were inlined.
#[derive(Default)]
pub struct Names(FxHashMap<NativeFrame, Vec<Arc<Frame>>>);

impl Names {
    /// Looks up the frames that are new. Each comes with the files of a process that has it.
    pub fn resolve<'a>(
        &mut self,
        frames: impl Iterator<Item = (NativeFrame, Option<&'a FileView>)>,
        binaries: &Binaries,
    ) {
        let mut wanted: FxHashMap<BinaryId, (Vec<u64>, Option<&FileView>)> = FxHashMap::default();
        for (frame, view) in frames {
            self.0.entry(frame).or_insert_with(|| match frame {
                NativeFrame::Code(binary, address) => {
                    wanted.entry(binary).or_insert((Vec::new(), view)).0.push(address);
                    Vec::new()
                }
                NativeFrame::Cut(cut) => vec![Arc::new(Frame::placeholder(cut.describe()))],
            });
        }
        for (id, (mut addresses, view)) in wanted {
            addresses.sort_unstable();
            let frames = addresses.iter().map(|address| NativeFrame::Code(id, *address));
            self.0.extend(frames.zip(look_up(binaries.get(id), &addresses, view)));
        }
    }

    pub fn get(&self, frame: &NativeFrame) -> &[Arc<Frame>] {
        self.0.get(frame).map_or(&[], Vec::as_slice)
    }
}

/// `addresses` are in order.
fn look_up(binary: &Binary, addresses: &[u64], view: Option<&FileView>) -> Vec<Vec<Arc<Frame>>> {
    let separate = view.filter(|_| !binary.has_dwarf).and_then(|view| debug_file::find(binary, view));
    let richest = separate.as_ref().unwrap_or(binary);
    let mut calls = if richest.has_dwarf {
        let _turn = turn_at_large_files();
        dwarf::calls_at(richest, addresses)
    } else {
        vec![Vec::new(); addresses.len()]
    };
    for with_symbols in separate.iter().chain([binary]) {
        for (calls, symbol) in calls.iter_mut().zip(with_symbols.functions_around(addresses)) {
            let outermost = calls.pop().unwrap_or_default();
            calls.push(Call { function: outermost.function.or(symbol.map(str::to_owned)), ..outermost });
        }
    }
    binary.release_pages();
    let frames = |(calls, address): (Vec<Call>, &u64)| {
        calls.into_iter().map(|call| describe(binary, *address, call)).collect()
    };
    calls.into_iter().zip(addresses).map(frames).collect()
}

fn describe(binary: &Binary, address: u64, Call { function, file, line }: Call) -> Arc<Frame> {
    Arc::new(Frame {
        function: function.as_deref().map(demangle),
        module: Some(binary.name.clone()),
        origin: Origin::of_native(&binary.path, file.as_deref()),
        file,
        line,
        language: Language::Native,
        offset: Some(address),
        source: None,
    })
}

impl Cut {
    fn describe(self) -> &'static str {
        match self {
            Self::UnknownCode => "[stack ends in generated code]",
            Self::NoUnwindInformation => "[stack ends in code without unwind information]",
            Self::TooDeep => "[stack is deeper than its copy]",
        }
    }
}
