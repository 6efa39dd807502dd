//! Calls that were let through under a promise which has been lowered since.
//!
//! NVML does not show their memory yet, so it is added to the reading until they have ended. Only
//! the app's word says that there is one, which therefore counts up to the former promise at most.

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
    asked: u64,
}

impl Bids {
    pub fn watch(&mut self, lowered: &[Lowered]) {
        for Lowered { app, gpu, former } in lowered {
            let watched = self.0.entry((app.clone(), *gpu)).or_default();
            watched.former = watched.former.max(*former);
        }
    }

    /// Notes what is being asked for, and forgets the apps that ask for nothing. Says whether
    /// there were such, since an earlier reading of NVML may lack what they took.
    pub fn read(&mut self, apps: &Apps) -> bool {
        let before = self.0.len();
        self.0.retain(|(id, gpu), watched| {
            watched.asked = apps.get(id).map_or(0, |app| app.bids(*gpu));
            watched.asked > 0
        });
        self.0.len() < before
    }

    /// `usage` is that of `apps`.
    pub fn add_to(&self, usage: &mut Usage, apps: &Apps) {
        for ((id, gpu), watched) in &self.0 {
            let holdings = apps.keys().zip(&mut usage.apps).find(|(it, _)| *it == id);
            let holding = holdings.and_then(|(_, all)| all.iter_mut().find(|(it, _)| it == gpu));
            let card = usage.gpus.iter_mut().find(|it| it.gpu == Some(*gpu));
            if let Some(((_, holding), card)) = holding.zip(card) {
                let more = (watched.asked).min(watched.former.saturating_sub(holding.resident));
                holding.resident += more;
                card.reading.occupied = card.reading.occupied.saturating_add(more);
            }
        }
    }
}
