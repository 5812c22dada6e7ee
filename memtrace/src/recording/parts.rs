//! Cuts an observation into parts that change at their own pace, and joins them again.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::series::{
    Basis, Bin, Change, Device, DeviceUse, Frame, Frames, GpuSampling, History, Hold, Job, Kill, Ledger,
    Level, MemoryKind, Moment, Observation, ObservedProcess, ObservedStack, Pool, ProcessLedger, Quality,
    Refusal, Sampling, Series, Survivor, Timeline, Track,
};

/// Bounds what a damaged count can make the reader allocate. A watch keeps a quarter as many.
const MOST_SURVIVORS: usize = 1 << 20;

/// The order is the one in which they are joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Watch,
    Timeline,
    Ledger,
    Bursts,
    Gpus,
    Process,
    Stack,
    Track,
    Survivors,
    Kills,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub kind: Kind,
    /// The index of a process, or the id of a stack.
    pub owner: u32,
    /// Of a track among those of its stack.
    pub position: u32,
}

#[derive(Default)]
pub struct Part {
    pub data: Vec<u8>,
    /// The changes of each series in it.
    pub series: Vec<Arc<Vec<Change>>>,
}

/// What a part holds.
trait Content: Serialize + DeserializeOwned {
    /// Always in the same order. New ones go at the end.
    fn series(&mut self) -> Vec<&mut Series> {
        Vec::new()
    }
}

#[derive(Serialize, Deserialize)]
struct Watch {
    written_by: String,
    #[serde(default)]
    job: Option<Job>,
    started_at: u64,
    is_finished: bool,
    clock: Option<String>,
    #[serde(default)]
    clock_setting: String,
    seconds: f64,
    step_times: Vec<(u64, u64)>,
    quality: Quality,
    notes: Vec<String>,
    /// Of all parts, this one included.
    parts: usize,
}

#[derive(Serialize, Deserialize)]
struct Gpus {
    uses: Vec<DeviceUse>,
    sampling: Option<GpuSampling>,
    refusals: Vec<Refusal<Vec<u32>>>,
}

#[derive(Serialize, Deserialize)]
struct Process {
    process: ObservedProcess,
    ledger: Option<ProcessLedger>,
}

#[derive(Serialize, Deserialize)]
struct Stack {
    memory: MemoryKind,
    basis: Basis,
    device: Option<Device>,
    pool: Option<Pool>,
    frames: Vec<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    hold: Option<Hold>,
}

#[derive(Serialize, Deserialize)]
struct Followed {
    process: usize,
    outstanding: Level,
    history: History,
}

/// A count, and then the fields of [`Survivor`] in their order.
type Alike = (usize, u32, u64, Moment, Option<f64>, u64, u64, Bin, f64, bool);

#[derive(Serialize, Deserialize)]
struct Survivors {
    process: usize,
    survivors: Vec<Alike>,
}

impl Content for Watch {}
impl Content for Timeline {}
impl Content for Option<Sampling> {}
impl Content for Stack {}
impl Content for Survivors {}
impl Content for Vec<Kill<Vec<u32>>> {}

impl Content for Ledger {
    fn series(&mut self) -> Vec<&mut Series> {
        self.series.iter_mut().collect()
    }
}

impl Content for Gpus {
    fn series(&mut self) -> Vec<&mut Series> {
        let caches = self.uses.iter_mut().filter_map(|it| it.cache.as_mut());
        caches.flat_map(|cache| [&mut cache.allocated, &mut cache.reserved]).collect()
    }
}

impl Content for Process {
    fn series(&mut self) -> Vec<&mut Series> {
        let old_frees = self.process.old_frees.iter_mut().map(|(_, series)| series);
        self.ledger.iter_mut().map(|ledger| &mut ledger.total).chain(old_frees).collect()
    }
}

impl Content for Followed {
    fn series(&mut self) -> Vec<&mut Series> {
        vec![&mut self.history.series]
    }
}

impl Part {
    fn of(mut content: impl Content) -> Result<Self> {
        let series = content.series().into_iter().map(|series| series.changes.clone()).collect();
        Ok(Self { data: rmp_serde::to_vec_named(&content)?, series })
    }

    fn content<C: Content>(self) -> Result<C> {
        let mut content: C = rmp_serde::from_slice(&self.data)?;
        content.series().into_iter().zip(self.series).for_each(|(series, changes)| series.changes = changes);
        Ok(content)
    }

    fn of_track(track: &Track) -> Result<(Kind, Self)> {
        let Track { process, outstanding, .. } = *track;
        if track.survivors.is_empty() {
            return Ok((
                Kind::Track,
                Self::of(Followed { process, outstanding, history: track.history.clone() })?,
            ));
        }
        let counted = track.survivors.chunk_by(|a, b| a == b).map(|alike| {
            let Survivor { burst, address, born, died, asked_bytes, held_bytes, bin, weight, is_measured } =
                alike[0];
            (alike.len(), burst, address, born, died, asked_bytes, held_bytes, bin, weight, is_measured)
        });
        Ok((Kind::Survivors, Self::of(Survivors { process, survivors: counted.collect() })?))
    }
}

/// `ids_of` gives the numbers of a stack's frames.
pub fn split(
    observation: &Observation,
    mut ids_of: impl FnMut(&Frames) -> Vec<u32>,
) -> Result<BTreeMap<Key, Part>> {
    let Observation { timeline, ledger, sampling, gpus, .. } = observation;
    let key = |kind, owner, position| Key { kind, owner, position };
    let refusals = gpus.refusals.iter().map(|refusal| refusal.map_stacks(&mut ids_of)).collect();
    let mut parts = BTreeMap::from([
        (key(Kind::Timeline, 0, 0), Part::of(timeline.clone())?),
        (key(Kind::Ledger, 0, 0), Part::of(ledger.clone())?),
        (key(Kind::Bursts, 0, 0), Part::of(sampling.clone())?),
        (
            key(Kind::Gpus, 0, 0),
            Part::of(Gpus { uses: gpus.uses.clone(), sampling: gpus.sampling.clone(), refusals })?,
        ),
    ]);
    for (process, index) in observation.processes.iter().cloned().zip(0..) {
        let ledger = ledger.processes.get(&(index as usize)).cloned();
        parts.insert(key(Kind::Process, index, 0), Part::of(Process { process, ledger })?);
    }
    for &ObservedStack { id, memory, basis, device, pool, ref frames, ref tracks, ref hold } in
        &observation.stacks
    {
        parts.insert(
            key(Kind::Stack, id, 0),
            Part::of(Stack { memory, basis, device, pool, frames: ids_of(frames), hold: hold.clone() })?,
        );
        for (track, position) in tracks.iter().zip(0..) {
            let (kind, part) = Part::of_track(track)?;
            parts.insert(key(kind, id, position), part);
        }
    }
    if !observation.kills.is_empty() {
        let kills: Vec<_> = observation.kills.iter().map(|kill| kill.map_stacks(&mut ids_of)).collect();
        parts.insert(key(Kind::Kills, 0, 0), Part::of(kills)?);
    }
    let watch = Watch {
        job: observation.job.clone(),
        written_by: env!("CARGO_PKG_VERSION").into(),
        started_at: observation.started_at,
        is_finished: observation.is_finished,
        clock: observation.clock.clone(),
        clock_setting: observation.clock_setting.clone(),
        seconds: observation.seconds,
        step_times: observation.step_times.clone(),
        quality: observation.quality,
        notes: observation.notes.clone(),
        parts: parts.len() + 1,
    };
    parts.insert(key(Kind::Watch, 0, 0), Part::of(watch)?);
    Ok(parts)
}

pub fn join(parts: BTreeMap<Key, Part>, frames: &[Arc<Frame>]) -> Result<Observation> {
    let (found, mut expected) = (parts.len(), 0);
    let mut joiner = Joiner { observation: Observation::default(), frames, survivors: 0 };
    for (key, part) in parts {
        let outcome = match key.kind {
            Kind::Watch => part.content().map(|watch| expected = joiner.begin(watch)),
            _ => joiner.add(key, part),
        };
        outcome.with_context(|| format!("its part {:?} {} cannot be read", key.kind, key.owner))?;
    }
    ensure!(found == expected, "it has {found} of its {expected} parts");
    Ok(joiner.observation)
}

struct Joiner<'a> {
    observation: Observation,
    frames: &'a [Arc<Frame>],
    survivors: usize,
}

impl Joiner<'_> {
    /// Returns how many parts there should be.
    fn begin(&mut self, watch: Watch) -> usize {
        let Watch {
            job,
            started_at,
            is_finished,
            clock,
            clock_setting,
            seconds,
            step_times,
            quality,
            notes,
            parts,
            ..
        } = watch;
        self.observation = Observation {
            job,
            started_at,
            is_finished,
            clock,
            clock_setting,
            seconds,
            step_times,
            quality,
            notes,
            ..Observation::default()
        };
        parts
    }

    fn frames(&self, ids: &[u32]) -> Result<Frames> {
        ids.iter().map(|id| self.frames.get(*id as usize).cloned().context("a frame is missing")).collect()
    }

    fn add(&mut self, key: Key, part: Part) -> Result<()> {
        match key.kind {
            Kind::Watch => bail!("it stands twice"),
            Kind::Timeline => self.observation.timeline = part.content()?,
            Kind::Ledger => self.observation.ledger = part.content()?,
            Kind::Bursts => self.observation.sampling = part.content()?,
            Kind::Gpus => {
                let Gpus { uses, sampling, refusals } = part.content()?;
                refusals.iter().flat_map(Refusal::stacks).try_for_each(|ids| self.frames(ids).map(drop))?;
                let refusals =
                    refusals.iter().map(|it| it.map_stacks(|ids| self.frames(ids).unwrap_or_default()));
                self.observation.gpus = crate::series::Gpus { uses, sampling, refusals: refusals.collect() };
            }
            Kind::Process => {
                let (Process { process, ledger }, index) =
                    (part.content()?, self.observation.processes.len());
                self.observation.processes.push(process);
                self.observation.ledger.processes.extend(ledger.map(|ledger| (index, ledger)));
            }
            Kind::Stack => {
                let Stack { memory, basis, device, pool, frames, hold } = part.content()?;
                let (id, frames, tracks) = (key.owner, self.frames(&frames)?, Vec::new());
                self.observation.stacks.push(ObservedStack {
                    id,
                    memory,
                    basis,
                    device,
                    pool,
                    frames,
                    tracks,
                    hold,
                });
            }
            Kind::Track => {
                let Followed { process, outstanding, history } = part.content()?;
                self.add_track(key, Track { process, outstanding, history, ..Track::default() })?;
            }
            Kind::Survivors => {
                let track = self.survivors(part.content()?)?;
                self.add_track(key, track)?;
            }
            Kind::Kills => {
                let kills: Vec<Kill<Vec<u32>>> = part.content()?;
                kills
                    .iter()
                    .flat_map(|kill| &kill.last_blocks)
                    .try_for_each(|it| self.frames(&it.stack).map(drop))?;
                self.observation.kills = kills
                    .iter()
                    .map(|it| it.map_stacks(|ids| self.frames(ids).unwrap_or_default()))
                    .collect();
            }
        }
        Ok(())
    }

    fn survivors(&mut self, counted: Survivors) -> Result<Track> {
        let mut survivors = Vec::new();
        for (count, burst, address, born, died, asked_bytes, held_bytes, bin, weight, is_measured) in
            counted.survivors
        {
            self.survivors = self.survivors.saturating_add(count);
            ensure!(self.survivors <= MOST_SURVIVORS, "it has too many survivors");
            let survivor =
                Survivor { burst, address, born, died, asked_bytes, held_bytes, bin, weight, is_measured };
            survivors.extend(std::iter::repeat_n(survivor, count));
        }
        Ok(Track::of_survivors(counted.process, survivors, self.observation.seconds))
    }

    fn add_track(&mut self, key: Key, track: Track) -> Result<()> {
        let stacks = &mut self.observation.stacks;
        let index =
            stacks.binary_search_by_key(&key.owner, |stack| stack.id).ok().context("its stack is missing")?;
        stacks[index].tracks.push(track);
        Ok(())
    }
}
