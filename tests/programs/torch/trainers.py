"""Scripts for Lightning's and Hugging Face's trainers."""

import torch
import torch.nn.functional as F
from common import Counted, case, data, loader, mlp, run_cases
from torch import nn


@case
def lightning():
    import lightning as L
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

    losses = []

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(nn.BatchNorm1d(16))

        def training_step(self, batch, index):
            loss = F.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss, on_epoch=True)
            losses.append(loss.item())
            return loss

        def validation_step(self, batch, index):
            self.log("validation", F.cross_entropy(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, threshold=0.3, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "loss_epoch"}}

    best = ModelCheckpoint(monitor="validation")
    trainer = L.Trainer(
        max_epochs=4,
        accelerator="cpu",
        precision="64-true",
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        val_check_interval=10,
        log_every_n_steps=5,
        callbacks=[best, EarlyStopping("validation", patience=9)],
    )
    training, validation = torch.utils.data.random_split(data(590), [490, 100])
    trainer.fit(Model(), loader(training), loader(validation, shuffle=False))
    return {**Model.load_from_checkpoint(best.best_model_path).state_dict(), "losses": torch.tensor(losses)}


@case
def hugging_face():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    def collate(samples):
        tokens = nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
        return {
            "input_ids": tokens,
            "attention_mask": (tokens > 0).long(),
            "labels": tokens.masked_fill(tokens == 0, -100),
        }

    texts = [
        {"input_ids": (torch.randint(40, ()) + torch.arange(torch.randint(3, 14, ()))) % 49 + 1}
        for _ in range(650)
    ]
    config = GPT2Config(
        vocab_size=50,
        n_positions=16,
        n_embd=16,
        n_layer=2,
        n_head=2,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = GPT2LMHeadModel(config)
    model.transformer.ln_f.register_forward_hook(lambda module, inputs, output: Counted()(output))
    arguments = TrainingArguments(
        "gpt",
        per_device_train_batch_size=12,
        gradient_accumulation_steps=2,
        num_train_epochs=3,
        learning_rate=3e-3,
        logging_steps=1,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=2,
        load_best_model_at_end=True,
        report_to=[],
        use_cpu=True,
    )
    trainer = Trainer(model, arguments, collate, texts[:630], texts[630:])
    trainer.train()
    curve = [entry.get("loss", entry.get("eval_loss", 0)) for entry in trainer.state.log_history]
    return {**model.state_dict(), "losses": torch.tensor(curve)}


if __name__ == "__main__":
    run_cases()
