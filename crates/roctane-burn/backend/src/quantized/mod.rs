//! Quantized tensors. Burn computes on them by way of floats, so these ops only convert and move them.

mod codes;
mod data;
mod scales;

use burn_backend::ops::QTensorOps;
use burn_backend::quantization::{
    QuantMode, QuantScheme, QuantizationParametersPrimitive as Parameters, ScaleDtype, global_scale_dtype, quantizable,
};
use burn_backend::{DType, ExecutionError, FloatDType, Scalar, Shape, Slice, TensorData, TensorMetadata};
use cubecl::Device;
use roctane::{Binary, DType as Stored, Fold, Tensor, Unary};

use crate::failure::{Failure, Result};
use crate::ops::swapped;
use crate::primitive::optional;
use crate::{Gpu, Primitive, Roctane};

/// A quantized tensor on a `rocm` device.
#[derive(Debug, Clone)]
pub struct Quantized {
    shape: Shape,
    scheme: QuantScheme,
    /// The codes, packed along the last axis if the scheme is.
    bytes: Primitive,
    /// One for each block, with the tensor's rank.
    scales: Primitive,
    /// What multiplies all the scales: 1, unless the scheme has two levels.
    global: Primitive,
}

pub(crate) fn is_supported(scheme: &QuantScheme) -> bool {
    (scheme.mode == QuantMode::Symmetric || scheme.size_bits_value() == 4) && quantizable(scheme)
}

fn check(scheme: &QuantScheme) -> Result<()> {
    let advice = "a lookup takes values of 4 bits, and two levels take f16 or ue4m3 block scales under an f32 one";
    is_supported(scheme).then_some(()).ok_or_else(|| Failure::new(format!("{scheme:?} is not supported; {advice}")))
}

impl Quantized {
    /// From unpacked codes, scales and the global scale.
    fn assemble(gpu: &'static Gpu, shape: &Shape, scheme: QuantScheme, parts: Result<[Tensor; 3]>) -> Self {
        let part = |i: usize, shape, dtype| gpu.hold(shape, dtype, parts.clone().map(|parts| parts[i].clone()));
        let scales = part(1, scales::grid(&scheme, shape).into(), DType::F32);
        Self::new(part(0, shape.clone(), DType::I8), scheme, scales, part(2, [1].into(), DType::F32))
    }

    fn new(codes: Primitive, scheme: QuantScheme, scales: Primitive, global: Primitive) -> Self {
        let (shape, scheme) = (codes.shape.clone(), codes::settled(scheme, &codes.shape));
        let (mut packed, count) = (shape.clone(), codes::per_byte(&scheme));
        packed.last_mut().into_iter().for_each(|last| *last /= count);
        let bytes = codes.reshaping(packed, |device, codes| Ok(codes::pack(device, &codes, count)?));
        Self { shape, scheme, bytes, scales, global }
    }

    fn codes(&self) -> Primitive {
        let count = codes::per_byte(&self.scheme);
        self.bytes.clone().reshaping(&self.shape, |device, bytes| Ok(codes::unpack(device, &bytes, count)?))
    }

    /// After an op that moves whole blocks, and so moves the scales as it does the codes.
    fn with_blocks(self, scheme: QuantScheme, op: impl Fn(Primitive) -> Primitive) -> Self {
        Self::new(op(self.codes()), scheme, op(self.scales), self.global)
    }

    /// After an op that moves elements. Blocks do not survive that, and are quantized again.
    fn with_elements(self, op: impl FnOnce(Primitive) -> Primitive) -> Self {
        let scheme = self.scheme;
        if scheme.block_size().is_some() {
            return Roctane::quantize_dynamic(op(Roctane::dequantize(self, FloatDType::F32)), &scheme);
        }
        let codes = op(self.codes());
        let scales = self.scales.reshape(vec![1; codes.shape.len()]);
        Self::new(codes, scheme, scales, self.global)
    }
}

impl TensorMetadata for Quantized {
    type Device = Device;

    fn dtype(&self) -> DType {
        DType::QFloat(self.scheme)
    }

    fn shape(&self) -> Shape {
        self.shape.clone()
    }

    fn device(&self) -> Device {
        self.bytes.device()
    }

    fn can_mut(&self) -> bool {
        self.bytes.can_mut()
    }
}

impl QTensorOps<Self> for Roctane {
    fn q_from_data(data: TensorData, device: &Device) -> Quantized {
        Quantized::upload(Gpu::of(device), &data)
    }

    async fn q_into_data(tensor: Quantized) -> Result<TensorData, ExecutionError> {
        tensor.read()
    }

    fn quantize(tensor: Primitive, scheme: &QuantScheme, parameters: Parameters<Self>) -> Quantized {
        let parts = tensor.gpu.attempt(|device| {
            check(scheme)?;
            let [blocks, spread] = scales::split(scheme, &tensor.shape)?;
            let global = match (optional(&parameters.global)?, global_scale_dtype(scheme)) {
                (Some(global), Some(dtype)) => scales::round_up(device, &global.reshape(&[1])?, dtype)?,
                (None, None) => device.ones(&[1], Stored::F32)?,
                _ => return Err(Failure::new("a scheme takes a global scale if and only if it has two levels")),
            };
            let scales = scales::round_up(device, &parameters.scales.tensor()?, scheme.scale_dtype())?;
            let scales = device.reshaped(&scales, &scales::grid(scheme, &tensor.shape))?;
            let inverse =
                device.unary(Unary::Recip, &device.binary(Binary::Mul, &scales.reshape(&spread)?, &global)?)?;
            let values = device.cast(&tensor.tensor()?, Stored::F32)?.reshape(&blocks)?;
            let codes = codes::encode(device, &device.binary(Binary::Mul, &values, &inverse)?, scheme)?;
            Ok([device.reshaped(&codes, &tensor.shape)?, scales, global])
        });
        Quantized::assemble(tensor.gpu, &tensor.shape, *scheme, parts)
    }

    /// In f32, where Burn's default would find the scales in the tensor's own type.
    fn quantize_dynamic(tensor: Primitive, scheme: &QuantScheme) -> Quantized {
        let (low, high) = scheme.value.range();
        let mut scales = tensor.clone().derive(scales::grid(scheme, &tensor.shape), DType::F32, |device, values| {
            let ([blocks, _], grid) = (scales::split(scheme, &tensor.shape)?, scales::grid(scheme, &tensor.shape));
            if values.is_empty() {
                return Ok(device.ones(&grid, Stored::F32)?);
            }
            let (sizes, inner) = (device.unary(Unary::Abs, &values)?, (1..blocks.len()).step_by(2).collect::<Vec<_>>());
            let peaks = device.cast(&device.reduce(Fold::Max, &sizes.reshape(&blocks)?, &inner)?, Stored::F32)?;
            Ok(device.reshaped(&device.binary(Binary::Div, &peaks, (high - low) / 2.0)?, &grid)?)
        });
        let mut global = None;
        if global_scale_dtype(scheme).is_some() {
            let most = Scalar::Float(scheme.scale_dtype().max_representable().into());
            let whole = scales.clone().fold_all(Fold::Max).scalar(Binary::Div, most);
            let whole = whole.map(|device, whole| scales::round_up(device, &whole, ScaleDtype::F32));
            scales = scales.binary(Binary::Div, whole.clone());
            global = Some(whole);
        }
        Self::quantize(tensor, scheme, Parameters { scales, global })
    }

    fn dequantize(tensor: Quantized, dtype: FloatDType) -> Primitive {
        let Quantized { shape, scheme, scales, global, .. } = &tensor;
        tensor.codes().derive(shape, dtype, |device, codes| {
            let [blocks, spread] = scales::split(scheme, shape)?;
            let factors = device.binary(Binary::Mul, &scales.tensor()?.reshape(&spread)?, &global.tensor()?)?;
            let values = codes::decode(device, &codes, scheme)?;
            let in_blocks = values.reshape(&blocks)?;
            device.binary_into(Binary::Mul, &in_blocks, &factors, &in_blocks)?;
            Ok(values)
        })
    }

    fn q_to_device(tensor: Quantized, device: &Device) -> Quantized {
        let [bytes, scales, global] = [tensor.bytes, tensor.scales, tensor.global].map(|part| part.moved(device));
        Quantized { shape: tensor.shape, scheme: tensor.scheme, bytes, scales, global }
    }

    fn q_reshape(tensor: Quantized, shape: Shape) -> Quantized {
        // Blocks that are runs of the last axis stay whole if the new last axis is whole runs too.
        let scheme = tensor.scheme;
        let keeps_runs = scheme.block_size().is_some_and(|block| {
            let is_run = |shape: &Shape| {
                block.to_dim_vec(shape.len()).last().map(|&side| side.into()) == Some(block.num_elements())
            };
            is_run(&tensor.shape) && is_run(&shape) && scales::split(&scheme, &shape).is_ok()
        });
        if !keeps_runs {
            return tensor.with_elements(|elements| elements.reshape(shape));
        }
        let (codes, grid) = (tensor.codes(), scales::grid(&scheme, &shape));
        Quantized::new(codes.reshape(shape), scheme, tensor.scales.reshape(grid), tensor.global)
    }

    fn q_swap_dims(tensor: Quantized, a: usize, b: usize) -> Quantized {
        let axes = swapped(tensor.shape.len(), a, b);
        Self::q_permute(tensor, &axes)
    }

    fn q_permute(tensor: Quantized, axes: &[usize]) -> Quantized {
        let mut scheme = tensor.scheme;
        scheme.permute_block_dims(axes.len(), axes);
        tensor.with_blocks(scheme, |part| part.permute(axes))
    }

    fn q_flip(tensor: Quantized, axes: &[usize]) -> Quantized {
        let scheme = tensor.scheme;
        tensor.with_blocks(scheme, |part| part.flip(axes))
    }

    fn q_expand(tensor: Quantized, shape: Shape) -> Quantized {
        tensor.with_elements(|elements| elements.expand(shape))
    }

    fn q_slice(tensor: Quantized, slices: &[Slice]) -> Quantized {
        tensor.with_elements(|elements| elements.slice(slices))
    }

    fn q_select(tensor: Quantized, axis: usize, indices: Primitive) -> Quantized {
        tensor.with_elements(|elements| elements.select(axis, indices))
    }

    fn q_gather(axis: usize, tensor: Quantized, indices: Primitive) -> Quantized {
        tensor.with_elements(|elements| elements.gather(axis, indices))
    }
}
