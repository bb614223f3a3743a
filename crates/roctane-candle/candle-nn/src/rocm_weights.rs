//! A `VarBuilder`'s backend, with the scales of fp8 and the LoRAs that the runtime asks for.

use candle::rocm::roctane::Loras;
use candle::rocm::roctane::lazy::{Asked, Scales, Scaling};
use candle::{DType, Device, Result, Shape, Tensor};

use crate::Init;
use crate::var_builder::SimpleBackend;

struct Finishing<'a> {
    inner: Box<dyn SimpleBackend + 'a>,
    scales: Scales,
}

pub(crate) fn finishing<'a>(inner: Box<dyn SimpleBackend + 'a>) -> Box<dyn SimpleBackend + 'a> {
    Box::new(Finishing { inner, scales: Scales::default() })
}

/// Refuses a safetensors file in memory that lists a scale and lacks it.
pub(crate) fn check_scales(bytes: &[u8], device: &Device) -> Result<()> {
    Ok(if device.is_rocm() { Scales::check_listed_in(bytes) } else { Ok(()) }?)
}

impl Finishing<'_> {
    fn finish(&self, name: &str, load: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
        let tensor = Loras::suspended(load)?;
        let (Device::Rocm(device), DType::F8E4M3 | DType::F16 | DType::BF16 | DType::F32 | DType::F64) =
            (tensor.device(), tensor.dtype())
        else {
            return Ok(tensor);
        };
        let (graph, weight) = (device.graph(), device.value(&tensor)?);
        let asked = match tensor.dtype() {
            DType::F8E4M3 => Asked::Codes,
            _ if weight.is_fp8() => Asked::Widened(tensor.rank()),
            _ => Asked::Otherwise,
        };
        let scaling = self.scales.scaling(name, asked, |name| self.inner.contains_tensor(name))?;
        let scaled = match &scaling {
            Scaling::None | Scaling::Later => None,
            Scaling::Ones => return tensor.ones_like(),
            Scaling::By(scale) => {
                let scale = self.inner.get_unchecked(scale, DType::F32, tensor.device())?;
                Some(graph.scaled(name, &weight, &device.value(&scale)?)?)
            }
        };
        let adapted = graph.adapted(name, scaled.as_ref().unwrap_or(&weight), false)?;
        if adapted.is_some() && tensor.is_variable() {
            candle::bail!(
                "a LoRA cannot be added to `{name}`, a variable; load the model from a file, with no `VarMap`"
            );
        }
        if adapted.is_some() && scaling == Scaling::Later {
            candle::bail!(
                "a LoRA cannot be added to `{name}`, which the model will scale; ask for it before its scale"
            );
        }
        match adapted.or(scaled) {
            Some(finished) => device.tensor_of(finished),
            None => Ok(tensor),
        }
    }
}

impl SimpleBackend for Finishing<'_> {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> Result<Tensor> {
        self.finish(name, || self.inner.get(shape, name, init, dtype, device))
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.finish(name, || self.inner.get_unchecked(name, dtype, device))
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.inner.contains_tensor(name)
    }
}
