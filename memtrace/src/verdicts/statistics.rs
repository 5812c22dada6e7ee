//! The statistics behind the verdicts.

use statrs::distribution::{ContinuousCDF, StudentsT};

/// Zero for no values.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    let middle = |index: usize| values.get(index / 2).copied().unwrap_or(0.0);
    (middle(values.len().saturating_sub(1)) + middle(values.len())) / 2.0
}

/// Zero for no values.
pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len().max(1) as f64
}

/// The Theil-Sen slope: the median over all pairs of points.
pub fn robust_slope(points: &[(f64, f64)]) -> f64 {
    let pairs = points.iter().enumerate().flat_map(|(index, a)| points[..index].iter().map(move |b| (a, b)));
    median(pairs.filter(|(a, b)| a.0 != b.0).map(|(a, b)| (a.1 - b.1) / (a.0 - b.0)).collect())
}

/// The p-value of a one-sided t-test that the mean is above zero.
/// `inflation` is the factor by which dependence between the values widens the variance of their mean.
pub fn p_mean_is_positive(values: &[f64], inflation: f64, least_deviation: f64) -> f64 {
    let count = values.len() as f64;
    let Ok(distribution) = StudentsT::new(0.0, 1.0, count - 1.0) else { return 1.0 };
    let mean = mean(values);
    let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0);
    match mean / (inflation * variance.max(least_deviation.powi(2)) / count).sqrt() {
        t if t.is_finite() => distribution.sf(t),
        t => f64::from(t != f64::INFINITY),
    }
}

/// The chance that a fair walk goes up this many times in a row.
pub fn p_all_rises(rises: usize) -> f64 {
    0.5f64.powi(rises as i32)
}

/// The chance that events at random times are spaced at least this evenly.
/// Gaps cannot be measured more finely than `resolution`, as a share of their mean.
pub fn p_evenly_spaced(gaps: &[f64], resolution: f64) -> f64 {
    let shortest = gaps.iter().copied().fold(f64::INFINITY, f64::min);
    (1.0 - shortest / mean(gaps)).max(resolution).min(1.0).powi(gaps.len().saturating_sub(1) as i32)
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn assert_close(ours: f64, case: &Value, name: &str) {
        let scipy = case[name].as_f64().unwrap();
        assert!((ours - scipy).abs() <= 1e-8 * scipy.abs(), "{name}: {ours} against {scipy}");
    }

    #[test]
    fn statistics_agree_with_scipy() {
        let python = std::env::var("MEMTRACE_TEST_PYTHON_ML").expect("run `cargo xtask test`");
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/programs/scipy_values.py");
        let answer = std::process::Command::new(python).arg(script).output().unwrap().stdout;
        let cases: Vec<Value> = serde_json::from_slice(&answer).unwrap();
        assert!(cases.len() >= 20);
        for case in &cases {
            let list = |name: &str| serde_json::from_value::<Vec<f64>>(case[name].clone()).unwrap();
            let points: Vec<_> = list("x").into_iter().zip(list("y")).collect();
            assert_close(median(list("y")), case, "median");
            assert_close(robust_slope(&points), case, "slope");
            assert_close(p_mean_is_positive(&list("y"), 1.0, 0.0), case, "t_test");
            assert_close(p_all_rises(points.len()), case, "sign_test");
            assert_close(p_evenly_spaced(&list("gaps"), 0.0), case, "spacing");
        }
    }

    #[test]
    fn values_without_spread_are_decided_by_their_sign() {
        assert_eq!([1.0, 0.0, -1.0].map(|value| p_mean_is_positive(&[value; 4], 1.0, 0.0)), [0.0, 1.0, 1.0]);
        assert_eq!(p_mean_is_positive(&[], 1.0, 0.0), 1.0);
    }
}
