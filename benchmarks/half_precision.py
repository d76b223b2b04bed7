"""The memory of error bars behind a pretrained encoder in bfloat16, over that of its weights.

    python benchmarks/half_precision.py

It downloads BERT-base (Devlin et al., 2019) and gives it a random head. The rows are random tokens,
and their labels are the model's own outputs plus noise.
"""

import pickle
import time

import torch
from sizes import TINY, sized
from speed import extra_megabytes
from tables import print_table
from transformers import BertConfig, BertForSequenceClassification

from laplace_hetero import add_error_bars

BATCH, LENGTH = sized((16, 32), (8, 4))


def tiny_encoder():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    config = BertConfig(vocab_size=9, num_hidden_layers=1, num_labels=1, **sizes)
    return BertForSequenceClassification(config).bfloat16().eval()


def pretrained_encoder():
    name = "google-bert/bert-base-uncased"
    return BertForSequenceClassification.from_pretrained(name, num_labels=1).bfloat16().eval()


@torch.no_grad()
def outputs(model, batch):
    return model(batch["input_ids"], batch["attention_mask"]).logits.float()


def labelled(model, count):
    batches = []
    for ids in torch.randint(model.config.vocab_size, (count, BATCH, LENGTH)):
        batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        batches.append(batch | {"labels": outputs(model, batch) + 0.1 * torch.randn(BATCH, 1)})
    return batches


def main():
    tiny = tiny_encoder()  # A first fit loads the code that torch imports only when it is needed.
    add_error_bars(tiny, labelled(tiny, 3), labelled(tiny, 3))
    model, found = tiny if TINY else pretrained_encoder(), []
    size = sum(weight.nbytes for weight in model.parameters()) / 2**20
    train, valid, test = (labelled(model, count) for count in sized((32, 16, 32), (3, 3, 1)))
    forward = extra_megabytes(lambda: outputs(model, train[0]))
    start = time.process_time()
    peak = extra_megabytes(lambda: found.append(add_error_bars(model, train, valid)))
    seconds, (bars,) = time.process_time() - start, found

    prediction = bars.predict_distribution(test)
    own = torch.cat([outputs(model, batch) for batch in test])
    labels = torch.cat([batch["labels"] for batch in test])
    lower, upper = prediction.interval(0.9)
    rows = [
        ["Weights, in MB", f"{size:.0f}"],
        ["Pickled error bars", f"{len(pickle.dumps(bars)) / 2**20 / size:.2f}"],
        ["Pickled frozen module", f"{len(pickle.dumps(bars.freeze())) / 2**20 / size:.2f}"],
        ["Peak of the fit, beyond a forward pass's", f"{(peak - forward) / size:.2f}"],
        ["Fit, in seconds", f"{seconds:.0f}"],
        ["Largest distance from the model's output", f"{(prediction.mean - own).abs().max():.1g}"],
        [
            "Coverage of 90% intervals",
            f"{((lower <= labels) & (labels <= upper)).float().mean():.1%}",
        ],
    ]
    print_table(["Quantity", "Value"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    main()
