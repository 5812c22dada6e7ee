//! The census's finest rows: live bytes by the size of their blocks.

use std::ops::{Index, IndexMut};

use memtrace_ebpf::size_class;
use serde::{Deserialize, Serialize};

/// pymalloc's blocks are 16 to 512 bytes, in steps of 16.
pub const PYTHON_CLASSES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Bin(pub usize);

impl Bin {
    pub const COUNT: usize = size_class::COUNT + PYTHON_CLASSES;
    /// All memory of allocators whose blocks do not tell their size.
    pub const FOREIGN: Self = Self(0);

    pub fn all() -> impl Iterator<Item = Self> + Clone {
        (0..Self::COUNT).map(Self)
    }

    pub fn of_chunk(bytes: u64) -> Self {
        Self(size_class::of_chunk(bytes))
    }

    pub fn of_request(bytes: u64) -> Self {
        Self(size_class::of_request(bytes))
    }

    pub fn of_python_class(class: usize) -> Self {
        Self(size_class::COUNT + class.min(PYTHON_CLASSES - 1))
    }

    pub fn of_python_block(bytes: u64) -> Self {
        Self::of_python_class(bytes.saturating_sub(1) as usize / 16)
    }

    pub fn is_python(self) -> bool {
        self.0 >= size_class::COUNT
    }

    pub fn is_glibc(self) -> bool {
        self != Self::FOREIGN && !self.is_python()
    }

    /// The size of the smallest chunk in a bin of glibc's.
    pub fn least_bytes(self) -> u64 {
        size_class::least_bytes(self.0)
    }
}

#[derive(Clone, Debug)]
pub struct Bins(pub [f64; Bin::COUNT]);

impl Bins {
    pub fn from_fn(value: impl Fn(Bin) -> f64) -> Self {
        Self(std::array::from_fn(|index| value(Bin(index))))
    }

    pub fn sum(&self) -> f64 {
        self.0.iter().sum()
    }

    pub fn python_bytes(&self) -> f64 {
        self.0[size_class::COUNT..].iter().sum()
    }
}

impl Default for Bins {
    fn default() -> Self {
        Self([0.0; _])
    }
}

impl Index<Bin> for Bins {
    type Output = f64;

    fn index(&self, bin: Bin) -> &f64 {
        &self.0[bin.0]
    }
}

impl IndexMut<Bin> for Bins {
    fn index_mut(&mut self, bin: Bin) -> &mut f64 {
        &mut self.0[bin.0]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_chunk_is_within_an_eighth_of_its_bins_smallest(bytes in 32..1u64 << 35) {
            let bin = Bin::of_chunk(bytes);
            prop_assert!(bin.is_glibc() && (bin.least_bytes()..bin.least_bytes() * 9 / 8).contains(&bytes));
        }
    }
}
