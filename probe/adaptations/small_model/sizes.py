"""Cuts the sizes in a config's values. No rule fits every architecture, so there are several to try in turn."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from .configs import is_inner_config

DEPTH = re.compile(r"(n|num)_(hidden_|decoder_|encoder_|single_)?(layers?|blocks)|(decoder|encoder)_layers|depth")
# In a vision tower that has both, `hidden_size` is the language model's.
WIDTH = ("embed_dim", "hidden_size", "n_embd", "d_model", "dim", "emb_dim")
HEADS = re.compile(r"(n|num|decoder|encoder)_((decoder|encoder)_)?(attention_)?heads?|attention_heads")
KEY_HEADS = re.compile(r"(n|num)_(key_value|kv)_heads")
HEAD_SIZE = ("head_dim", "d_kv", "kv_channels")
INNER = re.compile(r"intermediate_size|ffn_dim|ffn_.*size|n_inner|d_ff|dff|mlp_dim|^hidden_dim|lora_rank|moe_hidden")
EXPERTS = re.compile(r"(moe_)?(n|num)_(local_|routed_)?experts")
CHOSEN_EXPERTS = re.compile(r"num_experts_per_tok(en)?|moe_(topk|top_k|k)|top_k_experts|experts_per_token")
# Other sizes that are the width's under another name, where they have its value.
LIKE_THE_WIDTH = re.compile(r"(size|dim|embd|width|d_model)$")
NOT_A_WIDTH = re.compile(
    r"vocab|position|window|chunk|image|patch|block|group|cache|head|seq|context|kernel|intermediate"
)
LAYER_NUMBERS = re.compile(r"layers?$|_ind(exes|ices)$|layer_(ids|idx)$")
# Of a state-space layer: its heads, their size, their groups, and how much wider than the model it is.
STATE_SPACES = (
    ("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_expand"),
    ("n_mamba_heads", "mamba_headdim", "mamba_ngroups", "mamba_expand"),
    ("num_heads", "head_dim", "n_groups", "expand"),
)
# The widths of further tables that have a row for each token, each with its most.
TABLE_WIDTHS = {"hidden_size_per_layer_input": 2, "input_embedding_size": 32, "output_embedding_size": 64}
FEW_GROUPS = 2
SMALL_WIDTH, SMALL_INNER, SMALL_HEAD, FEW_EXPERTS, FEW_CHOSEN = 64, 128, 16, 8, 2

# What becomes of the width: it stays; it stays with fewer heads; it follows the fewer heads; it is the least, with
# heads of their real size; or it follows fewer and smaller heads.
Width = Literal["real", "real with few heads", "of few heads", "least", "of small heads"]
WIDTHS: tuple[Width, ...] = ("real", "real with few heads", "of few heads", "least", "of small heads")


@dataclass(frozen=True)
class Cut:
    """`depths` has the layers that stay of each real number of layers, and `parts` what must divide the copy."""

    depths: Mapping[int, int]
    cuts_inner_sizes: bool
    width: Width
    parts: int


def cuts(depths: Mapping[int, int], parts: int, *, keeps_width: bool) -> Iterator[Cut]:
    """The mildest first. Some configs name layers by their numbers, and work only with all of them."""
    for kept in (depths, {}):
        for width in WIDTHS[:2] if keeps_width else WIDTHS:
            yield Cut(kept, True, width, parts)
            yield Cut(kept, False, width, parts)


def keys_like(values: dict[str, Any], pattern: re.Pattern[str]) -> list[str]:
    return [key for key, value in values.items() if pattern.fullmatch(key) and type(value) is int and value > 0]


def first_key(values: dict[str, Any], keys: Sequence[str]) -> str:
    return next((key for key in keys if type(values.get(key)) is int and values[key] > 0), "")


def of_transformers(real: dict[str, Any], cut: Cut) -> dict[str, Any]:
    values = dict(real)
    widths = {}
    for key in [key for key, value in real.items() if is_inner_config(key, value)]:
        values[key] = of_transformers(real[key], cut)
        if width := first_key(real[key], WIDTH):
            widths[real[key][width]] = values[key][width]
    _cut_depth(values, cut)
    if cut.cuts_inner_sizes:
        _cut_inner_sizes(values, cut.parts)
    if cut.width != "real" and first_key(values, WIDTH):
        _cut_width(values, cut)
        _follow_the_width(real, values)
    # A projection between two parts has the other's width.
    for key in [key for key, value in values.items() if is_inner_config(key, value)]:
        values[key] = _following(real[key], values[key], widths)
    return _following(real, values, widths)


def _following(real: dict[str, Any], values: dict[str, Any], widths: Mapping[int, int]) -> dict[str, Any]:
    return {
        key: widths.get(value, value) if _is_a_width(key, value) and value == real.get(key) else value
        for key, value in values.items()
    }


def _is_a_width(key: str, value: Any) -> bool:
    return type(value) is int and bool(LIKE_THE_WIDTH.search(key)) and not NOT_A_WIDTH.search(key)


def _cut_depth(values: dict[str, Any], cut: Cut) -> None:
    for key in keys_like(values, DEPTH):
        real = values[key]
        kept = values[key] = cut.depths.get(real, real)
        for name, listed in list(values.items()):
            if isinstance(listed, (list, tuple)) and len(listed) == real:
                values[name] = list(listed[:kept])
            elif name == "per_layer_config" and listed:
                values[name] = {at: changes for at, changes in listed.items() if int(at) < kept}
            elif isinstance(listed, list) and LAYER_NUMBERS.search(name) and all(type(at) is int for at in listed):
                values[name] = [at for at in listed if at < kept] or [kept - 1][: len(listed)]


def _cut_inner_sizes(values: dict[str, Any], parts: int) -> None:
    inner, experts = math.lcm(SMALL_INNER, parts), math.lcm(FEW_EXPERTS, parts)
    for key, value in values.items():
        if INNER.search(key) and type(value) is int:
            values[key] = min(value, inner)
        elif INNER.search(key) and isinstance(value, list) and all(type(size) is int for size in value):
            values[key] = [min(size, inner) for size in value]
    values.update({key: min(values[key], most) for key, most in TABLE_WIDTHS.items() if values.get(key)})
    if any(values[key] > experts for key in keys_like(values, EXPERTS)):
        most = {
            **dict.fromkeys(keys_like(values, EXPERTS), experts),
            **dict.fromkeys(keys_like(values, CHOSEN_EXPERTS), FEW_CHOSEN),
        }
        most |= {key: size for key, size in (("n_group", 2), ("topk_group", 1)) if type(values.get(key)) is int}
        values.update({key: min(values[key], size) for key, size in most.items()})


def _cut_width(values: dict[str, Any], cut: Cut) -> None:
    real_width, heads = values[first_key(values, WIDTH)], keys_like(values, HEADS)
    if not heads:
        width = real_width if cut.width == "real with few heads" else min(real_width, SMALL_WIDTH)
    else:
        size_key = first_key(values, HEAD_SIZE)
        real_size = values[size_key] if size_key else real_width // values[heads[0]]
        count = _cut_heads(values, heads, cut.parts)
        size = min(real_size, SMALL_HEAD) if cut.width == "of small heads" else real_size
        width = {"real with few heads": real_width, "least": math.lcm(SMALL_WIDTH, count)}.get(cut.width, count * size)
        width = min(width, real_width)
        if size_key or width != count * size:
            values[size_key or "head_dim"] = size
        _scale_rotary_sizes(values, size, real_size)
    values.update({key: width for key, value in values.items() if value == real_width and _is_a_width(key, value)})


def _follow_the_width(real: dict[str, Any], values: dict[str, Any]) -> None:
    """The sizes that an architecture works out from its width."""
    width, real_width = (config[first_key(config, WIDTH)] for config in (values, real))
    for heads, size, groups, expansion in STATE_SPACES:
        if all(type(real.get(key)) is int for key in (heads, size, groups, expansion)):
            inner = values.get("mamba_d_ssm") or real[expansion] * width
            values[heads] = math.gcd(real[heads], inner, 4)
            values[size], values[groups] = inner // values[heads], math.gcd(real[groups], 2, values[heads])
    if real.get("attention_hidden_size") == 2 * real_width:  # it also reads the embeddings
        values["attention_hidden_size"] = 2 * width
        values["attention_head_dim"] = 2 * width // values["num_attention_heads"]


def _cut_heads(values: dict[str, Any], keys: Sequence[str], parts: int) -> int:
    """Heads that share their keys still do so, and a tensor split still divides both numbers."""
    real, of_keys = values[keys[0]], keys_like(values, KEY_HEADS)
    few = math.lcm(2, parts)
    shares_keys = any(1 < values[key] < real for key in of_keys)
    count = min(real, 2 * few if shares_keys else few)
    for key in of_keys:
        values[key] = count if values[key] == real else min(values[key], few)
        values[key] = math.gcd(values[key], count)
    values.update({key: count for key in keys if values[key] == real})
    return int(count)


def _scale_rotary_sizes(values: dict[str, Any], size: int, real_size: int) -> None:
    if size == real_size:
        return
    if type(values.get("rotary_dim")) is int:
        values["rotary_dim"] = max(2, values["rotary_dim"] * size // real_size // 2 * 2)
    for key in ("rope_scaling", "rope_parameters"):
        rope = values.get(key)
        if not isinstance(rope, dict):
            continue
        values[key] = {
            **rope,
            **{
                name: rope[name][: len(rope[name]) * size // real_size]
                for name in ("short_factor", "long_factor")
                if name in rope
            },
        }
        if sections := rope.get("mrope_section"):
            later = [max(1, section * size // real_size) for section in sections[1:]]
            values[key]["mrope_section"] = [sum(sections) * size // real_size - sum(later), *later]


def of_diffusers(real: dict[str, Any], parts: int) -> dict[str, Any]:
    """The sizes of its inputs and outputs stay, so that it fits the other models of its pipeline."""
    values, few = dict(real), math.lcm(2, parts)

    def at_most(key: str, most: int) -> None:
        if type(value := values.get(key)) is int:
            values[key] = min(value, most)
        elif isinstance(value, (list, tuple)) and all(type(size) is int for size in value):
            values[key] = [min(size, most) for size in value]

    for key in ("layers_per_block", "transformer_layers_per_block", "num_res_blocks"):
        at_most(key, 1)
    _cut_depth(
        values, Cut({values[key]: min(values[key], few) for key in keys_like(values, DEPTH)}, True, "real", parts)
    )
    if channels := values.get("block_out_channels"):
        groups = values.get("norm_num_groups") or 32
        values["block_out_channels"] = [min(size, groups * min(at + 1, 2)) for at, size in enumerate(channels)]
        # A norm over a group of one or two values would amplify every rounding.
        if values.get("norm_num_groups"):
            values["norm_num_groups"] = math.gcd(groups, FEW_GROUPS)
        # In a UNet either may be the number of heads, which must divide the channels.
        for key in ("attention_head_dim", "num_attention_heads"):
            if isinstance(value := values.get(key), (list, tuple)):
                values[key] = [math.gcd(groups, 8)] * len(value)
            elif value and any(size % value for size in values["block_out_channels"]):
                values[key] = math.gcd(groups, 8)
    elif (heads := first_key(values, ["num_attention_heads"])) and (size := first_key(values, ["attention_head_dim"])):
        at_most(heads, few)
        for key in ("caption_projection_dim", "cross_attention_dim", "hidden_size"):
            if values.get(key) == real[heads] * real[size]:
                values[key] = values[heads] * values[size]
        at_most("ffn_dim", SMALL_INNER)
    return values
