//! Gives native frames their functions, files and lines.

use std::sync::Arc;

use blazesym::symbolize::source::{Elf, Source};
use blazesym::symbolize::{CodeInfo, Input, Symbolized, Symbolizer};
use rustc_hash::FxHashMap;

use super::unwind::{Cut, NativeFrame};
use crate::elf::{Binary, demangle};
use crate::series::{Frame, Language, Origin};
use crate::sync::turn_at_large_files;
use crate::target::modules::{Binaries, BinaryId};

/// The frames at each address, innermost first: more than one where functions were inlined.
#[derive(Default)]
pub struct Names(FxHashMap<NativeFrame, Vec<Arc<Frame>>>);

impl Names {
    /// Looks up the frames that are new. One binary is open at a time, because their tables are large.
    pub fn resolve<'a>(&mut self, frames: impl Iterator<Item = &'a NativeFrame>, binaries: &Binaries) {
        let mut wanted: FxHashMap<BinaryId, Vec<u64>> = FxHashMap::default();
        for frame in frames {
            self.0.entry(*frame).or_insert_with(|| match *frame {
                NativeFrame::Code(binary, address) => {
                    wanted.entry(binary).or_default().push(address);
                    Vec::new()
                }
                NativeFrame::Cut(cut) => vec![Arc::new(Frame::placeholder(cut.describe()))],
            });
        }
        for (id, addresses) in wanted {
            let _turn = turn_at_large_files();
            let binary = binaries.get(id);
            let symbolizer = Symbolizer::builder().enable_demangling(false).enable_auto_reload(false).build();
            let mut source = Elf::new(binary.open_path());
            let mut look_up = |debug_syms| {
                source.debug_syms = debug_syms;
                symbolizer.symbolize(&Source::Elf(source.clone()), Input::VirtOffset(&addresses))
            };
            // Broken debug information must not cost the names too.
            let symbols = look_up(true).or_else(|_| look_up(false)).unwrap_or_default();
            for (index, address) in addresses.iter().enumerate() {
                self.0
                    .insert(NativeFrame::Code(id, *address), describe(binary, *address, symbols.get(index)));
            }
        }
    }

    pub fn get(&self, frame: &NativeFrame) -> &[Arc<Frame>] {
        self.0.get(frame).map_or(&[], Vec::as_slice)
    }
}

fn describe(binary: &Binary, address: u64, symbol: Option<&Symbolized>) -> Vec<Arc<Frame>> {
    let frame = |function: Option<&str>, place: Option<&CodeInfo>| {
        let file = place.map(|place| place.to_path().to_string_lossy().into_owned());
        Arc::new(Frame {
            function: function.map(demangle),
            module: Some(binary.name.clone()),
            origin: Origin::of_native(&binary.path, file.as_deref()),
            file,
            line: place.and_then(|place| place.line),
            language: Language::Native,
            offset: Some(address),
            source: None,
        })
    };
    let Some(Symbolized::Sym(symbol)) = symbol else { return vec![frame(None, None)] };
    let inlined =
        symbol.inlined.iter().rev().map(|inlined| frame(Some(&inlined.name), inlined.code_info.as_ref()));
    inlined.chain([frame(Some(&symbol.name), symbol.code_info.as_deref())]).collect()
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
