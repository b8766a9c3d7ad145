"""A toy's untrained network, and the TransformerLens model that holds a network's weights."""

import warnings
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, NoReturn

import torch
import transformer_lens
from einops import rearrange
from torch import Tensor, nn
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge

from fwh_mi.backends.protocol import Model
from fwh_mi.errors import InputError, require_range, require_type
from fwh_mi.settings import Training
from fwh_mi.toys.layers import CompositeEmbed
from fwh_mi.toys.lstm import HookedLSTM
from fwh_mi.toys.transformer import Transformer
from fwh_mi.worlds.world import World

type Network = Transformer | HookedLSTM
# At the default scale a large table's rare rows stay noise, and most factors are never learned.
LARGE_TABLE_ROWS, LARGE_TABLE_SCALE = 1000, 0.02
# TransformerLens 4 replaced HookedTransformer with a TransformerBridge around its own blocks.
HOOKED = version("transformer-lens").startswith("3.")
LensModel: Any = transformer_lens.HookedTransformer if HOOKED else TransformerBridge


class ToyTransformer(LensModel):
    def generate(
        self, input: Tensor | None = None, max_new_tokens: int | None = None, **options: object
    ) -> Model:
        """By default from BOS to the end of the context. A world has no token that ends a text."""
        tokens = torch.tensor([[self.embed.codes.bos]]) if input is None else input
        require_type(tokens, Tensor, "token ids, as world.tokens gives")
        room = self.cfg.n_ctx - tokens.shape[1]
        count = room if max_new_tokens is None else max_new_tokens
        require_range("max_new_tokens", count, 1, room + 1)
        options.setdefault("stop_at_eos", "eos_token_id" in options)
        # TransformerLens's cache gives wrong positions to a model without a tokenizer.
        options["use_past_kv_cache"] = False
        return super().generate(tokens, max_new_tokens=count, **options)


class FactoredTransformer(ToyTransformer):
    """Its logits are the factors' alphabets side by side, which the stock methods would misread."""

    def loss_fn(self, *args: object, **kwargs: object) -> NoReturn:
        raise InputError("a factored head has no logit a token; use world.codes.marginals(logits)")

    generate = generate_stream = loss_fn


def initial_scales(world: World, settings: Training) -> dict[str, float]:
    if settings.init_scale is not None:
        return {"others": settings.init_scale}
    scales = {"others": 0.8 / settings.d_model**0.5}  # TransformerLens's default.
    if not _is_factored(world, settings) and world.vocab_size > LARGE_TABLE_ROWS:
        return {"embed.W_E": LARGE_TABLE_SCALE} | scales
    return scales


def new_network(world: World, settings: Training) -> Network:
    """Untrained, and on the CPU. The same settings give the same weights."""
    embed = CompositeEmbed(world.codes, _is_factored(world, settings), settings.d_model)
    network: Network
    if settings.arch == "lstm":
        with torch.random.fork_rng(devices=[]):
            network = HookedLSTM(embed, TransformerBridgeConfig(**_config(embed, settings)))
    else:
        network = Transformer(embed, settings)
    generator = torch.Generator().manual_seed(settings.seed)
    scales = initial_scales(world, settings)
    for name, weight in network.named_parameters():
        if ".W_" in name or ".weight_" in name:
            nn.init.normal_(weight, std=scales.get(name, scales["others"]), generator=generator)
    return network


@torch.inference_mode(False)  # Weights made in that mode pass no gradient.
def build_model(
    world: World,
    settings: Training,
    weights: Mapping[str, Tensor] | None = None,
    device: str = "cpu",
) -> Model:
    """The model that users get, in eval mode, with these weights or else the untrained ones."""
    network = new_network(world, settings)
    if weights is not None:
        network.load_state_dict(weights)
    model = network if settings.arch == "lstm" else _lens_model(network, settings)
    model.cfg.device = device
    return nn.Module.to(model, device).eval()  # TransformerLens's own `to` prints.


def weights_of(model: Model) -> dict[str, Tensor]:
    """Views of a toy's weights, under the names and in the shapes that are stored."""
    if not isinstance(model, TransformerBridge):
        return dict(model.named_parameters())
    heads = model.cfg.n_heads
    views = {
        "embed.W_E": model.embed.weight,
        "pos_embed.W_pos": model.pos_embed.weight,
        "ln_final.w": model.ln_final.weight,
        "ln_final.b": model.ln_final.bias,
        "unembed.W_U": model.unembed.weight.T,
        "unembed.b_U": model.unembed.bias,
    }
    for n, block in enumerate(model.blocks):
        parts = {
            "attn.W_O": rearrange(block.attn.o.weight, "m (head d) -> head d m", head=heads),
            "attn.b_O": block.attn.o.bias,
        }
        for name in "QKV":
            layer = getattr(block.attn, name.lower())
            parts[f"attn.W_{name}"] = rearrange(layer.weight, "(head d) m -> head m d", head=heads)
            parts[f"attn.b_{name}"] = layer.bias.view(heads, -1)
        for name in ("in", "out"):
            layer = getattr(block.mlp, name)
            parts |= {f"mlp.W_{name}": layer.weight.T, f"mlp.b_{name}": layer.bias}
        for name in ("ln1", "ln2"):
            layer = getattr(block, name)
            parts |= {f"{name}.w": layer.weight, f"{name}.b": layer.bias}
        views |= {f"blocks.{n}.{name}": view for name, view in parts.items()}
    return views


@torch.no_grad()
def _lens_model(network: Network, settings: Training) -> Model:
    embed = network.embed
    config, kind = (
        _config(embed, settings),
        FactoredTransformer if embed.factored else ToyTransformer,
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*HookedTransformer.* deprecated")
        if HOOKED:
            model = kind(config)
            model.embed = embed
        else:
            model = TransformerBridge.boot_native(config, model_name=config["model_name"])
            model.__class__ = kind  # `boot_native` cannot be asked for a subclass.
            model.embed.set_original_component(embed)
            # The stock head's bias is no parameter.
            model.unembed.set_original_component(nn.Linear(settings.d_model, embed.outputs))
    views = weights_of(model)
    for name, weight in network.named_parameters():
        views[name].copy_(weight)
    return model


def _config(embed: CompositeEmbed, settings: Training) -> dict[str, Any]:
    name = f"toy-{len(embed.codes.alphabets)}-{'factored' if embed.factored else 'joint'}"
    return {
        "model_name": f"{name}-lstm" if settings.arch == "lstm" else name,
        "n_layers": settings.n_layers,
        "d_model": settings.d_model,
        "n_heads": settings.heads,
        "d_head": settings.d_model // settings.heads,
        "n_ctx": settings.context + 1,
        "d_vocab": embed.outputs + 1,
        "d_vocab_out": embed.outputs,
        "act_fn": "relu",
        "device": "cpu",
        "init_weights": False,
    }


def _is_factored(world: World, settings: Training) -> bool:
    return settings.head_for(world.codes.alphabets, world.kind == World.kind) == "factored"
