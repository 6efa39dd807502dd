//! What this process holds on each device, and the one place where that is published.

use super::{Bid, Device, pages::Pages};
use crate::driver::types::Handle;
use crate::{process::lock, session::Session};
use gpushare_protocol::{MAX_GPUS, PAGE};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;

/// The count for one device.
#[derive(Clone, Copy, Default)]
pub struct Books {
    /// Memory on the card whose size the calls show.
    pub counted: u64,
    /// Managed memory, which NVML's figure for a process leaves out.
    pub managed: u64,
    /// All else: NVML's figure less `counted`, or an estimate where there is no figure.
    pub unseen: u64,
    /// Whether the last reading had a figure, so that `unseen` corrects itself.
    pub metered: bool,
    /// The live contexts that the shim knows of.
    pub contexts: u32,
    /// Bytes that calls now under way may be giving back.
    pub changing: u64,
    /// Grows, and wraps, by at least the size of every change. With `changing` and the open bids
    /// it bounds how far a reading taken beside other threads can be off.
    pub churn: u64,
}

impl Books {
    #[inline]
    pub fn held(&self) -> u64 {
        self.counted + self.managed + self.unseen
    }

    #[inline]
    pub fn column(&mut self, managed: bool) -> &mut u64 {
        if managed {
            &mut self.managed
        } else {
            &mut self.counted
        }
    }

    /// Stops counting bytes that may outlive the call that let go of them. They stay charged until
    /// NVML shows that they have gone; with no figure from NVML they are refunded now.
    pub fn hand_over(&mut self, managed: bool, bytes: u64) {
        *self.column(managed) -= bytes;
        if self.metered && !managed {
            self.unseen += bytes;
        }
    }
}

/// A plain, pitched or managed allocation.
#[derive(Clone, Copy)]
pub struct Block {
    pub size: u64,
    pub context: Handle,
    pub ordinal: u8,
    pub managed: bool,
}

impl Block {
    #[inline]
    fn class(&self) -> u64 {
        u64::from(self.ordinal) << 1 | u64::from(self.managed)
    }

    /// At least the bytes of the pages that it touches.
    #[inline]
    fn span(&self) -> u64 {
        self.size + 2 * PAGE
    }
}

#[derive(Default)]
pub struct Ledger {
    books: [Books; MAX_GPUS],
    blocks: FxHashMap<u64, Block>,
    pages: Pages,
}

impl Ledger {
    #[inline]
    pub fn books(&mut self, device: &Device) -> &mut Books {
        &mut self.books[device.ordinal as usize % MAX_GPUS]
    }

    /// Changes the books, turns the bid into whatever they grew by, and publishes the result.
    /// `true` if they grew by more than the bid, so that the quota has yet to be checked.
    #[inline(always)]
    pub fn post(
        &mut self,
        device: &Device,
        bid: Option<Bid>,
        change: impl FnOnce(&mut Books),
    ) -> bool {
        let bid = bid.map_or(0, Bid::spend);
        let books = self.books(device);
        let before = books.held();
        change(books);
        let (after, claimed) = (books.held(), before + bid);
        books.churn = books.churn.wrapping_add(after.abs_diff(before));
        device.figures.set_held(after);
        if after > claimed {
            device.figures.force(after - claimed);
        } else if after < claimed {
            device.figures.release(claimed - after);
        }
        after > claimed
    }

    /// Warns readings that other threads take of a call that may give back up to `bytes`.
    pub fn begin_change(&mut self, device: &Device, bytes: u64) {
        self.books(device).changing += bytes;
    }

    pub fn end_change(&mut self, device: &Device, bytes: u64) {
        let books = self.books(device);
        books.changing -= bytes;
        books.churn = books.churn.wrapping_add(bytes);
    }

    /// Records a new block; `true` as for [`Self::post`].
    #[inline(always)]
    pub fn add(&mut self, devices: &[Device], address: u64, block: Block, bid: Bid) -> bool {
        if let Some(stale) = self.blocks.insert(address, block) {
            self.drop_stale(devices, address, stale);
        }
        let taken = self.pages.add(block.class(), address, block.size);
        let device = &devices[usize::from(block.ordinal)];
        self.post(device, Some(bid), |books| {
            *books.column(block.managed) += taken
        })
    }

    /// The driver has reused the address, so the block there has gone, with its context perhaps.
    #[cold]
    fn drop_stale(&mut self, devices: &[Device], address: u64, block: Block) {
        self.refund(&devices[usize::from(block.ordinal)], address, block, true);
    }

    /// Takes a block out before the driver frees it, after which another thread may be given its
    /// address. It stays charged until [`Self::end_free`].
    #[inline(always)]
    pub fn begin_free(&mut self, address: u64) -> Option<Block> {
        let block = self.blocks.remove(&address)?;
        self.books[usize::from(block.ordinal) % MAX_GPUS].changing += block.span();
        Some(block)
    }

    /// `gone` is `None` if the driver refused, else whether the memory is back already.
    #[inline(always)]
    pub fn end_free(&mut self, device: &Device, address: u64, block: Block, gone: Option<bool>) {
        self.books(device).changing -= block.span();
        match gone {
            Some(gone) => self.refund(device, address, block, gone),
            None => self.put_back(device, address, block),
        }
    }

    #[cold]
    fn put_back(&mut self, device: &Device, address: u64, block: Block) {
        match self.blocks.entry(address) {
            Entry::Vacant(vacant) => _ = vacant.insert(block),
            Entry::Occupied(_) => self.refund(device, address, block, true),
        }
    }

    #[inline(always)]
    fn refund(&mut self, device: &Device, address: u64, block: Block, gone: bool) {
        let bytes = self.pages.remove(block.class(), address, block.size);
        if bytes > 0 {
            self.post(device, None, |books| match gone {
                true => *books.column(block.managed) -= bytes,
                false => books.hand_over(block.managed, bytes),
            });
        }
    }

    /// Refunds the blocks of a destroyed context.
    pub fn purge(&mut self, device: &Device, went_with_it: impl Fn(Handle) -> bool) {
        let is_gone = |_: &u64, block: &mut Block| {
            i32::from(block.ordinal) == device.ordinal && went_with_it(block.context)
        };
        for (address, block) in self.blocks.extract_if(is_gone).collect::<Vec<_>>() {
            self.refund(device, address, block, true);
        }
    }

    /// The least that a new block can take: its last piece may fit in a page already paid for.
    pub fn least_for(&self, block: &Block) -> u64 {
        let piece = block.size % PAGE;
        let shares = piece == 0 || self.pages.has_room(block.class(), piece);
        (block.size - piece).saturating_add(if shares { 0 } else { PAGE })
    }
}

impl Session {
    /// Runs a driver call that may give back up to `bytes`.
    pub fn changing<T>(&self, device: &Device, bytes: u64, work: impl FnOnce() -> T) -> T {
        lock(&self.ledger).begin_change(device, bytes);
        let result = work();
        lock(&self.ledger).end_change(device, bytes);
        result
    }
}
