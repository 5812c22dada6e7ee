//! Follows logged step numbers, which may skip, repeat for each rank, and start again each epoch.

#[derive(Default)]
pub struct Numbers {
    latest: Option<u64>,
    /// How far the number last advanced.
    stride: u64,
    /// The highest number of the epoch before, while slower ranks may still be logging it.
    previous_end: Option<u64>,
    lowest: u64,
}

impl Numbers {
    /// By how many steps `number` moves the clock on. `None` for a number that has been seen.
    pub fn advance(&mut self, number: u64) -> Option<u64> {
        let Some(latest) = self.latest else {
            (self.latest, self.stride, self.lowest) = (Some(number), 1, number);
            return Some(1);
        };
        let near = self.stride.saturating_mul(2);
        if number > latest {
            let is_of_old_epoch = self.previous_end.is_some_and(|end| number <= end && end - number <= near);
            if is_of_old_epoch && number - latest > near {
                return None;
            }
            self.stride = number - latest;
            self.previous_end.take_if(|_| number - self.lowest.min(number) > near);
        } else if latest - number > near || (number <= self.lowest && latest - number > self.stride) {
            (self.previous_end, self.lowest) = (Some(latest), number);
        } else {
            return None;
        }
        self.latest = Some(number);
        Some(self.stride)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps_after_the_first(logged: &[u64]) -> u64 {
        let mut numbers = Numbers::default();
        logged.iter().filter_map(|number| numbers.advance(*number)).sum::<u64>() - 1
    }

    #[test]
    fn skipped_numbers_count() {
        assert_eq!(steps_after_the_first(&[100, 150, 200]), 100);
    }

    #[test]
    fn repeated_and_late_numbers_do_not() {
        assert_eq!(steps_after_the_first(&[5, 5, 6, 5, 7, 6, 7, 8]), 3);
    }

    #[test]
    fn a_new_epoch_goes_on_counting() {
        assert_eq!(steps_after_the_first(&[80, 90, 100, 10, 20]), 40);
        assert_eq!(steps_after_the_first(&[0, 1, 2, 0, 1, 2, 0]), 6);
        assert_eq!(steps_after_the_first(&[0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 0]), 10);
    }

    #[test]
    fn a_slow_rank_may_finish_the_old_epoch_after_the_new_one_began() {
        assert_eq!(steps_after_the_first(&[98, 99, 0, 99, 0, 1, 1, 2]), 4);
    }
}
