//! Interleaves Python frames with native ones.

/// Puts each run of Python frames in place of the native frame of the interpreter loop that runs it.
///
/// All frames are innermost first. `native` flags the loop's frames, and `python` the outermost
/// frame of each run. `whole` says that both stacks reach their first frame.
pub fn weave<F: Clone>(native: &[(F, bool)], python: &[(F, bool)], whole: bool) -> Vec<F> {
    let mut runs = python.split_inclusive(|(_, is_entry)| *is_entry);
    let loops = native.iter().filter(|(_, is_loop)| *is_loop).count();
    // The innermost loop may be between frames: it has not linked its first yet, or has dropped its last.
    let mut idle_loops = if whole { loops.saturating_sub(runs.clone().count()) } else { 0 };
    let mut woven = Vec::with_capacity(native.len() + python.len());
    for (frame, is_loop) in native {
        let is_idle = *is_loop && idle_loops > 0;
        idle_loops -= usize::from(is_idle);
        match (*is_loop && !is_idle).then(|| runs.next()).flatten() {
            Some(run) => woven.extend(run.iter().map(|(frame, _)| frame.clone())),
            None => woven.push(frame.clone()),
        }
    }
    woven.extend(runs.flatten().map(|(frame, _)| frame.clone()));
    woven
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `*` is the interpreter loop, and a capital letter the outermost Python frame of a run.
    fn woven(native: &str, python: &str, whole: bool) -> String {
        let native: Vec<_> = native.chars().map(|frame| (frame, frame == '*')).collect();
        let python: Vec<_> = python.chars().map(|frame| (frame, frame.is_uppercase())).collect();
        weave(&native, &python, whole).into_iter().collect()
    }

    #[test]
    fn runs_replace_their_loops() {
        assert_eq!(woven("1*2*3", "aBcdE", true), "1aB2cdE3");
    }

    #[test]
    fn a_loop_without_frames_is_the_innermost() {
        assert_eq!(woven("1*2*3", "aB", true), "1*2aB3");
    }

    #[test]
    fn what_is_left_of_a_cut_stack_goes_on_outwards() {
        assert_eq!(woven("1*2", "aBcD", false), "1aB2cD");
        assert_eq!(woven("1*2*3", "ab", false), "1ab2*3");
        assert_eq!(woven("", "aB", false), "aB");
    }
}
