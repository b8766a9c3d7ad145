"""Models whose right answers are known, because they were put there."""

import torch

import fwh_mi as fwh
from fwh_mi.toys.build import HOOKED

SITE, AXES = "blocks.0.hook_resid_post", torch.eye(12)


def lens_model(config, tokenizer=None):
    """A random HookedTransformer or, on TransformerLens 4, the native bridge that replaced it."""
    import transformer_lens

    torch.manual_seed(0)
    config = {"n_heads": config["d_model"] // config["d_head"], "device": "cpu"} | config
    if HOOKED:
        return transformer_lens.HookedTransformer(config, tokenizer).eval()
    return transformer_lens.TransformerBridge.boot_native(config, tokenizer).eval()


def embedding_model(table, unembedding):
    """A model whose stream is `table[token]`, and whose logits are linear in it."""
    sizes = {"d_vocab": len(table), "d_model": table.shape[1], "d_vocab_out": unembedding.shape[1]}
    plain = {"n_layers": 1, "d_head": 1, "n_ctx": 4, "attn_only": True, "normalization_type": None}
    model = lens_model(sizes | plain)
    for weight in model.parameters():
        weight.data.zero_()
    model.W_E.data.copy_(table)
    model.W_U.data.copy_(unembedding)
    return model


def planted(u, v, nuisance=None, signs=None):
    """Two crossed binary factors written along u and v, and read along axes 0 and 1."""
    groups, generator = 300, torch.Generator().manual_seed(0)
    values = torch.tensor([[0.0, 0], [1, 0], [0, 1], [1, 1]]).repeat(groups, 1)
    written = (values - 0.5) * (1 if signs is None else signs.repeat_interleave(4, 0))
    table = written @ torch.stack([u, v]) + 1e-4 * torch.randn(4 * groups, 12, generator=generator)
    if nuisance is not None:
        table += (
            torch.randn(groups, len(nuisance), generator=generator).repeat_interleave(4, 0)
            @ nuisance
        )
    rows = torch.arange(4 * groups)
    factors = {
        name: fwh.Factor(
            values[:, n, None, None],
            rows.view(-1, 4)[:, order].reshape(-1, 2),
            answers=torch.tensor([2 * n, 2 * n + 1]).expand(len(rows), 2),
            sides=("a", "b"),
        )
        for n, (name, order) in enumerate({"u": [0, 1, 2, 3], "v": [0, 2, 1, 3]}.items())
    }
    design = fwh.Design(rows[:, None], 0 * rows[:, None], rows // 4, rows // 4 % 3 == 0, factors)
    unembedding = 2 * torch.stack([-AXES[0], AXES[0], -AXES[1], AXES[1]], 1)
    return fwh.Study(embedding_model(table, unembedding), design)


def line(vector):
    return fwh.Subspace(vector, SITE)
