"""Tells from its tensors' names which project wrote a checkpoint."""

from ..errors import InputError
from .weights import Weights

REFUSED = {
    r"image_encoder\.attnpool\.": "CLIP-ReID's ResNet",
    r"(\w+\.)?(dist_token|embeddings\.distillation_token)": "DeiT's distillation token",
    r"(\w+\.)?(reg_token|embeddings\.register_tokens)": "register tokens",
    r"fc_norm\.": "timm's average-pooled ViTs",
    r"backbone\.layer\d\.\d+\.conv2\.fc1\.": "ResNeSt",
    r"b\d+_head\.": "fast-reid's MGN",
    r"backbone\.conv1\.conv\.": "fast-reid's OSNet backbone",
}
# The first preset whose patterns all start some tensor's name.
SIGNS = {
    "fast-reid-sbs": (r"backbone\.layer\d", r"heads\.pool_layer\.p"),
    "fast-reid-agw": (r"backbone\.NL_\d",),
    "fast-reid-bot": (r"backbone\.layer\d",),
    "fast-reid-vit": (r"backbone\.blocks\.\d+\.attn\.",),
    "strong-baseline-senet": (r"base\.layer0\.",),
    "strong-baseline-ibn": (r"base\.layer\d\.\d+\.bn1\.IN\.",),
    "strong-baseline": (r"base\.layer\d",),
    "torchreid-senet-fc512": (r"layer0\.", r"fc\.\d\."),
    "torchreid-senet": (r"layer0\.",),
    "torchreid-resnet-fc512": (r"layer\d\.\d+\.conv1\.", r"fc\.\d\."),
    "torchreid-resnet": (r"layer\d\.\d+\.conv1\.",),
    "torchreid-osnet": (r"conv\d\.\d\.gate\.",),
    "transreid": (r"base\.blocks\.\d+\.attn\.",),
    "clip-reid": (r"image_encoder\.transformer\.",),
    "timm-vit": (r"blocks\.\d+\.attn\.",),
    "hf-dinov2": (r"(dinov2\.)?(encoder\.layer|layers)\.\d+\.layer_scale1",),
    "hf-vit": (r"(vit\.)?(encoder\.layer|layers)\.\d+\.layernorm_before",),
}
SHARED_NAMES = (
    "TransReID's ResNet-50 has another max-pool under strong-baseline's tensor names, so the names cannot tell the two "
    "apart; for its files, give --preset transreid-resnet"
)


def recognise(weights: Weights, stated: str | None) -> str:
    """The preset to use. What the engine does not run is refused, whatever was stated."""
    if refused := [variant for pattern, variant in REFUSED.items() if weights.has(pattern)]:
        raise InputError(f"{weights.path}: uses {' and '.join(refused)}, which cannot be imported")
    if weights.has(r"(cfd\.\d|neck)\.") and weights.has(r"pool\.p"):
        raise InputError(f"{weights.path}: a checkpoint of `reid-train cfd`; `reid-train export` reads those")
    matching = (preset for preset, patterns in SIGNS.items() if all(map(weights.has, patterns)))
    if preset := stated or next(matching, None):
        return preset
    first = ", ".join(list(weights.tensors)[:3])
    raise InputError(f"{weights.path}: none of the families in docs/checkpoints.md; its tensors start with {first}")
