//! Shapes and settings at the edge of what an op can take: empty, enormous, or with very long sums.

use roctane::{
    Activation, Binary, BlockFormat, Conv, ConvAlgorithm, DType, Device, FilterOptions, Fold, Interpolation, Order,
    Pairing, Pool, Resize, Result, Scores, Slide, Tensor, Update,
};

use super::arrays::{Array, Case};
use crate::support::{self, Seeded};

/// Draws arguments for a rehearsal, in which a tensor of any size costs nothing.
struct Odd<'a> {
    device: &'a Device,
    seeded: Seeded,
    dtype: DType,
}

impl Odd<'_> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.seeded.below(choices.len())]
    }

    fn number(&mut self) -> usize {
        let rare = self.pick(&[0, 0, 1 << 15, (1 << 31) - (1 << 17), 1 << 33, 1 << 42, 1 << 59, usize::MAX]);
        self.pick(&[1, 1, 1, 2, 3, 16, rare])
    }

    fn numbers<const N: usize>(&mut self) -> [usize; N] {
        std::array::from_fn(|_| self.number())
    }

    /// Dense, backwards in memory, or one element repeated.
    fn typed(&mut self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let (reversed, axes): (Vec<_>, Vec<_>) = shape.iter().copied().zip(0..shape.len()).rev().unzip();
        match self.pick(&[0, 1, 2]) {
            0 => self.device.empty(shape, dtype),
            1 => self.device.empty(&reversed, dtype)?.permute(&axes),
            _ => self.device.empty(&[], dtype)?.broadcast_to(shape),
        }
    }

    fn tensor(&mut self, shape: &[usize]) -> Result<Tensor> {
        self.typed(shape, self.dtype)
    }

    fn slide(&mut self) -> Slide {
        let [stride, dilation, before, after] = self.numbers();
        Slide::default().stride(stride).dilation(dilation).padding(before, after)
    }

    /// One op, on operands whose shapes agree.
    fn op(&mut self, number: usize) -> Result<Tensor> {
        let (device, shape @ [n, c, h, w], [i, j, k]) = (self.device, self.numbers(), self.numbers());
        let (x, axis, slides) = (self.tensor(&shape)?, self.pick(&[0, 1, 2, 3]), [self.slide(), self.slide()]);
        // The host builds a table as long as a window or an axis.
        let short = [h, w, i, j].iter().all(|extent| !(1 << 15..=1 << 27).contains(extent));
        match number {
            0 => device.binary(Binary::Pow, &x, &self.tensor(&[i, 1, 1, h, 1])?),
            1 => device.flip(&device.cast(&x, DType::I16)?, &[axis]),
            2 => x.reinterpret(self.pick(&[DType::U8, DType::F64]))?.reshape(&[i, j, k]),
            3 => device.reduce(Fold::Max, &x.strided(0, &[i, j], &[k, 0])?, &[0, 1]),
            4 => device.mean(&x, &[axis, (axis + 2) % 4]),
            5 => device.argmax(&device.cumulative(Fold::Sum, &x, axis)?, axis, DType::U32),
            6 => device.argsort(&x, axis, Order::Ascending, DType::I64),
            7 => device.layer_norm(&device.softmax(&x, axis)?, Some(&self.tensor(&[w])?), None, 0.0),
            8 => device.matmul(&x, &self.tensor(&[c, w, i])?),
            9 => device.index_select(&x, axis, &self.typed(&[i], DType::U32)?),
            10 => device.gather_nd(&x, &self.typed(&[i, axis], DType::I64)?),
            11 => {
                device.scatter(Update::Add, &x, axis, &self.typed(&shape, DType::U8)?, &self.tensor(&[])?).map(|()| x)
            }
            12 => device.group_norm(&x, i, &self.tensor(&[c])?, &self.tensor(&[c])?, 0.0, Activation::Silu),
            13 => device.rotate(&x, &self.tensor(&[])?, &self.tensor(&[])?, Pairing::Neighbours),
            14 => {
                let (keys, values, bias) =
                    (self.tensor(&[n, 1, i, w])?, self.tensor(&[n, 1, i, j])?, self.tensor(&[i])?);
                let scores = Scores::scaled(1.0);
                device.attention_heads(&x, &keys, &values, self.pick(&[scores, scores.causal().biased(&bias)]))
            }
            15 => {
                let (input, blocks) = (self.tensor(&[h, 32])?, self.typed(&[i, 18], DType::U8)?);
                device.quantized_matmul(&input, &blocks, BlockFormat::Q4_0)
            }
            16 => {
                let options = FilterOptions::default().stride(self.number(), 1).dilation(1, self.number());
                let filter = device.filter(&self.tensor(&[k, c, i, j])?, None, options)?;
                device.conv2d(
                    &x,
                    &filter,
                    Conv::default().padding(self.number()).algorithm(self.pick(ConvAlgorithm::ALL)),
                )
            }
            17 => device.conv(&x, &self.tensor(&[k, c, i, j])?, None, &slides, 1),
            18 if short => device.conv_transpose(&x, &self.tensor(&[c, k, i, j])?, None, &slides, &[0, 1], 1),
            19 => device.conv_backward_weight(&x, &self.tensor(&[n, k, 1, 1])?, &slides, 1, &[k, c, i, j]),
            20 if short => device.max_pool(&x, &[Pool::new(i, slides[0].padding(0, 1)).ceil(true), Pool::adaptive(j)]),
            21 if short => device.interpolate(&x, &[i, j].map(|size| Resize::new(size, Interpolation::Nearest))),
            _ => Ok(x),
        }
    }
}

#[test]
fn no_shape_or_setting_makes_an_op_panic() {
    let device = support::sim("gfx1030");
    for number in 0..22 {
        let passes = |&seed: &u64| {
            let job = |device: &Device| {
                let dtype = [DType::F32, DType::F16, DType::F64, DType::U8][seed as usize % 4];
                Odd { device, seeded: Seeded::new(seed), dtype }.op(number)
            };
            device.plan(job).is_ok()
        };
        assert!((110..190).filter(passes).count() > 0, "op {number} was always refused");
    }
}

#[test]
fn a_view_or_a_rehearsal_of_more_than_any_device_holds_is_refused() {
    let device = support::device();
    let error = device.zeros(&[], DType::U8).unwrap().broadcast_to(&[1 << 60]).unwrap_err();
    assert!(error.to_string().contains("limit"), "{error}");
    assert!(device.plan(|device| device.zeros(&[1 << 60], DType::U8)).unwrap_err().is_out_of_memory());
}

/// The launches of a job on a small chip.
fn launches(job: impl FnOnce(&Device) -> Result<Tensor>) -> usize {
    support::sim("gfx1036").plan(job).unwrap().launches()
}

#[test]
fn work_that_one_block_would_take_seconds_over_is_divided_among_launches() {
    for dtype in [DType::F32, DType::F64] {
        let dot =
            |device: &Device| device.matmul(&device.empty(&[1, 1 << 26], dtype)?, &device.empty(&[1 << 26, 1], dtype)?);
        assert!(launches(dot) >= 128, "{dtype}");
    }
    let gradient = |device: &Device| {
        let image = device.empty(&[1, 16, 1024, 1024], DType::F32)?;
        device.conv(&image, &image, None, &[Slide::default().padding(1, 1); 2], 1)
    };
    assert!(launches(gradient) >= 32);
    assert!(launches(|device| device.softmax(&device.empty(&[1 << 20, 256], DType::F32)?, 0)) > 4);
    assert!(launches(|device| device.normal(&[1 << 28], 0.0, 1.0, 0, DType::F64)) >= 32);
}

#[test]
fn a_very_deep_product_is_summed_across_its_parts_and_rounded_once() {
    let (device, half) = (support::device(), 1 << 19);
    let ones = device.ones(&[1, half + 32], DType::F16).unwrap();
    // The first part's sum is past f16's range, and the rest brings it back.
    let column = [vec![0.25f32; half], vec![-4096.0; 31], vec![-4000.0]].concat();
    let column = device.tensor_from_slice(&column, &[1, half + 32]).unwrap();
    let column = device.cast(&column, DType::F16).unwrap();

    let product = device.matmul(&ones, &column.permute(&[1, 0]).unwrap()).unwrap();
    Array::from_fn(&[1, 1], |_| 96.0).assert_is(&product);
}

#[test]
fn a_filter_as_large_as_its_image_is_applied_in_halves() {
    let (mut case, taps) = (Case::new(), (1 << 15) + 1);
    let (signal, weight) = (case.whole(&[1, 1, 2 * taps], 3), case.whole(&[1, 1, taps], 3));
    let bias = case.device.full(&[1], 5, DType::F32).unwrap();
    let [x, w] = [&signal, &weight].map(|array| case.upload(array, DType::F32));
    let output = case.device.conv(&x, &w, Some(&bias), &[Slide::default().dilation(2).padding(1, 0)], 1).unwrap();
    let term = |at: usize, tap: usize| {
        (at + 2 * tap).checked_sub(1).map_or(0.0, |i| signal.at(&[0, 0, i]) * weight.at(&[0, 0, tap]))
    };
    Array::from_fn(&[1, 1, 3], |at| 5.0 + (0..taps).map(|tap| term(at[2], tap)).sum::<f64>()).assert_is(&output);
}

#[test]
fn a_huge_window_is_pooled_an_axis_at_a_time() {
    let (mut case, pools) = (Case::new(), [Pool::adaptive(1), Pool::adaptive(2)]);
    let image = case.reals(&[256, 1024]);
    let x = case.upload(&image, DType::F32);
    let window = |at: &[usize]| {
        (0..256).flat_map(|y| image.row(&[y, 0], 1).split_off(at[1] * 512).into_iter().take(512)).collect::<Vec<_>>()
    };
    Array::from_fn(&[1, 2], |at| window(at).into_iter().fold(f64::MIN, f64::max))
        .assert_near(&case.device.max_pool(&x, &pools).unwrap());
    Array::from_fn(&[1, 2], |at| window(at).iter().sum::<f64>() / 131_072.0)
        .assert_near(&case.device.average_pool(&x, &pools).unwrap());
    assert!(launches(|device| device.max_pool(&device.empty(&[256, 1024], DType::F32)?, &pools)) > 1);
}
