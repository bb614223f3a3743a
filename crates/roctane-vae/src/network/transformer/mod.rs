//! Runs MiniMax H3's decoder: window by window, and in each a group of the model's own tiles at a time.
//!
//! A budget only sets how many tiles go through together. Many fill the products' launches, and share each weight that
//! is streamed.

mod blocks;
mod canvas;
mod layout;
mod weights;

use roctane::{DType, Ending, Tensor};

use self::blocks::Blocks;
use self::canvas::Canvas;
use self::layout::Layout;
pub(super) use self::weights::load;
use super::ends::{Port, Region, Shapes};
use super::fit::{Fit, Rehearse, Work};
use super::pace::Pace;
use super::step::Runner;
use crate::Result;
use crate::graph::{Input, Transformer};
use crate::tiling::{Span, Speed};

/// More tiles together would take memory, and gain no speed.
const MOST_TOGETHER: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Groups {
    /// Of a frame, and of a group.
    pub tiles: usize,
    together: usize,
    /// The cost model's time for a clip, and for one tile in one block.
    pub seconds: f64,
    step_seconds: f64,
}

fn layout(Shapes { input: [frames, _, height, width], .. }: Shapes) -> Layout {
    Layout::new([frames, height, width])
}

/// The largest even groups that fit in `room` bytes or, if none do, single tiles.
pub(super) fn fit(model: &Transformer, shapes: Shapes, speed: Speed, room: usize, rehearse: Rehearse) -> Result<Fit> {
    let layout = layout(shapes);
    let (tiles, tokens) = (layout.tiles().len(), layout.grid().iter().product::<usize>() + model.extra_tokens());
    let step_seconds =
        2.0 * (tokens * model.width * (4 * model.width + 3 * model.hidden + 2 * tokens)) as f64 / speed.flop_per_second;
    let seconds = step_seconds * (layout.windows * tiles * model.blocks.len()) as f64;
    let mut sizes: Vec<_> =
        (2..=MOST_TOGETHER.min(tiles)).rev().map(|most| tiles.div_ceil(tiles.div_ceil(most))).collect();
    sizes.dedup();
    let work = |together| Work::Tiles(Groups { tiles, together, seconds, step_seconds });
    for &together in &sizes {
        let fit = Fit::new(work(together), together == sizes[0], room, rehearse)?;
        if fit.plan.peak_bytes() <= room {
            return Ok(fit);
        }
    }
    // With no room for scratch, the figure that an error gives for it is one that will work.
    let single = Fit::new(work(1), sizes.is_empty(), room, rehearse)?;
    if single.plan.peak_bytes() <= room { Ok(single) } else { Fit::new(work(1), false, 0, rehearse) }
}

impl Runner<'_, '_, '_> {
    pub(in crate::network) fn run_tiles(self, groups: Groups) -> Result<()> {
        let Self { device, geometry, parameters, mut port, pace } = self;
        let model = geometry.network.transformer.as_deref().expect("only a transformer has groups of tiles");
        port.stream(0);
        let (layout, clips) = (&layout(port.shapes), port.shapes.clips);
        let upload = |table: Vec<f32>| device.tensor_from_slice(&table, &[table.len() / model.pairs, model.pairs]);
        let [cosines, sines] = layout.angles(model).map(upload);
        let blocks = Blocks { device, model, parameters, angles: [cosines?, sines?] };
        let mut job = Job { blocks, layout, groups, port, pace };
        device.repeat_in_plan(clips, |clip| job.clip(clip))?;
        let Some(pace) = &mut job.pace else { return Ok(()) };
        device.marker()?.wait()?;
        pace.finish()
    }
}

struct Job<'a, 'p, 'e, 'c> {
    blocks: Blocks<'a>,
    layout: &'a Layout,
    groups: Groups,
    port: Port<'p, 'e>,
    pace: Option<Pace<'c>>,
}

impl Job<'_, '_, '_, '_> {
    fn clip(&mut self, clip: usize) -> Result<()> {
        let (device, last, [_, _, height, width]) =
            (self.blocks.device, self.layout.windows - 1, self.port.shapes.output);
        let mut canvas = Canvas::new(device, self.layout, [height, width])?;
        device.repeat_in_plan(last, |window| self.window(clip, window, &canvas).and_then(|()| canvas.turn()))?;
        self.window(clip, last, &canvas)
    }

    fn window(&mut self, clip: usize, window: usize, canvas: &Canvas) -> Result<()> {
        let (device, latent) = (self.blocks.device, self.fetch(clip, window)?);
        self.layout.tiles().chunks(self.groups.together).try_for_each(|tiles| self.group(&latent, tiles, canvas))?;

        let (finished, area) = (self.layout.finished(window), whole(self.port.shapes.output));
        let frames = canvas.finish(finished.len())?;
        device.repeat_in_plan(finished.len(), |index| {
            // An overflow is reported in the type of what is delivered.
            let frame = device.cast(&frames.narrow(0, index, 1)?, self.blocks.parameters.dtype)?;
            let images = finished.start + index..finished.start + index + 1;
            self.port.deliver(device, &Region { clip, images, area }, &frame)
        })
    }

    /// A window of the latent, as `[frames, rows, columns, channels]` in f32.
    fn fetch(&mut self, clip: usize, window: usize) -> Result<Tensor> {
        let (device, shape @ [_, channels, height, width]) = (self.blocks.device, self.port.shapes.input);
        let latent = device.empty(&[self.layout.depth, height, width, channels], DType::F32)?;
        for (place, frame) in self.layout.sources(window).enumerate() {
            let region = Region { clip, images: frame..frame + 1, area: whole(shape) };
            self.port.fetch(device, &region, Input::Unchanged, &latent.narrow(0, place, 1)?.permute(&[0, 3, 1, 2])?)?;
        }
        Ok(latent)
    }

    fn group(&mut self, latent: &Tensor, tiles: &[[usize; 2]], canvas: &Canvas) -> Result<()> {
        let (Blocks { device, model, .. }, [depth, rows, columns]) = (&self.blocks, self.layout.grid());
        let (count, channels) = (depth * rows * columns, latent.shape()[3]);
        let voxels = device.empty(&[tiles.len(), depth, rows, columns, channels], DType::F32)?;
        for (index, &tile) in tiles.iter().enumerate() {
            let [top, left] = self.layout.corner(tile);
            device.copy(&latent.narrow(1, top, rows)?.narrow(2, left, columns)?, &voxels.narrow(0, index, 1)?)?;
        }
        let seconds = self.groups.step_seconds * tiles.len() as f64;
        let advance = || self.pace.as_mut().map_or(Ok(()), |pace| pace.advance(device, seconds));
        let tokens = self.blocks.run(&voxels.reshape(&[tiles.len(), count, channels])?, advance)?;
        let pixels = self.blocks.lend(model.pixels)?;
        device.repeat_in_plan(tiles.len(), |index| {
            canvas.paint(tiles[index], &pixels.apply(&tokens.narrow(0, index, 1)?, Ending::new())?)
        })
    }
}

fn whole([_, _, height, width]: [usize; 4]) -> [Span; 2] {
    [height, width].map(|end| Span { start: 0, end })
}
