//! A map for the hot path, keyed by addresses and page numbers.
//!
//! An allocation and its free make up to four lookups. With `HashMap` those alone take most of
//! the instructions that the pair may add; plain linear probing takes about a third as many.

/// Key 0 marks a vacancy, so it cannot be stored. At most a quarter of the entries are in use.
pub struct Table<V> {
    entries: Box<[(u64, V)]>,
    /// How many more keys fit before it must grow.
    room: usize,
    /// 64 less the logarithm of the number of entries.
    shift: u32,
}

impl<V: Copy + Default> Default for Table<V> {
    fn default() -> Self {
        Self::with_entries(64)
    }
}

impl<V: Copy + Default> Table<V> {
    fn with_entries(count: usize) -> Self {
        let entries = vec![Default::default(); count].into();
        Self {
            entries,
            room: count / 4,
            shift: 64 - count.ilog2(),
        }
    }

    /// Multiplicative hashing of the square. Without squaring, addresses a fixed distance apart
    /// would crowd together for some distances. The rotation drops the zeros of the alignment.
    #[inline(always)]
    fn home(&self, key: u64) -> usize {
        let number = key.rotate_right(9);
        (number
            .wrapping_mul(number)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            >> self.shift) as usize
    }

    #[inline(always)]
    fn next(&self, index: usize) -> usize {
        (index + 1) & (self.entries.len() - 1)
    }

    /// Stores `value` if the key is new. Else it gives the value that is there.
    #[inline(always)]
    pub fn insert_new(&mut self, key: u64, value: V) -> Option<&mut V> {
        if self.room == 0 {
            self.grow();
        }
        let mut index = self.home(key);
        loop {
            match self.entries[index].0 {
                0 => {
                    self.entries[index] = (key, value);
                    self.room -= 1;
                    return None;
                }
                found if found == key => return Some(&mut self.entries[index].1),
                _ => index = self.next(index),
            }
        }
    }

    #[cold]
    fn grow(&mut self) {
        let old = std::mem::replace(self, Self::with_entries(self.entries.len() * 2));
        for (key, value) in old.iter() {
            self.insert_new(key, value);
        }
    }

    /// Takes the key's value out if `is_done`, which may change it, says so.
    #[inline(always)]
    pub fn remove_if(&mut self, key: u64, is_done: impl FnOnce(&mut V) -> bool) -> Option<V> {
        let mut index = self.home(key);
        loop {
            let next = self.next(index);
            match &mut self.entries[index] {
                (0, _) => return None,
                (found, value) if *found == key => {
                    let value = is_done(value).then_some(*value)?;
                    *found = 0;
                    self.close_gap(index, next);
                    self.room += 1;
                    return Some(value);
                }
                _ => index = next,
            }
        }
    }

    /// Moves up the entries that a new vacancy would cut off from their homes.
    #[inline(always)]
    fn close_gap(&mut self, mut gap: usize, mut index: usize) {
        while self.entries[index].0 != 0 {
            let home = self.home(self.entries[index].0);
            let mask = self.entries.len() - 1;
            if home != index && index.wrapping_sub(home) & mask >= index.wrapping_sub(gap) & mask {
                self.entries[gap] = self.entries[index];
                self.entries[index].0 = 0;
                gap = index;
            }
            index = self.next(index);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, V)> {
        self.entries.iter().copied().filter(|(key, _)| *key != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};
    use std::collections::BTreeMap;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn agrees_with_a_standard_map(
            keys in prop::collection::vec(1..u64::MAX, 1..200),
            steps in prop::collection::vec(any::<(usize, Option<u32>)>(), 1..1000),
        ) {
            let (mut table, mut model) = (Table::default(), BTreeMap::new());
            for (pick, value) in steps {
                let key = keys[pick % keys.len()];
                if let Some(value) = value {
                    let old = table.insert_new(key, value).map(|old| std::mem::replace(old, value));
                    prop_assert_eq!(old, model.insert(key, value));
                } else {
                    prop_assert_eq!(table.remove_if(key, |_| true), model.remove(&key));
                }
            }
            prop_assert_eq!(table.remove_if(0, |_| true), None);
            prop_assert_eq!(table.iter().collect::<BTreeMap<_, _>>(), model);
        }
    }
}
