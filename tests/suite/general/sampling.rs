//! Sampling between pixels, and deformable convolution. Burn's suite has their gradients against its CPU backend.

use roctane::{DType, Deformation, Slide};

use super::arrays::{Array, Case, cases, positions};

/// Every pixel's share in a position falls linearly to zero at a distance of one.
fn bilinear(images: &Array, image: usize, channel: usize, [y, x]: [f64; 2]) -> f64 {
    let share = |position: f64, pixel: usize| (1.0 - (position - pixel as f64).abs()).max(0.0);
    let term = |at: Vec<usize>| share(y, at[0]) * share(x, at[1]) * images.at(&[image, channel, at[0], at[1]]);
    positions(&images.shape[2..]).map(term).sum()
}

#[test]
fn sampling_blends_the_pixels_around_each_position() {
    cases(12, |case| {
        let dtype = case.pick(&[DType::F32, DType::F16, DType::BF16, DType::F64]);
        let (images, mut rows, columns) = (case.reals(&[2, 3, 3, 4]), case.reals(&[2, 40]), case.reals(&[2, 40]));
        rows.values[..3].copy_from_slice(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY]);
        let position = |at: &[usize]| [&rows, &columns].map(|axis| axis.at(&[at[0], at[2]]));
        let expected = Array::from_fn(&[2, 3, 40], |at| bilinear(&images, at[0], at[1], position(at)));
        let [images, rows, columns] = [&images, &rows, &columns].map(|array| case.upload(array, dtype));
        expected.assert_near(&case.device.sample(&images, &rows, &columns).unwrap());
        assert!(case.device.sample(&images, &rows, &columns.narrow(1, 0, 3).unwrap()).is_err());
    });
}

#[test]
fn a_deformable_convolution_sums_taps_where_their_offsets_put_them() {
    let mut case = Case::new();
    let arrays = [[1, 4, 5, 4], [3, 4, 2, 2], [1, 16, 3, 3], [1, 8, 3, 3]].map(|shape| case.reals(&shape));
    let [input, weight, offsets, mask] = &arrays;
    let expected = Array::from_fn(&[1, 3, 3, 3], |at| {
        let tap = |of: Vec<usize>| {
            let number = of[0] / 2 * 4 + of[1] * 2 + of[2];
            let entry = |array: &Array, channel| array.at(&[0, channel, at[2], at[3]]);
            let y = (2 * at[2] + of[1]) as f64 - 1.0 + entry(offsets, 2 * number);
            let x = (at[3] + of[2]) as f64 + entry(offsets, 2 * number + 1);
            weight.at(&[at[1], of[0], of[1], of[2]]) * entry(mask, number) * bilinear(input, 0, of[0], [y, x])
        };
        positions(&[4, 2, 2]).map(tap).sum()
    });
    let [input, weight, offsets, mask] = arrays.each_ref().map(|array| case.upload(array, DType::F64));
    let slides = [Slide::default().stride(2).padding(1, 1), Slide::default()];
    let convolve = |deformation| case.device.deform_conv2d(&input, &weight, None, deformation, 1);
    expected.assert_near(&convolve(Deformation::new(slides, &offsets).mask(&mask)).unwrap());
    assert!(convolve(Deformation::new(slides, &offsets).mask(&offsets)).is_err());
}
