//! The terms that go into segments, and those that are found there.

use crate::app::{App, AppId, Phase, Term, at_most};
use crate::trial::{Fit, Trial};
use crate::{Mode, Node, gpu::Gpu, ledger::Ledger};
use gpushare_protocol::segment::{Access, Quota};
use gpushare_protocol::{settings::MAX_SIZE, uuid::Uuid};
use std::{cell::LazyCell, ops::RangeBounds};

impl Node {
    /// Calls `publish` with the terms and placement of each running app among `ids`. A GPU that it
    /// could not enter now is closed, since these terms are all that holds while the daemon is away.
    pub fn terms(
        &self,
        ids: impl RangeBounds<AppId>,
        mut publish: impl FnMut(&AppId, &[Term], &[Uuid]),
    ) {
        let ledger = LazyCell::new(|| Ledger::of(self));
        let mut terms = Vec::new();
        for (id, app) in self.apps.range(ids) {
            let Some(run) = app.run.as_ref().filter(|run| run.phase == Phase::Seated) else {
                continue;
            };
            let limited = self.limit(id.uid).is_some() || app.minimum().is_some();
            let mut trial = None;
            terms.clear();
            terms.extend(run.seats.iter().map(|seat| {
                let has_rules = |gpu: &&Gpu| limited || gpu.mode() != Mode::TimeSlicing;
                let (quota, access) = if seat.bound {
                    (seat.quota, Access::Bound)
                } else if app.is_barred(seat.gpu) {
                    (seat.quota, Access::Closed)
                } else if let Some(gpu) = self.gpu(seat.gpu).filter(has_rules) {
                    let trial = trial.get_or_insert_with(|| Trial::new(self, &ledger, id));
                    match trial.offer(app, gpu, seat.quota, Fit::ByMode) {
                        Ok(quota) => (quota, Access::Unbound),
                        Err(_) => (seat.quota, Access::Closed),
                    }
                } else {
                    (seat.quota, Access::Unbound)
                };
                Term {
                    gpu: seat.gpu,
                    quota,
                    access,
                }
            }));
            publish(id, &terms, &run.placement);
        }
    }

    /// Takes in what an app's segment says that this node did not put there: an earlier daemon's
    /// terms, or those that the app gave itself while no daemon answered.
    ///
    /// The app is running, so it is not refused, even where a mode would have kept it out. But
    /// nothing that the node has decided is undone, and an admin's limits apply. `used` gives what
    /// the app holds on a GPU.
    pub fn adopt(
        &mut self,
        id: &AppId,
        found: &[Term],
        placement: &[Uuid],
        used: impl Fn(Uuid) -> u64,
    ) {
        let Some(mut app) = self
            .apps
            .get(id)
            .filter(|app| app.run.is_some())
            .map(|app| App::clone(app))
        else {
            return;
        };
        // The table is empty until the app has been admitted, or has gone on without an answer.
        if app.phase() < Some(Phase::Seated) && !found.is_empty() {
            let run = app.run.get_or_insert_default();
            (run.phase, run.placement) = (Phase::Seated, placement.to_vec());
        }
        let trial = LazyCell::new(|| Trial::new(self, &Ledger::of(self), id));
        for (position, term) in found.iter().enumerate() {
            let Some(gpu) = self.gpu(term.gpu) else {
                continue;
            };
            let known = app
                .seat(term.gpu)
                .is_some_and(|seat| seat.quota != Quota::Unset);
            app.see(gpu, position);
            let Some(mut seat) = app.seat(term.gpu).copied() else {
                continue;
            };
            // No daemon reserves more than a card has, and nobody asks for more than any card has.
            let most = if gpu.mode() == Mode::MemorySlicing {
                gpu.card.usable
            } else {
                MAX_SIZE
            };
            if !known && term.quota != Quota::Unset && term.quota.bytes() <= Some(most) {
                seat.quota = at_most(term.quota, app.run_cap(gpu, position));
            }
            if term.access == Access::Bound && !seat.bound && !app.is_barred(term.gpu) {
                seat.holding.used = used(term.gpu).min(gpu.card.usable);
                seat.quota = trial.adopted_quota(&app, gpu, seat.quota, seat.holding.used);
                seat.bound = true;
                // The segment has its first process's minimum, and another may have been admitted.
                let own = &mut app.run.get_or_insert_default().request.min_memory;
                own.take_if(|least| {
                    seat.quota
                        .bytes()
                        .is_some_and(|quota| Some(quota) < gpu.bytes(Some(*least)))
                });
            }
            if let Some(place) = app.seat_mut(term.gpu) {
                *place = seat;
            }
        }
        self.commit(id, app);
    }
}

impl Trial<'_> {
    /// The quota of an app that is found on `gpu` with `quota`, holding `used`.
    fn adopted_quota(&self, app: &App, gpu: &Gpu, quota: Quota, used: u64) -> Quota {
        let quota = match self.quota(app, gpu, quota) {
            Ok(Quota::Bytes(given)) if quota.bytes().is_none() => Quota::Bytes(given.max(used)),
            _ => quota,
        };
        let left = self
            .allowance(app, &[gpu.uuid()])
            .map(|left| left.max(used));
        at_most(
            quota,
            left.filter(|left| quota.bytes().is_none() || *left < gpu.card.usable),
        )
    }
}
