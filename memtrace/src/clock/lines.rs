//! Finds the step lines in a stream of text that arrives in arbitrary pieces.

use regex::Regex;

/// The rest of a longer line is dropped.
const LONGEST_LINE: usize = 16 << 10;

#[derive(Default)]
pub struct Lines {
    unfinished: Vec<u8>,
}

impl Lines {
    /// Each matching line's step number, if the pattern captures one.
    pub fn feed(&mut self, bytes: &[u8], pattern: &Regex) -> Vec<Option<u64>> {
        let mut steps = Vec::new();
        // Progress bars end their lines with a carriage return alone.
        for piece in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            let room = LONGEST_LINE - self.unfinished.len();
            self.unfinished.extend(piece.iter().take(room));
            if matches!(piece.last(), Some(b'\n' | b'\r')) {
                steps.extend(step_in(&String::from_utf8_lossy(&self.unfinished), pattern));
                self.unfinished.clear();
            }
        }
        steps
    }
}

fn step_in(line: &str, pattern: &Regex) -> Option<Option<u64>> {
    let plain = console::strip_ansi_codes(line.trim_end_matches(['\n', '\r']).trim_start_matches('\u{feff}'));
    let found = pattern.captures(&plain).filter(|_| !plain.is_empty())?;
    let number = found.name("step").or_else(|| found.iter().skip(1).flatten().next());
    Some(number.and_then(|number| number.as_str().trim().replace([',', '_'], "").parse().ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps(pattern: &str, pieces: &[&[u8]]) -> Vec<Option<u64>> {
        let (mut lines, pattern) = (Lines::default(), Regex::new(pattern).unwrap());
        pieces.iter().flat_map(|piece| lines.feed(piece, &pattern)).collect()
    }

    #[test]
    fn a_line_may_come_in_pieces_and_a_piece_may_hold_many_lines() {
        let found = steps(r"^step (\d+)", &[b"step", b" ", b"1", b"2\nloss\nstep 13\nstep 1"]);
        assert_eq!(found, [Some(12), Some(13)]);
    }

    #[test]
    fn colours_line_endings_marks_and_bad_bytes_do_not_matter() {
        let log: &[u8] = b"\xef\xbb\xbfstep 1\r\n\x1b[32mstep\x1b[0m 2\r\xff\xfe\nstep 1,003\n";
        assert_eq!(steps(r"^step ([\d,]+)$", &[log]), [Some(1), Some(2), Some(1003)]);
    }

    #[test]
    fn the_number_is_the_group_named_step_or_else_the_first() {
        assert_eq!(steps(r"epoch (\d+) it (?<step>\d+)", &[b"epoch 3 it 7\n"]), [Some(7)]);
        assert_eq!(steps(r"loss", &[b"loss 0.3\n"]), [None]);
    }

    #[test]
    fn an_endless_line_takes_bounded_memory() {
        let mut lines = Lines::default();
        lines.feed(&[b'x'; 1 << 20], &Regex::new("x").unwrap());
        assert_eq!(lines.unfinished.len(), LONGEST_LINE);
    }
}
