"""The models of candle-bench in PyTorch, with random weights of the same scales. Each gives one call of itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import gguf
import torch
from diffusers import FluxTransformer2DModel, UNet2DConditionModel
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from esrgan import Esrgan
from torch import Tensor, nn
from torch_baseline import seeded_vae
from transformers import LlamaConfig, LlamaForCausalLM, T5Config, T5EncoderModel

Work = Callable[[], object]

diffusers.utils.logging.set_verbosity_error()


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Evenly spread, as candle-bench's are: the values decide how much power a product draws, and so the clock."""
    return torch.empty(shape, device="cuda", dtype=dtype).uniform_(-1.7, 1.7)


def drawn(make: Callable[[], nn.Module], dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        model = make().to(dtype)
    model.to_empty(device="cuda").eval()
    torch.manual_seed(1)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            # T5 does not scale its scores, so its queries must be small.
            spread = (0.125 if name.endswith(".q.weight") else 1) * (3 / weight[0].numel()) ** 0.5
            weight.uniform_(-spread, spread)
        else:
            weight.uniform_(*((0.8, 1.2) if name.endswith("weight") else (-0.1, 0.1)))
    for buffer in model.buffers():
        buffer.fill_(0.01)
    return model


def unet(compiled: bool, side: int, **config: Any) -> Work:
    model = drawn(partial(UNet2DConditionModel, **config), torch.float16)
    if compiled:
        model.compile_repeated_blocks(dynamic=False)
    latents = random(2, 4, side, side, dtype=torch.float16)
    text = random(2, 77, config["cross_attention_dim"], dtype=torch.float16)
    return partial(model, latents, torch.tensor(500, device="cuda"), text)


# With no embeddings of sizes and pooled text, since Candle's model has none.
SDXL: dict[str, Any] = {
    "block_out_channels": (320, 640, 1280),
    "attention_head_dim": (5, 10, 20),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
}


def quantize(model: nn.Module) -> None:
    """To Q4_K, as diffusers loads a GGUF file: each layer is expanded when it is used."""
    scales = torch.tensor([6e-5, 4.5e-4], dtype=torch.float16, device="cuda").view(torch.uint8)
    for parent in list(model.modules()):
        for name, old in list(parent.named_children()):
            if isinstance(old, nn.Linear) and old.in_features % 256 == 0:
                shape = (old.out_features, old.in_features // 256, 144)
                blocks = torch.randint(256, shape, device="cuda", dtype=torch.uint8)
                blocks[..., :4] = scales
                new = GGUFLinear(old.in_features, old.out_features, True, torch.bfloat16, "meta")
                new.weight = GGUFParameter(blocks.flatten(1), quant_type=gguf.GGMLQuantizationType.Q4_K)
                new.bias, old.weight = old.bias, None
                setattr(parent, name, new)


def flux(compiled: bool, quantized: bool = False) -> Work:
    model = drawn(partial(FluxTransformer2DModel, guidance_embeds=True), torch.bfloat16)
    if quantized:
        quantize(model)
    if compiled:
        model.compile_repeated_blocks(dynamic=False)
    image, text = random(1, 4096, 64), random(1, 512, 4096)
    places = {"img_ids": random(4096, 3), "txt_ids": random(512, 3)}
    return partial(model, image, text, random(1, 768), timestep=random(1), guidance=random(1), **places)


def t5(_compiled: bool) -> Work:
    config = T5Config(d_model=4096, d_kv=64, d_ff=10240, num_layers=24, num_heads=64, feed_forward_proj="gated-gelu")
    return partial(drawn(partial(T5EncoderModel, config), torch.bfloat16), torch.arange(512, device="cuda")[None])


def llama(_compiled: bool, one_token: bool) -> Work:
    """In bf16, since plain PyTorch has no kernels for GGUF's blocks."""
    config = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
    model, ids = drawn(partial(LlamaForCausalLM, config), torch.bfloat16), torch.arange(512, device="cuda")[None]
    prompt = partial(model, ids, use_cache=True, logits_to_keep=1)
    if not one_token:
        return prompt
    cache = prompt().past_key_values

    def token() -> object:
        # cuDNN's attention plans anew for each length, which takes 60 ms a token.
        torch.backends.cuda.enable_cudnn_sdp(False)
        logits = model(ids[:, :1], past_key_values=cache, use_cache=True).logits
        torch.backends.cuda.enable_cudnn_sdp(True)
        return logits.cpu()

    return token


def esrgan(_compiled: bool) -> Work:
    return partial(drawn(Esrgan, torch.float16), random(1, 3, 512, 512, dtype=torch.float16))


def vae(compiled: bool) -> Work:
    model = seeded_vae("sd").to(torch.bfloat16)
    decode = torch.compile(model.to(memory_format=torch.channels_last).decode) if compiled else model.decode
    return partial(decode, random(1, 4, 128, 128))


MODELS: dict[str, Callable[[bool], Work]] = {
    "flux": flux,
    "flux_q4k": partial(flux, quantized=True),
    "sdxl": partial(unet, side=128, **SDXL),
    "sd15": partial(unet, side=64, cross_attention_dim=768),
    "t5": t5,
    "llama_prompt": partial(llama, one_token=False),
    "llama_token": partial(llama, one_token=True),
    "esrgan": esrgan,
    "vae": vae,
}
# The repeated blocks are compiled, or the whole VAE.
COMPILED = {"flux", "sdxl", "vae"}
