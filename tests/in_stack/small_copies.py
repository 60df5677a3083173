"""Makes a small copy of each causal and vision-language architecture of transformers, loads it and trains it once.

It prints a line of JSON for each. The arguments, if any, name the architectures.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

sys.path.insert(0, str(Path(__file__).parents[2]))

from probe.adaptations.small_model import choosing, copying
from probe.adaptations.small_model.loaders import TRANSFORMERS, Wanted
from probe.adaptations.small_model.sources import Source

FAMILIES = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "vision-language": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
# What a published checkpoint has, and without which the default config doesn't run at any size.
HALF_TURNED = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}
IN_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
IMAGE_TOKEN = 20
COMPLETIONS = {
    **{name: {"image_token_index": IMAGE_TOKEN} for name in ("blip-2", "instructblip")},
    **{name: {"text_config": IN_SECTIONS} for name in ("qwen2_vl", "qwen2_5_vl")},
    "deepseek_v2": {"num_experts_per_tok": 6, "n_group": 1, "topk_group": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 16},
    "xmod": {"default_language": "en_XX"},
    "glm4v_moe": {"text_config": {"head_dim": 128}},
    **{name: {"text_config": HALF_TURNED} for name in ("glm4v", "glm46v", "glmga")},
}


def train_on_its_own_inputs(model):
    """For those that need an image or more beside their tokens, which a script would give them."""
    config, tokens = model.config, torch.arange(3, 11)[None]
    side = getattr(getattr(config, "vision_config", None), "image_size", 0)
    image = torch.randn(1, 3, side, side) if type(side) is int else None
    both = {"input_ids": tokens, "pixel_values": image}
    with_queries = {**both, "input_ids": torch.cat([torch.full((1, 32), IMAGE_TOKEN), tokens], 1)}
    inputs = {
        "blip": both,
        "blip-2": with_queries,
        "instructblip": {**with_queries, "qformer_input_ids": tokens},
        "udop": {"input_ids": tokens, "decoder_input_ids": tokens, "bbox": torch.zeros(1, 8, 4)},
    }.get(config.model_type)
    if inputs:
        model.train()(**inputs).logits.mean().backward()
    return bool(inputs)


def tried(kind, completion, folder):
    try:
        kind.config_class(**completion).save_pretrained(folder / "real")
        if kind.__name__ == "LlamaForCausalLM":  # its published configs leave this to be worked out
            file = folder / "real/config.json"
            file.write_text(json.dumps({**json.loads(file.read_text()), "head_dim": None}))
        config = kind.config_class.from_pretrained(folder / "real")
        choosing.built(kind, config, {}, "meta")
    except Exception as error:
        return {"result": "no usable config", "why": repr(error)[:200]}
    try:
        (folder / "copy").mkdir()
        wanted = Wanted(TRANSFORMERS, kind, config.to_dict(), config, Source(str(folder / "real")))
        copy = copying.made(wanted, 2, folder / "copy")
        model, report = kind.from_pretrained(folder / "copy", output_loading_info=True, attn_implementation="eager")
        assert not report["missing_keys"], report["missing_keys"]
        has_trained = train_on_its_own_inputs(model) or choosing.train_once(model)
    except Exception as error:
        return {"result": "failed", "why": repr(error)[:300]}
    return {"result": "trains" if has_trained else "loads", "weights": copy.weights}


transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)
for family, classes in FAMILIES.items():
    for name, class_name in classes.items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                outcome = tried(getattr(transformers, class_name), COMPLETIONS.get(name, {}), Path(scratch))
            print(json.dumps({"family": family, "name": name, **outcome}), flush=True)
