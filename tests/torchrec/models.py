"""Small TorchRec models, batches for them, and the manual's examples."""

import re
from pathlib import Path

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM

KEYS = ["user", "item", "history", "tags"]


def bag_configs(pooling=PoolingType.MEAN, shared_key=False, **options):
    """Two features share the second table. With `shared_key`, one of their keys also feeds the third."""
    features = {"users": ["user"], "movies": ["item", "history"], "tags": ["tags", "item"] if shared_key else ["tags"]}
    poolings = PoolingType.SUM, pooling, PoolingType.SUM
    return [
        EmbeddingBagConfig(name=name, num_embeddings=20, embedding_dim=4, feature_names=keys, pooling=each, **options)
        for (name, keys), each in zip(features.items(), poolings, strict=True)
    ]


def sequence_configs(shared_key=False):
    return [
        EmbeddingConfig(name=each.name, num_embeddings=20, embedding_dim=4, feature_names=each.feature_names)
        for each in bag_configs(shared_key=shared_key)
    ]


def dlrm(device=None):
    return DLRM(EmbeddingBagCollection(bag_configs(), device=device), 3, [8, 4], [8, 1])


def make_batch(keys=KEYS, sizes=None, weighted=False, inverse=False, device="cpu"):
    """With `sizes`, each key has a batch size of its own."""
    lengths = torch.randint(4, (sum(sizes) if sizes else 5 * len(keys),))
    ids = torch.randint(20, (int(lengths.sum()),))
    rows = torch.stack([torch.randint(size, (7,)) for size in sizes or [5] * len(keys)]) if inverse else None
    return KeyedJaggedTensor(
        list(keys),
        ids,
        torch.rand(len(ids)) if weighted else None,
        lengths,
        stride_per_key_per_rank=sizes and [[size] for size in sizes],
        inverse_indices=(list(keys)[::-1], rows.flip(0)) if inverse else None,
    ).to(torch.device(device))


def run_from_the_manual(word, **names):
    """Runs the one example that has this word."""
    manual = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    (example,) = [block for block in re.findall(r"```py\n(.*?)```", manual, re.DOTALL) if word in block]
    exec(example, names)
