//! Views, copies and broadcasts.

use roctane::{Binary, DType, Fold, Unary, Update};

use super::arrays::{Array, Case, SIGNED, cases, with};

/// The shape with some axes made 1, and perhaps its first ones left out.
fn thinned(case: &mut Case, shape: &[usize]) -> Vec<usize> {
    let first = case.below(shape.len() + 1) * case.below(2);
    shape[first..].iter().map(|&extent| case.pick(&[1, extent, extent])).collect()
}

#[test]
fn three_operands_broadcast_together_from_any_layouts() {
    cases(120, |case| {
        let (shape, dtype) = (case.shape(3000), case.pick(&SIGNED));
        let shapes = [shape.clone(), thinned(case, &shape), thinned(case, &shape)];
        let [a, b, c] = shapes.map(|shape| case.whole(&shape, 9));
        let [x, y, z] = [&a, &b, &c].map(|array| case.upload(array, dtype));
        let device = &case.device;
        Array::from_fn(&shape, |at| a.at(at) * b.at(at) + c.at(at)).assert_is(&device.affine(&x, &y, &z).unwrap());
        Array::from_fn(&shape, |at| b.at(at) - a.at(at)).assert_is(&device.binary(Binary::Sub, &y, &x).unwrap());
        let chosen = Array::from_fn(&shape, |at| if b.at(at) != 0.0 { a.at(at) } else { 7.0 });
        chosen.assert_is(&device.select(&y, &x, 7).unwrap());
        Array::from_fn(&shape, |at| a.at(at).max(c.at(at)).min(4.0)).assert_is(&device.clamp(&x, &z, 4).unwrap());
    });
}

#[test]
fn a_copy_fills_its_view_and_nothing_around_it() {
    cases(120, |case| {
        let (shape, from) = (case.shape(3000), case.pick(&SIGNED));
        let (other, axis) = (case.pick(&SIGNED), case.below(shape.len()));
        let (to, start) = (case.pick(&[from, other]), case.pick(&[0, 1, 8]));
        let (own, around) = (thinned(case, &shape), with(&shape, axis, shape[axis] + 8));
        let (source, before) = (case.whole(&own, 99), case.whole(&around, 99));
        let (x, whole) = (case.upload(&source, from), case.upload(&before, to));
        case.device.copy(&x, &whole.narrow(axis, start, shape[axis]).unwrap()).unwrap();
        let after = Array::from_fn(&around, |at| match at[axis].checked_sub(start).filter(|&i| i < shape[axis]) {
            Some(i) => source.at(&with(at, axis, i)),
            None => before.at(at),
        });
        after.assert_is(&whole);
    });
}

#[test]
fn large_transposes_of_every_size_of_element_are_exact() {
    let mut case = Case::new();
    for dtype in [DType::I8, DType::BF16, DType::F32, DType::F64] {
        let array = case.whole(&[67, 2, 131], 99);
        let x = case.upload(&array, dtype);
        let x = case.device.contiguous(&x).unwrap().permute(&[2, 1, 0]).unwrap();
        let turned = case.device.contiguous(&x).unwrap();
        Array::from_fn(x.shape(), |at| array.at(&[at[2], at[1], at[0]])).assert_is(&turned);
        let differences = case.device.binary(Binary::Sub, &x, &turned).unwrap();
        assert_eq!(differences.strides(), x.strides());
        Array::from_fn(x.shape(), |_| 0.0).assert_is(&differences);
    }
}

#[test]
fn flips_reverse_the_axes_that_they_name() {
    cases(60, |case| {
        let (shape, dtype) = (case.shape(2000), case.pick(&SIGNED));
        let array = case.whole(&shape, 99);
        let axes: Vec<usize> = (0..shape.len()).filter(|_| case.below(2) == 0).collect();
        let x = case.upload(&array, dtype);
        let mirror = |at: &[usize]| axes.iter().fold(at.to_vec(), |at, &i| with(&at, i, shape[i] - 1 - at[i]));
        Array::from_fn(&shape, |at| array.at(&mirror(at))).assert_is(&case.device.flip(&x, &axes).unwrap());
    });
}

#[test]
fn nine_axes_that_do_not_merge_are_walked() {
    cases(8, |case| {
        let shape = [2, 3, 2, 2, 2, 2, 2, 2, 2];
        let [a, b] = [(); 2].map(|()| case.whole(&shape, 9));
        let [x, y] = [&a, &b].map(|array| case.upload(array, DType::F32));
        let reversed = case.device.contiguous(&y.permute(&[8, 7, 6, 5, 4, 3, 2, 1, 0]).unwrap()).unwrap();
        let sum = case.device.binary(Binary::Add, &x, &reversed.permute(&[8, 7, 6, 5, 4, 3, 2, 1, 0]).unwrap());
        Array::from_fn(&shape, |at| a.at(at) + b.at(at)).assert_is(&sum.unwrap());
    });
}

#[test]
fn a_long_ragged_tensor_is_updated_cast_and_flipped_to_its_end() {
    let device = Case::new().device;
    let x = device.arange(0, 70_003, 1, DType::F32).unwrap();
    device.binary_into(Binary::Mul, &x, 2, &x).unwrap();
    device.unary_into(Unary::Neg, &x, &x).unwrap();
    let rising = device.flip(&device.cast(&x, DType::I32).unwrap(), &[0]).unwrap().to_vec::<i32>().unwrap();
    assert!(rising.into_iter().eq((-140_004..=0).step_by(2)));
}

/// On a real GPU the tensor passes 2^32 elements, if there is room.
#[test]
fn the_last_element_of_a_huge_tensor_is_reached() {
    let device = Case::new().device;
    let roomy = !crate::support::is_simulated() && device.chip().memory_bytes() > 12 << 30;
    let count = if roomy { 1 << 32 } else { 1 << 17 } + 3;
    let x = device.zeros(&[count], DType::U8).unwrap();
    let last = device.tensor_from_slice(&[count as u64 - 1], &[1]).unwrap();
    device.scatter(Update::Set, &x, 0, &last, &device.full(&[], 4, DType::U8).unwrap()).unwrap();
    device.binary_into(Binary::Add, &x, 1, &x).unwrap();
    assert_eq!(device.argmax(&x, 0, DType::U64).unwrap().to_vec::<u64>().unwrap(), [count as u64 - 1]);
    assert_eq!(device.reduce(Fold::Sum, &x, &[0]).unwrap().to_vec::<u8>().unwrap(), [7]);
    let totals = device.cumulative(Fold::Sum, &x, 0).unwrap();
    assert_eq!(device.gather(&totals, 0, &last).unwrap().to_vec::<u8>().unwrap(), [7]);
}

#[test]
fn the_layouts_of_a_network_take_the_wide_and_the_tiled_kernels() {
    let machine = crate::support::machine(&["gfx1100"]);
    let device = crate::support::device_on(&machine);
    let first = device.ones(&[1, 64, 16, 16], DType::BF16).unwrap();
    let last = first.reshape(&[1, 16, 16, 64]).unwrap().permute(&[0, 3, 1, 2]).unwrap();
    let bias = device.ones(&[64, 1, 1], DType::BF16).unwrap();
    for images in [&first, &last] {
        device.binary(Binary::Add, images, &bias).unwrap();
        device.binary(Binary::Mul, images, &first).unwrap();
        device.cast(images, DType::F32).unwrap();
        device.mean(images, &[2, 3]).unwrap();
    }
    device.synchronize().unwrap();
    let kernels = ["elementwise_wide", "elementwise", "transpose", "reduce_along", "reduce_across", "reduce"];
    assert_eq!(kernels.map(|name| machine.counts().kernel(name).launches), [6, 0, 1, 1, 1, 0]);
}

#[test]
fn channels_last_survives_a_bias_on_either_side_and_a_cast() {
    let device = Case::new().device;
    let images = device.ones(&[2, 3, 5, 8], DType::F16).unwrap().permute(&[0, 3, 1, 2]).unwrap();
    let bias = device.ones(&[8, 1, 1], DType::F16).unwrap();
    let spread = bias.broadcast_to(images.shape()).unwrap();
    for result in [
        device.binary(Binary::Add, &images, &bias),
        device.binary(Binary::Add, &spread, &images),
        device.cast(&images, DType::I32),
        device.softmax(&images, 1),
    ] {
        assert_eq!(result.unwrap().strides(), images.strides());
    }
}

#[test]
fn views_that_leave_their_tensor_and_unsafe_destinations_are_refused() {
    let device = Case::new().device;
    let x = device.arange(0, 12, 1, DType::U8).unwrap();
    let windows = x.strided(1, &[5, 3], &[2, 1]).unwrap();
    assert_eq!(windows.to_vec::<u8>().unwrap()[9..], [7, 8, 9, 9, 10, 11]);
    for (offset, strides) in [(2, [2, 1]), (0, [usize::MAX, 1]), (usize::MAX, [0, 0])] {
        assert!(x.strided(offset, &[5, 3], &strides).is_err());
    }
    assert!(device.copy(&device.ones(&[], DType::U8).unwrap(), &windows).is_err());
    assert!(device.unary_into(Unary::Neg, &x.narrow(0, 0, 6).unwrap(), &x.narrow(0, 1, 6).unwrap()).is_err());
    assert!(device.binary_into(Binary::Add, &x, 1, &device.ones(&[1], DType::U8).unwrap()).is_err());
    assert!(device.binary(Binary::Add, &x, &windows).is_err());

    let pairs = x.reshape(&[2, 6]).unwrap().narrow(1, 2, 4).unwrap().reinterpret(DType::U16).unwrap();
    assert_eq!(pairs.to_vec::<u16>().unwrap(), [0x302, 0x504, 0x908, 0xb0a]);
    assert_eq!(pairs.reinterpret(DType::I8).unwrap().to_vec::<i8>().unwrap(), [2, 3, 4, 5, 8, 9, 10, 11]);
    assert!(pairs.reinterpret(DType::U32).is_err() && x.reinterpret(DType::F64).is_err());
}

#[test]
fn empty_tensors_pass_through() {
    let device = Case::new().device;
    let x = device.zeros(&[3, 0, 2], DType::F32).unwrap();
    for result in [
        device.binary(Binary::Add, &x, &device.ones(&[2], DType::F32).unwrap()),
        device.cast(&x, DType::I64),
        device.flip(&x, &[0, 1]),
        device.softmax(&x, 1),
        device.cumulative(Fold::Sum, &x, 1),
    ] {
        assert_eq!(result.unwrap().shape(), [3, 0, 2]);
    }
}
