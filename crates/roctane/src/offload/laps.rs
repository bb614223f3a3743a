//! Sees a model repeat, and gives it the card.
//!
//! When a weight has to be streamed a second time, all that was used since the first is one lap of a loop, and every
//! other weight is idle. A model that runs once, such as a text encoder, so displaces nothing.

use std::sync::Arc;

use super::residency::{Need, choose, ring_size};
use super::shelf::{Entry, Id, Shelf, rank};
use crate::context::Context;
use crate::size::GIB;
use crate::sync::lock;
use crate::{ByteSize, Result};

/// The record of uses starts again when it is this long. No model's lap is.
const MOST_USES: usize = 1 << 16;
/// Until the working memory has been measured, a sixteenth of the card is left for it, up to this.
const MOST_GUESSED_WORK: usize = GIB;

/// Time here is a count of the uses of weights.
#[derive(Default)]
pub(super) struct Laps {
    /// The uses since `start`, which is when the last lap ended.
    uses: Vec<Id>,
    start: u64,
    last_lap_start: u64,
    /// The most working memory that any lap has used since the cache was last released.
    most_work: usize,
}

impl Laps {
    pub fn now(&self) -> u64 {
        self.start + self.uses.len() as u64
    }

    pub fn note_use(&mut self, id: Id) -> u64 {
        if self.uses.len() == MOST_USES {
            self.restart();
        }
        self.uses.push(id);
        self.now() - 1
    }

    /// Whether a whole lap has run since `moment`.
    pub fn has_passed_over(&self, moment: u64) -> bool {
        moment < self.last_lap_start
    }

    fn restart(&mut self) {
        self.start = self.now();
        self.uses.clear();
    }

    /// Ends the lap that began at `moment`. The result is its weights in order, and how often each was used.
    fn end(&mut self, moment: u64) -> Option<Vec<(Id, usize)>> {
        let (mut lap, mut places) = (Vec::new(), std::collections::HashMap::new());
        for &id in &self.uses[moment.checked_sub(self.start)? as usize..] {
            let place = *places.entry(id).or_insert(lap.len());
            lap.extend((place == lap.len()).then_some((id, 0)));
            lap[place].1 += 1;
        }
        self.last_lap_start = moment;
        self.restart();
        Some(lap)
    }
}

/// Moving weights only saves time. If it fails, a weight that is affected says so when it is used.
fn tolerate(outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!(%error, "weights could not be moved onto the card");
    }
}

impl Shelf {
    /// Moves weights, if the need to stream this one shows a reason to.
    pub fn rearrange(&mut self, context: &Arc<Context>, id: Id) {
        if let Some(lap) = self.entry(id).missed.and_then(|moment| self.laps.end(moment)) {
            tolerate(self.arrange_for(context, lap));
        } else if !self.entry(id).was_in_last_lap {
            self.fill(context, Some(id));
        }
    }

    /// Gives the room that is free to `first`, and to the weights that have not been used yet. None is displaced.
    pub fn fill(&mut self, context: &Arc<Context>, first: Option<Id>) {
        let is_new = |entry: &Entry| entry.resident.is_none() && entry.used.is_none();
        let new = self.entries.iter().filter(|&(&id, entry)| is_new(entry) && Some(id) != first);
        let mut ids: Vec<_> = new.map(|(&id, _)| id).collect();
        ids.sort_unstable_by_key(|&id| rank(id));
        ids.splice(..0, first);
        if ids.is_empty() {
            return;
        }
        tolerate(free_beside(context, (self.ceiling / 16).min(MOST_GUESSED_WORK)).and_then(|mut free| {
            if ids.iter().map(|id| self.entries[id].len).sum::<usize>() > free {
                free = free.saturating_sub(self.missing_ring());
            }
            ids.retain(|id| {
                let entry = &self.entries[id];
                (entry.len <= free && entry.is_safe_on_host()).then(|| free -= entry.len).is_some()
            });
            ids.sort_by_key(|id| self.entries[id].origin.as_ref().map(|origin| origin.position()));
            self.promote(context, ids)
        }));
    }

    fn arrange_for(&mut self, context: &Arc<Context>, mut lap: Vec<(Id, usize)>) -> Result<()> {
        lap.retain(|(id, _)| self.entries.contains_key(id));
        let known = lap.iter().filter(|(id, _)| self.entries[id].was_in_last_lap).count();
        self.entries.values_mut().for_each(|entry| entry.was_in_last_lap = false);
        lap.iter().for_each(|&(id, _)| self.entry(id).was_in_last_lap = true);
        let work = lock(&context.memory).take_most_in_use();
        self.laps.most_work = self.laps.most_work.max(work);
        // The loop has resumed after other models ran. Should they belong to it, the next lap will have them too.
        if (1..lap.len()).contains(&known) {
            return Ok(());
        }
        // The cache of an earlier job, such as a decode, would take room that this one could use.
        if 2 * work + self.ceiling / 64 < self.laps.most_work {
            self.laps.most_work = work;
            lock(&context.memory).release_cache();
        }

        // A weight that is lent stays where it is.
        lap.retain(|(id, _)| self.entries[id].resident.is_none() || self.entries[id].can_leave());
        let need = |&(id, uses): &(Id, usize)| {
            let Entry { len, rows, ref resident, .. } = self.entries[&id];
            Need { bytes: len, uses, rows, is_resident: resident.is_some() }
        };
        let needs: Vec<_> = lap.iter().map(need).collect();
        let work = work + work / 8;
        let room = free_beside(context, work)? + self.bytes(Entry::can_leave) + self.ring_len();
        let ring = match (ring_size(needs.iter().map(|need| need.bytes), self.ceiling), self.ring_len()) {
            _ if needs.iter().map(|need| need.bytes).sum::<usize>() <= room => 0,
            (wanted, open) if (wanted * 2 / 3..wanted * 2).contains(&open) => open,
            (wanted, _) => wanted,
        };
        let stays = choose(&needs, room.saturating_sub(ring), ring);
        let those = |stay: bool| lap.iter().zip(&stays).filter(move |pair| *pair.1 == stay).map(|(&(id, _), _)| id);
        let (staying, streamed): (Vec<_>, Vec<_>) = (those(true).collect(), those(false).collect());
        self.settle(context, staying, &streamed, work, ring)
    }

    fn settle(
        &mut self,
        context: &Arc<Context>,
        mut staying: Vec<Id>,
        streamed: &[Id],
        work: usize,
        ring: usize,
    ) -> Result<()> {
        self.pin_for_streaming(context, streamed)?;
        for &id in streamed {
            if self.entry(id).resident.is_some() {
                self.demote(context, id)?;
            }
        }
        staying.retain(|id| self.entries[id].resident.is_none());
        if staying.is_empty() && ring == self.ring_len() {
            return Ok(());
        }
        self.ring.take_if(|open| open.len() != ring);
        let arriving: usize = staying.iter().map(|id| self.entries[id].len).sum();
        tracing::debug!(arriving = %ByteSize(arriving), streamed = streamed.len(), "gave the card to a model that repeats");
        let needed = arriving + ring - self.ring_len();
        while free_beside(context, work)? < needed && self.demote_one(context, |entry| !entry.was_in_last_lap)? {}
        self.open_ring(context, ring)?;
        self.promote(context, staying)
    }
}

/// The room on the card once working memory has grown to `work`.
fn free_beside(context: &Context, work: usize) -> Result<usize> {
    let memory = lock(&context.memory);
    Ok(memory.card_room()?.saturating_sub(work.saturating_sub(memory.stats().reserved)))
}
