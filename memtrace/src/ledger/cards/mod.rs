//! The machine's GPUs, and which of them a process means by a device's number.

mod read;

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

pub use self::read::Source;
use crate::series::{Card, Device};
use crate::target::Pid;

const READ_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CardReading {
    pub card: Card,
    /// Those with a context on it, and their bytes where the driver tells.
    pub processes: Vec<(Pid, Option<u64>)>,
}

type Latest = (Mutex<Option<Arc<[CardReading]>>>, Condvar);

/// Reads the cards on a thread of its own, since a driver in trouble takes seconds to answer.
pub struct CardWatch(Arc<Latest>);

impl CardWatch {
    pub fn spawn() -> Self {
        let latest = Arc::<Latest>::default();
        let weak = Arc::downgrade(&latest);
        std::thread::spawn(move || {
            let source = Source::open();
            while let Some(latest) = weak.upgrade() {
                let readings = source.as_ref().map(Source::read).unwrap_or_default();
                *latest.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(readings.into());
                latest.1.notify_all();
                std::thread::sleep(READ_EVERY);
            }
        });
        Self(latest)
    }

    /// Waits for up to `patience` if there has been no reading yet.
    pub fn latest(&self, patience: Duration) -> Arc<[CardReading]> {
        let latest = self.0.0.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self.0.1.wait_timeout_while(latest, patience, |latest| latest.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.clone().unwrap_or_default()
    }
}

/// The cards as one process sees them.
#[derive(Clone, Default)]
pub struct CardView {
    pub pid: Pid,
    /// `CUDA_VISIBLE_DEVICES` as it started with it. It may have changed that since.
    pub visible: Option<String>,
    pub readings: Arc<[CardReading]>,
}

impl CardView {
    /// Keeps the last reading that showed the process, so that its end does not make its cards look empty.
    pub fn update(&mut self, readings: Arc<[CardReading]>) {
        let newer = Self { readings, ..self.clone() };
        if self.in_use().is_empty() || !newer.in_use().is_empty() {
            *self = newer;
        }
    }

    fn in_use(&self) -> Vec<&CardReading> {
        self.readings.iter().filter(|it| it.processes.iter().any(|(pid, _)| *pid == self.pid)).collect()
    }

    /// By device. A slice of a partitioned card has no reading of its own.
    pub fn visible_cards(&self) -> Vec<Option<&CardReading>> {
        let Some(visible) = &self.visible else { return self.readings.iter().map(Some).collect() };
        let named = |name: &str| match name.parse::<u32>() {
            Ok(index) => self.readings.iter().find(|it| it.card.index == index),
            Err(_) => {
                self.readings.iter().find(|it| name.starts_with("GPU-") && it.card.uuid.starts_with(name))
            }
        };
        visible.split(',').map(str::trim).filter(|name| !name.is_empty()).map(named).collect()
    }

    pub fn sees_one(&self) -> bool {
        self.visible_cards().len() == 1 && !self.uses_several()
    }

    pub fn uses_several(&self) -> bool {
        self.in_use().len() > 1
    }

    /// `known` are the devices that the process has been seen to use.
    pub fn card(&self, device: Option<Device>, known: usize) -> Option<(Card, Option<u64>)> {
        let (in_use, visible) = (self.in_use(), self.visible_cards());
        let by_number = device.and_then(|device| *visible.get(usize::from(device))?);
        // CUDA numbers the fastest card first, and NVML goes by the bus.
        let are_alike = self.readings.iter().all(|it| it.card.name == self.readings[0].card.name);
        let reading = match in_use[..] {
            _ if self.visible.as_ref().is_some_and(|visible| visible.contains("MIG-")) => None,
            [only] if known <= 1 => Some(only),
            _ => by_number.filter(|it| are_alike && (in_use.is_empty() || in_use.contains(it))),
        }?;
        let bytes = reading.processes.iter().find(|(pid, _)| *pid == self.pid).and_then(|(_, bytes)| *bytes);
        Some((reading.card.clone(), bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn index_of(visible: Option<&str>, in_use: &[u32], device: Option<Device>, known: usize) -> Option<u32> {
        let reading = |index| CardReading {
            card: Card { index, uuid: format!("GPU-{index}abc"), ..Card::default() },
            processes: in_use.contains(&index).then_some((7, None)).into_iter().collect(),
        };
        let view =
            CardView { pid: 7, visible: visible.map(str::to_owned), readings: (0..4).map(reading).collect() };
        view.card(device, known).map(|(card, _)| card.index)
    }

    #[test]
    fn a_device_is_found_by_the_environment_where_nvml_shows_no_process() {
        assert_eq!(index_of(None, &[], Some(2), 1), Some(2));
        assert_eq!(index_of(Some("3, 1"), &[], Some(1), 1), Some(1));
        assert_eq!(index_of(Some("GPU-2a"), &[], Some(0), 1), Some(2));
        assert_eq!(index_of(Some("3"), &[], Some(1), 1), None);
        assert_eq!(index_of(None, &[], None, 0), None);
    }

    #[test]
    fn nvml_outranks_an_environment_that_the_job_has_changed() {
        assert_eq!(index_of(None, &[3], Some(0), 1), Some(3));
        assert_eq!(index_of(None, &[3], None, 0), Some(3));
        assert_eq!(index_of(None, &[2, 3], Some(0), 2), None);
        assert_eq!(index_of(None, &[0, 3], Some(3), 1), Some(3));
        assert_eq!(index_of(Some("MIG-1234"), &[3], Some(0), 1), None);
    }
}
