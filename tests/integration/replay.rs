//! `memtrace report`, on the recordings that releases have written. It needs no root.

use std::process::Command;

use serde_json::Value;

use crate::support::*;

fn json(name: &str, flags: &[&str]) -> Outcome {
    report(&fixture(name), &[&["--format", "json"], flags].concat())
}

fn leaks(outcome: &Outcome) -> Vec<&str> {
    outcome.with_verdict("leak").iter().map(|leak| leak["site"].as_str().unwrap()).collect()
}

/// Later releases may add fields.
fn assert_holds(now: &Value, then: &Value, path: &str) {
    match (now, then) {
        (_, Value::Object(fields)) => {
            fields
                .iter()
                .for_each(|(name, value)| assert_holds(&now[name], value, &format!("{path}.{name}")));
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            now.iter().zip(then).for_each(|(now, then)| assert_holds(now, then, path));
        }
        _ => assert_eq!(now, then, "{path}"),
    }
}

#[test]
fn every_released_recording_opens_whole() {
    let paths = std::fs::read_dir(source("../recordings")).unwrap().map(|entry| entry.unwrap().path());
    let recordings: Vec<_> = paths.filter(|path| path.extension().is_some_and(|it| it == "db")).collect();
    assert!(recordings.len() >= 4);
    for path in recordings {
        let then: Value =
            serde_json::from_slice(&std::fs::read(path.with_extension("json")).unwrap()).unwrap();
        let now = report(&path, &["--format", "json", "--top", "3"]);
        assert_holds(&now.json, &then, &path.display().to_string());
    }
}

#[test]
fn what_is_no_whole_recording_gets_its_cause_and_a_cure() {
    let (folder, whole) = (tempfile::tempdir().unwrap(), std::fs::read(fixture("v1-leaks")).unwrap());
    let changed = |at: usize, byte| [&whole[..at], &[byte], &whole[at + 1..]].concat();
    for (content, message) in [
        (Vec::new(), "is empty"),
        (whole[..50].to_vec(), "cut short"),
        (whole[..whole.len() / 2].to_vec(), "cut short"),
        (whole[..whole.len() - 1].to_vec(), "cut short"),
        (b"{\"schema\": 1}".to_vec(), "is JSON, not a recording"),
        (b"\x7fELF".repeat(100), "not a recording"),
        (changed(68, b'x'), "another program's SQLite file"),
        (changed(63, 99), "format version 99, and this memtrace reads only up to 1; install a newer"),
    ] {
        let path = folder.path().join("file");
        std::fs::write(&path, &content).unwrap();
        let outcome = report(&path, &["-o", folder.path().join("out").to_str().unwrap()]);
        assert!(outcome.status == Some(1) && outcome.stderr.contains(message), "{}", outcome.stderr);
        assert!(std::fs::read(&path).unwrap() == content && folder.path().read_dir().unwrap().count() == 1);
    }
    assert!(Command::new("mkfifo").arg(folder.path().join("pipe")).status().unwrap().success());
    for (name, message) in
        [("pipe", "not a regular file"), (".", "not a regular file"), ("gone", "No such file")]
    {
        assert!(report(&folder.path().join(name), &["--all-frames"]).stderr.contains(message), "{name}");
    }
}

#[test]
fn a_report_narrows_to_steps_a_process_or_a_kind_of_memory() {
    let whole = json("v1-leaks", &[]);
    let late = json("v1-leaks", &["--steps", "300.."]);
    assert_eq!(leaks(&late), leaks(&whole));
    assert!(late.with_verdict("leak").iter().all(|leak| leak["evidence"]["from_step"].as_u64() >= Some(300)));
    assert!(late.with_verdict("levelled_off").is_empty() && !whole.with_verdict("levelled_off").is_empty());
    assert_eq!(json("v1-leaks", &["--steps", "10..20"]).json["too_short"], true);

    let mappings = json("v1-leaks", &["--memory", "mapping", "--top", "99"]);
    assert!(
        leaks(&mappings).len() == 1
            && mappings.list("outstanding").iter().all(|it| it["memory"] == "mapping")
    );
    assert_eq!(json("v1-leaks", &["--memory", "gpu,pinned", "--fail-on-leak"]).status, Some(0));
    assert_eq!(json("v1-leaks", &["--fail-on-leak"]).status, Some(3));

    let all = json("v1-bursts", &[]);
    let (leak, rate) = (all.with_verdict("leak")[0], |leak: &Value| leak["bytes_per_step"].as_f64().unwrap());
    let pids = leak["pids"].as_array().unwrap();
    let parts =
        pids.iter().map(|pid| rate(json("v1-bursts", &["--pid", &pid.to_string()]).with_verdict("leak")[0]));
    assert!(pids.len() > 1 && (parts.sum::<f64>() / rate(leak) - 1.0).abs() < 1e-6);
    assert_near(
        &json("v1-bursts", &["--steps", "500.."]).with_verdict("leak")[0]["bytes_per_step"],
        rate(leak),
    );

    for (flags, cure) in [
        (["--pid", "1"], "one of"),
        (["--steps", "9000.."], "has steps 0 to"),
        (["--steps", "9..1"], "500.."),
    ] {
        let outcome = json("v1-leaks", &flags);
        assert!(outcome.status == Some(2) && outcome.stderr.contains(cure), "{}", outcome.stderr);
    }
}

#[test]
fn two_recordings_say_whether_a_fix_has_worked() {
    let statuses = |name, baseline, flags: &[&str]| -> Vec<Value> {
        let outcome = json(name, &[&["--baseline", fixture(baseline).to_str().unwrap()], flags].concat());
        outcome.list("comparison").iter().map(|change| change["status"].clone()).collect()
    };
    assert_eq!(statuses("v1-fixed", "v1-leaks", &[]), ["gone"; 3]);
    assert_eq!(statuses("v1-fixed", "v1-leaks", &["--steps", "..20"]), ["unproven"; 3]);
    assert_eq!(statuses("v1-leaks", "v1-leaks", &[]), ["same"; 3]);
    assert_eq!(statuses("v1-leaks", "v1-fixed", &[]), ["new"; 3]);
    let text = report(&fixture("v1-fixed"), &["--baseline", fixture("v1-leaks").to_str().unwrap()]).stdout;
    assert!(text.starts_with("Fixed: ") && text.contains("GONE      leak at steps.c:"), "{text}");
}
