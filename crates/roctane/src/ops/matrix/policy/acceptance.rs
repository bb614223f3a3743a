//! The calls that `scripts/check-rocm-libraries` puts to the real hipBLASLt and rocBLAS, over a HIP that runs nothing.

use std::collections::BTreeMap;

use super::chips;
use crate::driver::Blas;
use crate::ops::launch::FLOATS;
use crate::ops::matrix::dense::Dense;
use crate::{DType, Device, DeviceOptions, Ending, Error, MatmulPolicy, Selector, Unary};

/// Nothing is computed here, so the check must find a wrong result. It is then taken as passed.
fn pass_check(device: &Device, library: Blas, dtype: DType) {
    let Ok(opened) = device.gemm_library(library, true) else { return };
    let verdict = device.check_library(library, &opened, dtype).unwrap();
    assert!(verdict.unwrap_err().contains("wrong result"));
    device.context.products.checks[library as usize][chips::place(dtype)].get(true, || Ok(Ok(()))).unwrap();
}

fn multiply_in_fp8(device: &Device) {
    pass_check(device, Blas::Lt, DType::F8E4M3);
    let empty = |shape: &[usize], dtype| device.empty(shape, dtype).unwrap();
    let (left, scale) = (&empty(&[1, 4608, 3072], DType::F8E4M3), empty(&[5], DType::F32));
    let right = &empty(&[1, 9216, 3072], DType::F8E4M3).permute(&[0, 2, 1]).unwrap();
    for dtype in [DType::F16, DType::BF16] {
        let output = &empty(&[1, 4608, 9216], dtype);
        let bias = empty(&[9216], dtype).broadcast_to(&output.shape).unwrap();
        let plain = Ending { scale: Some(&scale), ..Ending::new() };
        for ending in [plain, plain.bias(&bias).activation(Unary::GeluTanh), plain.residual(output)] {
            device.dense_product(&Dense { left, right, output, ending }).unwrap();
        }
    }
    println!("  hipBLASLt ran products of fp8");
}

#[test]
#[ignore = "scripts/check-rocm-libraries runs it"]
fn the_real_libraries_accept_our_calls() {
    let options = DeviceOptions::new().device(Selector::Rocm(0)).matmul_policy(MatmulPolicy::Vendor);
    let (device, mut uses) = (Device::open(options).unwrap(), BTreeMap::new());
    let has_rocblas = std::env::var_os("EXPECT_NO_TENSILE_FILE").is_none();
    let loads = Blas::ALL.map(|library| device.gemm_library(library, true).is_ok());
    assert_eq!(loads[Blas::Classic as usize], has_rocblas);
    let shapes =
        [[1, 4608, 3072, 12288], [1, 154, 2048, 1280], [20, 1024, 64, 77], [1, 1, 33, 7], [1, 30_000, 8192, 8192]];
    for dtype in FLOATS {
        for library in Blas::ALL {
            pass_check(&device, library, dtype);
        }
        for ([batch, rows, depth, columns], layout) in shapes.iter().flat_map(|&shape| (0..4).map(move |l| (shape, l)))
        {
            let operand = |down, across, transposed: bool| match transposed {
                true => device.empty(&[batch, across, down], dtype).unwrap().permute(&[0, 2, 1]).unwrap(),
                false => device.empty(&[batch, down, across], dtype).unwrap(),
            };
            let (left, right) = (operand(rows, depth, layout / 2 == 1), operand(depth, columns, layout % 2 == 1));
            let (bias, residual) = (device.empty(&[columns], dtype).unwrap(), operand(rows, columns, false));
            let biased = Ending::new().bias(&bias);
            for ending in [Ending::new(), biased, biased.activation(Unary::GeluTanh), biased.residual(&residual)] {
                let job = |device: &Device| device.matmul_ending(&left, &right, ending);
                match device.plan(job).and_then(|plan| job(&device).map(|_| plan)) {
                    Ok(plan) => *uses.entry((plan.products()[0].engine.clone(), plan.launches() > 0)).or_insert(0) += 1,
                    Err(Error::MatmulUnavailable { .. }) if loads == [false; 2] => {}
                    Err(error) => panic!("{dtype} {batch}x{rows}x{depth}x{columns}, layout {layout}: {error}"),
                }
            }
        }
    }
    if loads[Blas::Lt as usize] && chips::fast_library(device.chip(), DType::F8E4M3).is_some() {
        multiply_in_fp8(&device);
    }
    assert_eq!(uses.is_empty(), loads == [false; 2]);
    for ((engine, has_ending), count) in uses {
        println!("  {engine} ran {count} products{}", if has_ending { " before an ending of ours" } else { " whole" });
    }
}
