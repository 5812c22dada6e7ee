use super::*;

struct Node {
    roster: Roster,
    rules: Rules,
    processes: Vec<(Sighting, Facts)>,
    now: f64,
}

fn trainer() -> Facts {
    Facts { uid: 1000, has_library: true, command: "python train.py".into(), ..Facts::default() }
}

fn shell() -> Facts {
    Facts { uid: 1000, command: "bash".into(), ..Facts::default() }
}

fn in_slurm(job: &str, facts: Facts) -> Facts {
    Facts { placement: Some(Placement::Slurm { job: job.into(), uid: None, is_extern: false }), ..facts }
}

impl Node {
    fn new(own_placement: Option<Placement>) -> Self {
        let finders = vec![Finder::Slurm, Finder::Kubernetes, Finder::Libraries];
        let rules = Rules { finders, commands: Vec::new(), excluded: Vec::new() };
        Self { roster: Roster::new(own_placement), rules, processes: Vec::new(), now: 0.0 }
    }

    fn start(&mut self, pid: Pid, parent: Pid, facts: Facts) {
        self.end(pid);
        self.processes.push((Sighting { pid, born: self.now as u64, parent, name: String::new() }, facts));
    }

    fn end(&mut self, pid: Pid) {
        self.processes.retain(|(it, _)| it.pid != pid);
    }

    /// The settled jobs after so many scans, one a second.
    fn after(&mut self, seconds: u32) -> Vec<String> {
        let mut jobs = Vec::new();
        for _ in 0..seconds {
            self.now += 1.0;
            for member in self.roster.update(self.processes.iter().map(|it| it.0.clone()).collect(), self.now)
            {
                self.roster.learn(
                    member,
                    self.processes.iter().find(|it| it.0.pid == member.pid).unwrap().1.clone(),
                );
            }
            jobs = self.roster.jobs(&self.rules, self.now);
        }
        let describe = |it: &Found| {
            format!(
                "{} u{} {:?}",
                it.key.name,
                it.key.uid,
                it.members.iter().map(|it| it.pid).collect::<Vec<_>>()
            )
        };
        jobs.iter().filter(|it| it.is_settled).map(describe).collect()
    }
}

#[test]
fn a_job_is_a_process_with_a_library_and_its_descendants_of_the_same_user() {
    let mut node = Node::new(None);
    node.start(10, 1, shell());
    node.start(11, 10, trainer());
    node.start(12, 11, shell());
    node.start(13, 12, Facts { uid: 0, ..shell() });
    node.start(14, 11, Facts { is_private: true, ..trainer() });
    assert_eq!(node.after(2), [""; 0]);
    assert_eq!(node.after(2), ["pid-11-0 u1000 [11, 12]"]);
    node.end(11);
    assert_eq!(node.after(3), ["pid-11-0 u1000 [12]"]);
    node.end(12);
    assert_eq!(node.after(2), [""; 0]);
}

#[test]
fn a_library_that_is_loaded_after_a_day_is_found_within_a_minute() {
    let mut node = Node::new(None);
    node.start(10, 1, shell());
    assert_eq!(node.after(86_400), [""; 0]);
    node.processes[0].1 = trainer();
    assert_eq!(node.after(61), ["pid-10-0 u1000 [10]"]);
}

#[test]
fn ranks_of_one_launcher_are_one_job() {
    let mut node = Node::new(None);
    node.start(10, 1, shell());
    (11..13).for_each(|pid| node.start(pid, 10, Facts { has_rank: true, ..trainer() }));
    assert_eq!(node.after(4), ["ranks-10 u1000 [11, 12]"]);
}

#[test]
fn an_heir_to_a_pid_inherits_nothing() {
    let mut node = Node::new(None);
    node.start(10, 1, trainer());
    node.start(11, 10, shell());
    node.after(4);
    node.start(11, 1, shell());
    node.start(10, 1, trainer());
    assert_eq!(node.after(1), [""; 0]);
    assert_eq!(node.after(3), ["pid-10-4 u1000 [10]"]);
}

#[test]
fn a_scheduler_s_job_is_all_its_processes_but_the_daemons() {
    let mut node = Node::new(None);
    node.start(10, 1, Facts { placement: Some(Placement::Daemon), ..shell() });
    node.start(11, 10, in_slurm("7", shell()));
    node.start(12, 1, in_slurm("7", trainer()));
    node.start(13, 11, in_slurm("8", shell()));
    assert_eq!(node.after(4), ["slurm-7 u1000 [11, 12]"]);
    assert_eq!(node.after(3), ["slurm-7 u1000 [11, 12]", "slurm-8 u1000 [13]"]);
    node.rules.finders = vec![Finder::Libraries];
    node.roster.sort_anew();
    assert_eq!(node.after(1), ["slurm-7 u1000 [12]"]);
}

#[test]
fn the_monitors_own_cgroup_is_no_job() {
    let mut node = Node::new(in_slurm("7", shell()).placement);
    node.start(11, 1, in_slurm("7", shell()));
    node.start(12, 11, in_slurm("7", trainer()));
    assert_eq!(node.after(4), ["pid-12-0 u1000 [12]"]);
}

#[test]
fn patterns_add_and_exclude_but_never_match_what_started_the_monitor() {
    let mut node = Node::new(None);
    (node.rules.commands, node.rules.excluded) =
        (vec![Regex::new("^bash").unwrap()], vec![Regex::new("train").unwrap()]);
    let starter = std::os::unix::process::parent_id();
    node.start(starter, 0, shell());
    node.start(u32::MAX, starter, shell());
    node.start(u32::MAX - 1, u32::MAX, trainer());
    assert_eq!(node.after(7), [format!("pid-{0}-0 u1000 [{0}]", u32::MAX)]);
}

#[test]
fn thirty_days_of_processes_leave_nothing_behind() {
    let mut node = Node::new(None);
    for minute in 0..30 * 24 * 60 {
        node.start(100 + minute % 30_000, 1, in_slurm(&minute.to_string(), trainer()));
        node.end(100 + (minute + 29_990) % 30_000);
        node.now += 58.0;
        assert!(node.after(2).len() <= 10 && node.roster.known.len() <= 10);
    }
}
