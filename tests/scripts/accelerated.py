"""An accelerate loop that takes its config from the launcher, ends by itself, and saves and publishes as it goes."""

import accelerate
import huggingface_hub
import torch
import wandb
from torch.utils.tensorboard import SummaryWriter

accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, log_with="all", project_dir="real")
accelerator.init_trackers("experiment")
wandb.init(project="experiment", mode="online")
board = SummaryWriter("real/board")
repository = huggingface_hub.create_repo("team/model", exist_ok=True).repo_id

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(12, 40), torch.nn.GELU(), torch.nn.Linear(40, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01)
data = torch.utils.data.DataLoader(torch.randn(80, 12), batch_size=4)
model, optimizer, data = accelerator.prepare(model, optimizer, data)
for batch in data:
    with accelerator.accumulate(model):
        loss = (model(batch) - batch[:, :1]).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.log({"loss": loss.item()})
    board.add_scalar("loss", loss.item())
accelerator.save_state("real/checkpoint")
accelerator.load_state("real/checkpoint")
model.save_checkpoint("real/checkpoint")
huggingface_hub.upload_folder(repo_id=repository, folder_path="real")
accelerator.end_training()
