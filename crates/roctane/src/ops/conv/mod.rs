//! Convolution of images and of `frames`, with the steps around it fused in.
//!
//! A call becomes a plain `problem`, for which `choice` picks an algorithm from the `policy` and the tuned winners.
//! `builtin` is one fused kernel. The others follow a `route`, which `pieces` runs with the same steps unfused.

mod call;
mod choice;
mod dispatch;
mod filter;
mod foresight;
mod frames;
mod pieces;
mod policy;
mod problem;
mod route;
mod rules;
mod staging;
mod tune;

pub use call::Conv;
pub(crate) use dispatch::{Convolutions, PlannedConv};
pub use filter::{Filter, FilterOptions};
pub use frames::Frames;
pub use policy::{ConvAlgorithm, ConvPolicy, ConvUse};
pub use tune::Tuned;

use self::choice::Wish;
use self::problem::{Problem, Shape};
use super::general::functions::Activation;
use super::launch::PIECE_BYTES;
use super::matrix::product::Product;
use super::matrix::steps::Clip;
use super::norm::{Moments, check_groups};
use super::views::CHANNELS_LAST;
use crate::memory::Doubts;
use crate::{Border, Device, Error, Result, Tensor};

const OP: &str = "conv2d";

/// A convolution that has been checked.
struct Call<'a> {
    /// The first frame of each clip.
    input: &'a Tensor,
    clip: Clip<'a>,
    /// What holds the other frames.
    others: &'a [&'a Tensor],
    filter: &'a Filter,
    conv: Conv<'a>,
    output: &'a Tensor,
    wish: Option<Wish>,
    wants_moments: bool,
}

/// Whether a library can take the tensor as channels last.
fn is_dense(images: &Tensor) -> bool {
    images.permute(&CHANNELS_LAST).is_ok_and(|view| view.is_contiguous())
        && images.address().is_multiple_of(PIECE_BYTES as u64)
}

impl Device {
    /// Convolves NCHW images of any layout, summing in f32. The result is channels last.
    pub fn conv2d(&self, input: &Tensor, filter: &Filter, conv: Conv) -> Result<Tensor> {
        Ok(self.convolve(input, filter, conv, conv.wish(), false)?.0)
    }

    /// Convolves, and gathers the result's [`Moments`] for a GroupNorm of `groups` that follows. That takes no extra pass
    /// when each group has a multiple of four channels.
    pub fn conv2d_with_moments(
        &self,
        input: &Tensor,
        filter: &Filter,
        conv: Conv,
        groups: usize,
    ) -> Result<(Tensor, Moments)> {
        check_groups(OP, filter.out_channels, groups)?;
        let in_fours = (filter.out_channels / groups).is_multiple_of(4) && conv.pixel_norm.is_none();
        let (output, partial) = self.convolve(input, filter, conv, conv.wish(), in_fours)?;
        let moments = match partial {
            Some(partial) => self.merge_partial(&partial, groups, None, output.dtype)?,
            None => self.moments(&output, groups)?,
        };
        Ok((output, moments))
    }

    /// Returns the output, and partial moments if they were wanted and came for free.
    fn convolve(
        &self,
        input: &Tensor,
        filter: &Filter,
        conv: Conv,
        wish: Option<Wish>,
        wants_moments: bool,
    ) -> Result<(Tensor, Option<Tensor>)> {
        if filter.window.time_taps > 1 {
            return Err(Error::invalid(OP, format!("the filter has {} taps in time", filter.window.time_taps)));
        }
        let output = self.checked_output((input, &[]), 1, filter, &conv)?;
        let (mut normalized, mut conv) = (None, conv);
        if let Some((norm, activation)) = conv.norm.take_if(|(_, activation)| *activation == Activation::Tanh) {
            normalized = Some(self.normalize(input, norm, activation)?);
        }
        let input = normalized.as_ref().unwrap_or(input);
        let call = Call { input, clip: Clip::STILL, others: &[], filter, conv, output: &output, wish, wants_moments };
        self.run_conv(call).map(|partial| (output, partial))
    }

    /// Returns partial moments if they were wanted and came for free.
    fn run_conv(&self, call: Call) -> Result<Option<Tensor>> {
        let Call { input, clip, others, filter, conv, output, wish, wants_moments } = call;
        let residual = conv.residual.map(|residual| self.channels_last(residual)).transpose()?;
        if output.is_empty() {
            return Ok(None);
        }
        let (window, border) = (filter.window, conv.border_of(filter));
        let shape = Shape {
            dtype: input.dtype,
            input: [output.shape[0], input.shape[1], input.shape[2], input.shape[3]],
            out_channels: filter.out_channels,
            window,
            padding: conv.padding,
            positions: [2, 3].map(|axis| output.shape[axis] >> usize::from(window.upsample)),
            norm: conv.norm.map(|(_, activation)| activation),
            residual: residual.is_some(),
            moments: wants_moments,
        };
        let still = clip.is_still(window.time_taps);
        let apart = residual.as_ref().is_none_or(|residual| residual.address() != output.address());
        let problem = Problem {
            shape,
            dense_input: still && border == Border::Zeros && !input.is_empty() && is_dense(input),
            dense_output: apart && is_dense(output),
        };
        let choice = self.choose_conv(wish, problem)?;
        let normed = conv.pixel_norm.map(|(norm, second)| (norm, second.unwrap_or(output)));
        let product = Product {
            window,
            padding: conv.padding,
            border,
            clip,
            bias: filter.bias.as_ref(),
            norm: conv.norm,
            residual: residual.as_ref(),
            closing: conv.closing,
            ..Product::pointwise(OP, self.target(input.dtype)?, [input, &filter.packed, output])
        };
        let (affine, weight) = (conv.norm.map(|(norm, _)| &norm.affine), normed.and_then(|(norm, _)| norm.weight));
        let small = [filter.bias.as_ref(), affine, conv.residual, conv.closing.slopes(), weight].into_iter().flatten();
        let doubts = Doubts::of(small.chain([input, &filter.packed]).chain(others.iter().copied()));
        let partial = if let Some(route) = &choice.route {
            self.convolve_in_pieces(&product, &shape, &choice, route)?;
            normed.map_or(Ok(()), |(norm, place)| self.pixel_norm(output, norm, place))?;
            None
        } else {
            // A wide filter reads each pixel many times, so one change of layout pays for itself.
            let relays = still && window.kernel != [1, 1] && filter.in_channels.is_multiple_of(8);
            let relaid = relays.then(|| self.channels_last(input)).transpose()?;
            let input = relaid.as_ref().unwrap_or(input);
            self.product(&Product { input, normed, wants_moments, scratch: choice.scratch, ..product })?
        };
        let second = conv.pixel_norm.and_then(|(_, second)| second);
        partial.iter().chain([output]).chain(second).for_each(|result| self.pass_on(doubts.clone(), result));
        Ok(partial)
    }
}
