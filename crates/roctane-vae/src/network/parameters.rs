//! A network's weights on a device, in the form that its kernels read.

use std::collections::HashMap;

use roctane::{DType, Device, Filter, FilterOptions, Tensor};

use super::steps::{Op, Step};
use crate::model::layers::{Conv, Norm, Output, Stored};
use crate::model::{Half, Weights};
use crate::{Progress, Result};

/// Both maps go by the index of a layer's weight.
pub(super) struct Parameters {
    pub dtype: DType,
    filters: HashMap<usize, Filter>,
    norms: HashMap<usize, [Tensor; 2]>,
}

impl Parameters {
    /// Nothing that is kept shares memory with the tensors as they were loaded, so those are freed on return.
    pub fn load(
        device: &Device,
        half: &Half,
        steps: &[Step],
        dtype: DType,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let device = &device.for_weights();
        let dtype_of = |stored: &Stored| if stored.shape.len() == 1 { DType::F32 } else { dtype };
        let loaded = half.load(device, dtype_of, progress)?;

        let mut filters = HashMap::new();
        for (index, step) in steps.iter().enumerate() {
            let (mut convs, upsample) = match step.op {
                Op::Enter => continue,
                Op::Conv { conv, upsample, .. } => (vec![conv], upsample),
                Op::Attention { query, key, value, out } => (vec![query, key, value, out], false),
            };
            convs.extend(step.skip.and_then(|skip| skip.through));
            let from_unit_range = index + 1 == steps.len() && half.network.output == Output::FromUnitRange;
            for conv in convs {
                filters.insert(conv.weight.0, filter(device, &loaded, conv, upsample, from_unit_range)?);
            }
        }
        let norms: Vec<Norm> = steps.iter().filter_map(|step| Some(step.norm?.0)).collect();
        Ok(Self { dtype, filters, norms: gather(device, &loaded, &norms)? })
    }

    pub fn filter(&self, conv: Conv) -> &Filter {
        &self.filters[&conv.weight.0]
    }

    /// The weight and the bias.
    pub fn norm(&self, norm: Norm) -> &[Tensor; 2] {
        &self.norms[&norm.weight.0]
    }
}

fn filter(device: &Device, loaded: &Weights, conv: Conv, upsample: bool, from_unit_range: bool) -> Result<Filter> {
    let Conv { inputs, outputs, kernel, stride, .. } = conv;
    let mut weight = loaded[conv.weight].narrow(0, 0, outputs)?.reshape(&[outputs, inputs, kernel, kernel])?;
    let mut bias = conv.bias.map(|bias| loaded[bias].narrow(0, 0, outputs)).transpose()?;
    if from_unit_range {
        // Doubling rounds nothing, and the bias is f32.
        weight = device.affine(&weight, 2.0, 0.0)?;
        let unit = bias.map_or_else(|| device.zeros(&[outputs], DType::F32), Ok)?;
        bias = Some(device.affine(&unit, 2.0, -1.0)?);
    }
    let options = FilterOptions::default().stride(stride, stride);
    Ok(device.filter(&weight, bias.as_ref(), if upsample { options.upsample() } else { options })?)
}

/// Copies the norms' weights and biases into one allocation.
fn gather(device: &Device, loaded: &Weights, norms: &[Norm]) -> Result<HashMap<usize, [Tensor; 2]>> {
    let all = device.empty(&[norms.iter().map(|norm| 2 * norm.channels).sum()], DType::F32)?;
    let mut used = 0;
    let mut keep = |vector: &Tensor| {
        let place = all.narrow(0, used, vector.len())?;
        used += vector.len();
        device.copy(vector, &place).map(|()| place)
    };
    norms.iter().map(|norm| Ok((norm.weight.0, [keep(&loaded[norm.weight])?, keep(&loaded[norm.bias])?]))).collect()
}
