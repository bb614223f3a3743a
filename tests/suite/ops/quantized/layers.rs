//! Layers with small weights: every format on every matrix unit, and every route with an ending and a LoRA.

use roctane::BlockFormat::{self, Q4_0, Q4K};
use roctane::DType::{self, BF16, F8E4M3, F8E5M2, F16, F32};
use roctane::{AllocatorKind, Device, Ending, Error, MatmulPolicy, Quantized, Tensor, Unary};
use rstest::rstest;

use super::{blocks, fp8};
use crate::ops::reference::{Array, assert_close};
use crate::support::{MIB, Seeded, assert_clean, device, device_on, is_simulated, machine, options_on};

pub fn times_transpose(rows: &Array, weights: &Array) -> Array {
    let ([count, depth], [lines, _]) = (rows.extents(), weights.extents());
    let dot = |[row, line]: [usize; 2]| {
        rows.values[row * depth..][..depth].iter().zip(&weights.values[line * depth..]).map(|(a, b)| a * b).sum()
    };
    Array::from_fn([count, lines], dot)
}

/// Each format in turn, with both shapes of block and both types among them. `turn` says which format gets which.
fn check_every_format(device: &Device, turn: usize) {
    const DISTINCT: usize = 37;
    // With this many lines, eight tiles of rows are worth a large block.
    let repeats = (48 * device.chip().compute_units() as usize) / DISTINCT + 1;
    let formats = BlockFormat::ALL.iter().map(|&format| Ok(format)).chain([Err(F8E4M3), Err(F8E5M2)]);
    for (index, format) in formats.enumerate() {
        let (codes, values) = match format {
            // Neither is whole rounds of the depth.
            Ok(format) => blocks::matrix(device, format, DISTINCT, if format.values() == 32 { 19 } else { 3 }),
            Err(dtype) => fp8::matrix(device, dtype, DISTINCT, 608),
        };
        let dtype = if ((index + turn) / 2).is_multiple_of(2) { BF16 } else { F16 };
        let (rows, repeats) = if (index + turn).is_multiple_of(2) { (227, repeats) } else { (35, 1) };
        let all = codes.broadcast_to(&[&[repeats], codes.shape()].concat()).unwrap();
        let all = device.reshaped(&all, &[repeats * DISTINCT, codes.shape()[1]]).unwrap();
        let weights = format.map_or(Quantized::fp8(&all), |format| Quantized::blocks(&all, format));
        let input = Array::seeded(&mut Seeded::new(1), &[rows, values.shape[1]], dtype);
        let actual = device.quantized_matmul_ending(&input.upload(device, dtype), weights, Ending::new()).unwrap();
        let exact = times_transpose(&input, &values);
        println!("{format:?} with {rows} rows of {dtype}");
        assert_close(
            &actual,
            &Array::from_fn([rows, repeats * DISTINCT], |[row, line]| exact.at([row, line % DISTINCT])),
        );
    }
}

#[rstest]
#[case("gfx1100", 0)]
#[case("gfx1201", 1)]
#[case("gfx942", 2)]
fn every_format_is_widened_on_its_way_to_every_matrix_unit(#[case] chip: &str, #[case] turn: usize) {
    if !is_simulated() {
        return check_every_format(&device().with_matmul_policy(MatmulPolicy::Builtin), turn);
    }
    let simulated = machine(&[chip]);
    check_every_format(&device_on(&simulated).with_matmul_policy(MatmulPolicy::Builtin), turn);
    let counts = simulated.counts();
    assert_eq!([counts.kernel("widened").launches, counts.kernel("expand").launches], [14, 0]);
    assert!(counts.kernel("widened").matrix_ops > 0);
    assert_clean(&simulated);
}

/// Two batches, each with its own gate, added in place to a residual that is part of a wider tensor.
#[rstest]
#[case::one_row(F32, 1, MatmulPolicy::Auto)]
#[case::few_rows(F32, 3, MatmulPolicy::Auto)]
#[case::few_narrow_rows(F16, 1, MatmulPolicy::Auto)]
#[case::matrix_unit(BF16, 21, MatmulPolicy::Builtin)]
#[case::narrowed(F32, 21, MatmulPolicy::Builtin)]
#[case::expanded(BF16, 21, MatmulPolicy::Vendor)]
fn every_route_has_the_whole_ending_and_a_term_of_low_rank(
    #[case] dtype: DType,
    #[case] rows: usize,
    #[case] policy: MatmulPolicy,
    #[values(0, 8)] rank: usize,
    #[values(24, 21, 152)] lines: usize,
) {
    let (device, seeded) = (device().with_matmul_policy(policy), &mut Seeded::new(4));
    let (codes, values) = blocks::matrix(&device, Q4_0, lines, 2);
    let [input, bias, gate, residual] = [&[2, rows, 64][..], &[lines], &[2, 1, lines], &[2, rows, lines + 8]]
        .map(|shape| Array::seeded(seeded, shape, dtype));
    let [down, up] = [[rank, 64], [lines, rank]].map(|shape| Array::seeded(seeded, &shape, BF16).map(|x| x / 4.0));
    let merged = Array::from_fn([lines, 64], |[line, k]| {
        values.at([line, k]) + (0..rank).map(|r| up.at([line, r]) * down.at([r, k])).sum::<f64>()
    });
    let product = times_transpose(&Array { shape: vec![2 * rows, 64], ..input.clone() }, &merged);
    let expected = Array::from_fn([2, rows, lines + 8], |[batch, row, column]| {
        let Some(line) = column.checked_sub(8) else { return residual.at([batch, row, column]) };
        let x = product.at([batch * rows + row, line]) + bias.at([line]);
        x / (1.0 + (-x).exp()) * gate.at([batch, 0, line]) + residual.at([batch, row, column])
    });

    let [input, bias, gate, wide] = [&input, &bias, &gate, &residual].map(|array| array.upload(&device, dtype));
    let ([down, up], part) = ([down, up].map(|factor| factor.upload(&device, BF16)), wide.narrow(2, 8, lines).unwrap());
    let plain = Quantized::blocks(&codes, Q4_0);
    let ending = Ending::new().bias(&bias).activation(Unary::Silu).gate(&gate).residual(&part).output(&part);
    device.quantized_matmul_ending(&input, if rank > 0 { plain.low_rank(&down, &up) } else { plain }, ending).unwrap();
    assert_close(&if 2 * rows > 32 { device.cast(&wide, BF16).unwrap() } else { wide }, &expected);
}

/// The scales are of each line, and the depth of 40 is no whole runs.
#[rstest]
fn a_wide_layer_takes_its_term_of_low_rank_as_more_depth_if_there_is_room(
    #[values(64, 40)] depth: usize,
    #[values(true, false)] has_room: bool,
) {
    let (simulated, seeded, [rows, lines, rank]) = (machine(&["gfx1201"]), &mut Seeded::new(5), [512, 160, 8]);
    let options = options_on(&simulated, 0).allocator(AllocatorKind::Direct).memory_budget(MIB);
    let device = Device::open(options).unwrap().with_matmul_policy(MatmulPolicy::Vendor);
    let codes = Array::from_fn([lines, depth], |[line, k]| ((line * 7 + k * 3) % 17) as f64 / 8.0 - 1.0);
    let scale = Array::from_fn([lines], |[line]| [0.5, 1.0, 2.0][line % 3]);
    let [input, down, up] =
        [[rows, depth], [rank, depth], [lines, rank]].map(|shape| Array::seeded(seeded, &shape, BF16));
    let merged = Array::from_fn([lines, depth], |[line, k]| {
        codes.at([line, k]) * scale.at([line]) + (0..rank).map(|r| up.at([line, r]) * down.at([r, k])).sum::<f64>()
    });
    let expected = times_transpose(&input, &merged);

    let [input, down, up] = [&input, &down, &up].map(|array| array.upload(&device, BF16));
    let (codes, scale) = (device.cast(&codes.upload(&device, F32), F8E4M3).unwrap(), scale.upload(&device, F32));
    let (output, weights) = (device.empty(&[rows, lines], BF16).unwrap(), Quantized::fp8(&codes).scale(&scale));
    let multiply = || {
        let before = simulated.counts().calls_to("hipblasLtMatmul");
        device.quantized_matmul_ending(&input, weights.low_rank(&down, &up), Ending::new().output(&output)).unwrap();
        simulated.counts().calls_to("hipblasLtMatmul") - before
    };
    multiply();
    let spare = if has_room { 0 } else { MIB - device.memory().in_use - 60 * 1024 };
    let ballast = device.empty(&[spare], DType::U8).unwrap();
    assert_eq!(multiply(), if has_room { 2 } else { 3 });
    drop(ballast);
    assert_close(&output, &expected);
}

#[test]
fn a_plan_says_which_way_each_product_takes_and_the_built_in_one_has_no_workspace() {
    let device = device_on(&machine(&["gfx1201"]));
    let (codes, bias) = (device.empty(&[1024, 576], DType::U8).unwrap(), device.empty(&[1024], BF16).unwrap());
    for (policy, rows, engine, reason, launches) in [
        (MatmulPolicy::Auto, 1, "builtin", "few rows", 1),
        (MatmulPolicy::Auto, 511, "builtin", "on their way", 1),
        (MatmulPolicy::Builtin, 512, "builtin", "on their way", 1),
        (MatmulPolicy::Auto, 512, "hipBLASLt", "the product is large", 1),
    ] {
        let (device, input) = (device.with_matmul_policy(policy), device.empty(&[rows, 1024], BF16).unwrap());
        let ending = Ending::new().bias(&bias).activation(Unary::Relu);
        let job = |device: &Device| device.quantized_matmul_ending(&input, Quantized::blocks(&codes, Q4K), ending);
        let plan = device.plan(job).unwrap();
        let used = &plan.products()[0];
        assert!(used.engine.starts_with(engine) && used.reason.contains(reason), "{used:?}");
        assert_eq!((plan.launches(), plan.peak_bytes() < rows * 2048 + MIB), (launches, engine == "builtin"));
        if rows == 1 {
            device.run(&plan, job).unwrap();
        }
    }
}

#[test]
fn weights_that_have_no_room_to_expand_are_widened_on_their_way() {
    let simulated = machine(&["gfx1201"]);
    let device = Device::open(options_on(&simulated, 0).memory_budget(MIB / 2)).unwrap();
    let (input, codes) =
        (device.for_weights().ones(&[512, 4096], BF16).unwrap(), device.for_weights().ones(&[64, 4096], F8E4M3));
    let product = device.quantized_matmul_ending(&input, Quantized::fp8(&codes.unwrap()), Ending::new()).unwrap();
    assert_close(&product, &Array::from_fn([512, 64], |_| 4096.0));
    let counts = simulated.counts();
    assert!(counts.kernel("widened").launches > 0 && counts.kernel("hipblaslt_matmul").launches > 0);
}

#[test]
fn weights_whose_parts_do_not_go_together_are_refused() {
    let device = device();
    let zeros = |shape: &[usize], dtype| device.zeros(shape, dtype).unwrap();
    let (input, codes, blocks) = (zeros(&[2, 32], BF16), zeros(&[4, 32], F8E4M3), zeros(&[4, 18], DType::U8));
    let (scale, down) = (zeros(&[3], F32), zeros(&[8, 32], BF16));
    let fp8 = Quantized::fp8(&codes);
    let multiply = |input: &Tensor, weights| device.quantized_matmul_ending(input, weights, Ending::new());
    for (weights, expected) in [
        (Quantized::fp8(&blocks), "E4M3 or E5M2, not u8"),
        (fp8.scale(&scale), "is 1 or 4 values of f32"),
        (Quantized::blocks(&blocks, Q4_0).scale(&scale), "blocks hold their own scales"),
        (fp8.low_rank(&down, &down), "[rank, 32] and [4, rank]"),
    ] {
        let error = multiply(&input, weights).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    let error = device.quantized_matmul_ending(&input, fp8, Ending::new().bias(&scale)).unwrap_err();
    assert!(matches!(error, Error::DTypeMismatch { expected: BF16, found: F32, .. }), "{error}");
    assert_eq!(multiply(&zeros(&[0, 32], BF16), fp8).unwrap().shape(), [0, 4]);
    assert_eq!(multiply(&zeros(&[32], BF16), fp8).unwrap().shape(), [4]);
}
