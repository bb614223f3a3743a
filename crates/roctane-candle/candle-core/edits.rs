//! Every change that is made to the published candle-core. The backend itself is in `src/rocm`.

use roctane_candle_graft::Change::{After, Append, Prologue, ReplaceAll, TwinMetal};
use roctane_candle_graft::Edit;

pub const EDITS: &[Edit] = &[
    // Being included.
    Edit { name: "`include!` takes no inner doc comments", files: &["src/lib.rs"], change: ReplaceAll("//!", "//") },
    Edit {
        name: "`crate::bail!` cannot name an included macro, so that gets another name",
        files: &["src/error.rs"],
        change: ReplaceAll("macro_rules! bail ", "#[doc(hidden)] macro_rules! __bail "),
    },
    Edit { name: "it can name a re-export", files: &["src/error.rs"], change: Append("pub use __bail as bail;") },
    Edit {
        name: "`crate::builder_arg!` likewise gets another name",
        files: &["src/cuda_backend/device.rs"],
        change: ReplaceAll("macro_rules! builder_arg ", "#[doc(hidden)] macro_rules! __builder_arg "),
    },
    Edit {
        name: "and a re-export",
        files: &["src/cuda_backend/device.rs"],
        change: Append("pub use __builder_arg as builder_arg;"),
    },
    Edit {
        name: "which leaves its private module",
        files: &["src/cuda_backend/mod.rs"],
        change: Append("pub use device::builder_arg;"),
    },
    // The device.
    Edit {
        name: "wherever there is Metal, there is ROCm",
        files: &[
            "src/custom_op.rs",
            "src/device.rs",
            "src/display.rs",
            "src/error.rs",
            "src/quantized/ggml_file.rs",
            "src/quantized/mod.rs",
            "src/storage.rs",
            "src/tensor.rs",
        ],
        change: TwinMetal(&["as_metal_device"]),
    },
    Edit {
        name: "the twins' storage",
        files: &["src/custom_op.rs", "src/storage.rs"],
        change: Append("use crate::RocmStorage;"),
    },
    Edit { name: "the twins' error", files: &["src/error.rs"], change: Append("use crate::RocmError;") },
    Edit {
        name: "the twins' quantized storage",
        files: &["src/quantized/mod.rs"],
        change: Append("pub use crate::rocm::quantized as rocm;"),
    },
    Edit {
        name: "`rocm_is_available`",
        files: &["src/utils.rs"],
        change: Append("pub use crate::rocm::is_available as rocm_is_available;"),
    },
    Edit {
        name: "a ROCm device is no Metal device",
        files: &["src/device.rs"],
        change: After("Self::Metal(d) => Ok(d),", r#"Self::Rocm(_) => crate::bail!("expected a metal device, got rocm"),"#),
    },
    Edit {
        name: "a custom op with no `rocm_fwd` says what to do",
        files: &["src/custom_op.rs"],
        change: ReplaceAll(
            "no rocm implementation for {}",
            "the custom op `{}` has no `rocm_fwd`; write one, or move its tensors to the CPU",
        ),
    },
    // Answering to CUDA's name.
    Edit {
        name: "`cuda_is_available`, and through it `cuda_if_available`",
        files: &["src/utils.rs"],
        change: Prologue("cuda_is_available", "if let Some(answer) = crate::rocm::as_cuda::is_available() { return answer; }"),
    },
    Edit { name: "`new_cuda`", files: &["src/device.rs"], change: Prologue("Device::new_cuda", OPEN_AS_CUDA) },
    Edit {
        name: "`new_cuda_with_stream`",
        files: &["src/device.rs"],
        change: Prologue("Device::new_cuda_with_stream", OPEN_AS_CUDA),
    },
    Edit {
        name: "`is_cuda`",
        files: &["src/device.rs"],
        change: Prologue("Device::is_cuda", "if self.is_rocm() { return crate::rocm::as_cuda::is_on(); }"),
    },
    Edit {
        name: "CUDA's own handles say why there are none",
        files: &["src/device.rs"],
        change: Prologue("Device::as_cuda_device", "if self.is_rocm() { crate::bail!(\"{}\", crate::rocm::as_cuda::NO_HANDLES) }"),
    },
    // What Metal lacks, or has only behind its feature.
    Edit {
        name: "copies between ROCm devices",
        files: &["src/tensor.rs"],
        change: After(
            "let storage = match (&*self.storage(), device) {",
            "(Storage::Rocm(storage), Device::Rocm(rocm)) => Storage::Rocm(storage.to_device(rocm)?),",
        ),
    },
    Edit {
        name: "types of fewer than 8 bits are stored",
        files: &["src/safetensors.rs"],
        change: ReplaceAll(
            "let storage = match device {",
            "let storage = match device { Device::Rocm(device) => Storage::Rocm(device.upload(data, dtype)?),",
        ),
    },
    Edit {
        name: "sorting",
        files: &["src/sort.rs"],
        change: After(
            "impl crate::CustomOp1 for ArgSort {",
            "fn rocm_fwd(&self, storage: &crate::RocmStorage, layout: &crate::Layout)
             -> Result<(crate::RocmStorage, crate::Shape)> { storage.arg_sort(layout, self.asc) }",
        ),
    },
    Edit {
        name: "mixtures of quantized experts",
        files: &["src/quantized/mod.rs"],
        change: Prologue(
            "QTensor::indexed_moe_forward",
            "if let QStorage::Rocm(storage) = &self.storage { return storage.experts(&self.shape, x, ids); }",
        ),
    },
    // Speed.
    Edit {
        name: "blocks are dequantized with their shape, so that a lookup widens only its lines",
        files: &["src/quantized/mod.rs"],
        change: Prologue(
            "QTensor::dequantize",
            "if let QStorage::Rocm(storage) = &self.storage { return storage.values(&self.shape)?.to_device(device); }",
        ),
    },
    Edit {
        name: "a grouped 1-D convolution is one launch",
        files: &["src/conv.rs"],
        change: Prologue(
            "Tensor::conv1d_with_algo",
            "if let Some(result) = crate::rocm::conv::grouped::<1>(self, kernel, [padding, stride, dilation, groups], None)? {
                 return Ok(result);
             }",
        ),
    },
    Edit {
        name: "a grouped 2-D convolution is one launch",
        files: &["src/conv.rs"],
        change: Prologue(
            "Tensor::conv2d_with_algo",
            "if let Some(result) = crate::rocm::conv::grouped::<2>(self, kernel, [padding, stride, dilation, groups], None)? {
                 return Ok(result);
             }",
        ),
    },
    Edit {
        name: "a grouped transposed convolution is not split",
        files: &["src/conv.rs"],
        change: Prologue(
            "Tensor::conv_transpose1d",
            "let geometry = [padding, stride, dilation, groups];
             if let Some(result) = crate::rocm::conv::grouped::<1>(self, kernel, geometry, Some(output_padding))? {
                 return Ok(result);
             }",
        ),
    },
    Edit {
        name: "a join is one op, and not a copy for each part",
        files: &["src/tensor_cat.rs"],
        change: After(
            "crate::op::Op::Cat(args, dim));",
            "if let Some(storage) = crate::rocm::join(args, dim)? {
                 return Ok(crate::tensor::from_storage(storage, shape, op, false));
             }",
        ),
    },
    Edit {
        name: "and so is a join of strided parts",
        files: &["src/tensor_cat.rs"],
        change: After(
            "crate::op::Op::Cat(args, 0));",
            "if let Some(storage) = crate::rocm::join(args, 0)? {
                 return Ok(crate::tensor::from_storage(storage, shape, op, false));
             }",
        ),
    },
    Edit {
        name: "mapped files are also open for the fast loader",
        files: &["src/safetensors.rs"],
        change: After("pub struct MmapedSafetensors {", "files: crate::rocm::Files,"),
    },
    Edit {
        name: "one mapped file is opened",
        files: &["src/safetensors.rs"],
        change: After("routing: None,", "files: crate::rocm::Files::open(&[p]),"),
    },
    Edit {
        name: "several mapped files are opened",
        files: &["src/safetensors.rs"],
        change: After("routing: Some(routing),", "files: crate::rocm::Files::open(paths),"),
    },
    Edit {
        name: "mapped files are read by the fast loader",
        files: &["src/safetensors.rs"],
        change: Prologue(
            "MmapedSafetensors::load",
            "if let Some(tensor) = self.files.load(name, dev)? { return Ok(tensor); }",
        ),
    },
    Edit {
        name: "what comes from safetensors counts as weights",
        files: &["src/safetensors.rs"],
        change: Prologue("convert", "let _scope = crate::rocm::WeightScope::enter();"),
    },
    // Small weights, and LoRAs.
    Edit {
        name: "E5M2 is loaded",
        files: &["src/safetensors.rs"],
        change: Prologue("convert", "if let Some(tensor) = crate::rocm::load_e5m2(view, device)? { return Ok(tensor); }"),
    },
    Edit {
        name: "the error of a truncated safetensors file names the tensor",
        files: &["src/safetensors.rs"],
        change: ReplaceAll("safetensors::SafeTensors::deserialize(", "crate::rocm::deserialize("),
    },
    Edit {
        name: "so does that of an unknown type of block",
        files: &["src/quantized/gguf_file.rs"],
        change: After(
            "GgmlDType::from_u32(ggml_dtype)",
            r#".map_err(|error| error.context(format!("`{tensor_name}` has a type of block that Candle cannot read")))"#,
        ),
    },
    Edit {
        name: "a tensor of a GGUF file is named in its errors, and takes its LoRAs",
        files: &["src/quantized/gguf_file.rs"],
        change: After(
            "tensor_info.read(reader, self.tensor_data_offset, device)",
            r#".map_err(|error| error.context(format!("cannot read `{name}` from the GGUF file")))
               .and_then(|mut tensor| match &mut tensor.storage {
                   super::QStorage::Rocm(storage) => storage.adapt(name, &tensor.shape).map(|()| tensor),
                   _ => Ok(tensor),
               })"#,
        ),
    },
];

const OPEN_AS_CUDA: &str = "if let Some(device) = crate::rocm::as_cuda::open(ordinal)? { return Ok(device); }";
