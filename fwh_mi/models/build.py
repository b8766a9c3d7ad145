"""Toy HookedTransformers, with a joint or a factored head."""

import warnings
from typing import Any, NoReturn

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding
from transformer_lens import HookedTransformer, HookedTransformerConfig
from transformer_lens.components import Embed

from fwh_mi.errors import InputError, require
from fwh_mi.settings import Training
from fwh_mi.worlds.codes import Codebook
from fwh_mi.worlds.world import World

# At the default scale a large table's rare rows stay noise, and most factors are never learned.
LARGE_TABLE_ROWS, LARGE_TABLE_SCALE = 1000, 0.02


class CompositeEmbed(Embed):
    """Reads composite ids. With `factored`, a token's embedding is the sum of its sub-tokens'."""

    def __init__(self, cfg: HookedTransformerConfig, codes: Codebook, factored: bool) -> None:
        super().__init__(cfg)
        self.codes, self.factored = codes, factored

    def forward(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape d_model"]:
        bos = self.codes.bos
        require(0 <= tokens.min() <= tokens.max() <= bos, f"token ids must be from 0 to {bos}")
        if not self.factored:
            return embedding(tokens, self.W_E)
        rows = (self.codes.subtokens(tokens.cpu()) + self.codes.offsets).to(tokens.device)
        counts = self.W_E.new_zeros(*tokens.shape, len(self.W_E)).scatter_(-1, rows, 1)
        return torch.where((tokens == bos)[..., None], self.W_E[-1], counts @ self.W_E)


class FactoredTransformer(HookedTransformer):
    """Its logits are the factors' alphabets side by side, which the stock methods would misread."""

    def loss_fn(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError("a factored head has no logit a token; use world.codes.marginals(logits)")

    generate = generate_stream = loss_fn


def initial_scales(world: World, settings: Training) -> dict[str, float]:
    if settings.init_scale is not None:
        return {"others": settings.init_scale}
    joint = settings.head_for(world.codes.alphabets, world.kind == World.kind) == "joint"
    large = (
        {"embed.W_E": LARGE_TABLE_SCALE} if joint and world.vocab_size > LARGE_TABLE_ROWS else {}
    )
    return large | {"others": 0.8 / settings.d_model**0.5}  # TransformerLens's default.


def build_model(world: World, settings: Training) -> HookedTransformer:
    """The untrained model on the CPU. The same settings give the same weights."""
    alphabets, width = world.codes.alphabets, settings.d_model
    factored = settings.head_for(alphabets, world.kind == World.kind) == "factored"
    outputs = sum(alphabets) if factored else world.vocab_size
    heads = next(count for count in (3, 4, 2, 1) if width % count == 0)
    cfg = HookedTransformerConfig(
        n_layers=settings.n_layers,
        d_model=width,
        n_heads=heads,
        d_head=width // heads,
        n_ctx=settings.context + 1,
        d_vocab=outputs + 1,
        d_vocab_out=outputs,
        act_fn="relu",
        device="cpu",
        init_weights=False,
        model_name=f"toy-{len(alphabets)}-{'factored' if factored else 'joint'}",
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*HookedTransformer.* deprecated")
        model = (FactoredTransformer if factored else HookedTransformer)(cfg)
    model.embed = CompositeEmbed(cfg, world.codes, factored)
    model.setup()

    generator = torch.Generator().manual_seed(settings.seed)
    scales = initial_scales(world, settings)
    for name, weight in model.named_parameters():
        if ".W_" in name:
            torch.nn.init.normal_(
                weight, std=scales.get(name, scales["others"]), generator=generator
            )
    return model
