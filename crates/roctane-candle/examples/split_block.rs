//! Splits a transformer block over two GPUs, and compares it with the whole block on one.
//!
//! Each GPU has half of the heads and half of the MLP's width, so each branch ends with one all-reduce.
//!
//! From the root of the repository, with `ROCTANE_DEVICE=sim:gfx1100,count=2` if there are no GPUs:
//! `cargo run --release --manifest-path crates/roctane-candle/Cargo.toml --example split_block`

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::ops::{rms_norm, softmax_last_dim};
use roctane_candle::{Pending, Rank, Reduction};

const TOKENS: usize = 12;
const WIDTH: usize = 64;
const HEAD_WIDTH: usize = 16;

/// All of a block's weights, or one GPU's share. Each matrix is `[inputs, outputs]`.
struct Block {
    /// The queries, the keys, the values and the MLP's first layer. A share has some of their outputs.
    widening: Vec<Tensor>,
    /// The two layers that end a branch. A share has the matching inputs.
    closing: Vec<Tensor>,
}

impl Block {
    fn random(device: &Device) -> Result<Self> {
        let draw = |(inputs, outputs)| Tensor::randn(0f32, (inputs as f32).powf(-0.5), (inputs, outputs), device);
        let widening = [WIDTH, WIDTH, WIDTH, 4 * WIDTH].map(|outputs| draw((WIDTH, outputs)));
        let closing = [WIDTH, 4 * WIDTH].map(|inputs| draw((inputs, WIDTH)));
        Ok(Self {
            widening: widening.into_iter().collect::<Result<_>>()?,
            closing: closing.into_iter().collect::<Result<_>>()?,
        })
    }

    fn share(&self, rank: &Rank) -> Result<Self> {
        let cut = |weights: &[Tensor], dim| {
            let own =
                |weight: &Tensor| weight.chunk(rank.size(), dim)?[rank.rank()].contiguous()?.to_device(&rank.device());
            weights.iter().map(own).collect::<Result<_>>()
        };
        Ok(Self { widening: cut(&self.widening, 1)?, closing: cut(&self.closing, 0)? })
    }

    fn attention(&self, x: &Tensor) -> Result<Tensor> {
        let x = normed(x)?;
        let heads = |at: usize| x.matmul(&self.widening[at])?.reshape((TOKENS, (), HEAD_WIDTH))?.transpose(0, 1);
        let scores = (heads(0)?.matmul(&heads(1)?.t()?)? / (HEAD_WIDTH as f64).sqrt())?;
        softmax_last_dim(&scores)?.matmul(&heads(2)?)?.transpose(0, 1)?.flatten_from(1)?.matmul(&self.closing[0])
    }

    fn mlp(&self, x: &Tensor) -> Result<Tensor> {
        normed(x)?.matmul(&self.widening[3])?.gelu()?.matmul(&self.closing[1])
    }
}

fn normed(x: &Tensor) -> Result<Tensor> {
    rms_norm(x, &Tensor::ones(WIDTH, DType::F32, x.device())?, 1e-6)
}

/// One thread serves both ranks, so it begins a collective on each before it finishes any.
fn on_each(ranks: &[Rank], begin: impl Fn(&Rank) -> Result<Pending>) -> Result<Vec<Tensor>> {
    ranks.iter().map(begin).collect::<Result<Vec<_>>>()?.into_iter().map(Pending::finish).collect()
}

fn main() -> Result<()> {
    let ranks = Rank::of_devices(&[Device::new_rocm(0)?, Device::new_rocm(1)?])?;
    let block = Block::random(&ranks[0].device())?;
    let shares = ranks.iter().map(|rank| block.share(rank)).collect::<Result<Vec<_>>>()?;

    let mut split =
        on_each(&ranks, |rank| rank.broadcast(&Tensor::randn(0f32, 1.0, (TOKENS, WIDTH), &rank.device())?, 0))?;
    let mut whole = split[0].clone();
    for branch in [Block::attention, Block::mlp] {
        let sums = on_each(&ranks, |rank| {
            rank.all_reduce(&branch(&shares[rank.rank()], &split[rank.rank()])?, Reduction::Sum)
        })?;
        split = split.iter().zip(sums).map(|(x, sum)| x + sum).collect::<Result<_>>()?;
        whole = (branch(&block, &whole)? + whole)?;
    }

    for (rank, x) in split.iter().enumerate() {
        let difference = (x.to_device(whole.device())? - &whole)?.abs()?.max_all()?.to_scalar::<f32>()?;
        println!("rank {rank} differs from the whole block by at most {difference:.1e}");
        if difference.is_nan() || difference > 1e-4 {
            candle_core::bail!("that is more than rounding");
        }
    }
    Ok(())
}
