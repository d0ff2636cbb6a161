"""plain_ddp.py, as Hugging Face's Trainer runs it."""

import os

import torch
from plain_ddp import load
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


class Data:
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return {"x": load(int(os.environ["RANK"]))}


options = TrainingArguments("out", use_cpu=True, per_device_train_batch_size=1, report_to=[], save_strategy="no")
Trainer(Model(2, 1), options, train_dataset=Data()).train()
