"""What each family of ViTs calls its tensors."""

import re
from dataclasses import dataclass, field

from ..starting.vit_pretrained import BLOCK_LAYERS, LAYER_SCALES
from .weights import Weights

PREFIXES = ("base.", "backbone.", "image_encoder.", "vit.", "dinov2.")
TIMM_LAYERS = BLOCK_LAYERS["dinov2"] | {"qkv": "attn.qkv", "proj": "attn.proj"}
CLIP_LAYERS = {"norm1": "ln_1", "qkv": "attn.in_proj_", "proj": "attn.out_proj"}
CLIP_LAYERS |= {"norm2": "ln_2", "fc1": "mlp.c_fc", "fc2": "mlp.c_proj"}
HUB_QKV = {part: f"attention.attention.{part}" for part in ("query", "key", "value")}
# transformers 5 writes the names above into its files, but has these in memory, and so in adapters and state dicts.
RENAMED = {part: f"attention.{part[0]}_proj" for part in HUB_QKV} | {
    "proj": "attention.o_proj",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
}
HUB_BLOCKS = ("encoder.layer", "layers")


def tensor_of(layer: str, part: str) -> str:
    """PyTorch's own attention joins the two with an underscore, which its layer's name then ends in."""
    return layer + part if layer.endswith("_") else f"{layer}.{part}"


@dataclass(frozen=True)
class VitNames:
    """The defaults are timm's, which TransReID and fast-reid keep. All but a block's layers follow `prefix`."""

    prefix: str
    patches: str = "patch_embed.proj"
    class_token: str = "cls_token"
    positions: str = "pos_embed"
    blocks: str = "blocks"
    last_norm: str = "norm"
    # A block's layers and layer scales, by their roles.
    layers: dict[str, str] = field(default_factory=lambda: TIMM_LAYERS)
    scales: dict[str, str] = field(default_factory=lambda: {"proj": "ls1.gamma", "fc2": "ls2.gamma"})
    # Every way that an adapter may spell those layers.
    spellings: tuple[dict[str, str], ...] = ()

    @classmethod
    def of(cls, weights: Weights, preset: str) -> "VitNames":
        prefix = next((prefix for prefix in PREFIXES if weights.has(re.escape(prefix))), "")
        if preset == "clip-reid":
            ends = ("conv1", "class_embedding", "positional_embedding", "transformer.resblocks", "ln_post")
            return cls(prefix, *ends, CLIP_LAYERS)
        if not preset.startswith("hf-"):
            return cls(prefix)
        filed = BLOCK_LAYERS[preset.removeprefix("hf-")] | HUB_QKV
        spellings = (filed, filed | RENAMED)
        return cls(
            prefix,
            "embeddings.patch_embeddings.projection",
            "embeddings.cls_token",
            "embeddings.position_embeddings",
            HUB_BLOCKS[weights.has(rf"{prefix}layers\.")],
            "layernorm",
            spellings[weights.has(r".*\.q_proj\.")],
            LAYER_SCALES,
            spellings,
        )

    def block(self, index: int) -> str:
        return f"{self.prefix}{self.blocks}.{index}"

    def respell(self, name: str) -> str:
        """The checkpoint's name for a tensor that an adapter may spell the other way."""
        if match := re.fullmatch(rf"(?:{'|'.join(HUB_BLOCKS)})\.(\d+)\.(.+?)((?:\.lora_[AB])?\.\w+)", name):
            index, layer, part = match.groups()
            layers = {spelt: self.layers[role] for spelling in self.spellings for role, spelt in spelling.items()}
            name = f"{self.blocks}.{index}.{layers.get(layer, layer)}{part}"
        return self.prefix + name
