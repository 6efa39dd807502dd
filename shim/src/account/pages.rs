//! Which of the driver's pages a set of address ranges touches.

use gpushare_protocol::PAGE;
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;

/// The driver's alignment, so the least that a range takes of a page.
const GRAIN: u64 = 512;
const CLASS_SHIFT: u32 = 48;

/// Only a range's first and last page can be shared, so only those are recorded, with the bytes in
/// use. Each `class` (a device and a kind of memory) is counted apart: the driver may give a freed
/// page to another device before the shim has noted the free.
#[derive(Default)]
pub struct Pages(FxHashMap<u64, u64>);

/// Calls `part` with the key and the bytes of each page that the range covers in part, and gives
/// the bytes of those that it covers whole.
#[inline(always)]
fn split(class: u64, start: u64, size: u64, mut part: impl FnMut(u64, u64)) -> u64 {
    let mut part = |address: u64, bytes: u64| {
        part(
            (class << CLASS_SHIFT) | (address / PAGE),
            bytes.next_multiple_of(GRAIN),
        );
    };
    let head = size.min(start.wrapping_neg() % PAGE);
    let tail = (size - head) % PAGE;
    if head > 0 {
        part(start, head);
    }
    if tail > 0 {
        part(start.wrapping_add(size - tail), tail);
    }
    size - head - tail
}

impl Pages {
    /// Records a range, and gives the bytes of the pages that it is the first to touch.
    #[inline]
    pub fn add(&mut self, class: u64, start: u64, size: u64) -> u64 {
        let mut fresh = 0;
        let whole = split(class, start, size, |page, bytes| {
            let used = self.0.entry(page).or_insert(0);
            fresh += if *used == 0 { PAGE } else { 0 };
            *used += bytes;
        });
        whole + fresh
    }

    /// Forgets a range, and gives the bytes of the pages that it was the last to touch.
    #[inline]
    pub fn remove(&mut self, class: u64, start: u64, size: u64) -> u64 {
        let mut emptied = 0;
        let whole = split(class, start, size, |page, bytes| {
            if let Entry::Occupied(mut used) = self.0.entry(page) {
                *used.get_mut() -= bytes;
                if *used.get() == 0 {
                    used.remove();
                    emptied += PAGE;
                }
            }
        });
        whole + emptied
    }

    /// Whether a page that is already counted might have room for `bytes`.
    pub fn has_room(&self, class: u64, bytes: u64) -> bool {
        self.0
            .iter()
            .any(|(page, used)| page >> CLASS_SHIFT == class && used + bytes <= PAGE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};
    use std::collections::BTreeSet;

    fn touched(ranges: &[(u64, u64)]) -> u64 {
        let pages = ranges
            .iter()
            .flat_map(|(start, size)| start / PAGE..=(start + size - 1) / PAGE);
        pages.collect::<BTreeSet<_>>().len() as u64 * PAGE
    }

    fn length() -> impl Strategy<Value = u64> {
        prop_oneof![
            1..4096u64,
            1..3 * PAGE,
            (1..4u64).prop_map(|pages| pages * PAGE)
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn count_is_the_distinct_pages_of_the_live_ranges(
            steps in prop::collection::vec((length(), any::<bool>(), any::<Option<usize>>()), 1..60)
        ) {
            let (mut pages, mut live, mut next, mut count) = (Pages::default(), vec![], PAGE, 0);
            for (size, on_a_new_page, free) in steps {
                let start = next.next_multiple_of(if on_a_new_page { PAGE } else { GRAIN });
                next = start + size;
                count += pages.add(3, start, size);
                live.push((start, size));
                prop_assert_eq!(count, touched(&live));
                if let Some(index) = free {
                    let (start, size) = live.swap_remove(index % live.len());
                    count -= pages.remove(3, start, size);
                    prop_assert_eq!(count, touched(&live));
                }
            }
        }
    }
}
