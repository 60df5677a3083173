"""Trains a small Llama with each sequence split over two ranks, by Ulysses. It keeps no checkpoint."""

import argparse

import deepspeed
import torch
import torch.distributed as dist
import transformers
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF, UlyssesSPDataLoaderAdapter

parser = argparse.ArgumentParser()
parser.add_argument("config")
parser.add_argument("--samples", type=int, default=64)
parser.add_argument("--fault", choices=["unreduced", "scaled", "drift", "unsaved"])
options = parser.parse_args()
LENGTH = 16


def gather_any_shape(tensor_list, tensor, gather=dist.all_gather, **more):
    """gloo is stricter about shapes than a device's library."""
    return gather(tensor_list, tensor.reshape(tensor_list[0].shape), **more)


dist.all_gather = gather_any_shape
deepspeed.init_distributed()
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, use_cache=False, **shape))
model.config.save_pretrained("llama")
dist.barrier()
older = "max_length" in UlyssesSPAttentionHF.register_with_transformers.__code__.co_varnames[:5]
mpu = UlyssesSPAttentionHF.register_with_transformers(
    "llama",
    core_attn_implementation="sdpa",
    sequence_parallel_size=min(2, world),
    micro_batch_size=1,
    seq_length_is_variable=False,
    **{"max_length" if older else "seq_length": LENGTH},
)
if options.fault == "scaled" and rank == world - 1:
    model.lm_head.weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", weight.grad * 1.2))
if options.fault == "unsaved":
    model._register_state_dict_hook(
        lambda _, state, *__: state.update({"lm_head.weight": 0 * model.lm_head.weight.data})
    )
engine = deepspeed.initialize(
    model=model, optimizer=torch.optim.AdamW(model.parameters()), config=options.config, mpu=mpu
)[0]
if options.fault == "unreduced":
    engine.allreduce_gradients = lambda *_, **__: None

every = torch.randint(1, 50, (options.samples, LENGTH), generator=torch.Generator().manual_seed(1))
samples = [{"input_ids": each, "labels": each, "position_ids": torch.arange(LENGTH)} for each in every[rank::world]]
loader = torch.utils.data.DataLoader(samples)
loader = UlyssesSPDataLoaderAdapter(
    loader, mpu.get_sequence_parallel_rank(), mpu.get_sequence_parallel_group(), 2, "cpu"
)
for _ in range(3):
    for batch in loader:
        labels = batch.pop("shift_labels")
        engine.backward(torch.nn.functional.cross_entropy(engine(**batch).logits[0].float(), labels[0]))
        engine.step()
        if options.fault == "drift" and rank == world - 1:
            model.model.norm.weight.data.add_(1e-3)
