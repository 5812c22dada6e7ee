//! Reads what decides whether a process is a job, and whose.

use std::path::Path;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use procfs::process::{MMPermissions, MMapPath};

use super::Member;
use super::placement::{self, KUBELET_LOGS, Placement, PodNames};
use crate::target::Target;
use crate::target::modules::mappings;

/// How the names of ML and CUDA libraries begin. NumPy is not among them, since half of all tools load it.
const LIBRARIES: [&str; 15] = [
    "libtorch",
    "libc10",
    "libtensorflow",
    "_pywrap_tensorflow",
    "xla_extension",
    "libjax_common",
    "libcuda.so",
    "libcudart",
    "libnccl",
    "libamdhip64",
    "libonnxruntime",
    "onnxruntime_pybind",
    "libpaddle",
    "libxgboost",
    "lib_lightgbm",
];
const LONGEST_COMMAND: usize = 4096;
/// A process that thrashes can hold the lock that these reads need for minutes.
const PATIENCE: Duration = Duration::from_secs(2);
const MOST_STUCK: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub uid: u32,
    /// Its memory is not for its user to know about.
    pub is_private: bool,
    pub command: String,
    pub has_library: bool,
    pub has_rank: bool,
    pub placement: Option<Placement>,
    /// Where its cgroup has a SLUID in place of this.
    pub slurm_job: Option<u32>,
    pub pod: Option<PodNames>,
}

fn read(member: Member) -> Option<Facts> {
    let target = Target::open(member.pid).ok().filter(|target| target.birth.1 == member.born)?;
    let status = target.proc.status().ok()?;
    let is_library = |path: &Path| {
        path.file_name()
            .is_some_and(|name| LIBRARIES.iter().any(|it| name.as_encoded_bytes().starts_with(it.as_bytes())))
    };
    let has_library = mappings(member.pid).iter().any(|map| {
        map.perms.contains(MMPermissions::EXECUTE)
            && matches!(&map.pathname, MMapPath::Path(path) if is_library(path))
    });
    let placement = placement::of_process(&target.path("cgroup"));
    let (slurm_job, pod) = match &placement {
        Some(Placement::Slurm { job, .. }) if job.starts_with('s') => {
            (target.number_in_environment(&["SLURM_JOB_ID"]), None)
        }
        Some(Placement::Container { pod_uid, id }) => {
            (None, Some(placement::names(Path::new(KUBELET_LOGS), pod_uid, id)))
        }
        _ => (None, None),
    };
    let facts = Facts {
        uid: status.ruid,
        is_private: target.is_private(),
        command: target.command().chars().take(LONGEST_COMMAND).collect(),
        has_library,
        has_rank: target.rank().is_some(),
        placement,
        slurm_job,
        pod,
    };
    (!target.is_ending()).then_some(facts)
}

/// Reads on another thread, so that one process which cannot be read does not hide the others.
#[derive(Default)]
pub struct Examiner {
    stuck: Vec<(Member, JoinHandle<()>)>,
}

impl Examiner {
    pub fn examine(&mut self, due: Vec<Member>) -> Vec<(Member, Facts)> {
        self.examine_with(due, read)
    }

    fn examine_with(
        &mut self,
        mut due: Vec<Member>,
        read: fn(Member) -> Option<Facts>,
    ) -> Vec<(Member, Facts)> {
        self.stuck.retain(|(_, thread)| !thread.is_finished());
        due.retain(|member| !self.stuck.iter().any(|(stuck, _)| stuck == member));
        let (mut found, mut next) = (Vec::new(), 0);
        while next < due.len() && self.stuck.len() < MOST_STUCK {
            let ((sender, results), rest) = (channel(), due[next..].to_vec());
            let work =
                move || _ = rest.into_iter().try_for_each(|member| sender.send(read(member)).map_err(drop));
            let Ok(thread) = std::thread::Builder::new().spawn(work) else { break };
            while let Some(member) = due.get(next) {
                next += 1;
                match results.recv_timeout(PATIENCE) {
                    Ok(facts) => found.extend(facts.map(|facts| (*member, facts))),
                    Err(RecvTimeoutError::Disconnected) => break,
                    Err(RecvTimeoutError::Timeout) => {
                        self.stuck.push((*member, thread));
                        break;
                    }
                }
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_that_hangs_or_panics_hides_no_other_process() {
        let read = |member: Member| match member.pid {
            2 => loop {
                std::thread::park();
            },
            4 => panic!("as a bug would"),
            _ => Some(Facts::default()),
        };
        let mut examiner = Examiner::default();
        for _ in 0..2 {
            let found = examiner.examine_with((1..=5).map(|pid| Member { pid, born: 0 }).collect(), read);
            assert_eq!(found.iter().map(|(member, _)| member.pid).collect::<Vec<_>>(), [1, 3, 5]);
            assert!(examiner.stuck.iter().filter(|(member, _)| member.pid == 2).count() == 1);
        }
    }
}
