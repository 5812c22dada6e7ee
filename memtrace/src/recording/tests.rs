use std::time::Instant;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::reader::ReadError;
use super::*;
use crate::report::{Report, html, pprof, text};
use crate::series::{Event, Gauge, Observation};
use crate::verdicts::synthetic::Watch;

mod week;

fn watch(steps: u64) -> Observation {
    let mut watch = Watch::new(steps);
    watch.add(1, 1000, |step| 5000.0 * step);
    watch.add(2, 15_000, |step| 15_000.0 * (step % 200.0));
    watch.keep_ledger(|step| {
        vec![(Gauge::LiveHeap, 5000.0 * step), (Gauge::FreeHeap, -300.0 * (step % 70.0))]
    });
    watch.observation.events.push(Event {
        step: 3,
        seconds: 0.1,
        kind: "opened".into(),
        text: "a\0b".into(),
    });
    watch.observation
}

fn json(observation: &Observation) -> String {
    Report::new(observation, Some(100)).json().unwrap()
}

fn record(observation: &Observation) -> (tempfile::TempDir, PathBuf, Writer) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("watch.db");
    let mut writer = Writer::create(&path, None).unwrap();
    assert_eq!(writer.write(observation).unwrap(), Written::Yes);
    (folder, path, writer)
}

#[test]
fn each_write_leaves_just_what_was_observed() {
    let (folder, path, mut writer) = record(&watch(10));
    // Buckets widen twice, which shortens every series.
    for steps in [800, 1023, 1030, 1031, 2500] {
        let mut observation = watch(steps);
        observation.stacks.truncate(if steps == 1031 { 1 } else { 2 });
        writer.write(&observation).unwrap();
        let read = read(&path).unwrap();
        assert_eq!(json(&read), json(&observation));
        let changes = |it: &Observation| it.stacks.last().unwrap().tracks[0].history.series.changes.clone();
        assert_eq!(changes(&read), changes(&observation));
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn a_recording_that_nothing_was_written_to_is_too_short() {
    let folder = tempfile::tempdir().unwrap();
    let writer = Writer::create(&folder.path().join("watch.db"), None).unwrap();
    let report = Report::new(&read(&writer.path).unwrap(), None);
    assert!(text::render(&report, text::Options::default()).starts_with("Too short to tell"));
    assert!(html::render(&report).unwrap().contains("Too short to tell"));
}

#[test]
fn a_write_that_a_reader_holds_up_is_made_up_for() {
    let (_folder, path, mut writer) = record(&watch(100));
    let reader = rusqlite::Connection::open(&path).unwrap();
    reader.execute_batch("BEGIN; SELECT count(*) FROM parts").unwrap();
    let later = Observation { is_finished: false, ..watch(900) };
    assert_eq!(writer.write(&later).unwrap(), Written::NotYet);
    drop(reader);
    assert_eq!(writer.write(&later).unwrap(), Written::Yes);
    assert_eq!(json(&read(&path).unwrap()), json(&later));
}

#[test]
fn a_file_that_is_cut_short_anywhere_is_refused() {
    let (_folder, path, _) = record(&watch(300));
    let whole = std::fs::read(&path).unwrap();
    for length in (1..whole.len()).filter(|length| *length < 120 || length % 512 < 2 || length % 512 == 511) {
        std::fs::write(&path, &whole[..length]).unwrap();
        let error = read(&path).err();
        assert!(matches!(error, Some(ReadError::Damaged(..))), "at {length}: {error:?}");
    }
}

/// With a right checksum, as a file that was made up would have.
#[test]
fn no_change_to_a_part_makes_a_report_panic() {
    let (_folder, path, _) = record(&watch(300));
    let (file, chance) = (rusqlite::Connection::open(&path).unwrap(), &mut ChaCha8Rng::seed_from_u64(1));
    file.execute_batch("PRAGMA synchronous = OFF").unwrap();
    let mut refused = 0;
    for table in ["parts", "samples"].repeat(300) {
        let mut select = file.prepare(&format!("SELECT data FROM {table}")).unwrap();
        let rows: Vec<Vec<u8>> = select.query_map([], |row| row.get(0)).unwrap().flatten().collect();
        let data = &rows[chance.random_range(0..rows.len())];
        let mut changed = data.clone();
        changed[chance.random_range(0..data.len())] ^= 1 << chance.random_range(0..8);
        let update = format!("UPDATE {table} SET data = ?2, crc = ?3 WHERE data = ?1");
        file.execute(&update, (data, &changed, crc(&changed))).unwrap();
        match read(&path) {
            Ok(mut observation) => {
                let report = Report::new(&observation, Some(3));
                assert!(html::render(&report).is_ok() && pprof::render(&report).is_ok());
                observation.cut(&(50..=250));
                assert!(!text::render(&Report::new(&observation, None), text::Options::default()).is_empty());
            }
            Err(_) => refused += 1,
        }
        file.execute(&update, (&changed, data, crc(data))).unwrap();
    }
    assert!((100..600).contains(&refused), "{refused}");
}

#[test]
fn a_changed_byte_fails_its_checksum() {
    let (_folder, path, _) = record(&watch(300));
    let mut bytes = std::fs::read(&path).unwrap();
    let at = bytes.windows(15).position(|it| it == b"python train.py").unwrap();
    bytes[at] = b'P';
    std::fs::write(&path, bytes).unwrap();
    assert!(read(&path).err().unwrap().to_string().contains("checksum"));
}

#[test]
fn a_week_of_twenty_processes_takes_under_100_mb() {
    let mut job = week::Job::new();
    let (_folder, path, mut writer) = record(&Observation::default());
    for day in 1..=7 {
        writer.write(job.run_until(f64::from(day) * 86_400.0)).unwrap();
    }
    let (observation, began) = (job.run_until(7.0 * 86_400.0 + 600.0), Instant::now());
    writer.write(observation).unwrap();
    let (written, began) = (began.elapsed(), Instant::now());
    let read = read(&path).unwrap();
    let report = Report::new(&read, None);
    let (page, size) = (html::render(&report).unwrap(), path.metadata().unwrap().len());
    println!("{size} bytes; a write took {written:.2?}; reading and reporting {:.2?}", began.elapsed());
    assert!(size < 100_000_000 && page.len() < 1_000_000);
    let text = text::render(&report, text::Options::default());
    assert!(text.matches("LEAK").count() == 1 && text.contains("train.py:1 in main"), "{text}");
    let peak = read.ledger.readings(Gauge::Unreclaimable).1.into_iter().fold(0.0, f64::max);
    assert!(peak >= week::SPIKE_BYTES, "the spike of the first day is lost");
}
