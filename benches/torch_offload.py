"""offload.py's peer: a step of diffusers' FLUX.1 whose blocks are streamed from pinned memory, each one ahead."""

import json
import sys
from typing import Any

import torch
from torch_models import flux
from torch_pipelines import median


def main() -> None:
    torch.set_grad_enabled(False)
    step: Any = flux(compiled=False)
    model = step.func.to("cpu")
    model.enable_group_offload(torch.device("cuda"), num_blocks_per_group=1, use_stream=True, record_stream=True)
    # The first step learns the order of the blocks.
    median(step, 2)
    print("ready", flush=True)
    sys.stdin.readline()
    print(json.dumps(median(step, 5)), flush=True)


if __name__ == "__main__":
    main()
