//! The calls that `scripts/check-rocm-libraries` puts to the real MIOpen and rocBLAS, over a HIP that runs nothing.

use roctane::ConvAlgorithm::{Im2col, Vendor};
use roctane::{Conv, DType, Device, DeviceOptions, Error, FilterOptions, Selector};

use crate::ops::reference::FLOATS;

#[test]
#[ignore = "scripts/check-rocm-libraries runs it"]
fn the_real_libraries_accept_our_calls() {
    let device = Device::open(DeviceOptions::new().device(Selector::Rocm(0))).unwrap();
    let [vendor, im2col] = [Vendor, Im2col].map(|algorithm| device.conv_engine(algorithm).unwrap());
    println!("{}: {vendor}, and {im2col} for im2col", device.chip().arch());
    let has_rocblas = std::env::var_os("EXPECT_NO_TENSILE_FILE").is_none();
    assert_eq!(im2col.starts_with("rocBLAS"), has_rocblas);

    let plain = FilterOptions::default();
    let layers = [
        ("3x3", [1, 128, 64, 48], [128, 128, 3, 3], plain, [1; 4]),
        ("1x1 batch", [3, 64, 17, 9], [32, 64, 1, 1], plain, [0; 4]),
        ("three channels out", [1, 128, 33, 31], [3, 128, 3, 3], plain, [1; 4]),
        ("stride, one-sided padding", [1, 32, 32, 32], [32, 32, 3, 3], plain.stride(2, 2), [0, 1, 0, 1]),
        ("dilation", [2, 16, 20, 21], [24, 16, 3, 2], plain.dilation(2, 3), [2; 4]),
        ("groups", [1, 32, 16, 16], [48, 8, 3, 3], plain.groups(4), [1; 4]),
        ("upsample", [1, 64, 16, 24], [64, 64, 3, 3], plain.upsample(), [1; 4]),
        ("4 GiB in pieces", [1, 128, 4096, 4096], [128, 128, 3, 3], plain, [1; 4]),
    ];
    let mut accepted = [0; 2];
    for dtype in FLOATS {
        for (name, [n, c, h, w], weight, options, [top, bottom, left, right]) in layers {
            let input = device.empty(&[n, h, w, c], dtype).unwrap().permute(&[0, 3, 1, 2]).unwrap();
            let bias = device.empty(&weight[..1], DType::F32).unwrap();
            let filter = device.filter(&device.empty(&weight, dtype).unwrap(), Some(&bias), options).unwrap();
            let conv = Conv::default().padding_sides(top, bottom, left, right);
            for (algorithm, accepted) in [Vendor, Im2col].into_iter().zip(&mut accepted) {
                match device.conv2d(&input, &filter, conv.algorithm(algorithm)) {
                    Ok(_) => *accepted += 1,
                    // Debian's MIOpen lacks its Winograd kernels, so without rocBLAS it may have nothing left.
                    Err(Error::ConvUnavailable { algorithm: Vendor, .. }) if !has_rocblas => {}
                    Err(error) => panic!("{dtype} {name}: {error}"),
                }
            }
        }
    }
    let all = FLOATS.len() * layers.len();
    println!("  of {all} convolutions, vendor ran {} and im2col {}", accepted[0], accepted[1]);
}
