//! The watch of one job, on threads of its own. Whatever befalls it, the others go on.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow};
use nix::unistd::{Uid, User};
use serde_json::json;

use super::board::{Board, JobFigures};
use super::config::Config;
use super::desk::JobDesk;
use super::find::{Found, Key, Member};
use super::log::{Level, Log};
use super::state::{Claim, State};
use crate::clock::StepSource;
use crate::engine::{Alarm, Allotment, Driver, Engine, Orders, Settings, Snapshot, Status};
use crate::follow::{Follower, Heritage, Searches, TIME_LIMIT};
use crate::probes::hub::Branch;
use crate::probes::kernel::Kernel;
use crate::recording;
use crate::series::{Job, Observation};
use crate::target::Target;

const STATUS_EVERY: Duration = Duration::from_secs(1);

/// What all watches share.
#[derive(Clone)]
pub struct Commons {
    pub board: Arc<Board>,
    pub state: Arc<State>,
    pub log: Log,
}

pub struct Watch {
    /// The watch ends when this is dropped.
    orders: Option<Sender<Orders>>,
    members: BTreeSet<Member>,
    allotment: Allotment,
    thread: JoinHandle<Result<()>>,
}

fn open(members: impl IntoIterator<Item = Member>) -> Vec<Target> {
    let open = |it: Member| Target::open(it.pid).ok().filter(|target| target.birth.1 == it.born);
    members.into_iter().filter_map(open).collect()
}

impl Watch {
    pub fn start(
        found: &Found,
        (kernel, mut branch): (Kernel, Branch),
        config: &Config,
        allotment: Allotment,
        commons: Commons,
    ) -> Result<Self> {
        let (orders, inbox) = channel();
        let settings = Settings {
            step_source: config.step_source.clone(),
            budget: allotment.budgets.map(|(own, _)| own),
            follow_children: false,
            allow_return_probes: true,
            duration: None,
            steps: None,
            launched: Instant::now(),
            allotment: Some(allotment),
        };
        let (key, job, targets) = (found.key.clone(), found.job.clone(), open(found.members.clone()));
        let searches =
            Searches { time_limit: TIME_LIMIT, for_new_leaks: config.seeks_holders, at_the_end: false };
        let watcher = Watcher { key, commons, inbox, searches };
        let work = move || watcher.run(job, targets, (kernel, &mut branch), settings);
        let thread = std::thread::Builder::new().name("watch".into()).spawn(work)?;
        Ok(Self { orders: Some(orders), members: found.members.clone(), allotment, thread })
    }

    /// Tells it what has changed.
    pub fn steer(&mut self, members: &BTreeSet<Member>, allotment: Allotment) {
        let Some(orders) =
            self.orders.as_ref().filter(|_| (members, allotment) != (&self.members, self.allotment))
        else {
            return;
        };
        let leavers = self.members.difference(members).map(|it| (it.pid, it.born)).collect();
        let newcomers = open(members.difference(&self.members).copied());
        let _ = orders.send(Orders { leavers, newcomers, allotment });
        (self.members, self.allotment) = (members.clone(), allotment);
    }

    pub fn allotment(&self) -> Allotment {
        self.allotment
    }

    /// Its recording stays open, for a later watch to take up.
    pub fn stop(&mut self) {
        self.orders = None;
    }

    pub fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }

    pub fn outcome(self) -> Result<()> {
        self.thread
            .join()
            .unwrap_or_else(|_| Err(anyhow!("memtrace has a bug; please report the lines above")))
    }
}

struct Watcher {
    key: Key,
    commons: Commons,
    inbox: Receiver<Orders>,
    searches: Searches,
}

impl Watcher {
    fn run(
        self,
        job: Job,
        targets: Vec<Target>,
        (kernel, branch): (Kernel, &mut Branch),
        settings: Settings,
    ) -> Result<()> {
        let Self { key, commons: Commons { board, state, log }, inbox, searches } = self;
        if targets.is_empty() {
            return Ok(());
        }
        let job = Job { user: user_name(job.uid), ..job };
        let log = log.of_job(&job);
        let (claim, earlier) = recording_of(&key, &state, &targets, &settings.step_source, &log);
        let mut engine = Engine::new(kernel, settings)?;
        let pids: Vec<_> = targets.iter().map(|target| target.pid).collect();
        let started =
            json!({ "pids": pids, "resumed": earlier.is_some(), "recording": claim.path.to_string_lossy() });
        board.change(|figures| {
            figures.jobs.insert(key.clone(), JobFigures { job: job.clone(), ..JobFigures::default() })
        });
        let mut desk = JobDesk::new(key.clone(), job, claim, board.clone(), log.clone());
        let mut lost_events = 0;
        let heritage = earlier.map_or_else(Heritage::default, |earlier| {
            engine.resume(&earlier);
            desk.resume(&earlier);
            lost_events = earlier.quality.lost_events;
            Heritage::new(&earlier)
        });
        let (follower, next_status) = (Follower::spawn(desk, heritage, searches), Instant::now());
        let greeting = Some((log, started));
        let mut link =
            Link { key, board, inbox, follower, greeting, next_status, lost_events, is_stopped: false };
        let (last, failure) = match engine.watch(branch, targets, &mut link) {
            Ok(last) => (Some(last), Ok(())),
            Err(error) => (None, Err(error)),
        };
        link.follower.finish(last);
        failure
    }
}

/// A static binary knows only `/etc/passwd`.
fn user_name(uid: u32) -> String {
    User::from_uid(Uid::from_raw(uid)).ok().flatten().map_or(uid.to_string(), |user| user.name)
}

/// Where to record, and what is there already of these very processes.
fn recording_of(
    key: &Key,
    state: &Arc<State>,
    targets: &[Target],
    step_source: &StepSource,
    log: &Log,
) -> (Claim, Option<Observation>) {
    let earlier = state.claim_latest(key).and_then(|claim| {
        let unreadable = |error: &recording::ReadError| {
            log.say(
                Level::Warning,
                "recording_unreadable",
                &format!("{error}. The watch begins a new one"),
                json!(null),
            );
        };
        let earlier = recording::read(&claim.path).inspect_err(unreadable).ok()?;
        let mut running = earlier.processes.iter().filter(|it| it.until.is_none());
        let is_its =
            running.any(|it| targets.iter().any(|target| (target.pid, target.birth) == (it.pid, it.birth)));
        let has_same_steps = earlier.clock.is_none() || earlier.clock_setting == step_source.setting();
        (is_its && has_same_steps).then_some((claim, Some(earlier)))
    });
    earlier.unwrap_or_else(|| (state.claim_new(key, SystemTime::now()), None))
}

struct Link {
    key: Key,
    board: Arc<Board>,
    inbox: Receiver<Orders>,
    follower: Follower,
    /// What is logged once the probes are on.
    greeting: Option<(Log, serde_json::Value)>,
    next_status: Instant,
    lost_events: u64,
    is_stopped: bool,
}

impl Driver for Link {
    fn should_go_on(&mut self, status: &dyn Fn() -> Status) -> bool {
        if let Some((log, fields)) = self.greeting.take() {
            log.say(Level::Info, "job_started", "watching the job", fields);
        }
        if Instant::now() >= self.next_status {
            self.next_status = Instant::now() + STATUS_EVERY;
            let status = status();
            let lost = status
                .lost_events
                .saturating_sub(std::mem::replace(&mut self.lost_events, status.lost_events));
            self.board.change(|figures| figures.lost_events += lost);
            self.board.change_job(&self.key, |figures| figures.status = status);
            self.is_stopped |= status.is_overgrown || self.follower.has_ended();
        }
        !self.is_stopped
    }

    fn offer_snapshot(&mut self, is_urgent: bool, take: &mut dyn FnMut() -> Snapshot) {
        self.follower.offer(is_urgent, take);
    }

    fn next_orders(&mut self) -> Option<Orders> {
        let orders = self.inbox.try_recv();
        self.is_stopped |= matches!(orders, Err(TryRecvError::Disconnected));
        orders.ok()
    }

    fn raise(&mut self, alarm: Alarm) {
        self.follower.raise(alarm);
    }
}
