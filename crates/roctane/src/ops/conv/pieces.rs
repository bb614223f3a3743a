//! Running a route: each piece is staged, given to the engine, and finished with the steps that `builtin` fuses.

use super::OP;
use super::choice::Choice;
use super::problem::Shape;
use super::route::{Engine, Route};
use crate::driver::{Blas, GemmAlgorithm, Operands, Terms};
use crate::ops::matrix::pack::Side;
use crate::ops::matrix::product::{Product, Window};
use crate::{Device, Error, Result, Tensor};

impl Device {
    /// Queues `product` along the route of `choice`.
    pub(super) fn convolve_in_pieces(
        &self,
        product: &Product,
        shape: &Shape,
        choice: &Choice,
        route: &Route,
    ) -> Result<()> {
        let (layout, [outputs, _, taps_y, taps_x], groups) =
            (route.layout(), shape.plain_filter(), shape.window.groups);
        let mut weights = self.unpack(product, shape, layout)?;
        if route.engine == Engine::OwnGemm {
            let matrices = weights.permute(&[0, 2, 3, 1])?.reshape(&[groups, outputs / groups, shape.depth()])?;
            weights = self.pack(product.target, Side::Right, &matrices, [0, 0])?;
        }
        let dense = |extents: Option<_>| extents.map(|extents| self.empty_dense(shape, extents, layout)).transpose();
        let (staged, sums) = (dense(route.staged)?, dense((!route.direct).then(|| shape.sums(route.piece)))?);
        let workspace = (route.workspace() > 0).then(|| self.alloc(route.workspace())).transpose()?;
        let window = match route.engine {
            // Each group's taps in time must lie together.
            Engine::Vendor(..) if shape.window.time_taps > 1 => Window { groups, ..Window::POINTWISE },
            Engine::Vendor(..) => Window::POINTWISE,
            _ => Window { kernel: [taps_y, taps_x], ..shape.window },
        };

        let starts = |axis: usize| (0..shape.extent()[axis]).step_by(route.piece[axis]);
        for origin in starts(0).flat_map(|image| starts(1).flat_map(move |y| starts(2).map(move |x| [image, y, x]))) {
            if let Some(staged) = &staged {
                self.im2col(product, origin, window, staged, layout)?;
            }
            let crop = |images: &Tensor| crop(images, shape, origin, route.piece);
            let output = crop(product.output)?;
            let (input, sums) = (staged.as_ref().unwrap_or(product.input), sums.as_ref().unwrap_or(&output));
            let outcome = if route.engine == Engine::OwnGemm {
                let plain = Product::pointwise(product.op, product.target, [input, &weights, sums]);
                self.product(&Product { window: Window { groups, ..Window::POINTWISE }, ..plain }).map(drop)
            } else {
                self.rehearse(|notes| notes.flop += shape.flop(route.piece));
                let operands = Operands {
                    input: input.address(),
                    weights: weights.address(),
                    output: sums.address(),
                    workspace: workspace.as_ref().map_or(0, |buffer| buffer.address()),
                    workspace_bytes: route.workspace(),
                };
                self.call_library(route.engine, &operands)
            };
            match outcome {
                // MIOpen compiles some kernels only at their first run. The residual is still whole, and `builtin` allocates
                // nothing without `scratch`, so a plan holds.
                Err(error @ Error::Driver { .. }) if !choice.required && origin == [0; 3] => {
                    self.give_up_conv(choice, shape, &error);
                    return self.product(product).map(drop);
                }
                other => other?,
            }
            let residual = product.residual.map(crop).transpose()?;
            if !route.direct || product.bias.is_some() || residual.is_some() || !product.closing.changes_nothing() {
                self.finish_piece(product, sums, residual.as_ref(), &output, layout)?;
            }
        }
        Ok(())
    }

    fn call_library(&self, engine: Engine, operands: &Operands) -> Result<()> {
        if self.skips_work()? {
            return Ok(());
        }
        self.context.transfers.flush()?;
        let missing = |why| Error::invalid(OP, format!("the plan was made for another device: {why}"));
        // SAFETY: the caller holds the buffers, and made them to the sizes of the route that names this problem.
        unsafe {
            match engine {
                Engine::Vendor(conv, solution) => {
                    self.conv_library().map_err(missing)?.convolve(&conv, solution.id, operands)
                }
                Engine::Blas(gemm, _) => {
                    let library = self.gemm_library(Blas::Classic, true).map_err(missing)?;
                    library.multiply(&gemm, &GemmAlgorithm::default(), operands, Terms::default())
                }
                Engine::OwnGemm => Err(Error::invalid(OP, "Roctane's own product is no library's")),
            }
        }
    }
}

/// The part of a tensor of the output's shape that a piece covers.
fn crop(images: &Tensor, shape: &Shape, origin: [usize; 3], piece: [usize; 3]) -> Result<Tensor> {
    let scale = 1 + usize::from(shape.window.upsample);
    [(0, 1), (2, scale), (3, scale)].into_iter().enumerate().try_fold(images.clone(), |view, (index, (axis, scale))| {
        view.narrow(axis, origin[index] * scale, piece[index].min(shape.extent()[index] - origin[index]) * scale)
    })
}
