//! Threads, and locks that outlive a panic or a hang, so that one watch's trouble does not end the others.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

/// The name tells in `top` what takes the time.
pub fn spawn<T: Send + 'static>(name: &str, work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    Builder::new()
        .name(name.into())
        .spawn(work)
        .expect("no thread can be started; raise `ulimit -u` or TasksMax")
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How many threads have a turn, and the news that one has given its turn back.
static TURNS: (Mutex<usize>, Condvar) = (Mutex::new(0), Condvar::new());
const LONGEST_WAIT: Duration = Duration::from_secs(10);

pub struct Turn(());

/// Reading a library's tables can take 100 MB, so a monitor's watches take turns, unless one hangs.
pub fn turn_at_large_files() -> Turn {
    let waited = TURNS.1.wait_timeout_while(lock(&TURNS.0), LONGEST_WAIT, |inside| *inside > 0);
    *waited.unwrap_or_else(PoisonError::into_inner).0 += 1;
    Turn(())
}

impl Drop for Turn {
    fn drop(&mut self) {
        *lock(&TURNS.0) -= 1;
        TURNS.1.notify_one();
    }
}
