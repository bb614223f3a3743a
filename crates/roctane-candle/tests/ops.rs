//! Candle's ops in every type, on strided and broadcast views, against its CPU device.

use candle_core::{DType, Device, Result, Tensor};

use crate::support::{assert_agrees, device, seeded};

const FLOATS: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::BF16];
const INTEGERS: [DType; 5] = [DType::U8, DType::U32, DType::I16, DType::I32, DType::I64];

type Op = fn(&Tensor) -> Result<Tensor>;

/// A `[2, 4, 6, 5]` view with an offset and no consecutive axis, of values from 1 to 7.
fn input(dtype: DType, device: &Device) -> Result<Tensor> {
    let values = seeded(1, (5, 3, 6, 4, 2), &Device::Cpu)?.affine(3.0, 4.0)?.to_dtype(dtype)?;
    values.to_device(device)?.get_on_dim(4, 1)?.narrow(1, 1, 2)?.permute((1, 3, 2, 0))
}

fn check(dtypes: &[DType], ops: &[Op]) {
    for (&dtype, (index, op)) in dtypes.iter().flat_map(|dtype| ops.iter().enumerate().map(move |op| (dtype, op))) {
        println!("op {index} in {dtype:?}");
        let tolerance = match dtype {
            DType::F32 => 1e-5,
            DType::F16 => 2e-3,
            DType::BF16 => 1.6e-2,
            DType::F8E4M3 => 7e-2,
            _ => 1e-12,
        };
        // The CPU multiplies no bf16, and rounds after every step of a 16-bit sum.
        let widens = |device: &Device| device.is_cpu() && dtype.is_float() && dtype.size_in_bytes() < 4;
        assert_agrees(tolerance, |device| {
            let x = input(dtype, device)?;
            op(&if widens(device) { x.to_dtype(DType::F32)? } else { x })
        });
    }
}

fn ids(x: &Tensor) -> Result<Tensor> {
    Tensor::new(&[3u32, 0, 3, 1], x.device())
}

fn spread_ids(x: &Tensor) -> Result<Tensor> {
    Tensor::new(&[3i64, 0, 2, 1], x.device())?.reshape((4, 1, 1))?.broadcast_as(x.shape())?.contiguous()
}

#[test]
fn arithmetic_reductions_indexing_and_sorting_agree_in_every_type() {
    let ops: &[Op] = &[
        |x| x.broadcast_add(&x.get(1)?)?.broadcast_mul(&x.narrow(3, 0, 1)?)?.sub(x)?.div(x),
        |x| x.minimum(&x.get(0)?.broadcast_as(x.shape())?)?.maximum(3u8)?.affine(2.0, 1.0),
        |x| x.broadcast_le(&x.get(0)?)?.where_cond(x, &x.ones_like()?),
        |x| x.ne(4u8)? + x.gt(2u8)?,
        |x| x.sum((0, 2)),
        |x| x.max_keepdim(1)?.broadcast_sub(&x.min_keepdim(1)?),
        |x| Tensor::cat(&[x.argmax(2)?, x.argmin(2)?], 0),
        |x| x.contiguous()?.index_select(&ids(x)?, 1),
        |x| x.contiguous()?.index_add(&ids(x)?, &x.contiguous()?, 1),
        |x| x.contiguous()?.gather(&spread_ids(x)?, 1),
        |x| x.zeros_like()?.scatter(&spread_ids(x)?, &x.contiguous()?, 1),
        |x| x.contiguous()?.scatter_add(&spread_ids(x)?, &x.contiguous()?, 1),
        |x| x.contiguous()?.arg_sort_last_dim(false),
        |x| Tensor::cat(&[x, &x.contiguous()?], 2)?.pad_with_zeros(1, 1, 2),
        |x| x.upsample_nearest2d(7, 11),
        |x| x.upsample_nearest2d(12, 10),
        |x| x.get(0)?.upsample_nearest1d(8),
        |x| x.max_pool2d_with_stride((2, 3), (2, 1)),
    ];
    check(&[&FLOATS[..], &INTEGERS].concat(), ops);
}

#[test]
fn functions_products_and_convolutions_agree_in_every_float() {
    let ops: &[Op] = &[
        |x| x.log()?.exp()?.sqrt()?.recip()?.sqr(),
        |x| x.sin()? + x.cos()?.abs()?.neg()?,
        |x| {
            (x - 4.0)
                .and_then(|x| Tensor::cat(&[x.gelu()?, x.gelu_erf()?, x.erf()?, x.silu()?, x.tanh()?, x.elu(0.5)?], 0))
        },
        |x| {
            Tensor::cat(&[x, &x.neg()?], 0)
                .and_then(|x| Tensor::cat(&[x.floor()?, x.ceil()?, x.round()?, x.sign()?, x.relu()?], 0))
        },
        |x| x.powf(1.5),
        |x| x.contiguous()?.matmul(&x.t()?.contiguous()?),
        |x| x.contiguous()?.broadcast_matmul(&x.get(0)?.get(0)?.contiguous()?.t()?),
        |x| x.avg_pool2d_with_stride((3, 2), (1, 2)),
        |x| x.upsample_bilinear2d(9, 4, false),
        |x| x.upsample_bilinear2d_with_scale(1.7, 2.0, false),
        |x| x.contiguous()?.conv2d(&x.narrow(2, 0, 2)?.narrow(3, 1, 3)?.contiguous()?, 2, 2, 2, 1),
        |x| x.contiguous()?.conv2d(&x.narrow(1, 0, 2)?.contiguous()?, 1, 1, 1, 2),
        |x| x.contiguous()?.conv_transpose2d(&x.transpose(0, 1)?.narrow(2, 0, 3)?.contiguous()?, 1, 1, 2, 2),
        |x| x.get(0)?.contiguous()?.conv1d(&x.get(1)?.narrow(2, 0, 3)?.contiguous()?, 2, 2, 2, 1),
        |x| x.get(0)?.contiguous()?.conv_transpose1d(&x.get(1)?.transpose(0, 1)?.contiguous()?, 1, 1, 2, 2, 2),
        |x| candle_nn::ops::sigmoid(x),
        |x| candle_nn::ops::softmax_last_dim(&x.contiguous()?),
        |x| {
            let table = x.get(0)?.get(0)?.narrow(1, 0, 2)?.contiguous()?;
            candle_nn::rotary_emb::rope(&x.narrow(3, 0, 4)?.contiguous()?, &table, &table.sqrt()?)
        },
    ];
    check(&FLOATS, ops);
}

#[test]
fn eight_bit_floats_compute() {
    check(&[DType::F8E4M3], &[|x| x + x, |x| x.sqrt(), |x| x.max(1), |x| x.contiguous()?.index_select(&ids(x)?, 1)]);
}

#[test]
fn every_cast_agrees() {
    let all = [&FLOATS[..], &INTEGERS].concat();
    for (&from, &to) in all.iter().flat_map(|from| all.iter().map(move |to| (from, to))) {
        assert_agrees(0.0, |device| input(from, device)?.to_dtype(to));
    }
}

#[test]
fn a_constant_keeps_all_64_bits() -> Result<()> {
    assert_eq!(Tensor::full(i64::MAX - 1, 2, &device())?.to_vec1::<i64>()?, [i64::MAX - 1; 2]);
    Ok(())
}
