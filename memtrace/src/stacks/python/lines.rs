//! Decodes CPython's three formats of line table.

/// The line of the instruction `byte_offset` bytes into a code object. `None` if it has no line.
pub fn line_at(minor: u8, table: &[u8], first_line: u32, byte_offset: i64) -> Option<u32> {
    // A frame that has not started yet stands before its first instruction.
    let Ok(offset) = u64::try_from(byte_offset) else { return Some(first_line) };
    let delta = match minor {
        ..=9 => Some(in_lnotab(table, offset)),
        10 => in_linetable(table, offset),
        _ => in_location_table(table, offset / 2),
    };
    u32::try_from(i64::from(first_line) + delta?).ok()
}

/// Pairs of increments: the line changes where the offset is reached.
fn in_lnotab(table: &[u8], offset: u64) -> i64 {
    let (mut start, mut line) = (0, 0);
    for [bytes, lines] in table.as_chunks().0 {
        start += u64::from(*bytes);
        if start > offset {
            break;
        }
        line += i64::from(*lines as i8);
    }
    line
}

/// Pairs of a range's length and its change of line (PEP 626).
fn in_linetable(table: &[u8], offset: u64) -> Option<i64> {
    let (mut end, mut line) = (0, 0);
    for [bytes, lines] in table.as_chunks().0 {
        let change = Some(*lines as i8).filter(|change| *change != i8::MIN);
        end += u64::from(*bytes);
        line += i64::from(change.unwrap_or(0));
        if offset < end {
            return change.map(|_| line);
        }
    }
    None
}

/// Entries of varying length, of which only the first byte has its top bit set (PEP 657).
fn in_location_table(table: &[u8], instruction: u64) -> Option<i64> {
    let (mut end, mut line) = (0, 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 0xf;
        end += u64::from(entry[0] & 7) + 1;
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed_varint(&entry[1..]),
            _ => 0,
        };
        if instruction < end {
            return (form != 15).then_some(line);
        }
    }
    None
}

fn signed_varint(bytes: &[u8]) -> i64 {
    let length = bytes.iter().take(5).position(|byte| byte & 0x40 == 0).map_or(0, |last| last + 1);
    let value = bytes[..length].iter().rfold(0, |value, byte| value << 6 | i64::from(byte & 0x3f));
    if value & 1 == 0 { value >> 1 } else { -(value >> 1) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Prints the table of a large function, and what the interpreter itself says of each instruction.
    const ASK: &str = r"
import argparse, dis, json
code = argparse.ArgumentParser._parse_known_args.__code__
if hasattr(code, 'co_lines'):
    table, lines = code.co_linetable, [(start, line) for start, end, line in code.co_lines() if end > start]
else:
    table, lines = code.co_lnotab, list(dis.findlinestarts(code))
print(json.dumps([list(table), code.co_firstlineno, lines]))";

    #[test]
    fn lines_agree_with_each_interpreter() {
        for minor in 8..=14 {
            let python =
                std::env::var(format!("MEMTRACE_TEST_PYTHON_3_{minor}")).expect("run `cargo xtask test`");
            let answer = std::process::Command::new(python).args(["-c", ASK]).output().unwrap().stdout;
            type Lines = Vec<(i64, Option<u32>)>;
            let (table, first_line, lines): (Vec<u8>, u32, Lines) = serde_json::from_slice(&answer).unwrap();
            assert!(lines.len() > 50);
            for (offset, line) in lines {
                assert_eq!(line_at(minor, &table, first_line, offset), line, "3.{minor} at {offset}");
            }
        }
    }

    proptest! {
        #[test]
        fn a_corrupt_table_gives_a_line_within_reach_or_none(
            table: Vec<u8>, minor in 8..15u8, offset in -2..600i64
        ) {
            let reach = 1 + ((table.len() as u64) << 29);
            prop_assert!(line_at(minor, &table, 1, offset).is_none_or(|line| u64::from(line) <= reach));
        }
    }
}
