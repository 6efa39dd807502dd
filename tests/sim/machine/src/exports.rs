//! The names that the two libraries export, which number the call counters and faults.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    let lists = concat!(
        include_str!("../exports/cuda.txt"),
        include_str!("../exports/nvml.txt")
    );
    lists
        .lines()
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.split(' ').next())
}

/// A name without its version and stream suffixes.
pub fn base_name(export: &str) -> &str {
    export.split_once('_').map_or(export, |(base, _)| base)
}

/// An exported function, which finds its number on first use.
pub struct Export {
    name: &'static str,
    index: AtomicUsize,
}

impl Export {
    pub const fn new(name: &'static str) -> Self {
        Self {
            name,
            index: AtomicUsize::new(usize::MAX),
        }
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    pub(crate) fn index(&self) -> usize {
        if self.index.load(Relaxed) == usize::MAX {
            let index = names().position(|name| name == self.name);
            self.index
                .store(index.expect("every export is in its list"), Relaxed);
        }
        self.index.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_export_has_a_counter() {
        assert!(super::names().count() <= crate::state::MAX_EXPORTS);
    }
}
