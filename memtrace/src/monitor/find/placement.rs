//! Reads from a process's cgroups which Slurm job or which container it is in.

use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

/// Where the kubelet keeps its logs, whose names are all that it tells of a pod without credentials.
pub const KUBELET_LOGS: &str = "/var/log";
const SHORT_ID: usize = 12;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Placement {
    Slurm {
        /// A number, or a SLUID, which begins with a letter.
        job: String,
        /// Only cgroup v1 tells the owner.
        uid: Option<u32>,
        /// The step of logins and of Slurm's own placeholder.
        is_extern: bool,
    },
    Container {
        pod_uid: String,
        id: String,
    },
    /// Of Slurm or of a container's runtime, beside a job.
    Daemon,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodNames {
    pub namespace: Option<String>,
    pub pod: String,
    pub container: String,
}

pub fn of_process(cgroup_file: &str) -> Option<Placement> {
    parse(&String::from_utf8_lossy(&std::fs::read(cgroup_file).ok()?))
}

/// Slurm may run in a pod, and then its job says more.
pub fn parse(cgroups: &str) -> Option<Placement> {
    let paths = || cgroups.lines().filter_map(|line| line.splitn(3, ':').nth(2));
    paths().find_map(in_slurm).or_else(|| paths().find_map(in_pod))
}

fn in_slurm(path: &str) -> Option<Placement> {
    static JOB: LazyLock<Regex> = LazyLock::new(|| {
        let pattern =
            r"slurm[^/]*/(?:uid_([0-9]{1,10})/)?(?:job_([0-9]{1,20})|(s[0-9A-Z]{13}))(?:$|/([^/]*)/?([^/]*))";
        Regex::new(pattern).expect("the pattern is right")
    });
    let parts = JOB.captures(path)?;
    let part = |number| parts.get(number).map(|it| it.as_str());
    if part(5) == Some("slurm") {
        return Some(Placement::Daemon);
    }
    let (job, uid) = (part(2).or(part(3))?.to_owned(), part(1).and_then(|uid| uid.parse().ok()));
    Some(Placement::Slurm { job, uid, is_extern: part(4) == Some("step_extern") })
}

fn in_pod(path: &str) -> Option<Placement> {
    static POD: LazyLock<Regex> = LazyLock::new(|| {
        let container = r"(?:[/:]([a-z-]*[-:])?([0-9A-Za-z]{1,64})(?:\.scope)?)?";
        Regex::new(&format!(r"[/-]pod([0-9A-Za-z_-]{{1,64}})(?:\.slice)?{container}(?:$|/)"))
            .expect("the pattern is right")
    });
    // From inside another pod's cgroup namespace, the path begins with steps up.
    let below = path.find("kubepods").map(|at| &path[at..]).or(path.strip_prefix("/.."))?;
    let parts = POD.captures(below)?;
    if parts.get(2).is_some_and(|runtime| runtime.as_str().contains("conmon")) {
        return Some(Placement::Daemon);
    }
    let id = parts.get(3).map_or("", |id| id.as_str()).to_owned();
    Some(Placement::Container { pod_uid: parts[1].replace('_', "-"), id })
}

pub fn short(id: &str) -> &str {
    id.get(..SHORT_ID).unwrap_or(id)
}

/// Where the logs tell no name, the id stands in for it.
pub fn names(logs: &Path, pod_uid: &str, id: &str) -> PodNames {
    let find = |folder: &str, end: String| {
        let mut entries = std::fs::read_dir(logs.join(folder)).ok()?.flatten();
        let name =
            entries.find_map(|entry| Some(entry.file_name().to_str()?.strip_suffix(&end)?.to_owned()))?;
        Some(name.split('_').map(str::to_owned).collect::<Vec<_>>())
    };
    if let Some([pod, namespace, container]) = find("containers", format!("-{id}.log")).as_deref() {
        return PodNames {
            namespace: Some(namespace.clone()),
            pod: pod.clone(),
            container: container.clone(),
        };
    }
    let (namespace, pod) = match find("pods", format!("_{pod_uid}")).as_deref() {
        Some([namespace, pod]) => (Some(namespace.clone()), pod.clone()),
        _ => (None, pod_uid.to_owned()),
    };
    PodNames { namespace, pod, container: short(id).to_owned() }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "6f1b2c3d-0a1b-4c2d-8e3f-123456789abc";
    const ID: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

    fn slurm(job: &str, uid: Option<u32>, is_extern: bool) -> Option<Placement> {
        Some(Placement::Slurm { job: job.into(), uid, is_extern })
    }

    #[test]
    fn slurms_layouts_give_the_job() {
        for (cgroups, expected) in [
            ("5:cpu:/\n4:memory:/slurm/uid_1000/job_42/step_0/task_1\n0::/", slurm("42", Some(1000), false)),
            ("4:freezer:/slurm_node7/uid_5/job_42/step_extern", slurm("42", Some(5), true)),
            ("0::/system.slice/slurmstepd.scope/job_42/step_batch/user/task_0", slurm("42", None, false)),
            ("0::/system.slice/node7_slurmstepd.scope/job_42", slurm("42", None, false)),
            (
                "0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0/user",
                slurm("sEKNKTV3WPV500", None, false),
            ),
            ("0::/system.slice/slurmstepd.scope/job_42/step_0/slurm", Some(Placement::Daemon)),
            ("0::/kubepods/pod1/2/system.slice/slurmstepd.scope/job_9/step_0/user", slurm("9", None, false)),
            ("0::/system.slice/slurmstepd.scope/system", None),
            ("0::/system.slice/slurmd.service", None),
            ("0::/user.slice/job_42", None),
            ("0::/slurm/job_42x", None),
        ] {
            assert_eq!(parse(cgroups), expected, "{cgroups}");
        }
    }

    #[test]
    fn each_cgroup_driver_and_runtime_gives_the_container() {
        let slice = format!("kubepods-burstable-pod{}.slice", UID.replace('-', "_"));
        for path in [
            format!("/kubepods/burstable/pod{UID}/{ID}"),
            format!("/kubepods/pod{UID}/crio-{ID}"),
            format!("/kubepods.slice/kubepods-burstable.slice/{slice}/cri-containerd-{ID}.scope"),
            format!("/kubepods.slice/kubepods-burstable.slice/{slice}/crio-{ID}.scope/container"),
            format!("/kubelet.slice/kubelet-kubepods.slice/kubelet-{slice}/docker-{ID}.scope"),
            format!("/system.slice/containerd.service/{slice}:cri-containerd:{ID}"),
            format!("/../../pod{UID}/{ID}"),
        ] {
            let expected = Placement::Container { pod_uid: UID.into(), id: ID.into() };
            assert_eq!(parse(&format!("0::{path}")), Some(expected), "{path}");
        }
        assert_eq!(
            parse(&format!("0::/kubepods.slice/{slice}/crio-conmon-{ID}.scope")),
            Some(Placement::Daemon)
        );
        for path in ["/kubepods/burstable", "/user.slice/podman-12.scope", "/machine.slice/libpod-ab.scope"] {
            assert_eq!(parse(&format!("0::{path}")), None, "{path}");
        }
    }

    #[test]
    fn names_come_from_the_kubelets_logs() {
        let logs = tempfile::tempdir().unwrap();
        let names = || {
            let PodNames { namespace, pod, container } = names(logs.path(), UID, ID);
            format!("{}/{pod}/{container}", namespace.unwrap_or_default())
        };
        assert_eq!(names(), format!("/{UID}/0123456789ab"));
        std::fs::create_dir_all(logs.path().join(format!("pods/ml_bert-0_{UID}"))).unwrap();
        assert_eq!(names(), "ml/bert-0/0123456789ab");
        std::fs::create_dir_all(logs.path().join(format!("containers/bert-0_ml_the-trainer-{ID}.log")))
            .unwrap();
        assert_eq!(names(), "ml/bert-0/the-trainer");
    }
}
