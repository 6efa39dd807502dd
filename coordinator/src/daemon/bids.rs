//! Calls that were let through under a promise which has been lowered since.
//!
//! NVML does not show their memory yet, so it is added to the reading until one has been taken after
//! their end. Only the app's word says that there is such a call, which therefore counts up to the
//! former promise at most.

use super::{attachment::Attachment, usage::Usage};
use gpushare_policy::{AppId, Lowered};
use gpushare_protocol::uuid::Uuid;
use std::collections::BTreeMap;

type Apps = BTreeMap<AppId, Attachment>;

#[derive(Default)]
pub struct Bids(BTreeMap<(AppId, Uuid), Watched>);

#[derive(Default)]
struct Watched {
    former: u64,
    held: u64,
    asked: u64,
}

impl Bids {
    pub fn watch(&mut self, lowered: &[Lowered]) {
        for Lowered { app, gpu, former } in lowered {
            let watched = self.0.entry((app.clone(), *gpu)).or_default();
            watched.former = watched.former.max(*former);
        }
    }

    /// Notes what is being asked for. Says whether some app asks for nothing, since an earlier
    /// reading of NVML may lack what it took.
    pub fn read(&mut self, apps: &Apps) -> bool {
        for ((id, gpu), watched) in &mut self.0 {
            // In this order, a call that ends in between is counted twice, and not missed.
            watched.asked = apps.get(id).map_or(0, |app| app.bids(*gpu));
            watched.held = apps.get(id).map_or(0, |app| app.held(*gpu));
        }
        self.0.values().any(|watched| watched.asked == 0)
    }

    /// For when NVML has been read since [`Self::read`].
    pub fn forget_ended(&mut self) {
        self.0.retain(|_, watched| watched.asked > 0);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `usage` is that of `apps`.
    pub fn add_to(&self, usage: &mut Usage, apps: &Apps) {
        for ((id, gpu), watched) in &self.0 {
            let holdings = apps.keys().zip(&mut usage.apps).find(|(it, _)| *it == id);
            let holding = holdings.and_then(|(_, all)| all.iter_mut().find(|(it, _)| it == gpu));
            let card = usage.gpus.iter_mut().find(|it| it.gpu == Some(*gpu));
            if let Some(((_, holding), card)) = holding.zip(card) {
                let most = (watched.held.saturating_add(watched.asked)).min(watched.former);
                // For a process that the reading lacks, `resident` is the app's word, bids and all.
                let unseen = most.saturating_sub(holding.resident.min(watched.held));
                let more = unseen.max(card.unconfirmed.min(most));
                holding.resident = holding.resident.max(most);
                card.reading.occupied = card.reading.occupied.saturating_add(more);
            }
        }
    }
}
