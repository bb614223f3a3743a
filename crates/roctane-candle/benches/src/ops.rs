//! Single ops, at the shapes of the models.

use std::collections::HashMap;

use candle_core::quantized::{GgmlDType, QMatMul, QStorage, QTensor};
use candle_core::rocm::WeightScope;
use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::VarBuilder;
use candle_nn::ops::{layer_norm, sdpa, softmax_last_dim};
use serde_json::{Value, json};

use crate::measure::{Amount, Bench};

/// Rows, depth and columns: a square, two layers of FLUX, one of SDXL, one of T5, and a small one of SDXL.
const PRODUCTS: [[usize; 3]; 6] = [
    [8192, 8192, 8192],
    [4608, 3072, 21504],
    [4608, 15360, 3072],
    [2048, 1280, 10240],
    [512, 4096, 10240],
    [2048, 1280, 1280],
];

/// Heads, queries, keys and width: FLUX, two levels of SDXL, Stable Diffusion 1.5, and SDXL on its prompt.
const ATTENTIONS: [[usize; 4]; 5] =
    [[24, 4608, 4608, 128], [20, 4096, 4096, 64], [40, 1024, 1024, 64], [16, 4096, 4096, 40], [40, 1024, 77, 64]];

type Work<'a> = &'a dyn Fn() -> Result<Tensor>;

fn shrunk(bench: &Bench, extent: usize) -> usize {
    bench.size(extent, extent.div_ceil(128))
}

/// `layout` is that of the weights: `out,in` as Candle keeps them, or `in,out` as Burn does.
fn product(bench: &Bench, extents: [usize; 3], dtype: DType, layout: &str) -> Result<()> {
    let [m, k, n] = extents.map(|extent| shrunk(bench, extent));
    let x = bench.random(&[m, k], dtype)?;
    let weight = if layout == "out,in" { bench.random(&[n, k], dtype)?.t()? } else { bench.random(&[k, n], dtype)? };
    let case = json!({ "op": "product", "shape": [m, k, n], "dtype": dtype.as_str(), "layout": layout });
    let name = format!("{m} x {k} x {n}, {}, [{layout}]", dtype.as_str());
    bench.op(&name, case, Amount::Flop(2 * m * k * n), || x.matmul(&weight))
}

pub fn products(bench: &Bench) -> Result<()> {
    for dtype in [DType::BF16, DType::F32] {
        PRODUCTS.iter().try_for_each(|&extents| product(bench, extents, dtype, "out,in"))?;
    }
    product(bench, PRODUCTS[1], DType::BF16, "in,out")
}

/// The weights take 256 MiB, so that they come from memory and not from the last cache.
pub fn rows(bench: &Bench) -> Result<()> {
    for layout in ["out,in", "in,out"] {
        for rows in [1, 2, 4, 8, 16, 32, 33, 64, 96, 128, 192, 256, 512] {
            product(bench, [rows, 8192, 16384], DType::BF16, layout)?;
        }
    }
    Ok(())
}

pub fn quantized(bench: &Bench) -> Result<()> {
    let (depth, lines) = (bench.size(4096, 256), bench.size(65_536, 16));
    let some_lines = bench.random(&[16, depth], DType::F32)?.to_device(&Device::Cpu)?;
    for dtype in [GgmlDType::Q8_0, GgmlDType::Q6K, GgmlDType::Q4K, GgmlDType::Q4_0] {
        let bytes = QTensor::quantize(&some_lines, dtype)?.data()?.repeat(lines / 16);
        let blocks = QStorage::from_data(bytes.as_slice().into(), &bench.device, dtype)?;
        let layer = QMatMul::from_qtensor(QTensor::new(blocks, (lines, depth))?)?;
        for rows in [1, 4, 32, 33, bench.size(512, 40)] {
            let (x, name) = (bench.random(&[rows, depth], DType::F32)?, format!("{rows} x {depth} x {lines}"));
            bench.op(&format!("{name}, {dtype:?}"), Value::Null, Amount::Bytes(bytes.len()), || layer.forward(&x))?;
        }
    }
    Ok(())
}

/// The error is against the product of the same operands in f32.
pub fn fp8(bench: &Bench) -> Result<()> {
    let [rows, depth, lines] = PRODUCTS[1].map(|extent| shrunk(bench, extent).next_multiple_of(32));
    let normal = |rows| Tensor::randn(0f32, 1.0, (rows, depth), &bench.device);
    let weight = {
        let _scope = WeightScope::enter();
        normal(lines)?.to_dtype(DType::F8E4M3)?.to_dtype(DType::BF16)?.t()?
    };
    let x = normal(rows)?.to_dtype(DType::BF16)?;
    let exact = x.to_dtype(DType::F32)?.matmul(&weight.to_dtype(DType::F32)?)?;
    let norm = |values: &Tensor| values.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    let error = norm(&(x.matmul(&weight)?.to_dtype(DType::F32)? - &exact)?)? / norm(&exact)?;
    let figures = json!({ "flop": 2 * rows * depth * lines, "error": error });
    bench.op_with(&format!("{rows} x {depth} x {lines}, E4M3"), Value::Null, figures, || x.matmul(&weight))
}

pub fn attention(bench: &Bench) -> Result<()> {
    for [heads, queries, keys, width] in ATTENTIONS {
        let (heads, queries, keys) = (bench.size(heads, 2), shrunk(bench, queries), shrunk(bench, keys));
        let operand = |tokens| bench.random(&[1, heads, tokens, width], DType::BF16);
        let (q, k, v, scale) = (operand(queries)?, operand(keys)?, operand(keys)?, (width as f64).powf(-0.5));
        let time = |way: &str, work: Work| {
            let case = json!({ "op": "attention", "shape": [heads, queries, keys, width] });
            let name = format!("{heads} x {queries} x {keys} x {width}, {way}");
            bench.op(&name, case, Amount::Flop(4 * heads * queries * keys * width), work)
        };
        time("sdpa", &|| sdpa(&q, &k, &v, None, false, scale as f32, 1.0))?;
        time("as FLUX writes it", &|| softmax_last_dim(&(q.matmul(&k.t()?)? * scale)?)?.matmul(&v))?;
        time("as the UNets do", &|| {
            let [q, k, v] = [&q, &k, &v].map(|operand| operand.to_dtype(DType::F32));
            softmax_last_dim(&q?.matmul(&(k?.t()? * scale)?)?)?.matmul(&v?)?.to_dtype(DType::BF16)
        })?;
    }
    Ok(())
}

pub fn pointwise(bench: &Bench) -> Result<()> {
    let (rows, of) = (bench.size(4608, 2), |shape: &[usize]| bench.random(shape, DType::BF16));
    let (x, wide, other) = (of(&[rows, 3072])?, of(&[rows, 12288])?, of(&[rows, 12288])?);
    let (bias, row, norm) = (of(&[12288])?, of(&[3072])?, candle_nn::RmsNorm::new(of(&[128])?, 1e-6));
    let (pairs, table) = (of(&[1, 24, rows, 64, 2])?, of(&[1, 1, rows, 64, 2, 2])?);
    let half = |side| table.get_on_dim(D::Minus1, side)?.broadcast_mul(&pairs.narrow(D::Minus1, side, 1)?);
    // With each, the least that it must read and write, in sizes of `x`.
    let ops: [(&str, usize, Work); 10] = [
        ("add", 12, &|| &wide + &other),
        ("broadcast add", 8, &|| wide.broadcast_add(&bias)),
        ("cat", 10, &|| Tensor::cat(&[&x, &wide], 1)),
        ("transpose heads", 2, &|| x.reshape((rows, 24, 128))?.transpose(0, 1)?.contiguous()),
        ("transpose matrix", 8, &|| wide.t()?.contiguous()),
        ("gelu", 8, &|| wide.gelu()),
        ("cast to f32", 12, &|| wide.to_dtype(DType::F32)),
        ("layer norm", 2, &|| layer_norm(&x, &row, &row, 1e-6)),
        ("rms norm of heads", 2, &|| norm.forward(&x.reshape((rows, 24, 128))?)),
        ("rotary", 2, &|| half(0)? + half(1)?),
    ];
    bench.warm_up(&mut || ops.iter().map(|(.., work)| work()).collect::<Result<Vec<_>>>())?;
    ops.into_iter().try_for_each(|(name, passes, work)| {
        let case = json!({ "op": "pointwise", "name": name, "rows": rows });
        bench.op(name, case, Amount::Bytes(passes * 2 * x.elem_count()), work)
    })
}

pub fn tiny(bench: &Bench) -> Result<()> {
    let (x, case) = (bench.random(&[16], DType::F32)?, |way| json!({ "op": "tiny", "way": way }));
    bench.tiny_op("add, each result kept", case("kept"), || &x + &x)?;
    let mut sum = x.clone();
    bench.tiny_op("add, to the last result", case("chained"), || (&sum + &x).map(|next| sum = next))?;
    bench.tiny_op("add and read", case("read"), || (&x + &x)?.to_vec1::<f32>())
}

pub fn load(bench: &Bench) -> Result<()> {
    let tensor = bench.random(&[bench.size(2048, 1), 4096], DType::F32)?.to_device(&Device::Cpu)?;
    let tensors: HashMap<_, _> = (0..64).map(|index| (format!("layer{index}"), tensor.clone())).collect();
    let file = tempfile::NamedTempFile::new()?;
    candle_core::safetensors::save(&tensors, file.path())?;
    bench.op("load and free 64 tensors", Value::Null, Amount::Bytes(64 * 4 * tensor.elem_count()), || {
        // SAFETY: the file is this program's own, and stays as it is.
        let weights = unsafe { VarBuilder::from_mmaped_safetensors(&[file.path()], DType::F32, &bench.device) }?;
        tensors.keys().map(|name| weights.get(tensor.shape(), name)).collect::<Result<Vec<_>>>().map(drop)
    })
}
