//! The transformer's weights on a device. Under the `offload` allocator they are streamed when they do not fit.

use std::collections::{BTreeMap, HashMap};

use roctane::{Binary, DType, Device, LoadOptions, Tensor, Weight, WeightInfo};

use crate::graph::{Stored, Transformer};
use crate::model::{Half, int8};
use crate::{Error, Progress, Result};

/// Each tensor by its index: the operands of products in `dtype`, and all else in f32. `progress` counts the files' bytes.
pub(in crate::network) fn load(
    device: &Device,
    half: &Half,
    model: &Transformer,
    dtype: DType,
    progress: &mut dyn FnMut(Progress),
) -> Result<HashMap<usize, Weight>> {
    let (params, narrow) = (&half.network.params, model.narrow_params());
    let info = |index: usize| half.files[params[index].file].info(&params[index].name);
    let bytes = |index: usize| info(index).map_or(0, WeightInfo::byte_len);
    let (mut all, mut done, total) = (HashMap::new(), 0, (0..params.len()).map(bytes).sum());

    let mut batches = BTreeMap::<_, Vec<usize>>::new();
    let type_for = |is_narrow: bool| if is_narrow { dtype } else { DType::F32 };
    for (index, stored) in params.iter().enumerate() {
        let is_plain = info(index).is_some_and(|info| info.block_format().is_none() && info.shape() == stored.shape);
        if is_plain && stored.scale.is_none() {
            batches.entry((stored.file, narrow.contains(&index))).or_default().push(index);
            continue;
        }
        let rotated = model.rotations.get(&index).copied();
        let weight = device.cast(&widen(device, half, stored, rotated)?, type_for(narrow.contains(&index)))?;
        all.insert(index, device.keep(weight));
        done += bytes(index);
        progress(Progress { done, total });
    }
    for ((file, is_narrow), indices) in batches {
        let before = done;
        let options = LoadOptions::new().dtype(type_for(is_narrow)).progress(|step| {
            done = before + step.done;
            progress(Progress { done, total });
        });
        let mut loaded =
            device.load_kept(&half.files[file], indices.iter().map(|&index| &params[index].name), options)?;
        all.extend(indices.iter().filter_map(|&index| Some((index, loaded.remove(&params[index].name)?))));
    }
    Ok(all)
}

/// A tensor's values in f32 and in the shape that was claimed: any codes times their scales, and rotated back.
fn widen(device: &Device, half: &Half, stored: &Stored, rotated: Option<usize>) -> Result<Tensor> {
    let read = |file: usize, name: &str| -> Result<Tensor> {
        let file = &half.files[file];
        let Some(format) = file.info(name).and_then(WeightInfo::block_format) else {
            return Ok(device.cast(&device.load_weights(file, [name], LoadOptions::new())?[name], DType::F32)?);
        };
        let bytes = file.read(name)?;
        Ok(device.dequantize(&device.tensor_from_bytes(&bytes, &[bytes.len()], DType::U8)?, format, DType::F32)?)
    };
    let values = read(stored.file, &stored.name)?.reshape(&stored.shape)?;
    if let Some((file, name)) = &stored.scale {
        let (scales, rows) = (read(*file, name)?, values.reshape(&[stored.shape[0], values.len() / stored.shape[0]])?);
        if !device.sum(&scales)?.is_finite() {
            return Err(Error::file(half.files[*file].path(), format!("the scale {name} is not finite")));
        }
        device.binary_into(Binary::Mul, &rows, &scales.reshape(&[scales.len(), 1])?, &rows)?;
    }
    let Some(group) = rotated else { return Ok(values) };
    let rotation = device.tensor_from_slice(&int8::rotation(group), &[group, group])?;
    Ok(device.matmul(&values.reshape(&[values.len() / group, group])?, &rotation)?.reshape(&stored.shape)?)
}
