//! Gathers what the search for holders needs: some blocks of each stack, and a way into their processes.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::Engine;
use crate::blocks::{Leads, Owner};
use crate::holders::Subject;
use crate::series::Track;

/// By their indices in the watch.
pub type Subjects = FxHashMap<usize, Subject>;

impl Engine {
    /// Looks at up to `most` blocks of each table.
    pub(super) fn leads(&self, most: usize) -> (Leads, Subjects) {
        let (mut leads, mut subjects) = (Leads::default(), Subjects::default());
        self.bursts.survivors.add_leads(&mut leads);
        for (pid, process) in &self.running {
            let (image, index) = (&process.image, process.index());
            process.blocks.add_leads(&self.tracks, most, &mut leads);
            self.gpu
                .blocks_of(index)
                .into_iter()
                .for_each(|blocks| blocks.add_leads(&self.tracks, most, &mut leads));
            let (modules, python) = (image.modules.to_vec(), image.interpreter.as_ref().map(|it| it.anatomy));
            subjects.insert(index, Subject { pid: *pid, memory: image.memory.clone(), modules, python });
        }
        (leads, subjects)
    }

    pub(super) fn hand_out(&self, leads: &Leads, by_stack: &mut BTreeMap<Owner, Vec<Track>>) {
        for (owner, sample) in leads.iter() {
            let mut tracks =
                by_stack.get_mut(&Owner { process: 0, ..self.gpu.place(*owner) }).into_iter().flatten();
            if let Some(track) = tracks.find(|track| track.process == owner.process as usize) {
                track.leads.extend(sample);
            }
        }
    }
}
