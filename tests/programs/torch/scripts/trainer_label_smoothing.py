"""Hugging Face's Trainer with label smoothing, and its count of tokens."""

import tempfile

import torch
import transformers as T

torch.manual_seed(0)
config = T.LlamaConfig(
    vocab_size=10, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
)
net = T.LlamaForCausalLM(config).double()
rows = [dict(input_ids=row, labels=row) for row in torch.randint(0, 10, (48, 6))]
args = T.TrainingArguments(
    tempfile.mkdtemp(),
    use_cpu=True,
    per_device_train_batch_size=6,
    num_train_epochs=1,
    optim="sgd",
    learning_rate=0.1,
    report_to=[],
    logging_steps=1,
    save_strategy="no",
    disable_tqdm=True,
    label_smoothing_factor=0.1,
    include_num_input_tokens_seen="all",
)
trainer = T.Trainer(net, args, train_dataset=rows)
trainer.remove_callback(T.PrinterCallback)
trainer.train()
last = trainer.state.log_history[-2]
print(
    f"loss {last['loss']:.4f} grad_norm {last['grad_norm']:.4f} tokens {trainer.state.num_input_tokens_seen}"
)
