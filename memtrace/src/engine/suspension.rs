//! Puts Ctrl-Z off until no burst is on. A stopped memtrace could not end one, and the job would pay for every call.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};
use signal_hook::iterator::Signals;

use super::Engine;
use crate::sync::{lock, spawn};

const STOP_SIGNALS: [i32; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];
/// An engine that hangs has no burst on: its guard has ended that.
const PATIENCE: Duration = Duration::from_secs(10);

struct State {
    is_wanted: bool,
    delays: usize,
}

static STATE: Mutex<State> = Mutex::new(State { is_wanted: false, delays: 0 });
static CHANGE: Condvar = Condvar::new();

/// As a hang-up is under nohup. A command that memtrace starts must inherit that.
pub fn is_ignored(signal: i32) -> bool {
    let status = procfs::process::Process::myself().and_then(|us| us.status());
    status.is_ok_and(|status| status.sigign >> (signal - 1) & 1 == 1)
}

/// From now on, the terminal's stop signals wait for every engine.
pub fn delay_stop_signals() -> std::io::Result<()> {
    let mut signals = Signals::new(STOP_SIGNALS.into_iter().filter(|signal| !is_ignored(*signal)))?;
    spawn("suspend", move || {
        while let Some(signal) = signals.forever().next() {
            lock(&STATE).is_wanted = true;
            let waited = CHANGE.wait_timeout_while(lock(&STATE), PATIENCE, |state| state.delays > 0);
            let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
            let _ = Signal::try_from(signal).and_then(stop_by);
            signals.pending().for_each(drop);
            state.is_wanted = false;
            CHANGE.notify_all();
        }
    });
    Ok(())
}

/// Unlike SIGSTOP, the signal's own action does nothing where no shell is left to go on with the process.
fn stop_by(signal: Signal) -> nix::Result<()> {
    // SAFETY: it sets the default action, and then the handler that was there.
    unsafe {
        let ours = sigaction(signal, &SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty()))?;
        raise(signal).and(sigaction(signal, &ours).map(drop))
    }
}

/// The process is not suspended while one of these is there.
pub(super) struct Delay(());

impl Delay {
    /// Waits for a suspension that is due, and for its end.
    pub fn new() -> Self {
        let waited = CHANGE.wait_while(lock(&STATE), |state| state.is_wanted);
        waited.unwrap_or_else(PoisonError::into_inner).delays += 1;
        Self(())
    }
}

impl Drop for Delay {
    fn drop(&mut self) {
        lock(&STATE).delays -= 1;
        CHANGE.notify_all();
    }
}

impl Engine {
    pub(super) fn allow_suspension(&mut self, delay: Delay) -> Delay {
        if !lock(&STATE).is_wanted {
            return delay;
        }
        self.switchboards().into_iter().for_each(|board| board.trip());
        self.govern(false);
        self.govern_gpu(false);
        self.switchboards().into_iter().for_each(|board| board.wait_until_closed());
        drop(delay);
        Delay::new()
    }
}
