#!/usr/bin/env python3
"""Write the seeded encoders, the seeded tiny autoencoder and their expected outputs into tests/data.

Needs torch, diffusers and safetensors, and no GPU. Weights are rounded to f16, as they are stored,
and every expected output is then computed in f64.
"""

from pathlib import Path

import torch
from diffusers import AutoencoderKL, AutoencoderTiny
from safetensors.torch import load_file, save_file
from torch import nn

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"


def save(name: str, key: str, tensor: torch.Tensor) -> None:
    save_file({key: tensor.float().contiguous()}, DATA / f"{name}.safetensors")


def seed_weights(model: nn.Module, seed: int) -> None:
    """Give every tensor telling values: by default norms are the identity and deep ReLU stacks fade to nothing."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.named_parameters():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.dim() > 1:
            tensor.copy_(noise / tensor[0].numel() ** 0.5)
        else:
            tensor.copy_(0.1 * noise + float(name.endswith("weight")))
    model.half().double()


def save_model(model: AutoencoderKL | AutoencoderTiny, name: str, prefixes: tuple[str, ...]) -> None:
    model.save_config(DATA / name)
    weights = {key: value.half() for key, value in model.state_dict().items() if key.startswith(prefixes)}
    save_file(weights, DATA / name / "diffusion_pytorch_model.safetensors")


def photo(batch: int, height: int, width: int) -> torch.Tensor:
    whole = load_file(DATA / "photo.expected.safetensors")["image"].clamp(-1, 1)
    return torch.cat([whole[..., 20 + 90 * n :, 70:][..., :height, :width] for n in range(batch)])


def centre_crop(image: torch.Tensor, multiple: int) -> torch.Tensor:
    for axis in (2, 3):
        spare = image.shape[axis] % multiple
        image = image.narrow(axis, spare // 2, image.shape[axis] - spare)
    return image.double()


def kl_case(name: str, model: AutoencoderKL, image: torch.Tensor) -> None:
    multiple = 2 ** (len(model.config.block_out_channels) - 1)
    save(f"encode-{name}.image", "image", image)
    save(f"encode-{name}.expected", "latent", model.encode(centre_crop(image, multiple)).latent_dist.mean)


def seeded_encoder(name: str, seed: int) -> AutoencoderKL:
    """Make the encoder that matches the config of the decoder in the folder `name`."""
    model = AutoencoderKL.from_config(AutoencoderKL.load_config(DATA / name))
    seed_weights(model, seed)
    save_model(model, f"{name}-encoder", ("encoder.", "quant_conv."))
    return model


def add_pool(block: nn.Module, channels: int) -> None:
    """Give a block the `pool` branch of the FLUX.2 tiny autoencoder, which diffusers lacks."""
    wide = 4 * channels
    pool = nn.Sequential(
        nn.Conv2d(channels, wide, 1, bias=False),
        nn.GroupNorm(4, wide),
        nn.ReLU(),
        nn.Conv2d(wide, channels, 1, bias=False),
    )
    block.add_module("pool", pool)
    block.register_forward_pre_hook(lambda _, inputs: inputs[0] + pool(inputs[0]))


def tiny_cases() -> None:
    channels = 16
    model = AutoencoderTiny(encoder_block_out_channels=(channels,) * 4, decoder_block_out_channels=(channels,) * 4)
    for block in (*model.decoder.layers[2:5], *model.encoder.layers[11:14]):
        add_pool(block, channels)
    seed_weights(model, 3)
    save_model(model, "tiny", ("encoder.", "decoder."))
    # Wide enough that the decoder's soft clamp matters.
    latent = 2 * torch.randn(2, 4, 5, 7, generator=torch.Generator().manual_seed(4))
    save("tiny.latent", "latent", latent)
    save("tiny.expected", "image", model.decode(latent.double()).sample)
    image = photo(1, 43, 61)
    save("encode-tiny.image", "image", image)
    save("encode-tiny.expected", "latent", model.encode(centre_crop(image, 8)).latents)


def main() -> None:
    torch.set_grad_enabled(False)
    demo = AutoencoderKL.from_pretrained(ROOT / "crates" / "roctane-cli" / "demo" / "mini-kl").double()
    kl_case("mini-kl", demo, photo(1, 107, 77))
    kl_case("sd", seeded_encoder("sd", 1), photo(2, 28, 52))
    kl_case("flux", seeded_encoder("flux", 2), photo(1, 55, 30))
    tiny_cases()


if __name__ == "__main__":
    main()
