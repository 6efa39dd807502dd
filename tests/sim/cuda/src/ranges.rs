//! Free address ranges: best fit, in logarithmic time.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct Ranges {
    by_start: BTreeMap<u64, u64>,
    by_size: BTreeSet<(u64, u64)>,
}

impl Ranges {
    pub fn new(start: u64, end: u64) -> Self {
        let mut ranges = Self::default();
        ranges.insert(start, end - start);
        ranges
    }

    fn insert(&mut self, start: u64, size: u64) {
        if size > 0 {
            self.by_start.insert(start, size);
            self.by_size.insert((size, start));
        }
    }

    pub fn remove(&mut self, start: u64, size: u64) {
        self.by_start.remove(&start);
        self.by_size.remove(&(size, start));
    }

    pub fn take(&mut self, size: u64) -> Option<u64> {
        let &(_, start) = self.by_size.range((size, 0)..).next()?;
        self.take_at(start, size)
    }

    pub fn take_aligned(&mut self, size: u64, alignment: u64) -> Option<u64> {
        let &(_, start) = self
            .by_size
            .range((size.checked_add(alignment)?, 0)..)
            .next()?;
        self.take_at(start.next_multiple_of(alignment), size)
    }

    pub fn take_at(&mut self, address: u64, size: u64) -> Option<u64> {
        let (&start, &length) = self.by_start.range(..=address).next_back()?;
        let after = (start + length).checked_sub(address.checked_add(size)?)?;
        self.remove(start, length);
        self.insert(start, address - start);
        self.insert(address + size, after);
        Some(address)
    }

    pub fn give(&mut self, start: u64, size: u64) {
        self.give_within(start, size, 0, u64::MAX);
    }

    /// Frees a range, merging it with neighbours between `low` and `high`. Returns the merged size.
    pub fn give_within(&mut self, mut start: u64, mut size: u64, low: u64, high: u64) -> u64 {
        if let Some(&after) = self
            .by_start
            .get(&(start + size))
            .filter(|_| start + size < high)
        {
            self.remove(start + size, after);
            size += after;
        }
        if let Some((&before, &length)) = self.by_start.range(low..start).next_back()
            && before + length == start
        {
            self.remove(before, length);
            (start, size) = (before, size + length);
        }
        self.insert(start, size);
        size
    }
}
