//! Pooling and interpolation, with their gradients.

use std::f64::consts::PI;

use roctane::{DType, Interpolation, Pool, Resize, Slide};

use super::arrays::{Array, Case, FLOATS, SIGNED, cases, positions};

/// For each output of an axis, its inputs and their weights.
type Matrix = Vec<Vec<(usize, f64)>>;

/// A batch, channels, and one to three axes with a matrix each.
struct Problem<T> {
    shapes: [Vec<usize>; 2],
    axes: Vec<T>,
    matrices: Vec<Matrix>,
}

impl<T> Problem<T> {
    fn new(case: &mut Case, axis: impl Fn(&mut Case, usize) -> (T, Matrix)) -> Self {
        let (rank, leading) = (1 + case.below(3), [1 + case.below(2), case.pick(&[1, 3, 4])]);
        let extents: Vec<usize> = (0..rank).map(|_| 1 + case.below(15 / rank)).collect();
        let (axes, matrices): (Vec<T>, Vec<Matrix>) = extents.iter().map(|&extent| axis(case, extent)).unzip();
        let outputs: Vec<usize> = matrices.iter().map(Vec::len).collect();
        Self { shapes: [extents, outputs].map(|extents| [&leading[..], &extents].concat()), axes, matrices }
    }

    /// The row-major indices of an output's inputs, and their weights.
    fn taps(&self, at: &[usize]) -> Vec<(usize, f64)> {
        (2..at.len()).fold(vec![(at[0] * self.shapes[0][1] + at[1], 1.0)], |taps, axis| {
            let (row, extent) = (&self.matrices[axis - 2][at[axis]], self.shapes[0][axis]);
            taps.iter().flat_map(|&(i, v)| row.iter().map(move |&(j, w)| (i * extent + j, v * w))).collect()
        })
    }

    /// Checks a linear op and its gradient.
    fn check(&self, case: &mut Case, ops: impl Fn(&roctane::Device, [roctane::Tensor; 2]) -> [roctane::Tensor; 2]) {
        let (dtype, [input, gradient]) = (case.pick(&FLOATS), self.shapes.each_ref().map(|shape| case.reals(shape)));
        let mut backward = Array::from_fn(&self.shapes[0], |_| 0.0);
        let forward = Array::from_fn(&self.shapes[1], |at| {
            let taps = self.taps(at);
            taps.iter().for_each(|&(i, weight)| backward.values[i] += weight * gradient.at(at));
            taps.iter().map(|&(i, weight)| weight * input.values[i]).sum()
        });
        let tensors = [&input, &gradient].map(|array| case.upload(array, dtype));
        let found = ops(&case.device, tensors);
        forward.assert_near(&found[0]);
        backward.assert_near(&found[1]);
    }
}

fn pool(case: &mut Case, extent: usize) -> (Pool, Matrix) {
    let evenly = |inputs: Vec<usize>, count: usize| inputs.into_iter().map(|i| (i, 1.0 / count as f64)).collect();
    if case.below(4) == 0 {
        let outputs = 1 + case.below(4);
        let overlaps =
            |o: usize| (0..extent).filter(move |i| (i + 1) * outputs > o * extent && i * outputs < (o + 1) * extent);
        return (
            Pool::adaptive(outputs),
            (0..outputs).map(|o| evenly(overlaps(o).collect(), overlaps(o).count())).collect(),
        );
    }
    let [size, stride, dilation] = [3, 3, 2].map(|most| 1 + case.below(most));
    let (padding, ceil, counts) = (case.below(size / 2 + 1), case.below(2) == 0, case.below(2) == 0);
    let (span, padded) = ((size - 1) * dilation + 1, extent + 2 * padding);
    if span > padded {
        return pool(case, extent);
    }
    let fits =
        |&start: &usize| start + span <= padded || ceil && start + span < padded + stride && start < padding + extent;
    let window = |start: usize| {
        let taps: Vec<usize> = (start..padded.min(start + span)).step_by(dilation).collect();
        let inputs: Vec<usize> = (0..extent).filter(|i| taps.contains(&(i + padding))).collect();
        evenly(inputs.clone(), if counts { taps.len() } else { inputs.len() })
    };
    let slide = Slide::default().stride(stride).dilation(dilation).padding(padding, padding);
    (
        Pool::new(size, slide).ceil(ceil).count_padding(counts),
        (0..padded).step_by(stride).filter(fits).map(window).collect(),
    )
}

#[test]
fn average_pooling_and_its_gradient_weigh_each_window_evenly() {
    cases(80, |case| {
        let problem = Problem::new(case, pool);
        problem.check(case, |device, [x, gradient]| {
            let backward = device.average_pool_backward(&gradient, &problem.axes, x.shape());
            [device.average_pool(&x, &problem.axes).unwrap(), backward.unwrap()]
        });
    });
}

#[test]
fn max_pooling_finds_the_first_greatest_and_sends_it_the_gradient() {
    cases(60, |case| {
        let (problem, dtype) = (Problem::new(case, pool), case.pick(&SIGNED));
        let [input, gradient] = problem.shapes.each_ref().map(|shape| case.whole(shape, 9));
        let (pixels, mut backward) =
            (input.shape[2..].iter().product::<usize>(), Array::from_fn(&input.shape, |_| 0.0));
        let (mut values, mut places) = (gradient.clone(), gradient.clone());
        let lowest = if dtype.is_float() { f64::NEG_INFINITY } else { 0.0 };
        for (o, at) in positions(&gradient.shape).enumerate() {
            let best = problem.taps(&at).into_iter().map(|(i, _)| i).min_by_key(|&i| -input.values[i] as i64);
            best.iter().for_each(|&i| backward.values[i] += gradient.values[o]);
            (values.values[o], places.values[o]) =
                best.map_or((lowest, i32::MAX.into()), |i| (input.values[i], (i % pixels) as f64));
        }
        let [x, dy] = [&input, &gradient].map(|array| case.upload(array, dtype));
        let (found, indices) = case.device.max_pool_with_indices(&x, &problem.axes, DType::I32).unwrap();
        places.assert_is(&indices);
        values.assert_is(&found);
        values.assert_is(&case.device.max_pool(&x, &problem.axes).unwrap());
        backward.assert_is(&case.device.max_pool_backward(&dy, &indices, &input.shape[2..]).unwrap());
    });
}

fn resize(case: &mut Case, extent: usize) -> (Resize, Matrix) {
    use Interpolation::{Cubic, Lanczos3, Linear, Nearest, NearestExact};
    let (method, aligned) = (case.pick(&[Nearest, NearestExact, Linear, Cubic, Lanczos3]), case.below(2) == 0);
    let outputs = case.pick(&[1, 2, 4, 8, extent, 2 * extent]);
    let weight = |x: f64| match (method, x.abs()) {
        (Linear, x) => (1.0 - x).max(0.0),
        (Cubic, x @ ..1.0) => 1.25 * x.powi(3) - 2.25 * x * x + 1.0,
        (Cubic, x @ ..2.0) => -0.75 * x.powi(3) + 3.75 * x * x - 6.0 * x + 3.0,
        (Lanczos3, ..1e-9) => 1.0,
        (Lanczos3, x @ ..3.0) => 3.0 * (PI * x).sin() * (PI * x / 3.0).sin() / (PI * x).powi(2),
        _ => 0.0,
    };
    let row = |o: usize| {
        let centre = (o as f64 + 0.5) * extent as f64 / outputs as f64 - 0.5;
        let centre = if aligned { (o * (extent - 1)) as f64 / (outputs - 1).max(1) as f64 } else { centre };
        let near = |i: &i64| (*i as f64 - centre).abs() < 3.0;
        let tap = |i: i64| (i.clamp(0, extent as i64 - 1) as usize, weight(i as f64 - centre));
        match method {
            Nearest => vec![(o * extent / outputs, 1.0)],
            NearestExact => vec![((2 * o + 1) * extent / (2 * outputs), 1.0)],
            Lanczos3 => {
                let taps = (0..extent as i64).filter(near).map(tap);
                let total: f64 = taps.clone().map(|(_, weight)| weight).sum();
                taps.map(|(i, weight)| (i, weight / total)).collect()
            }
            _ => (-3..extent as i64 + 3).map(tap).filter(|(_, weight)| *weight != 0.0).collect(),
        }
    };
    (Resize::new(outputs, method).align_corners(aligned), (0..outputs).map(row).collect())
}

#[test]
fn every_interpolation_and_its_gradient_follow_their_kernels() {
    cases(80, |case| {
        let problem = Problem::new(case, resize);
        problem.check(case, |device, [x, gradient]| {
            let backward = device.interpolate_backward(&gradient, &problem.axes, x.shape());
            [device.interpolate(&x, &problem.axes).unwrap(), backward.unwrap()]
        });
    });
}

#[test]
fn channels_last_images_are_pooled_and_resized_in_their_layout() {
    let mut case = Case::new();
    let array = case.whole(&[1, 4, 4, 8], 99);
    let x = case.upload(&array, DType::F16);
    let images = case.device.contiguous(&x).unwrap().permute(&[0, 3, 1, 2]).unwrap();
    let twice = case.device.interpolate(&images, &[Resize::new(8, Interpolation::Nearest); 2]).unwrap();
    let pools = [Pool::new(2, Slide::default().stride(2)); 2];
    let (greatest, places) = case.device.max_pool_with_indices(&twice, &pools, DType::I64).unwrap();
    Array::from_fn(images.shape(), |at| (16 * at[2] + 2 * at[3]) as f64).assert_is(&places);
    for pooled in [greatest, case.device.average_pool(&twice, &pools).unwrap()] {
        assert_eq!(pooled.strides(), images.strides());
        array.assert_is(&pooled.permute(&[0, 2, 3, 1]).unwrap());
    }
}

#[test]
fn a_scale_sets_the_step_and_what_cannot_be_resampled_is_refused() {
    let device = Case::new().device;
    let x = device.arange(0, 3, 1, DType::F32).unwrap();
    let linear = Resize::new(1, Interpolation::Linear);
    assert_eq!(device.interpolate(&x, &[linear.scale(0.5)]).unwrap().to_vec::<f32>().unwrap(), [0.5]);
    for size in [linear.scale(0.0), linear.scale(f64::NAN), Resize::new(usize::MAX, Interpolation::Nearest)] {
        assert!(device.interpolate(&x, &[size]).is_err());
    }
    assert!(device.interpolate(&x.narrow(0, 0, 0).unwrap(), &[linear]).is_err());
    assert!(device.interpolate(&device.cast(&x, DType::U8).unwrap(), &[linear]).is_err());
    assert!(device.interpolate_backward(&x, &[linear], &[3]).is_err());
    assert!(device.max_pool(&x, &[Pool::new(4, Slide::default())]).is_err() && device.max_pool(&x, &[]).is_err());
}
