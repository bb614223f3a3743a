//! A custom op with a HIP kernel of its own.
//!
//! From the root of the repository, with `ROCTANE_DEVICE=sim:gfx1100` if there is no GPU:
//! `cargo run --release --manifest-path crates/roctane-candle/Cargo.toml --example custom_kernel`

use candle_core::backend::BackendStorage;
use candle_core::rocm::roctane::{DType, KernelArgs, KernelSource};
use candle_core::{CpuStorage, CustomOp1, Device, Layout, Result, RocmStorage, Shape, Tensor, bail};

static SOURCE: KernelSource = KernelSource::new(
    "snake.hip",
    r#"extern "C" __global__ void snake(const float* input, float* output, unsigned long long count, float alpha) {
         const unsigned long long i = blockIdx.x * 256ull + threadIdx.x;
         if (i >= count) return;
         const float wave = sinf(alpha * input[i]);
         output[i] = input[i] + wave * wave / alpha;
       }"#,
);

/// `x + sin(alpha * x)^2 / alpha`.
struct Snake {
    alpha: f32,
}

impl CustomOp1 for Snake {
    fn name(&self) -> &'static str {
        "snake"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let snake = |x: f32| x + (self.alpha * x).sin().powi(2) / self.alpha;
        let values = candle_core::cpu_backend::unary_map(storage.as_slice()?, layout, snake);
        Ok((CpuStorage::F32(values), layout.shape().clone()))
    }

    fn rocm_fwd(&self, storage: &RocmStorage, layout: &Layout) -> Result<(RocmStorage, Shape)> {
        let runtime = storage.device().runtime();
        let input = runtime.contiguous(&storage.view(layout)?)?;
        if input.dtype() != DType::F32 {
            bail!("snake takes f32, not {}", input.dtype());
        }
        let output = runtime.empty(input.shape(), DType::F32)?;
        let args = KernelArgs::new().tensor(&input).tensor(&output).value(input.len() as u64).value(self.alpha);
        let workgroups = u32::try_from(input.len().div_ceil(256))?;
        // SAFETY: the arguments are the kernel's parameters, and both tensors are `count` dense f32.
        unsafe { runtime.launch_kernel(&SOURCE, "snake", [workgroups, 1, 1], 256, args) }?;
        storage.device().storage(output)
    }
}

fn main() -> Result<()> {
    let snake = |device: &Device| {
        let x = Tensor::arange(0f32, 600.0, device)?.affine(0.01, -3.0)?.reshape((20, 30))?.t()?;
        x.apply_op1_no_bwd(&Snake { alpha: 1.5 })?.to_device(&Device::Cpu)
    };
    let difference = (snake(&Device::new_rocm(0)?)? - snake(&Device::Cpu)?)?.abs()?.max_all()?.to_scalar::<f32>()?;
    if difference > 1e-5 {
        bail!("the kernel and the CPU differ by {difference}");
    }
    println!("the kernel agrees with the CPU to {difference:e}");
    Ok(())
}
