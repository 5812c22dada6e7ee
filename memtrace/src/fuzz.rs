//! Feeds made-up bytes to everything that parses what a target controls.
//!
//! The tests here mutate each seed at random. `cargo xtask fuzz` hands the same targets to libFuzzer.

use std::io::Write;
use std::process::Command;
use std::sync::Arc;

use proptest::prelude::*;
use regex::Regex;

use crate::elf::{Binary, Symbols, demangle, without_templates};
use crate::stacks::python::Runtime;
use crate::stacks::unwind::{Unwinder, Words};
use crate::target::modules::{BinaryId, Module};
use crate::{census, clock, holders, monitor, probes};

struct Target {
    name: &'static str,
    run: fn(&[u8]),
    seed: fn() -> Vec<u8>,
}

const TARGETS: [Target; 4] = [
    Target { name: "elf", run: elf, seed: small_library },
    Target { name: "heap", run: census::tests::count_garbage, seed: census::tests::small_heap },
    Target {
        name: "python",
        run: holders::walk_corrupt_objects,
        seed: || (0..2052u32).map(|it| ((it * it) >> 3) as u8).collect(),
    },
    Target { name: "text", run: text, seed: || TEXT.into() },
];

const TEXT: &str = "_ZNSt6vectorIN2at6TensorESaIS1_EE17_M_realloc_insertIJRKS1_EEEvN9__gnu_cxx17__normal_iteratorIPS1_S3_EEDpOT_\n\
    0::/system.slice/slurmstepd.scope/job_42/step_0/user/task_0\n4:memory:/kubepods/burstable/pod6f1b2c3d-0a1b-4c2d-8e3f-123456789abc/ab\n\
    \x1b[1mstep 1,024\r";

fn small_library() -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/programs/fuzz_seed.c");
    let flags =
        ["-O2", "-w", "-shared", "-fPIC", "-nostdlib", "-Wl,-z,noseparate-code,-z,norelro,--build-id"];
    assert!(
        Command::new("cc")
            .args(flags)
            .args([source, "-o", "seed"])
            .current_dir(&folder)
            .status()
            .unwrap()
            .success()
    );
    std::fs::read(folder.path().join("seed")).unwrap()
}

fn module_of(bytes: &[u8]) -> Option<Module> {
    let mut file = std::fs::File::from(
        nix::sys::memfd::memfd_create("elf", nix::sys::memfd::MFdFlags::MFD_CLOEXEC).unwrap(),
    );
    file.write_all(bytes).unwrap();
    let binary = Arc::new(Binary::new(file, "/lib/libc.so.6")?);
    let addresses = 0x10000..0x20000;
    Some(Module {
        id: BinaryId::default(),
        bias: binary.bias(&addresses, 0)?,
        addresses,
        binary,
        is_main: true,
    })
}

fn elf(bytes: &[u8]) {
    let Some(module) = module_of(bytes) else { return };
    for function in probes::plan::plan(&module, Some("step")) {
        assert!(
            module.binary.file_offset(function.addresses.start).is_some() || function.emulated_at.is_some()
        );
    }
    let (binary, _) = (&module.binary, Runtime::find(&module));
    let mut addresses: Vec<u64> =
        binary.symbols(Symbols::All, |_| true).iter().map(|it| it.address.wrapping_add(5)).take(32).collect();
    addresses.sort_unstable();
    assert_eq!(binary.functions_around(&addresses).len(), addresses.len());
    let stack: Vec<u64> = addresses.iter().map(|address| address.wrapping_add(module.bias)).collect();
    for (address, ip) in addresses.iter().zip(&stack) {
        binary.load(*address, &mut [0; 64]);
        let _ = (binary.variable_at(*address), binary.mentions(*address));
        let mut copy: memtrace_ebpf::event::StackCopy = bytemuck::Zeroable::zeroed();
        (copy.caller.ip, copy.caller.sp, copy.caller.bp) = (*ip, 0x1000, 0x1010);
        let unwound = Unwinder::default().unwind(std::slice::from_ref(&module), &copy, Words(&stack));
        assert!(unwound.slots.iter().all(|slot| usize::from(*slot) < stack.len()));
    }
}

fn text(bytes: &[u8]) {
    static STEP: std::sync::LazyLock<Regex> =
        std::sync::LazyLock::new(|| Regex::new(r"step ([\d,]+)").unwrap());
    let text = String::from_utf8_lossy(bytes);
    assert!(clock::Lines::default().feed(bytes, &STEP).len() <= bytes.len());
    monitor::place_in_cgroups(&text);
    for line in text.lines() {
        assert!(!crate::report::units::inert(&without_templates(&demangle(line))).contains(char::is_control));
    }
}

#[test]
fn the_seed_of_elf_files_reaches_the_probes_and_the_interpreter() {
    let module = module_of(&small_library()).unwrap();
    assert!(probes::plan::plan(&module, Some("step")).len() >= 4 && Runtime::find(&module).unwrap().is_ok());
}

#[test]
fn a_file_that_is_cut_short_reads_as_zeroes() {
    let Module { binary, .. } = module_of(&small_library()).unwrap();
    assert_eq!(binary.symbols(Symbols::Exported, |name| name == "malloc").len(), 1);
    binary.file().set_len(0).unwrap();
    assert!(binary.symbols(Symbols::All, |_| true).is_empty() && binary.has_changed());
}

#[test]
fn no_mutation_of_a_seed_causes_a_panic_or_an_endless_walk() {
    let rng_seed = prop::test_runner::RngSeed::Fixed(1);
    let config = ProptestConfig { rng_seed, failure_persistence: None, ..ProptestConfig::with_cases(1500) };
    let change = (any::<prop::sample::Index>(), prop_oneof![any::<u8>(), Just(0), Just(0xff)], 1..9usize);
    for Target { name, run, seed } in TARGETS {
        let seed = seed();
        let outcome = prop::test_runner::TestRunner::new(config.clone()).run(
            &prop::collection::vec(change.clone(), 1..40),
            |changes| {
                let mut bytes = seed.clone();
                for (at, value, count) in changes {
                    bytes.iter_mut().skip(at.index(seed.len())).take(count).for_each(|byte| *byte = value);
                }
                run(&bytes);
                Ok(())
            },
        );
        assert!(outcome.is_ok(), "{name}: {outcome:?}");
    }
}

/// `MEMTRACE_FUZZ` holds a target's name, the folder of its corpus, and libFuzzer's flags, one to a line.
#[cfg(fuzzing)]
#[test]
fn campaign() {
    use std::ffi::{CString, c_char, c_int};

    type Callback = extern "C" fn(*const u8, usize) -> c_int;
    unsafe extern "C" {
        fn LLVMFuzzerRunDriver(count: &mut c_int, words: &mut *const *const c_char, run: Callback) -> c_int;
    }
    static RUN: std::sync::OnceLock<fn(&[u8])> = std::sync::OnceLock::new();
    extern "C" fn run_one(bytes: *const u8, length: usize) -> c_int {
        // SAFETY: libFuzzer passes its input.
        RUN.wait()(unsafe { std::slice::from_raw_parts(bytes, length) });
        0
    }
    let orders = std::env::var("MEMTRACE_FUZZ").unwrap();
    let words: Vec<&str> = orders.lines().collect();
    let target = TARGETS.iter().find(|target| target.name == words[0]).unwrap();
    RUN.set(target.run).unwrap();
    std::fs::write(format!("{}/seed", words[1]), (target.seed)()).unwrap();
    let words: Vec<CString> = words.into_iter().map(|word| CString::new(word).unwrap()).collect();
    let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
    // SAFETY: these are the arguments of a `main`, and outlive the call.
    assert_eq!(
        unsafe { LLVMFuzzerRunDriver(&mut (words.len() as c_int), &mut pointers.as_ptr(), run_one) },
        0
    );
}
