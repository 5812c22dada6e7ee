use std::process::Command;

use tempfile::TempDir;

use super::{Job, Outcome, Program, Tracer, provided, source};

/// A file of the real releases that `cargo xtask test` has fetched.
pub fn real(path: &str) -> String {
    provided("CUDA").join(path).display().to_string()
}

/// The test doubles of CUDA's libraries. They lie in one folder, with `libnvidia-ml.so.1`.
pub struct Doubles {
    pub driver: String,
    pub runtime: String,
    pub cache: String,
    pub folder: TempDir,
}

impl Doubles {
    pub fn build() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let library = |source, name, needs: &[&str]| {
            let path = folder.path().join(name);
            std::fs::copy(&Program::build(&[source], &[&["-shared", "-fPIC"], needs].concat()).path, &path)
                .unwrap();
            path.display().to_string()
        };
        let driver = library("libcuda_double.c", "driver_double.so", &[]);
        let runtime = library("cudart_double.c", "runtime_double.so", &[&driver]);
        let cache = library("c10_cuda_double.c", "libc10_cuda_double.so", &[&runtime]);
        library("nvml_double.c", "libnvidia-ml.so.1", &[]);
        Self { driver, runtime, cache, folder }
    }

    /// With the real PyTorch, whose CPU tensors a double reports as being on `cuda:0`.
    pub fn python_with_tensors_on_gpu(&self) -> Command {
        let torch = real("torch-2/lib");
        let flags = ["-shared", "-fPIC", "-L", &torch, "-lc10", &format!("-Wl,-rpath,{torch}")];
        let double = Program::build_with("c++", &["cpu_cache_double.cpp"], &flags);
        // There its frames are PyTorch's, and not the user's.
        let installed = self.folder.path().join("site-packages/torch/libc10_cuda_double.so");
        std::fs::create_dir_all(installed.parent().unwrap()).unwrap();
        std::fs::copy(&double.path, &installed).unwrap();
        let mut python = Command::new(provided("PYTHON_ML"));
        python.env("LD_PRELOAD", installed).env("LD_LIBRARY_PATH", self.folder.path());
        python.env("PYTHONDONTWRITEBYTECODE", "1");
        python
    }
}

pub fn python_job(program: &str, arguments: &[&str]) -> Job {
    let mut python = Command::new(provided("PYTHON_3_11"));
    Job::start(
        python
            .env("PYTHONPATH", source("site-packages/torch"))
            .arg("-B")
            .arg(source(program))
            .args(arguments),
    )
}

/// Traces a job that loads `libraries` after the attach. Returns the report, and what the job said of its work.
pub fn trace_late_loader(job: &Job, libraries: &[&str], flags: &[&str]) -> (Outcome, Vec<String>) {
    let tracer = Tracer::attach(job, &[flags, &["--top", "10000"]].concat());
    job.proceed();
    job.wait_for("loaded");
    job.wait_for_breakpoints(libraries.last().unwrap());
    // Its other probes are not far behind, but cannot be told from these.
    std::thread::sleep(std::time::Duration::from_secs(if super::is_in_guest() { 20 } else { 1 }));
    job.proceed();
    let said = job.wait_for("done");
    (tracer.stop(libc::SIGINT), said)
}

/// As `trace_late_loader`, for a program that calls only `cudaMalloc` and `cudaFree`.
pub fn trace_cuda_malloc(libraries: &[&str], flags: &[&str]) -> (Outcome, Vec<String>) {
    trace_late_loader(&Program::build(&["loads_cuda.c"], &["-ldl"]).start(libraries), libraries, flags)
}
