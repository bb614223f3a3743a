#!/usr/bin/env python3
"""Writes tests/data/weights: small fp8, GGUF and LoRA files, and what torch, diffusers and PEFT make of them.

It needs torch, diffusers, peft, transformers and gguf. Every value is seeded.
"""

import inspect
import json
from pathlib import Path
from typing import Any

import gguf
import peft
import torch
from diffusers import FluxPipeline, FluxTransformer2DModel, StableDiffusionXLPipeline, UNet2DConditionModel
from diffusers.loaders import single_file_utils
from safetensors.torch import save_file
from torch import Tensor, nn

OUT = Path(__file__).resolve().parent.parent / "tests/data/weights"
WIDTH = 32


def save(name: str, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    save_file({key: value.detach().clone().contiguous() for key, value in tensors.items()}, OUT / name, metadata)


def deltas(model: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """What PEFT would merge into each weight."""
    layers: dict[str, Any] = {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}
    return {f"{prefix}{name}.weight": layer.get_delta_weight(*layer.lora_A) for name, layer in layers.items()}


def fp8() -> None:
    """A layer in each of ComfyUI's layouts, as its `convert_old_quants` and its QUANTIZATION.md have them."""
    layers = [
        ("plain_e4m3", torch.float8_e4m3fn, (16, WIDTH), None, ()),
        ("plain_e5m2", torch.float8_e5m2, (16, WIDTH), None, ()),
        ("old.layer", torch.float8_e4m3fn, (16, WIDTH), "scale_weight", ()),
        ("new", torch.float8_e5m2, (16, WIDTH), "weight_scale", ()),
        ("by_line", torch.float8_e4m3fn, (16, WIDTH), "weight_scale", (16, 1)),
        ("conv", torch.float8_e4m3fn, (4, 2, 3, 3), "weight_scale", (1,)),
    ]
    stored, expected = {"old.scaled_fp8": torch.empty(0, dtype=torch.float8_e4m3fn)}, {}
    for name, dtype, shape, suffix, scale_shape in layers:
        codes, scale = (torch.randn(shape) * 20).to(dtype), torch.rand(scale_shape) / 50 if suffix else torch.ones(())
        stored |= {f"{name}.weight": codes} | ({f"{name}.{suffix}": scale} if suffix else {})
        expected[f"{name}.weight"] = codes.float() * scale
    listing = {"format_version": "1.0", "layers": {"new": {"format": "float8_e5m2"}}}
    save("fp8.safetensors", stored, {"_quantization_metadata": json.dumps(listing)})
    save("fp8-widened.safetensors", expected)


def flux_checkpoint() -> dict[str, Tensor]:
    """One block of each kind, in Black Forest Labs' names."""
    sizes = {"img_in": (1, WIDTH), "txt_in": (1, WIDTH), "final_layer.linear": (1, WIDTH)}
    sizes |= {"final_layer.adaLN_modulation.1": (2, WIDTH)}
    for name, depth in (("time_in", 256), ("guidance_in", 256), ("vector_in", WIDTH)):
        sizes |= {f"{name}.in_layer": (1, depth), f"{name}.out_layer": (1, WIDTH)}
    norms = ["single_blocks.0.norm"]
    for stream in ("double_blocks.0.img", "double_blocks.0.txt"):
        parts = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
        sizes |= {f"{stream}_{name}": (lines, depth * WIDTH) for name, (lines, depth) in parts.items()}
        norms.append(f"{stream}_attn.norm")
    single = {"modulation.lin": (3, WIDTH), "linear1": (7, WIDTH), "linear2": (1, 5 * WIDTH)}
    sizes |= {f"single_blocks.0.{name}": size for name, size in single.items()}
    tensors = {f"{norm}.{of}_norm.scale": 0.8 + 0.4 * torch.rand(16) for norm in norms for of in ("query", "key")}
    for name, (lines, depth) in sizes.items():
        tensors[f"{name}.weight"] = torch.randn(lines * WIDTH, depth) / depth**0.5
        tensors[f"{name}.bias"] = torch.randn(lines * WIDTH) / 10
    return tensors


def flux() -> None:
    """FLUX in GGUF, a LoRA of all its layers as diffusers saves one, and diffusers' step with both."""
    tensors, writer = flux_checkpoint(), gguf.GGUFWriter(OUT / "flux.gguf", "flux")
    for name, tensor in tensors.items():
        kinds = gguf.GGMLQuantizationType
        kind = kinds.F32 if tensor.ndim == 1 or name == "img_in.weight" else kinds.Q4_0
        blocks = gguf.quantize(tensor.numpy(), kind)
        writer.add_tensor(name, blocks, raw_dtype=kind)
        tensors[name] = torch.from_numpy(gguf.dequantize(blocks, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    # The converter has the real model's width written into it.
    scope, converter = vars(single_file_utils).copy(), "convert_flux_transformer_checkpoint_to_diffusers"
    exec(inspect.getsource(scope[converter]).replace("3072", str(WIDTH)), scope)
    widths = dict.fromkeys(["in_channels", "joint_attention_dim", "pooled_projection_dim"], WIDTH)
    heads = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    model = FluxTransformer2DModel(num_layers=1, num_single_layers=1, guidance_embeds=True, **widths, **heads)
    model.load_state_dict(scope[converter](tensors))

    layers = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=1, target_modules=layers))
    for name, factor in model.named_parameters():
        if "lora_" in name:
            factor.copy_((torch.randn_like(factor) / factor.shape[1] ** 0.5).bfloat16())
    factors = {name: factor.bfloat16() for name, factor in peft.get_peft_model_state_dict(model).items()}
    config = model.peft_config["default"].to_dict() | {"target_modules": sorted(layers)}
    FluxPipeline.save_lora_weights(
        OUT, factors, weight_name="flux-lora.safetensors", transformer_lora_adapter_metadata=config
    )

    step = {"img": torch.randn(1, 36, WIDTH), "txt": torch.randn(1, 4, WIDTH), "pooled": torch.randn(1, WIDTH)}
    places, time, guidance = torch.randint(6, (36, 3)).float(), torch.tensor([0.5]), torch.tensor([0.25])
    inputs = (*step.values(), time, places, torch.zeros(4, 3), guidance)
    result = model(*inputs, joint_attention_kwargs={"scale": 0.5}).sample
    save("flux-step.safetensors", step | {"places": places[None], "result": result})


def kohya() -> None:
    """A LoCon of SDXL in kohya's names, which are Stability's, and what diffusers' loader makes of it."""
    unet = UNet2DConditionModel(
        block_out_channels=(2, 4, 6),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        use_linear_projection=True,
    )
    resnets = [*(f"input_blocks_{n}_0" for n in (1, 4, 8)), *(f"output_blocks_{n}_0" for n in (0, 5, 7))]
    names = [f"{block}_in_layers_2" for block in [*resnets, "middle_block_0", "middle_block_2"]]
    names += [f"input_blocks_4_0_{layer}" for layer in ("out_layers_3", "emb_layers_1", "skip_connection")]
    for block in ("input_blocks_5", "input_blocks_7", "middle_block", "output_blocks_2", "output_blocks_4"):
        inner = (f"transformer_blocks_0_{layer}" for layer in ("attn1_to_out_0", "attn2_to_k", "ff_net_0_proj"))
        names += [f"{block}_1_{layer}" for layer in ("proj_in", *inner)]
    names += ["input_blocks_3_0_op", "input_blocks_6_0_op", "output_blocks_2_2_conv", "output_blocks_5_2_conv"]
    names += ["input_blocks_0_0", "out_2", "time_embed_0", "time_embed_2"]

    def converted(tensors: dict[str, Tensor]) -> Any:
        return StableDiffusionXLPipeline.lora_state_dict(dict(tensors), unet_config=unet.config)

    def layer(name: str, lines: int, line: tuple[int, ...]) -> dict[str, Tensor]:
        down, up = torch.randn(2, *line), torch.randn(lines, 2, *[1] * (len(line) - 1))
        parts = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(3.0)}
        return {f"{name}.{part}": tensor.half() for part, tensor in parts.items()}

    def path(key: str) -> str:
        key = key.replace(".processor.", ".").replace("to_out_lora", "to_out.0_lora")
        return key.split("lora")[0][:-1]

    stored: dict[str, Tensor] = {}
    for name in names:
        key = next(iter(converted(layer(f"lora_unet_{name}", 1, (1,)))[0]))
        lines, *line = unet.get_parameter(f"{path(key).removeprefix('unet.')}.weight").shape
        stored |= layer(f"lora_unet_{name}", lines, tuple(line))
    factors, alphas = converted(stored)
    unet.load_lora_adapter(factors, network_alphas=alphas, prefix="unet")
    expected = deltas(unet, "unet/")
    for number, width in ((1, 4), (2, 6)):
        own = layer(f"lora_te{number}_text_model_encoder_layers_0_self_attn_q_proj", width, (width,))
        down, up, alpha = (tensor.float() for tensor in own.values())
        expected[f"te{number}/text_model.encoder.layers.0.self_attn.q_proj.weight"] = up @ down * alpha / 2
        stored |= own
    save("kohya.safetensors", stored)
    save("kohya-deltas.safetensors", expected)


def peft_folder() -> None:
    """PEFT's own folder, whose alphas are in its configuration."""
    model = nn.ModuleDict({"a": nn.ModuleDict({"to_q": nn.Linear(WIDTH, 16), "to_k": nn.Linear(WIDTH, 16)})})
    model["conv"] = nn.Conv2d(2, 4, 3)
    options = {"alpha_pattern": {"to_k": 7}, "rank_pattern": {"conv": 2}, "use_rslora": True}
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules="conv|a.to_.", init_lora_weights=False, **options)
    peft.get_peft_model(model, config).save_pretrained(OUT / "peft")
    (OUT / "peft/README.md").unlink()
    save("peft-deltas.safetensors", deltas(model, "unet/"))


if __name__ == "__main__":
    OUT.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    for make in (fp8, flux, kohya, peft_folder):
        torch.manual_seed(1)
        make()
