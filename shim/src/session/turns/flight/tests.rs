use super::*;
use crate::{process::forever, session::turns::chute::Load};

impl Default for Flight {
    fn default() -> Self {
        Self::new(forever(Chutes::default()))
    }
}

const LANE: LaneId = LaneId {
    context: 1,
    stream: 7,
    thread: 0,
};

/// Submits until the queue is full, with events numbered from 1, and gives their count.
fn fill(flight: &mut Flight, now: Micros) -> Handle {
    let mut count = 0;
    while flight.queue(LANE, now) != Queue::Full {
        count += 1;
        let submission = Submission {
            event: Some(count),
            ..flight.begin(1, Shape::of(0), now)
        };
        flight.end(LANE, submission, true, now);
    }
    count
}

#[test]
fn the_queue_is_bounded_by_time_once_lengths_are_known() {
    let mut flight = Flight::default();
    assert_eq!(fill(&mut flight, 0), 3);
    flight.poll(60, true, |_| true);
    assert_eq!(fill(&mut flight, 60), 150);
}

/// A flight that has timed launches at `length`, has 200 events, and one launch under way.
fn warmed_up(length: Micros) -> Flight {
    let mut flight = Flight::default();
    flight.chutes.lengths.learn(Shape::of(0), length);
    flight.spare.extend((1..=200).map(|event| (1, event)));
    launch(&mut flight, LANE);
    flight
}

fn launch(flight: &mut Flight, lane: LaneId) {
    let submission = flight.begin(1, Shape::of(0), 0);
    flight.end(lane, submission, true, 0);
}

/// Launches until the chute is shut, and gives the count.
fn slide(chutes: &Chutes, lane: LaneId) -> usize {
    let once = || Some(chutes.mark(chutes.open_to(lane)?, lane, Shape::of(0), |_| true));
    std::iter::from_fn(once).inspect(|it| assert!(it)).count()
}

#[test]
fn a_chute_takes_what_the_queue_would_and_no_more_than_its_stock() {
    let mut flight = warmed_up(100);
    assert_eq!(slide(flight.chutes, LANE), 29);
    assert!(flight.queue(LANE, 0) == Queue::Full);
    assert_eq!(slide(warmed_up(1).chutes, LANE), STOCK);
}

#[test]
fn work_in_a_chute_counts_until_it_is_reached() {
    let mut flight = warmed_up(100);
    slide(flight.chutes, LANE);
    flight.poll(500, true, |event| event == 200);
    assert!(flight.has_work());
    flight.poll(3000, true, |_| true);
    assert_eq!((flight.has_work(), flight.busy), (false, 3000));
    assert_eq!(flight.chutes.open_to(LANE), None);
}

#[test]
fn a_lane_is_not_retired_under_a_launch_and_a_late_launch_is_turned_back() {
    let mut flight = warmed_up(100);
    let (chutes, shape) = (flight.chutes, Shape::of(0));
    let index = chutes.open_to(LANE).unwrap_or(CHUTES);
    assert!(chutes.mark(index, LANE, shape, |_| {
        flight.poll(100, true, |_| true);
        flight.has_work()
    }));
    flight.poll(150, true, |_| false);
    assert!(flight.has_work());
    flight.poll(200, true, |_| true);
    assert!(!chutes.mark(index, LANE, shape, |_| true));
}

#[test]
fn chutes_pass_to_new_streams_and_keep_no_event_of_an_ended_context() {
    let mut flight = warmed_up(100);
    for stream in 100..100 + 2 * CHUTES {
        flight.poll(0, true, |_| true);
        flight.spare.extend((0..10).map(|event| (1, event)));
        launch(&mut flight, LaneId { stream, ..LANE });
        assert!(slide(flight.chutes, LaneId { stream, ..LANE }) > 0);
    }
    flight.forget(&|context| context == 1);
    for index in 0..CHUTES {
        let left = |load: &mut Load| load.events.len() + load.markers.len();
        assert_eq!(flight.chutes.visit(index, left), Some(0));
    }
}

#[test]
fn only_time_with_work_counts_as_busy() {
    let mut flight = Flight::default();
    fill(&mut flight, 1000);
    flight.poll(2000, false, |event| event == 1);
    flight.poll(2400, false, |_| true);
    flight.poll(9000, false, |_| true);
    assert_eq!(
        flight.activity(9000),
        Activity {
            busy_us: 1200,
            ..Default::default()
        }
    );
}

#[test]
fn overdue_work_is_stuck_until_it_drains_and_lets_ever_more_through() {
    let mut flight = Flight::default();
    fill(&mut flight, 0);
    flight.poll(STUCK_UNKNOWN, false, |_| false);
    assert!(!flight.is_stuck(STUCK_UNKNOWN) && !flight.last_resort(LANE, STUCK_UNKNOWN));

    let later = STUCK_UNKNOWN + 3 * LAST_RESORT;
    flight.poll(later, false, |_| false);
    assert_eq!(
        (0..99).filter(|_| flight.last_resort(LANE, later)).count(),
        7
    );
    flight.poll(later, false, |event| event == 1);
    assert!(flight.is_stuck(later));
    flight.poll(later, false, |_| true);
    assert!(!flight.is_stuck(later));
}
