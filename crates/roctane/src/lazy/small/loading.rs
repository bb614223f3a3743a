//! What a weight is given as it loads: the scale of its fp8, and LoRAs.

use super::{Blocks, Side, Small, fp8_of};
use crate::lazy::{Graph, Pointwise, Value, WeightScope};
use crate::ops::FLOATS;
use crate::size::MIB;
use crate::weights::{Update, updates};
use crate::{Binary, DType, Device, Ending, Error, Result, Tensor, WeightFile};

/// The products of a side are fastest at a multiple of this rank.
const RANK_STEP: usize = 8;
/// The side of the squares of a language model's matrix that have a scale each.
const SQUARE: usize = 128;
/// The most of a weight that is in f32 at one time, while it is merged.
const MERGED_BYTES: usize = 32 * MIB;

impl Graph {
    /// The fp8 weight `name` times a scale, which is one number, or one for each of its lines or squares.
    ///
    /// No product reads the last kind, so that weight is widened now.
    pub fn scaled(&self, name: &str, weight: &Value, scale: &Value) -> Result<Value> {
        let (_scope, view) = (WeightScope::enter(), self.input(weight)?);
        let refuse = |problem: String| Error::invalid("load", format!("`{name}` {problem}"));
        let small = fp8_of(&view).filter(|small| small.is_plain()).ok_or_else(|| refuse("is not plain fp8".into()))?;
        let lines = view.shape()[0];
        if let (&[_, depth], &[down, across]) = (view.shape(), scale.shape())
            && [down, across] == [lines, depth].map(|extent| extent.div_ceil(SQUARE))
            && scale.len() > 1
        {
            let (codes, scale) = (self.read(&Value::new(small.codes.clone()))?, self.read(scale)?);
            return self.eager(|device| device.cast(&scaled_by_squares(device, &codes, &scale)?, view.dtype()));
        }
        if scale.len() != 1 && (scale.len() != lines || scale.shape()[0] != lines) {
            let (shape, own) = (view.shape(), scale.shape());
            let fits = format!("one number, {lines}, or one for each {SQUARE} x {SQUARE}");
            return Err(refuse(format!(
                "is {shape:?}, so its scale is {fits}, and not {own:?}; ask for it in fp8 to scale it yourself"
            )));
        }
        let mut scale = self.reshape(scale, &[scale.len()])?;
        if scale.dtype() != DType::F32 {
            scale = self.pointwise(Pointwise::Cast(DType::F32), &[(&scale).into()])?;
        }
        self.evaluate(&scale.0.node)?;
        Ok(self.add_small(Small { scale: Some(scale.0.clone()), ..Small::clone(&small) }, view.shape(), view.dtype()))
    }

    /// The weight `name` with this thread's [`Loras`](crate::Loras), if they have any for it.
    ///
    /// They stay beside a matrix in fp8. Into any other weight they are merged in f32, which rounds once.
    pub fn adapted(&self, name: &str, weight: &Value, is_gguf: bool) -> Result<Option<Value>> {
        let (_scope, updates) = (WeightScope::enter(), updates(name, weight.shape(), is_gguf)?);
        if updates.is_empty() {
            return Ok(None);
        }
        let (view, dtype) = (self.input(weight)?, weight.dtype());
        if !FLOATS.contains(&dtype) {
            let problem = format!("a LoRA cannot be added to `{name}` in {dtype}; load it in bf16, f16 or f32");
            return Err(Error::invalid("load", problem));
        }
        if let Some(small) = fp8_of(&view).filter(|small| small.side.is_none() && small.lasts(&view.form)) {
            let side = Some(self.side(&updates, view.shape(), dtype)?);
            return Ok(Some(self.add_small(Small { side, ..Small::clone(&small) }, view.shape(), dtype)));
        }
        let plain = self.read(weight)?;
        self.eager(|device| merged(device, &plain, &factors(device, &updates, &plain.shape)?)).map(Some)
    }

    /// What this thread's [`Loras`](crate::Loras) add to the blocks `name`, if anything.
    pub fn side_of(&self, name: &str, blocks: Blocks) -> Result<Option<Side>> {
        let (_scope, updates) = (WeightScope::enter(), updates(name, blocks.shape, true)?);
        if !updates.is_empty() && blocks.shape.len() != 2 {
            return Err(Error::invalid(
                "load",
                format!("a LoRA cannot be added to the blocks of the convolution `{name}`"),
            ));
        }
        // It is the type that many rows of f32 are rounded to.
        (!updates.is_empty()).then(|| self.side(&updates, blocks.shape, DType::BF16)).transpose()
    }

    fn side(&self, updates: &[Update], shape: &[usize], dtype: DType) -> Result<Side> {
        let [down, up] = self.with_room(|| {
            let [down, up] = factors(self.device(), updates, shape)?.map(|factor| self.device().cast(&factor, dtype));
            Ok([down?, up?])
        })?;
        Ok(Side { down: self.hold(down)?.0.clone(), up: self.hold(up)?.0.clone() })
    }
}

fn scaled_by_squares(device: &Device, codes: &Tensor, scale: &Tensor) -> Result<Tensor> {
    let (values, [down, across]) = (device.cast(codes, DType::F32)?, [scale.shape[0], scale.shape[1]]);
    let spread = device.cast(scale, DType::F32)?.reshape(&[down, 1, across, 1])?;
    let spread =
        device.reshaped(&spread.broadcast_to(&[down, SQUARE, across, SQUARE])?, &[down * SQUARE, across * SQUARE])?;
    let factors = spread.narrow(0, 0, codes.shape[0])?.narrow(1, 0, codes.shape[1])?;
    device.binary_into(Binary::Mul, &values, &factors, &values).map(|()| values)
}

/// One `down` and one `up` in f32, whose product is the sum of the updates of a weight of `shape`.
fn factors(device: &Device, updates: &[Update], shape: &[usize]) -> Result<[Tensor; 2]> {
    let (lines, depth) = (shape[0], shape[1..].iter().product());
    let rank = updates.iter().map(|update| update.rank).sum::<usize>().next_multiple_of(RANK_STEP);
    let (down, up) = (device.zeros(&[rank, depth], DType::F32)?, device.zeros(&[lines, rank], DType::F32)?);
    let mut first = 0;
    for update @ &Update { rank, factor, .. } in updates {
        let count = update.lines.len();
        device.copy(&read(device, &update.file, &update.down, [rank, depth])?, &down.narrow(0, first, rank)?)?;
        let own = device.binary(Binary::Mul, &read(device, &update.file, &update.up, [count, rank])?, factor)?;
        let place = up.narrow(0, update.lines.start, count)?.narrow(1, first, rank)?;
        let turn = if update.is_swapped { count / 2 } else { 0 };
        device.copy(&own.narrow(0, turn, count - turn)?, &place.narrow(0, 0, count - turn)?)?;
        device.copy(&own.narrow(0, 0, turn)?, &place.narrow(0, count - turn, turn)?)?;
        first += rank;
    }
    Ok([down, up])
}

fn read(device: &Device, file: &WeightFile, name: &str, shape: [usize; 2]) -> Result<Tensor> {
    let dtype = file.info(name).and_then(|info| info.dtype()).expect("the file was checked");
    device.cast(&device.tensor_from_bytes(&file.read(name)?, &shape, dtype)?, DType::F32)
}

fn merged(device: &Device, weight: &Tensor, [down, up]: &[Tensor; 2]) -> Result<Tensor> {
    let (lines, depth) = (up.shape[0], down.shape[1]);
    let (matrix, result) = (device.reshaped(weight, &[lines, depth])?, device.empty(&[lines, depth], weight.dtype)?);
    let step = (MERGED_BYTES / size_of::<f32>()).div_ceil(depth);
    for start in (0..lines).step_by(step) {
        let part = |tensor: &Tensor| tensor.narrow(0, start, step.min(lines - start));
        let wide = device.cast(&part(&matrix)?, DType::F32)?;
        device.copy(&device.matmul_ending(&part(up)?, down, Ending::new().residual(&wide))?, &part(&result)?)?;
    }
    result.reshape(&weight.shape)
}
