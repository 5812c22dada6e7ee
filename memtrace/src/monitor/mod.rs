//! `monitor`: watches the jobs of a node for good. `docs/monitor.md` is its manual.

mod board;
mod config;
mod desk;
mod find;
mod heap;
mod http;
mod log;
mod metrics;
mod node;
mod state;
#[cfg(test)]
mod tests;
mod watch;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use self::config::Config;
pub use self::config::Flags;
use self::find::Finder;
#[cfg(test)]
pub use self::find::placement::parse as place_in_cgroups;
use self::log::{Level, Log};
use self::node::{Node, Reload};
use self::state::State;
use self::watch::Commons;
use crate::engine::suspension;
use crate::probes::hub::Hub;
use crate::probes::kernel;

#[tokio::main(flavor = "current_thread")]
pub async fn run(flags: &Flags, config: Config) -> Result<()> {
    heap::confine();
    // A file size limit must fail a write, and not end the monitor.
    let _too_large = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
    let [mut hangup, mut interrupt, mut terminate] =
        [signal(SignalKind::hangup())?, signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
    suspension::delay_stop_signals()?;
    kernel::allow_many_descriptors();
    let (finder, hub) = (Finder::new(&config.confinement)?, Hub::load()?);
    let listener = TcpListener::bind(config.listen).await.map_err(|error| {
        anyhow!(
            "cannot listen on {}: {error}; give --listen a free port on an address of this machine",
            config.listen
        )
    })?;
    let state = Arc::new(State::open(&config.state_dir)?);
    let (board, log, address) =
        (Arc::<board::Board>::default(), Log::to(std::io::stderr()), listener.local_addr()?);
    let fields = json!({ "listen": address, "state_dir": config.state_dir.to_string_lossy(), "version": env!("CARGO_PKG_VERSION") });
    log.say(Level::Info, "monitor_started", &format!("serving http://{address}/metrics"), fields);

    let node = Node::new(
        flags.clone(),
        config,
        hub,
        finder,
        Commons { board: board.clone(), state, log: log.clone() },
    );
    let (reload, reloads) = std::sync::mpsc::channel();
    let mut node = tokio::task::spawn_blocking(move || node.run(&reloads));
    tokio::spawn(http::serve(listener, http::Site::new(board, log.clone())));
    let outcome = loop {
        tokio::select! {
            outcome = &mut node => break outcome,
            _ = hangup.recv() => drop(reload.send(Reload)),
            () = async { tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} } } => {
                drop(reload);
                break node.await;
            }
        }
    };
    log.say(Level::Info, "monitor_stopped", "the probes are off", Value::Null);
    log.flush();
    outcome.context("memtrace has a bug; please report the lines above")
}
