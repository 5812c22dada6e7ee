//! Numbers and foreign text as a person wants to read them.

/// Two or three significant digits, and no trailing zero.
pub fn number(value: f64) -> String {
    let decimals = match value.abs() {
        9.95.. => 0,
        0.995.. | 0.0 => 1,
        small => (1.0 - small.log10().floor()).min(9.0) as usize,
    };
    let text = format!("{value:.decimals$}");
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').to_owned() } else { text }
}

pub fn bytes(value: f64) -> String {
    let units = ["B", "KB", "MB", "GB", "TB"];
    let power = (0..units.len() - 1).find(|power| value.abs() < 999.5 * 1000f64.powi(*power as i32));
    let power = power.unwrap_or(units.len() - 1);
    format!("{} {}", number(value / 1000f64.powi(power as i32)), units[power])
}

/// As PyTorch and nvidia-smi count.
pub fn binary_bytes(value: u64) -> String {
    let of = |power: u32| value as f64 / f64::from(1u32 << power);
    match value {
        ..1024 => format!("{value} B"),
        _ if of(10) < 1023.5 => format!("{} KiB", number(of(10))),
        _ if of(20) < 1023.5 => format!("{} MiB", number(of(20))),
        _ => format!("{:.1} GiB", of(30)),
    }
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..0.9995 => format!("{} ms", number(seconds * 1e3)),
        ..120.0 => format!("{} s", number(seconds)),
        ..7200.0 => format!("{} min", number(seconds / 60.0)),
        ..172_800.0 => format!("{} h", number(seconds / 3600.0)),
        _ => format!("{} days", number(seconds / 86400.0)),
    }
}

/// `noun` must form its plural with an s.
pub fn counted(count: f64, noun: &str) -> String {
    let count = number(count);
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

pub fn sparkline(values: &[u64]) -> String {
    sparkline_of_range(values, 1)
}

/// A change of less than `least_range` does not get the whole height.
pub fn sparkline_of_range(values: &[u64], least_range: u64) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let (low, high) = (values.iter().min().unwrap_or(&0), values.iter().max().unwrap_or(&0));
    let bar = |value: &u64| {
        BARS[((value - low) as f64 / (high - low).max(least_range).max(1) as f64 * 7.0).round() as usize]
    };
    values.iter().step_by(values.len().div_ceil(16).max(1)).map(bar).collect()
}

fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// JSON's own rules escape only the first 32 characters. Any other that is active stands inside a string.
pub fn inert_json(json: &str) -> String {
    json.chars().fold(String::with_capacity(json.len()), |mut inert, c| {
        if c != '\n' && is_active(c) {
            inert += &format!("\\u{:04x}", u32::from(c));
        } else {
            inert.push(c);
        }
        inert
    })
}

/// Text from a target must not move the cursor, forge a line or reorder one.
pub fn inert(text: &str) -> String {
    text.chars().map(|c| if is_active(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_times_read_well() {
        assert_eq!(
            [0.0, 600.0, 4954.0, 999_700.0, 5e8].map(bytes),
            ["0 B", "600 B", "5 KB", "1 MB", "500 MB"]
        );
        assert_eq!(
            [512, 51_200, (1 << 30) - 1, 18_146_236_826].map(binary_bytes),
            ["512 B", "50 KiB", "1.0 GiB", "16.9 GiB"]
        );
        assert_eq!([0.0123, 41.2, 600.0, 9000.0].map(duration), ["12 ms", "41 s", "10 min", "2.5 h"]);
        assert_eq!(
            [0.05, 1.0, 4.04].map(|count| counted(count, "block")),
            ["0.05 blocks", "1 block", "4 blocks"]
        );
    }

    #[test]
    fn control_characters_become_visible() {
        assert_eq!(inert("é\x1b[2J\nLEAK\u{202e}"), "é\\u{1b}[2J\\nLEAK\\u{202e}");
    }
}
