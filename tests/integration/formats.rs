//! Each format of the report, in a real reader of it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

/// The extension of `name` picks the format.
fn write(recording: &Path, folder: &Path, name: &str, flags: &[&str]) -> PathBuf {
    let path = folder.join(name);
    let outcome = report(recording, &[&["-o", path.to_str().unwrap()], flags].concat());
    assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
    path
}

fn pprof(profile: &Path, flags: &[&str]) -> String {
    let outcome = Outcome::of(Command::new("go").args(["tool", "pprof", "-unit=B"]).args(flags).arg(profile));
    assert!(outcome.status == Some(0) && outcome.stderr.is_empty(), "{}", outcome.stderr);
    outcome.stdout
}

fn sum<'a>(list: impl IntoIterator<Item = &'a Value>, field: &str) -> u64 {
    list.into_iter().map(|it| it[field].as_f64().unwrap().round() as u64).sum()
}

fn folded_sum(folded: &str) -> u64 {
    folded.lines().map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap()).sum()
}

#[test]
fn pprof_and_folded_stacks_have_the_reports_top_site_and_totals() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["v1-leaks", "v1-bursts", "v1-gpu"] {
        let (recording, flags) = (fixture(name), ["--format", "json", "--top", "100000"]);
        let (profile, outcome) =
            (write(&recording, folder.path(), "memory.pb.gz", &[]), report(&recording, &flags));
        let serious =
            ["leak", "fragmentation", "unexplained"].into_iter().flat_map(|it| outcome.with_verdict(it));
        let growth = sum(serious, "bytes_per_step");
        assert!(pprof(&profile, &["-top"]).contains(&format!(" of {growth}B total")), "{name}");
        assert_eq!(folded_sum(&report(&recording, &["--format", "folded"]).stdout), growth);
        let (top, tags) = (&outcome.list("findings")[0], pprof(&profile, &["-tags"]));
        let first_site = tags.lines().skip_while(|line| !line.contains("site:")).nth(1).unwrap();
        let at_site = outcome.list("findings").iter().filter(|finding| finding["site"] == top["site"]);
        let (site, rate) = (top["site"].as_str().unwrap(), sum(at_site, "bytes_per_step"));
        assert!(first_site.ends_with(site) && first_site.trim().starts_with(&rate.to_string()), "{tags}");
        assert!(pprof(&profile, &["-top", "-lines", "-cum"]).contains(site));
        if name == "v1-leaks" {
            // Its mappings are 1 MiB long, and have two pages in memory.
            let (mapped, heap): (Vec<_>, Vec<_>) =
                outcome.list("outstanding").iter().partition(|it| it["memory"] == "mapping");
            let in_use = sum(heap, "bytes") + sum(outcome.with_verdict("leak").into_iter().take(1), "bytes");
            assert!(sum(mapped, "bytes") > 50 * in_use);
            let folded =
                folded_sum(&report(&recording, &["--format", "folded", "--weight", "in-use"]).stdout);
            assert!(pprof(&profile, &["-top", "-inuse_space"]).contains(&format!(" of {folded}B total")));
            assert!(folded.abs_diff(in_use) < in_use / 100, "{folded} {in_use}");
        }
    }
}

#[test]
fn the_published_schema_is_current_and_reports_keep_to_it() {
    let (schema, folder) = (source("../../docs/report.schema.json"), tempfile::tempdir().unwrap());
    let is_current =
        Outcome::of(memtrace().arg("schema")).stdout == std::fs::read_to_string(&schema).unwrap();
    assert!(is_current, "run `memtrace schema > docs/report.schema.json`");
    let baseline = fixture("v1-leaks");
    let mut files = vec![schema];
    for name in ["v1-leaks", "v1-fixed", "v1-bursts", "v1-gpu"] {
        let narrow =
            ["--top", "5", "--steps", "..20", "--memory", "heap", "--baseline", baseline.to_str().unwrap()];
        for (index, flags) in [&[][..], &narrow].into_iter().enumerate() {
            files.push(write(&fixture(name), folder.path(), &format!("{name}-{index}.json"), flags));
        }
    }
    let wrong = std::fs::read_to_string(&files[1]).unwrap().replacen("\"leak\"", "\"drip\"", 1);
    files.push(folder.path().join("wrong.json"));
    std::fs::write(&files[9], wrong).unwrap();
    let errors = read_with("validate.py", &files.iter().map(PathBuf::as_path).collect::<Vec<_>>());
    let is_valid: Vec<bool> = errors.as_array().unwrap().iter().map(|errors| *errors == json!([])).collect();
    assert_eq!(is_valid, [&[true; 8][..], &[false]].concat(), "{errors}");
}

fn assert_self_contained(page: &Value) {
    assert_eq!([&page["requests"], &page["errors"]], [&json!([]); 2]);
    assert!(
        page["scripts"] == 1 && page["overflow"] == 0 && page["backgrounds"][0] != page["backgrounds"][1]
    );
}

#[test]
fn the_page_works_in_a_browser_without_a_network() {
    let (folder, baseline) = (tempfile::tempdir().unwrap(), fixture("v1-leaks"));
    let page =
        |name: &str, flags: &[&str]| write(&fixture(name), folder.path(), &format!("{name}.html"), flags);
    let fixed = page("v1-fixed", &["--baseline", baseline.to_str().unwrap()]);
    let seen = read_with(
        "browse.py",
        &[&page("v1-leaks", &[]), &fixed, &page("v1-bursts", &[]), &page("v1-gpu", &[])],
    );
    let [leaks, fixed, ranks, gpu] = &seen.as_array().unwrap()[..] else { panic!("{seen}") };
    [leaks, fixed, ranks, gpu].into_iter().for_each(assert_self_contained);
    let has = |page: &Value, field: &str, text: &str| page[field].to_string().contains(text);
    assert!(
        has(leaks, "verdict", "steps.c:")
            && has(leaks, "verdict", " leaks 8.2 KB a step")
            && has(leaks, "verdict", " in about ")
    );
    assert_eq!(
        leaks["sections"],
        json!(["memory", "finding-1", "finding-2", "finding-3", "flame", "others"])
    );
    assert!(
        ["return malloc(3000);", "every 20 steps", "Block sizes", "Lifetimes", "__libc_start"]
            .iter()
            .all(|it| has(leaks, "text", it))
    );
    assert!(leaks["charts"] == 5 && leaks["chart"]["legends"][0] != leaks["chart"]["legends"][1]);
    let [before, zoomed, back] = [0, 1, 2].map(|index| leaks["flame"]["shares"][index].as_f64().unwrap());
    assert!(before < 0.3 && zoomed > 0.99 && (back - before).abs() < 0.01, "{}", leaks["flame"]);
    let matched: f64 =
        leaks["flame"]["matched"].as_str().unwrap().trim_end_matches("% matched").parse().unwrap();
    assert!(leaks["flame"]["matches"] == 1 && (matched / 100.0 - before).abs() < 0.01, "{}", leaks["flame"]);
    assert!(
        has(fixed, "verdict", "No leak")
            && has(fixed, "text", "Fixed: ")
            && has(fixed, "sections", "comparison")
    );
    assert!(has(ranks, "sections", "processes") && has(ranks, "sections", "events"));
    assert!(
        has(gpu, "sections", "devices")
            && has(gpu, "sections", "refusal")
            && has(gpu, "text", "held by gpu_stories.py")
    );
}

#[test]
fn text_from_the_job_stays_text_and_its_secrets_stay_out() {
    needs_tracing!();
    const SECRET: &str = "correct-horse-battery";
    let name = b"</script><script>alert(1)</script>\"'`;<!--\nLEAK 9\r\x1b[2J\x07 \xd7\x90\xe6\x97\xa5\xe2\x80\xae\xff";
    let folder = tempfile::tempdir().unwrap();
    let mut python = Command::new(provided("PYTHON_3_11"));
    python
        .current_dir(&folder)
        .env("SECRET", SECRET)
        .arg(source("hostile_names.py"))
        .arg(OsStr::from_bytes(name));
    let (job, recording) = (Job::start(&mut python), folder.path().join("job.db"));
    let live = Tracer::watch(
        &job,
        &["--step-on", STEP_LINES, "--steps", "400", "--record", recording.to_str().unwrap()],
    );
    let function =
        frames(live.with_verdict("leak")[0]).iter().find(|frame| frame["language"] == "python").unwrap();
    assert!(
        function["function"]
            .as_str()
            .unwrap()
            .starts_with(&*String::from_utf8_lossy(&name[..name.len() - 1]))
    );

    let flags = ["--all-frames", "--top", "3"];
    let files = ["a.txt", "a.json", "a.html", "a.folded", "a.pb.gz"]
        .map(|name| write(&recording, folder.path(), name, &flags));
    let read = |path| std::fs::read_to_string(path).unwrap();
    let (page, traces) = (&read_with("browse.py", &[&files[2]])[0], pprof(&files[4], &["-traces"]));
    assert_self_contained(page);
    assert!(!page["tags"].as_array().unwrap().contains(&json!("img")), "{}", page["tags"]);
    assert!(page["text"].as_str().unwrap().contains("</script><img src=x onerror=alert(1)>"));
    let shown =
        [read(&files[0]), page["text"].as_str().unwrap().into(), read(&files[3]), traces, live.stdout];
    for text in &shown {
        assert!(
            text.contains("<script>alert(1)</script>")
                && text.contains(r"\nLEAK 9\r\u{1b}[2J\u{7} א日\u{202e}"),
            "{text}"
        );
    }
    for text in shown.into_iter().chain([read(&files[1]), read(&files[2])]) {
        assert!(
            !text.contains(['\x1b', '\r', '\x07', '\u{202e}'])
                && !text.contains("\nLEAK 9")
                && !text.contains(SECRET),
            "{text}"
        );
    }
    assert!(read(&files[3]).lines().all(|line| line.split(';').all(|frame| !frame.starts_with("<!--"))));
    assert_eq!(serde_json::from_str::<Value>(&read(&files[1])).unwrap()["findings"], live.json["findings"]);
    assert!(!String::from_utf8_lossy(&std::fs::read(&recording).unwrap()).contains(SECRET));
}
