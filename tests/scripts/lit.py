"""A Lightning script that is written for four GPUs."""

import argparse

import lightning
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--strategy", default="deepspeed_stage_2")
parser.add_argument("--accumulation", type=int, default=1)
parser.add_argument("--save_every", type=int, help="steps; without it, at each epoch's end")
parser.add_argument("--precision")
options = parser.parse_args()


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 1))

    def training_step(self, batch, index):
        values, targets = batch
        loss = (self.layers(values)[:, 0] - targets).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


lightning.seed_everything(0)
values = torch.randn(1024, 16)
samples = torch.utils.data.TensorDataset(values, values.sum(1))
lightning.Trainer(
    accelerator="gpu",
    devices=4,
    strategy=options.strategy,
    accumulate_grad_batches=options.accumulation,
    gradient_clip_val=1.0,
    max_epochs=3,
    precision=options.precision,
    callbacks=[lightning.pytorch.callbacks.ModelCheckpoint("checkpoints", every_n_train_steps=options.save_every)],
).fit(Model(), torch.utils.data.DataLoader(samples, batch_size=2, shuffle=True), ckpt_path="last")
