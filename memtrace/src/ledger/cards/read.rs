//! Asks NVIDIA's driver about its cards.

use std::process::{Command, Stdio};

use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;

use super::CardReading;
use crate::series::Card;

const CARD_QUERY: &str = "--query-gpu=index,uuid,memory.total,memory.free,name";
const PROCESS_QUERY: &str = "--query-compute-apps=gpu_uuid,pid,used_memory";

pub enum Source {
    Library(Box<Nvml>),
    /// `nvidia-smi`, for a static build, which can load no library, and for drivers before 510.
    Command,
}

impl Source {
    /// `None` where neither shows a card.
    pub fn open() -> Option<Self> {
        let library = (!cfg!(target_feature = "crt-static")).then(Nvml::init);
        let library = library.and_then(|it| it.inspect_err(|error| log::debug!("no NVML: {error}")).ok());
        let library = library.map(|library| Self::Library(Box::new(library)));
        library.into_iter().chain([Self::Command]).find(|source| !source.read().is_empty())
    }

    pub fn read(&self) -> Vec<CardReading> {
        match self {
            Self::Library(nvml) => (0..nvml.device_count().unwrap_or(0))
                .filter_map(|index| read_card(nvml, index).ok())
                .collect(),
            Self::Command => parse(&query(CARD_QUERY), &query(PROCESS_QUERY)),
        }
    }
}

fn read_card(nvml: &Nvml, index: u32) -> Result<CardReading, NvmlError> {
    let device = nvml.device_by_index(index)?;
    let (name, uuid) = (device.name().unwrap_or_default(), device.uuid().unwrap_or_default());
    let memory = device.memory_info()?;
    let processes = device.running_compute_processes().unwrap_or_default().into_iter().map(|process| {
        match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => (process.pid, Some(bytes)),
            UsedGpuMemory::Unavailable => (process.pid, None),
        }
    });
    // What the driver sets aside for itself is neither used nor free.
    let card =
        Card { index, name, uuid, bytes: memory.total, used_bytes: memory.total.saturating_sub(memory.free) };
    Ok(CardReading { card, processes: processes.collect() })
}

fn query(fields: &str) -> String {
    let output = Command::new("nvidia-smi")
        .args([fields, "--format=csv,noheader,nounits"])
        .stdin(Stdio::null())
        .output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default()
}

fn parse(cards: &str, processes: &str) -> Vec<CardReading> {
    fn fields<const COUNT: usize>(line: &str) -> Option<[&str; COUNT]> {
        line.splitn(COUNT, ',').map(str::trim).collect::<Vec<_>>().try_into().ok()
    }
    let bytes = |mebibytes: &str| mebibytes.parse::<u64>().ok()?.checked_mul(1 << 20);
    let card = |[index, uuid, total, free, name]: [&str; 5]| {
        let on_it = processes.lines().filter_map(fields).filter(|[card, _, _]| *card == uuid);
        let processes = on_it.filter_map(|[_, pid, used]| Some((pid.parse().ok()?, bytes(used)))).collect();
        let used_bytes = bytes(total)?.saturating_sub(bytes(free)?);
        let (name, uuid) = (name.to_owned(), uuid.to_owned());
        Some(CardReading {
            card: Card { index: index.parse().ok()?, name, uuid, bytes: bytes(total)?, used_bytes },
            processes,
        })
    };
    cards.lines().filter_map(fields).filter_map(card).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_command_cannot_tell_is_left_out() {
        let cards =
            "0, GPU-a, [N/A], [N/A], Slices\n1, GPU-b, 1000, 400, Big, Fast\nFailed to initialize NVML\n";
        let [CardReading { card, processes }] =
            &parse(cards, "GPU-b, 7, 500\nGPU-a, 8, 1\nGPU-b, 9, [N/A]\n")[..]
        else {
            panic!("not one card");
        };
        assert_eq!(
            (card.index, &*card.name, card.bytes, card.used_bytes),
            (1, "Big, Fast", 1000 << 20, 600 << 20)
        );
        assert_eq!(processes, &[(7, Some(500 << 20)), (9, None)]);
    }
}
