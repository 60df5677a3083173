"""Fine-tunes distilgpt2 under bf16 autocast for as many steps as its argument says."""

import sys

import torch
import transformers

torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
for tokens in torch.randint(50_000, (int(sys.argv[1]), 2, 128)):
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
