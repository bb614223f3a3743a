//! The transformer itself, on a group of tiles at once.
//!
//! The residual stream is f32, as in the reference. Between the products, a block passes over memory four times: to
//! norm and turn its heads, to gate, and to add each of its two branches while it takes the next norm.

use roctane::{DType, Device, Ending, Scores, Tensor, Unary};

use crate::Result;
use crate::graph::transformer::{Block, Linear, Projections, Transformer};
use crate::network::parameters::Parameters;

pub(super) struct Blocks<'a> {
    pub device: &'a Device,
    pub model: &'a Transformer,
    pub parameters: &'a Parameters,
    /// The cosines and the sines of a tile's tokens.
    pub angles: [Tensor; 2],
}

/// A layer's weights for as long as they are lent: `[inputs, outputs]`, and the bias.
pub(super) struct Lent<'a>(&'a Device, Tensor, Tensor);

impl Lent<'_> {
    pub fn apply(&self, input: &Tensor, ending: Ending) -> Result<Tensor> {
        Ok(self.0.matmul_ending(input, &self.1, ending.bias(&self.2))?)
    }

    /// The first or the second half of its outputs.
    fn half(&self, index: usize) -> Result<Self> {
        let count = self.2.len() / 2;
        Ok(Self(self.0, self.1.narrow(1, index * count, count)?, self.2.narrow(0, index * count, count)?))
    }
}

impl<'a> Blocks<'a> {
    pub fn lend(&self, layer: Linear) -> Result<Lent<'a>> {
        let weight = self.parameters.lend(self.device, layer.weight)?.permute(&[1, 0])?;
        Ok(Lent(self.device, weight, self.parameters.lend(self.device, layer.bias)?))
    }

    /// From `[tiles, voxels, latent channels]` in f32 to what the last layer reads, `[tiles, voxels, width]`.
    /// `advance` is called after each block.
    pub fn run(&self, voxels: &Tensor, mut advance: impl FnMut() -> Result<()>) -> Result<Tensor> {
        let (device, model, dtype) = (self.device, self.model, self.parameters.dtype);
        let vector = |param| self.parameters.lend(device, param);
        let tiles = self.embed(voxels)?;
        let stream = tiles.reshape(&[tiles.len() / model.width, model.width])?;
        let first = device.rms_norm(&stream, Some(&vector(model.blocks[0].norms[0])?), model.epsilon.into())?;
        let normed = device.cast(&first, dtype)?;
        drop(first);
        device.repeat_in_plan(model.blocks.len(), |index| {
            let block = &model.blocks[index];
            // After the last block only the sum is wanted, and any norm will do.
            let next = model.blocks.get(index + 1).unwrap_or(block);
            self.attend(block, &normed)?;
            let vectors = [vector(block.scales[0])?, vector(block.norms[1])?];
            device.add_and_norm(&stream, &normed, vectors.each_ref(), model.epsilon)?;
            self.feed_forward(block, &normed)?;
            let vectors = [vector(block.scales[1])?, vector(next.norms[0])?];
            device.add_and_norm(&stream, &normed, vectors.each_ref(), model.epsilon)?;
            advance()
        })?;
        let [weight, bias] = [vector(model.norm[0])?, vector(model.norm[1])?];
        device.copy(&device.layer_norm(&stream, Some(&weight), Some(&bias), model.epsilon.into())?, &normed)?;
        Ok(normed.reshape(tiles.shape())?.narrow(1, 0, voxels.shape()[1])?)
    }

    /// Each tile's voxels, then the learnt tokens, then one of zeros.
    fn embed(&self, voxels: &Tensor) -> Result<Tensor> {
        let (device, model, count) = (self.device, self.model, voxels.shape()[1]);
        let tokens = device.zeros(&[voxels.shape()[0], count + model.extra_tokens(), model.width], DType::F32)?;
        let mixed = self.lend(model.mix)?.apply(voxels, Ending::new())?;
        self.lend(model.embed)?.apply(&mixed, Ending::new().output(&tokens.narrow(1, 0, count)?))?;
        let registers = self.parameters.lend(device, model.registers)?;
        device.copy(&registers, &tokens.narrow(1, count, model.register_count)?)?;
        Ok(tokens)
    }

    /// Overwrites `[tokens, width]` with the branch.
    fn attend(&self, block: &Block, tokens: &Tensor) -> Result<()> {
        let (rows, head_width, positions) = (tokens.shape()[0], self.model.head_width, self.angles[0].shape()[0]);
        let heads = self.model.width / head_width;
        let project = |layer| -> Result<Tensor> {
            let all = self.lend(layer)?.apply(tokens, Ending::new())?;
            Ok(all.reshape(&[rows, heads, all.shape()[1] / heads])?)
        };
        let [queries, keys, values] = match block.projections {
            Projections::Apart([queries, keys, values]) => [project(queries)?, project(keys)?, project(values)?],
            Projections::Interleaved(layer) => {
                let all = project(layer)?;
                let part = |index: usize| all.narrow(2, index * head_width, head_width);
                [part(0)?, part(1)?, part(2)?]
            }
        };
        self.device.norm_and_turn([&queries, &keys], self.angles.each_ref(), self.model.epsilon)?;

        let by_head =
            |tensor: &Tensor| tensor.reshape(&[rows / positions, positions, heads, head_width])?.permute(&[0, 2, 1, 3]);
        let blended = self.device.empty(tokens.shape(), tokens.dtype())?;
        let output = by_head(&blended)?;
        let scores = Scores::scaled((head_width as f32).sqrt().recip()).output(&output);
        self.device.attention_heads(&by_head(&queries)?, &by_head(&keys)?, &by_head(&values)?, scores)?;
        self.lend(block.merge)?.apply(&blended, Ending::new().output(tokens)).map(drop)
    }

    /// Overwrites `[tokens, width]` with the branch.
    fn feed_forward(&self, block: &Block, tokens: &Tensor) -> Result<()> {
        let (expand, gates) = (self.lend(block.expand)?, self.model.gate_half);
        let hidden = expand.half(1 - gates)?.apply(tokens, Ending::new())?;
        expand.half(gates)?.apply(tokens, Ending::new().activation(Unary::Silu).gate(&hidden).output(&hidden))?;
        drop(expand);
        self.lend(block.contract)?.apply(&hidden, Ending::new().output(tokens)).map(drop)
    }
}
