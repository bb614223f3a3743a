//! Reflected and circular padding, against diffusers with `padding_mode` set, and in tiles against the whole.

use roctane::{Device, WeightFile};
use roctane_vae::{Decoder, Encoder, Image, Latent, LatentRange, Options, Padding, Precision, Report};
use rstest::rstest;

use super::{assert_within, budgeted, least_budget, model};
use crate::support::{self, Seeded, relative_error};

/// One half of a model of the test data.
#[derive(Clone, Copy)]
struct Half {
    name: &'static str,
    encodes: bool,
    padding: Padding,
}

impl Half {
    fn run(self, device: &Device, precision: Precision, input: &Image) -> roctane_vae::Result<(Vec<f32>, Report)> {
        let options = Options::new().precision(precision).padding(self.padding);
        if self.encodes {
            let model = model(if self.name == "sd" { "sd-encoder" } else { self.name });
            let (latent, report) = Encoder::load(device, &model, options)?.encode(input)?;
            return Ok((latent.values().to_vec(), report));
        }
        let latent = Latent::new(input.values().to_vec(), input.shape(), LatentRange::Vae)?;
        let (image, report) = Decoder::load(device, &model(self.name), options)?.decode(&latent)?;
        Ok((image.values().to_vec(), report))
    }
}

fn seeded(shape: [usize; 4]) -> Image {
    Image::new(Seeded::new(2).values(shape.iter().product()), shape).unwrap()
}

fn reference(name: &str) -> Image {
    let file = WeightFile::open(support::data("padding.safetensors")).unwrap();
    let values = file.read(name).unwrap().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    Image::new(values, file.info(name).unwrap().shape().try_into().unwrap()).unwrap()
}

#[rstest]
fn whole_and_tiled_runs_agree_with_diffusers(
    #[values("sd", "tiny")] name: &'static str,
    #[values(false, true)] encodes: bool,
    #[values("reflect", "circular")] mode: &str,
) {
    let half = Half { name, encodes, padding: mode.parse().unwrap() };
    let input = if encodes {
        let batch = Image::read(support::data(&format!("encode-{name}.image.safetensors"))).unwrap();
        let [_, channels, height, width] = batch.shape();
        Image::new(batch.values()[..channels * height * width].to_vec(), [1, channels, height, width]).unwrap()
    } else {
        reference(&format!("{name}.latent"))
    };
    let expected = reference(&format!("{name}.{mode}.{}", if encodes { "encoded" } else { "decoded" }));
    let check = |device: Device, precision| {
        let (values, report) = half.run(&device, precision, &input).unwrap();
        assert_within(&values, expected.values(), report.dtype);
        report
    };
    let whole = check(support::device(), Precision::F32);
    assert!(whole.tiles == 1 && check(budgeted(whole.peak_bytes / 2), Precision::F32).tiles > 1);
    check(support::device(), Precision::F16);
}

/// The least budget gives the longest chains of steps, whose halos reach furthest round the border.
#[rstest]
#[case("sd", false, [2, 4, 1, 17])]
#[case("sd", false, [1, 4, 9, 5])]
#[case("tiny", false, [1, 4, 2, 9])]
#[case("sd", true, [1, 3, 12, 60])]
#[case("tiny", true, [2, 3, 72, 24])]
fn the_smallest_tiles_equal_the_whole(
    #[case] name: &'static str,
    #[case] encodes: bool,
    #[case] shape: [usize; 4],
    #[values(Padding::Reflect, Padding::Circular)] padding: Padding,
) {
    let run = |budget| Half { name, encodes, padding }.run(&budgeted(budget), Precision::F32, &seeded(shape));
    let least = least_budget(run(0));
    let ((whole, _), (tiled, report)) = (run(1 << 30).unwrap(), run(least).unwrap());
    assert!(report.tiles > 1 && report.peak_bytes <= least, "{report:?}");
    assert!(relative_error(&tiled, &whole) < 1e-5);
}

#[test]
fn a_circular_decode_has_no_border() {
    let roll = |values: &[f32], width, by| -> Vec<f32> {
        values.chunks(width).flat_map(|row| [&row[by..], &row[..by]].concat()).collect()
    };
    let half = Half { name: "sd", encodes: false, padding: Padding::Circular };
    let decode = |latent: &Image| half.run(&support::device(), Precision::F32, latent).unwrap().0;
    let latent = seeded([1, 4, 2, 5]);
    let rolled = Image::new(roll(latent.values(), 5, 2), latent.shape()).unwrap();
    assert!(relative_error(&decode(&rolled), &roll(&decode(&latent), 20, 8)) < 1e-5);
}
