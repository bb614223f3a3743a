//! MiniMax H3's tiles and windows of time, and the share that each has in a pixel. They are part of the model, whose
//! positions count across a tile, so no budget changes them. Nothing here touches a device.

use std::f64::consts::TAU;
use std::ops::Range;

use crate::graph::transformer::{PATCH, PATCH_FRAMES, STRIDE, Transformer, UNUSED_FRAMES, frames_of};

/// The side of a tile, and its least overlap with the next, in latent pixels.
const TILE: usize = 16;
const LEAST_OVERLAP: usize = 4;
/// The latent frames of a window.
const WINDOW: usize = 7;
/// The frames that a window finishes. Its others fade into the next one's first.
pub(super) const FINISHED: usize = STRIDE * PATCH_FRAMES - UNUSED_FRAMES;

/// The tiles along one side of the latent.
pub(super) struct Side {
    pub starts: Vec<usize>,
    /// Of each tile, in latent pixels.
    pub length: usize,
}

/// For each pixel along a tile's side. A pixel belongs to the last tile that covers it.
pub(super) struct Shares {
    /// 1 where the pixel belongs to this tile.
    pub owned: Vec<f32>,
    /// This tile's share in those pixels.
    pub own: Vec<f32>,
    /// Its share in the pixels that belong to the next tile.
    pub next: Vec<f32>,
}

impl Side {
    /// The fewest tiles that overlap enough. The earlier overlaps take what does not divide.
    fn new(extent: usize) -> Self {
        const STEP: usize = TILE - LEAST_OVERLAP;
        let gaps = extent.saturating_sub(TILE).div_ceil(STEP);
        let slack = (TILE + gaps * STEP) - extent.max(TILE);
        let (each, more) = (slack / gaps.max(1), slack % gaps.max(1));
        Self { starts: (0..=gaps).map(|i| i * (STEP - each) - i.min(more)).collect(), length: extent.min(TILE) }
    }

    pub fn shares(&self, tile: usize) -> Shares {
        let (start, length) = (|tile: usize| self.starts[tile] * PATCH, self.length * PATCH);
        let owner = |pixel: usize| self.starts.partition_point(|&start| start * PATCH <= pixel) - 1;
        let of_owner = |pixel: usize| match owner(pixel) {
            0 => 1.0,
            owner => ((pixel - start(owner)) as f32 / (start(owner - 1) + length - start(owner)) as f32).min(1.0),
        };
        let where_owned_by = |wanted: usize, share: &dyn Fn(usize) -> f32| {
            let pixels = start(tile)..start(tile) + length;
            pixels.map(|pixel| if owner(pixel) == wanted { share(pixel) } else { 0.0 }).collect()
        };
        Shares {
            owned: where_owned_by(tile, &|_| 1.0),
            own: where_owned_by(tile, &of_owner),
            next: where_owned_by(tile + 1, &|pixel| 1.0 - of_owner(pixel)),
        }
    }
}

/// How one latent shape is decoded.
pub(super) struct Layout {
    /// Down, and across.
    pub sides: [Side; 2],
    pub windows: usize,
    /// The latent frames of a window.
    pub depth: usize,
    latent_frames: usize,
}

impl Layout {
    /// A still is decoded as one stride of copies, as in ComfyUI.
    pub fn new([frames, height, width]: [usize; 3]) -> Self {
        let windows = frames.saturating_sub(WINDOW - STRIDE).div_ceil(STRIDE).max(1);
        let depth = if frames == 1 { STRIDE } else { WINDOW };
        Self { sides: [height, width].map(Side::new), windows, depth, latent_frames: frames }
    }

    /// The row and the column of each tile.
    pub fn tiles(&self) -> Vec<[usize; 2]> {
        let [rows, columns] = self.sides.each_ref().map(|side| side.starts.len());
        (0..rows * columns).map(|tile| [tile / columns, tile % columns]).collect()
    }

    /// A tile's first latent row and column.
    pub fn corner(&self, tile: [usize; 2]) -> [usize; 2] {
        [0, 1].map(|axis| self.sides[axis].starts[tile[axis]])
    }

    /// A tile's latent frames, rows and columns.
    pub fn grid(&self) -> [usize; 3] {
        [self.depth, self.sides[0].length, self.sides[1].length]
    }

    /// The latent frame at each place of a window. The last one fills the last window.
    pub fn sources(&self, window: usize) -> impl Iterator<Item = usize> + use<> {
        let last = self.latent_frames - 1;
        (0..self.depth).map(move |place| last.min(window * STRIDE + place))
    }

    /// The frames of the transformer's result that are used, in order.
    pub fn kept(&self) -> Vec<Range<usize>> {
        let all = [UNUSED_FRAMES..UNUSED_FRAMES + FINISHED, FINISHED + 2 * UNUSED_FRAMES..WINDOW * PATCH_FRAMES];
        if self.latent_frames == 1 { std::iter::once(UNUSED_FRAMES..UNUSED_FRAMES + 1).collect() } else { all.into() }
    }

    /// The clip's frames that are whole after a window.
    pub fn finished(&self, window: usize) -> Range<usize> {
        window * FINISHED..if window + 1 < self.windows {
            (window + 1) * FINISHED
        } else {
            frames_of(self.latent_frames)
        }
    }

    /// The cosines and the sines, `[token][pair]`. Positions run from -1 to 1 across a tile, and further tokens stand at 0.
    pub fn angles(&self, model: &Transformer) -> [Vec<f32>; 2] {
        let (grid @ [_, rows, columns], each) = (self.grid(), model.pairs / 3);
        let voxels =
            (0..grid.iter().product()).map(|at: usize| [at / (rows * columns), at / columns % rows, at % columns]);
        let positions = voxels.flat_map(|at| [0, 1, 2].map(|axis| (2 * at[axis] + 1) as f64 / grid[axis] as f64 - 1.0));
        let rates: Vec<f64> = (0..each).map(|pair| TAU * model.rope_base.powf(-(pair as f64) / each as f64)).collect();
        let angles = positions.flat_map(|position| rates.iter().map(move |rate| position * rate));
        let angles: Vec<f64> = angles.chain(std::iter::repeat_n(0.0, model.extra_tokens() * model.pairs)).collect();
        [f64::cos, f64::sin].map(|function| angles.iter().map(|&angle| function(angle) as f32).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_start_where_diffusers_puts_them() {
        let known: [(usize, &[usize]); 6] = [
            (1, &[0]),
            (16, &[0]),
            (17, &[0, 1]),
            (29, &[0, 6, 13]),
            (54, &[0, 9, 18, 28, 38]),
            (84, &[0, 11, 22, 33, 44, 56, 68]),
        ];
        for (extent, starts) in known {
            assert_eq!(Side::new(extent).starts, starts);
        }
    }

    #[test]
    fn the_shares_in_a_pixel_make_one() {
        for extent in 1..100 {
            let (side, mut sums) = (Side::new(extent), vec![0.0; extent * PATCH]);
            for (tile, start) in side.starts.iter().enumerate() {
                let Shares { own, next, .. } = side.shares(tile);
                (0..own.len()).for_each(|at| sums[start * PATCH + at] += own[at] + next[at]);
            }
            assert!(sums.iter().all(|sum| (sum - 1.0).abs() < 1e-6), "{extent}");
        }
    }

    #[test]
    fn windows_finish_every_frame_once() {
        for (latents, frames) in [(1, 1), (2, 5), (3, 9), (6, 18), (7, 22), (8, 26), (12, 39), (37, 124)] {
            let layout = Layout::new([latents, 1, 1]);
            let all: Vec<_> = (0..layout.windows).flat_map(|window| layout.finished(window)).collect();
            assert_eq!(all, Vec::from_iter(0..frames));
            assert!(layout.finished(layout.windows - 1).len() <= layout.kept().into_iter().flatten().count());
        }
    }
}
