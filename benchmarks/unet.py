"""Export a small diffusion UNet with random weights, whose latents have a dynamic height and width.

python -m benchmarks.unet OUT.onnx
"""

import sys

import diffusers
import torch


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.unet = diffusers.UNet2DConditionModel(
            sample_size=32,
            block_out_channels=(64, 128),
            layers_per_block=1,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=64,
            attention_head_dim=8,
        )

    def forward(self, sample, timestep, encoder_hidden_states):
        return self.unet(sample, timestep, encoder_hidden_states).sample


def main():
    torch.manual_seed(0)
    axes = {
        "sample": {0: "batch", 2: "height", 3: "width"},
        "timestep": {0: "batch"},
        "encoder_hidden_states": {0: "batch", 1: "seq"},
    }
    model, inputs = Denoiser().eval(), (torch.randn(2, 4, 32, 32), torch.tensor([3.0, 4.0]), torch.randn(2, 77, 64))
    torch.onnx.export(
        model, inputs, sys.argv[1], input_names=[*axes], dynamic_axes=axes, dynamo=False, opset_version=17
    )


if __name__ == "__main__":
    main()
