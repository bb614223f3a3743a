//! What the whole process holds of one GPU, however many times it was opened.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use crate::driver::{Gpu, Peer};
use crate::sync::lock;

static CARDS: Mutex<Vec<(Peer, Weak<Card>)>> = Mutex::new(Vec::new());

#[derive(Default)]
pub(super) struct Card(AtomicUsize);

impl Card {
    pub fn of(gpu: &Gpu) -> Arc<Self> {
        let (mut cards, peer) = (lock(&CARDS), gpu.peer());
        cards.retain(|(_, card)| card.strong_count() > 0);
        cards.iter().filter(|(known, _)| *known == peer).find_map(|(_, card)| card.upgrade()).unwrap_or_else(|| {
            let card = Arc::default();
            cards.push((peer, Arc::downgrade(&card)));
            card
        })
    }

    pub fn held(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// Counts `bytes` more, unless that would pass `limit`.
    pub fn claim(&self, bytes: usize, limit: usize) -> bool {
        self.0.fetch_update(Relaxed, Relaxed, |held| held.checked_add(bytes).filter(|&sum| sum <= limit)).is_ok()
    }

    pub fn give_back(&self, bytes: usize) {
        self.0.fetch_sub(bytes, Relaxed);
    }
}
