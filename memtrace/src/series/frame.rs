//! A frame with its names, and whose code it is.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Innermost first.
pub type Frames = Arc<[Arc<Frame>]>;

pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, JsonSchema)]
pub struct Frame {
    pub function: Option<String>,
    pub module: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub language: Language,
    /// The address within `module`, for `addr2line`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    /// The text of the line, in the user's own code.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    #[serde(skip)]
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Language {
    Native,
    Python,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    User,
    /// An installed package that is no framework. It may be the job itself, as fairseq is.
    Package,
    /// The system, the interpreter, or a numerical framework.
    Framework,
}

const FRAMEWORKS: [&str; 11] = [
    "torch",
    "numpy",
    "tensorflow",
    "keras",
    "jax",
    "jaxlib",
    "pandas",
    "scipy",
    "pyarrow",
    "nvidia",
    "triton",
];
const SYSTEM_FOLDERS: [&str; 7] =
    ["/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/", "/usr/include/", "/usr/local/cuda", "/rustc/"];
const RUNTIMES: [&str; 7] = ["libc.so", "ld-", "libstdc++", "libc++", "libpython", "python", "libcuda"];

impl Frame {
    /// Stands for frames that are not known.
    pub fn placeholder(description: &str) -> Self {
        Self { function: Some(description.to_owned()), ..Self::unnamed(Language::Native) }
    }

    pub fn python(function: &str, file: &str, line: Option<u32>) -> Self {
        let (function, origin) = (Some(function.to_owned()), Origin::of_python(file));
        Self { function, file: Some(file.to_owned()), line, origin, ..Self::unnamed(Language::Python) }
    }

    pub fn unnamed(language: Language) -> Self {
        let origin = Origin::Framework;
        Self {
            function: None,
            module: None,
            file: None,
            line: None,
            language,
            offset: None,
            source: None,
            origin,
        }
    }
}

impl Origin {
    fn of_package(path: &str) -> Option<Self> {
        let (_, inside) =
            path.rsplit_once("/site-packages/").or_else(|| path.rsplit_once("/dist-packages/"))?;
        let package = inside.split(['/', '.']).next().unwrap_or(inside);
        Some(if FRAMEWORKS.contains(&package) { Self::Framework } else { Self::Package })
    }

    pub fn of_python(file: &str) -> Self {
        // Generated code, such as `<frozen runpy>` or a compiler's cache, has no line to go to.
        let is_generated = (file.starts_with('<') && !file.starts_with("<ipython") && file != "<stdin>")
            || ["/torchinductor_", "/__autograph_generated_"].iter().any(|mark| file.contains(mark));
        let is_standard = ["/lib/python3.", "/lib64/python3."].iter().any(|folder| file.contains(folder));
        // pip's launchers only call into a package.
        let is_launcher = !file.ends_with(".py") && file.rsplit('/').nth(1) == Some("bin");
        let otherwise = if is_generated || is_standard || is_launcher { Self::Framework } else { Self::User };
        Self::of_package(file).unwrap_or(otherwise)
    }

    pub fn of_native(module: &str, file: Option<&str>) -> Self {
        let name = module.rsplit('/').next().unwrap_or(module);
        let in_system = |path: &str| SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder));
        let is_framework = in_system(module)
            || module.contains("/lib-dynload/")
            || RUNTIMES.iter().any(|runtime| name.starts_with(runtime))
            || file.is_some_and(|file| in_system(file) || file.contains("/include/c++/"));
        Self::of_package(module).unwrap_or(if is_framework { Self::Framework } else { Self::User })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn python_files_are_told_apart() {
        for (file, origin) in [
            ("/home/ada/job/train.py", Origin::User),
            ("train.py", Origin::User),
            ("/home/ada/returnn/bin/train.py", Origin::User),
            ("/venv/bin/fairseq-train", Origin::Framework),
            ("/venv/lib/python3.11/site-packages/fairseq/trainer.py", Origin::Package),
            ("/usr/lib/python3/dist-packages/torch/nn/modules/module.py", Origin::Framework),
            ("/opt/conda/lib/python3.10/threading.py", Origin::Framework),
            ("<frozen importlib._bootstrap>", Origin::Framework),
        ] {
            assert_eq!(Origin::of_python(file), origin, "{file}");
        }
    }

    #[test]
    fn a_standard_header_inlined_into_the_users_program_is_not_the_users() {
        assert_eq!(Origin::of_native("/job/server", Some("/job/server.cpp")), Origin::User);
        assert_eq!(
            Origin::of_native("/job/server", Some("/usr/include/c++/12/bits/vector.tcc")),
            Origin::Framework
        );
    }
}
