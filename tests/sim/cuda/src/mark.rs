//! Points in the progress of a process's work.

use gpusim::timeline::Place;

/// Reached when its time has come and its queues have got to their places. Where GPU time is not
/// contended, the end of work is known when it is submitted, and a mark has only a time.
#[derive(Clone, Default)]
pub struct Mark {
    pub time: u64,
    /// At most one for each queue.
    pub places: Vec<Place>,
}

impl Mark {
    pub fn at(time: u64) -> Self {
        Self {
            time,
            places: Vec::new(),
        }
    }

    pub fn of(place: Place) -> Self {
        Self {
            time: 0,
            places: vec![place],
        }
    }

    /// Moves it on so that it includes `other`.
    pub fn join(&mut self, other: &Self) {
        self.time = self.time.max(other.time);
        for place in &other.places {
            self.include(*place);
        }
    }

    /// Returns whether that moved it.
    pub fn include(&mut self, place: Place) -> bool {
        match self.places.iter_mut().find(|it| it.queue == place.queue) {
            Some(own) if own.count >= place.count => return false,
            Some(own) => *own = place,
            None => self.places.push(place),
        }
        true
    }
}
