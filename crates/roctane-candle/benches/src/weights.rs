//! Random weights, scaled to keep activations near 1, so that nothing is downloaded.

use std::sync::mpsc::{Sender, channel};

use candle_core::quantized::GgmlDType;
use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

/// A tensor's name and shape.
pub type Entry = (String, Vec<usize>);

/// Any weight that is asked for, drawn on the device.
pub fn drawn(dtype: DType, device: &Device) -> VarBuilder<'static> {
    VarBuilder::from_backend(Box::new(Source::Drawn), dtype, device.clone())
}

/// The tensors that `build` asks for.
pub fn entries_of(build: impl FnOnce(VarBuilder) -> Result<()>) -> Result<Vec<Entry>> {
    let (sender, entries) = channel();
    build(VarBuilder::from_backend(Box::new(Source::Listed(sender)), DType::F32, Device::Cpu))?;
    Ok(entries.try_iter().collect())
}

enum Source {
    Drawn,
    Listed(Sender<Entry>),
}

/// The same endless bytes every time.
pub fn noise() -> impl Iterator<Item = u8> {
    let step = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), step).map(|state| (state >> 56) as u8)
}

pub fn is_norm_scale(name: &str, dims: &[usize]) -> bool {
    dims.len() == 1 && !name.ends_with("bias")
}

impl SimpleBackend for Source {
    fn get(&self, shape: Shape, name: &str, _: Init, dtype: DType, device: &Device) -> Result<Tensor> {
        if let Self::Listed(entries) = self {
            entries.send((name.into(), shape.dims().into())).map_err(candle_core::Error::wrap)?;
            return Tensor::zeros((), dtype, device)?.broadcast_as(shape);
        }
        // T5 does not scale its scores, so its queries must be small.
        let gain = if name.ends_with(".q.weight") { 0.125 } else { 1.0 };
        let (mean, spread) = match shape.dims() {
            dims if is_norm_scale(name, dims) => (1.0, 0.2),
            [] | [_] => (0.0, 0.1),
            [_, inputs @ ..] => (0.0, gain * (3.0 / inputs.iter().product::<usize>() as f32).sqrt()),
        };
        Tensor::rand(mean - spread, mean + spread, shape, device)?.to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        candle_core::bail!("the shape of `{name}` is unknown")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        true
    }
}

/// GGUF's codes of the types of a value and of a tensor.
const VALUE_U32: usize = 4;
const VALUE_F32: usize = 6;
const TENSOR_F32: usize = 0;
const TENSOR_Q4K: usize = 12;

/// A Q4_K block's scale of 2^-8 and its minimum of 7.5 times that, in f16, and a factor of 1 for each 32 values.
const BLOCK_HEAD: [u8; 16] = [0x00, 0x1c, 0x80, 0x27, 1, 1, 1, 1, 1, 1, 1, 1, 0x11, 0x11, 0x11, 0x11];
/// The blocks repeat after this many. It is prime, so that no two nearby lines are alike.
const DISTINCT_BLOCKS: usize = 10_007;

/// A GGUF file whose matrices are Q4_K and whose other tensors are f32, with `counts` as its metadata.
///
/// Its data is three runs: floats near 0, floats near 1, and blocks. Every tensor starts at one of them, so the file is
/// no larger than its largest tensors, while the device holds each apart. Candle's writer cannot share bytes so.
pub fn gguf(counts: &[(&str, usize)], entries: &[Entry]) -> Vec<u8> {
    let per_block = GgmlDType::Q4K.block_size();
    let is_blocks = |dims: &[usize]| matches!(dims, [_, depth] if depth.is_multiple_of(per_block));
    let longest = |of_blocks| {
        let kind = entries.iter().filter(|(_, dims)| is_blocks(dims) == of_blocks);
        kind.map(|(_, dims)| dims.iter().product::<usize>()).max().unwrap_or(0)
    };
    let (floats, blocks) = (longest(false).next_multiple_of(8), longest(true) / per_block);
    let long = |value: usize| (value as u64).to_le_bytes().to_vec();
    let word = |value: usize| (value as u32).to_le_bytes().to_vec();
    let text = |name: &str| [long(name.len()), name.into()].concat();

    let mut head = vec![b"GGUF".into(), word(3), long(entries.len()), long(counts.len() + 1)];
    head.extend([text("llama.attention.layer_norm_rms_epsilon"), word(VALUE_F32), 1e-5f32.to_le_bytes().into()]);
    head.extend(counts.iter().flat_map(|&(name, count)| [text(name), word(VALUE_U32), word(count)]));
    for (name, dims) in entries {
        let (code, run) =
            if is_blocks(dims) { (TENSOR_Q4K, 2) } else { (TENSOR_F32, is_norm_scale(name, dims).into()) };
        head.extend([text(name), word(dims.len())]);
        head.extend(dims.iter().rev().map(|&dim| long(dim)));
        head.extend([word(code), long(run * 4 * floats)]);
    }
    let mut file = head.concat();
    file.resize(file.len().next_multiple_of(32), 0);

    let mut noise = noise();
    for mean in [0.0, 1.0] {
        let near_mean = |byte: u8| (mean + (f32::from(byte) - 127.5) / 1275.0).to_le_bytes();
        file.extend(noise.by_ref().take(floats).flat_map(near_mean));
    }
    let mut distinct = Vec::new();
    for _ in 0..DISTINCT_BLOCKS {
        distinct.extend(BLOCK_HEAD.into_iter().chain(noise.by_ref()).take(GgmlDType::Q4K.type_size()));
    }
    file.extend_from_slice(&distinct.repeat(blocks.div_ceil(DISTINCT_BLOCKS)));
    file
}
