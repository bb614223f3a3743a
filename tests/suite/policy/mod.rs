//! The three convolution algorithms, the choice among them, and the libraries behind them.

mod acceptance;
mod agreement;
mod decoding;
mod libraries;
mod scopes;
mod tuning;

use roctane::{Conv, ConvAlgorithm, ConvUse, DType, Device, Filter, FilterOptions, Result, Tensor};
use roctane_sim::{Machine, MachineBuilder};

use crate::ops::reference::{self, Array, Geometry, assert_close};
use crate::support::{self, Seeded};

/// The algorithms that may need a library.
const OTHERS: [ConvAlgorithm; 2] = [ConvAlgorithm::Vendor, ConvAlgorithm::Im2col];

fn radeon() -> MachineBuilder {
    Machine::builder().device("gfx1100".parse().unwrap())
}

/// Whether the device can run `algorithm`, or false after [`support::skip`].
pub fn has(device: &Device, algorithm: ConvAlgorithm) -> bool {
    device.conv_engine(algorithm).inspect_err(|error| support::skip(&format!("a library ({error})"))).is_ok()
}

/// The convolutions that the machine's MIOpen, its rocBLAS and the builtin kernel have run.
fn ran(machine: &Machine) -> [u64; 3] {
    let counts = machine.counts();
    let calls =
        ["miopenConvolutionForwardImmediate", "rocblas_gemm_strided_batched_ex"].map(|name| counts.calls_to(name));
    [calls[0], calls[1], counts.kernel("conv").launches]
}

/// A small 3x3 layer on a device, and its right result.
struct Layer {
    input: Tensor,
    filter: Filter,
    expected: Array,
}

impl Layer {
    fn new(device: &Device, dtype: DType, side: usize) -> Self {
        let mut seeded = Seeded::new(5);
        let [input, weight] = [[1, 8, side, side], [8, 8, 3, 3]].map(|shape| Array::seeded(&mut seeded, &shape, dtype));
        Self {
            input: input.upload_images(device, dtype, true),
            filter: device.filter(&weight.upload(device, dtype), None, FilterOptions::default()).unwrap(),
            expected: reference::conv2d(&input, &weight, None, Geometry::SAME_3X3),
        }
    }

    fn convolve(&self, device: &Device) -> Result<Tensor> {
        device.conv2d(&self.input, &self.filter, Conv::default().padding(1))
    }

    /// Runs it, checks the result, and says what was chosen.
    #[track_caller]
    fn check(&self, device: &Device) -> ConvUse {
        let plan = device.plan(|device| self.convolve(device)).unwrap();
        assert_close(&device.run(&plan, |device| self.convolve(device)).unwrap(), &self.expected);
        plan.convolutions()[0].clone()
    }
}
