//! Makes the names of C++ and Rust readable.

use std::fmt;

/// A short name can stand for one of any length.
const LONGEST_DEMANGLED: usize = 64 << 10;

struct Bounded(String);

impl fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > LONGEST_DEMANGLED { Err(fmt::Error) } else { Ok(()) }
    }
}

/// A C++ or Rust name as its author wrote it, without parameters. Other names are returned as they are.
pub fn demangle(name: &str) -> String {
    if let Ok(rust) = rustc_demangle::try_demangle(name) {
        return format!("{rust:#}");
    }
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    // The compiler's clones (`.cold`, `.isra.0`) are the same function to its author.
    let plain = name.split('.').next().filter(|plain| !plain.is_empty()).unwrap_or(name);
    let symbol = plain.starts_with("_Z").then(|| cpp_demangle::Symbol::new(plain).ok()).flatten();
    let mut text = Bounded(String::new());
    match symbol.map(|symbol| symbol.structured_demangle(&mut text, &options)) {
        Some(Ok(())) => text.0,
        _ => plain.to_owned(),
    }
}

pub fn without_templates(name: &str) -> String {
    let mut depth = 0usize;
    let outside_brackets = name.chars().filter(|letter| {
        let before = depth;
        depth = (depth + usize::from(*letter == '<')).saturating_sub(usize::from(*letter == '>'));
        before == 0 && depth == 0
    });
    outside_brackets.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_as_their_authors_wrote_them() {
        assert_eq!(demangle("_ZN3c109alloc_cpuEm"), "c10::alloc_cpu");
        assert_eq!(demangle("_ZN3c109alloc_cpuEm.cold"), "c10::alloc_cpu");
        assert_eq!(demangle("_Znwm"), "operator new");
        assert_eq!(
            demangle("_ZN5alloc7raw_vec11finish_grow17h0123456789abcdefE"),
            "alloc::raw_vec::finish_grow"
        );
        assert_eq!(demangle("grow.constprop.0"), "grow");
        assert_eq!(demangle("f"), "f");
    }

    #[test]
    fn a_name_that_doubles_with_each_argument_stays_as_it_is() {
        let pair_of = |earlier: char| format!("S0_IS{earlier}_S{earlier}_E");
        let name = format!("_Z1fI1PIiiE{}Evv", ('1'..='9').chain('A'..='Y').map(pair_of).collect::<String>());
        assert_eq!(demangle("_Z1fI1PIiiES0_IS1_S1_EEvv"), "f<P<int, int>, P<P<int, int>, P<int, int> > >");
        assert_eq!(demangle(&name), name);
    }
}
