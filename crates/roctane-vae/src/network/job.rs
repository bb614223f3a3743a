//! Carries out a schedule on stills. The same code is rehearsed and run, whole or in tiles.

use std::collections::BTreeMap;
use std::ops::Range;

use roctane::{KeyValues, Moments, Norm, Tensor};

use super::ends::{Region, crop};
use super::pace::Pace;
use super::piece::{Piece, scheduled};
use super::step::{Operands, Places, Runner, normed, tokens};
use crate::Result;
use crate::graph::{Op, Value};
use crate::tiling::{Area, Goal, Pass, Schedule, overwritten, tiles};

/// What lasts from one pass to the next.
struct Kept {
    images: Range<usize>,
    /// The checkpoint, and the values that are pending there.
    values: BTreeMap<Value, Piece>,
    /// By step, from the checkpoint on.
    norms: Vec<Option<Norm>>,
    keys: Option<KeyValues>,
}

/// What the last step of a tile is asked for.
#[derive(Default)]
struct Wanted {
    place: Option<Tensor>,
    moment_groups: Option<usize>,
}

impl Runner<'_, '_, '_> {
    pub fn run_stills(mut self, schedule: &Schedule) -> Result<()> {
        let (batch, group) = (self.port.shapes.input[0], schedule.images);
        let groups = batch / group;
        self.device.repeat_in_plan(groups, |index| self.run_group(schedule, index * group..(index + 1) * group))?;
        if groups * group < batch {
            self.run_group(schedule, groups * group..batch)?;
        }
        self.pace.as_mut().map_or(Ok(()), Pace::finish)
    }

    fn run_group(&mut self, schedule: &Schedule, images: Range<usize>) -> Result<()> {
        let norms = vec![None; self.geometry.network.steps.len()];
        let mut kept = Kept { images, values: BTreeMap::new(), norms, keys: None };
        schedule.passes.iter().try_for_each(|pass| match pass.goal {
            Goal::Moments => self.sweep(&mut kept, pass, None),
            Goal::Keys => self.make_keys(&mut kept, pass),
            Goal::Keep => self.keep(&mut kept, pass),
            Goal::Deliver => self.deliver(&kept, pass),
        })
    }

    fn each_tile(&mut self, pass: &Pass, mut work: impl FnMut(&mut Self, Area) -> Result<()>) -> Result<()> {
        for area in tiles(self.geometry.sizes[pass.to], pass.tile) {
            work(self, area)?;
            self.advance(pass.seconds / pass.tiles as f64)?;
        }
        Ok(())
    }

    fn allocate_whole(&self, kept: &Kept, value: Value) -> Result<Tensor> {
        self.allocate(kept.images.len(), self.geometry.network.channels(value), self.whole(value))
    }

    /// Computes the pass's value, into `whole` if there is one, and settles the norm that follows it. The tiles of that
    /// value have no halo, so each pixel counts once.
    fn sweep(&mut self, kept: &mut Kept, pass: &Pass, whole: Option<&Tensor>) -> Result<()> {
        let norm = self.geometry.network.steps[pass.to].norm.map(|(norm, _)| norm);
        let mut merged: Option<Moments> = None;
        self.each_tile(pass, |job, area| {
            let place = whole.map(|whole| crop(whole, area)).transpose()?;
            let moments = job.tile(kept, pass, area, Wanted { place, moment_groups: norm.map(|norm| norm.groups) })?.1;
            merged = match (merged.take(), moments) {
                (Some(earlier), Some(moments)) => Some(job.device.merge_moments(&earlier, &moments)?),
                (_, moments) => moments,
            };
            Ok(())
        })?;
        if let Some((norm, moments)) = norm.zip(merged) {
            let [weight, bias] = [norm.weight, norm.bias].map(|param| self.parameters.vector(param));
            kept.norms[pass.to] = Some(self.device.norm(&moments, weight, bias, norm.eps)?);
        }
        Ok(())
    }

    fn keep(&mut self, kept: &mut Kept, pass: &Pass) -> Result<()> {
        let network = self.geometry.network;
        let whole = match overwritten(network, pass.from, pass.to) {
            Some(source) => scheduled(kept.values.get(&source))?.tensor.clone(),
            None => self.allocate_whole(kept, pass.to)?,
        };
        self.sweep(kept, pass, Some(&whole))?;
        kept.values.retain(|&value, _| network.is_read_from(value, pass.to));
        kept.values.insert(pass.to, self.piece(pass.to, self.whole(pass.to), whole));
        kept.norms[..pass.to].fill(None);
        kept.keys = None;
        Ok(())
    }

    fn make_keys(&mut self, kept: &mut Kept, pass: &Pass) -> Result<()> {
        let step = &self.geometry.network.steps[pass.to];
        let Op::Attention(attention) = &step.op else { return scheduled(None) };
        let (keys, values) = (self.allocate_whole(kept, pass.to)?, self.allocate_whole(kept, pass.to)?);
        self.each_tile(pass, |job, area| {
            let input = job.tile(kept, pass, area, Wanted::default())?.0;
            let (input, fused) = (job.attention_input(attention, &input)?, normed(step, kept.norms[pass.to].as_ref())?);
            for (filter, whole) in job.parameters.filters(pass.to)[1..].iter().zip([&keys, &values]) {
                job.device.conv2d(&input, filter, fused.output(&crop(whole, area)?))?;
            }
            Ok(())
        })?;
        let (keys, values) = (tokens(keys)?, tokens(values)?);
        kept.keys = Some(self.device.key_values(keys, values)?);
        Ok(())
    }

    fn deliver(&mut self, kept: &Kept, pass: &Pass) -> Result<()> {
        self.each_tile(pass, |job, area| {
            let tile = job.tile(kept, pass, area, Wanted::default())?.0;
            job.port.deliver(job.device, &Region { clip: 0, images: kept.images.clone(), area }, &tile)
        })
    }

    /// Computes `area` of the pass's value from the checkpoint.
    fn tile(&mut self, kept: &Kept, pass: &Pass, area: Area, mut last: Wanted) -> Result<(Tensor, Option<Moments>)> {
        let (network, images) = (self.geometry.network, kept.images.len());
        // A piece of a value that is appended to has all the channels of its buffer.
        let (mut values, mut moments) = (kept.values.clone(), None);
        for (index, reach) in (pass.from..pass.to).zip(self.geometry.footprint(pass.from, pass.to, area).reaches) {
            let (step, area) = (&network.steps[index], reach.map(|reach| reach.writes));
            if values.contains_key(&(index + 1)) {
                values.retain(|&value, _| value == index + 1 || network.is_read_from(value, index + 1));
                continue;
            }
            let source = |value: Value| {
                let piece = scheduled(values.get(&value))?;
                Ok(Piece { tensor: piece.tensor.narrow(1, 0, network.channels(value))?, ..*piece })
            };
            let operands = Operands {
                images: kept.images.clone(),
                runs: (index > 0).then(|| source(step.input)).into_iter().collect::<Result<_>>()?,
                residuals: step.aligned_sources().map(source).collect::<Result<_>>()?,
                norm: kept.norms[index].as_ref(),
                keys: kept.keys.as_ref(),
                ..Operands::default()
            };
            let is_last = index + 1 == pass.to;
            let Wanted { place, moment_groups } = if is_last { std::mem::take(&mut last) } else { Wanted::default() };
            let buffer = place.map_or_else(|| self.buffer(pass, index, area, images, &values), Ok)?;
            let own = step.conv().map_or(step.channels, |conv| conv.outputs);
            let result = buffer.narrow(1, step.channels - own, own)?;
            let rider =
                (index + 2 < pass.to && network.rides(index + 1)).then(|| self.allocate(images, step.channels, area));
            let places = Places { result, rider: rider.transpose()?, moment_groups };
            moments = self.run(index, area, &operands, &places)?;
            values.retain(|&value, _| network.is_read_from(value, index + 1));
            values.insert(index + 1, self.piece(index + 1, area, buffer));
            values.extend(places.rider.map(|rider| (index + 2, self.piece(index + 2, area, rider))));
        }
        let result = scheduled(values.get(&pass.to))?.part(self.device, area)?;
        Ok((result.narrow(1, 0, network.channels(pass.to))?, moments))
    }

    /// Memory for a step's result: that of what it appends to or of a spent residual, unless other tiles read those.
    fn buffer(
        &self,
        pass: &Pass,
        index: usize,
        area: Area,
        images: usize,
        values: &BTreeMap<Value, Piece>,
    ) -> Result<Tensor> {
        let network = self.geometry.network;
        let appended = matches!(network.steps[index].op, Op::Append(_)).then_some(network.steps[index].input);
        let part = |value: Value| scheduled(values.get(&value))?.part(self.device, area);
        if let Some(value) = appended.or(network.spent_residual(index)).filter(|&value| value > pass.from) {
            return part(value);
        }
        let buffer = self.allocate(images, network.room(index + 1), area)?;
        if let Some(value) = appended {
            self.device.copy(&part(value)?, &buffer.narrow(1, 0, network.channels(value))?)?;
        }
        Ok(buffer)
    }
}
