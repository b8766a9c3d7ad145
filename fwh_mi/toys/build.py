"""Toy models, with a joint or a factored head."""

import warnings
from typing import NoReturn

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding
from transformer_lens import HookedTransformer, HookedTransformerConfig
from transformer_lens.components import Embed

from fwh_mi.backends import fused
from fwh_mi.backends.protocol import Model
from fwh_mi.errors import InputError, require, require_range, require_type
from fwh_mi.settings import Training
from fwh_mi.toys.lstm import HookedLSTM
from fwh_mi.worlds.codes import Codebook
from fwh_mi.worlds.world import World

# At the default scale a large table's rare rows stay noise, and most factors are never learned.
LARGE_TABLE_ROWS, LARGE_TABLE_SCALE = 1000, 0.02


class CompositeEmbed(Embed):
    """Reads composite ids. With `factored`, a token's embedding is the sum of its sub-tokens'."""

    def __init__(self, cfg: HookedTransformerConfig, codes: Codebook, factored: bool) -> None:
        super().__init__(cfg)
        self.codes, self.factored = codes, factored
        # As in `nn.Embedding`: if set, the gradient holds only the rows that were read.
        self.sparse = False

    def forward(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape d_model"]:
        bos = self.codes.bos
        require(0 <= tokens.min() <= tokens.max() <= bos, f"token ids must be from 0 to {bos}")
        if not self.factored:
            return embedding(tokens, self.W_E, sparse=self.sparse)
        rows = (self.codes.subtokens(tokens.cpu()) + self.codes.offsets).to(tokens.device)
        counts = self.W_E.new_zeros(*tokens.shape, len(self.W_E)).scatter_(-1, rows, 1)
        return torch.where((tokens == bos)[..., None], self.W_E[-1], counts @ self.W_E)


class ToyTransformer(HookedTransformer):
    def final_state(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos d_model"]:
        """What the unembedding reads, for rows that start with BOS. No hook fires."""
        return fused.final_state(self, tokens)

    def matrices(self) -> list[list[Tensor]]:
        """The weights that Muon trains, in groups of one shape."""
        attns, mlps = ([getattr(b, part) for b in self.blocks] for part in ("attn", "mlp"))
        attention = [weight for a in attns for weight in (a.W_Q, a.W_K, a.W_V, a.W_O)]
        return [attention, [mlp.W_in for mlp in mlps], [mlp.W_out for mlp in mlps]]

    def generate(
        self, input: Tensor | None = None, max_new_tokens: int | None = None, **options: object
    ) -> Model:
        """By default from BOS to the end of the context. A world has no token that ends a text."""
        tokens = torch.tensor([[self.embed.codes.bos]]) if input is None else input
        require_type(tokens, Tensor, "token ids, as world.tokens gives")
        room = self.cfg.n_ctx - tokens.shape[1]
        require_range(
            "max_new_tokens", room if max_new_tokens is None else max_new_tokens, 1, room + 1
        )
        # TransformerLens's cache gives wrong positions to a model without a tokenizer.
        options = (
            {"stop_at_eos": "eos_token_id" in options} | options | {"use_past_kv_cache": False}
        )
        return super().generate(tokens, max_new_tokens or room, **options)


class FactoredTransformer(ToyTransformer):
    """Its logits are the factors' alphabets side by side, which the stock methods would misread."""

    def loss_fn(self, *args: object, **kwargs: object) -> NoReturn:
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


def build_model(world: World, settings: Training) -> Model:
    """The untrained model on the CPU. The same settings give the same weights."""
    alphabets, width = world.codes.alphabets, settings.d_model
    factored = settings.head_for(alphabets, world.kind == World.kind) == "factored"
    outputs = sum(alphabets) if factored else world.vocab_size
    heads = settings.heads
    recurrent = settings.arch == "lstm"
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
        model_name=f"toy-{len(alphabets)}-{'factored' if factored else 'joint'}"
        + "-lstm" * recurrent,
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*HookedTransformer.* deprecated")
        model = (HookedLSTM if recurrent else FactoredTransformer if factored else ToyTransformer)(
            cfg
        )
    model.embed = CompositeEmbed(cfg, world.codes, factored)
    model.setup()

    generator = torch.Generator().manual_seed(settings.seed)
    scales = initial_scales(world, settings)
    for name, weight in model.named_parameters():
        if ".W_" in name or ".weight_" in name:
            torch.nn.init.normal_(
                weight, std=scales.get(name, scales["others"]), generator=generator
            )
    return model
