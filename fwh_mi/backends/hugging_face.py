"""A plain Hugging Face causal language model."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
lazy from transformers import AutoTokenizer, DynamicCache

from fwh_mi.backends.plain import changing, collect
from fwh_mi.backends.protocol import Facts, Hook, Inputs, Model, Observer
from fwh_mi.backends.state import is_bookkeeping, overriding, unwatched, watching
from fwh_mi.data.design import Reader, Tokenizer
from fwh_mi.data.tokens import takes_bos
from fwh_mi.errors import InputError, require
from fwh_mi.geometry.site import Site

# What the families call each part of a block.
_ATTENTION = ("self_attn", "attn", "attention", "self_attention", "attn.attention")
_PROJECTIONS = [f"{a}.{p}" for a in _ATTENTION for p in ("o_proj", "c_proj", "dense", "out_proj")]
_MLPS = ("mlp", "feed_forward", "ffn", "block_sparse_moe")
# Bloom's and MPT's MLPs add the stream themselves, so their last layers stand for them.
_MLP_OUTPUTS = ("post_feedforward_layernorm", "mlp.dense_4h_to_h", "ffn.down_proj", *_MLPS, "fc2")


class HuggingFace:
    def __init__(self, model: Model, tokenizer: Tokenizer = None) -> None:
        config = model.config.get_text_config()
        require(
            model.get_output_embeddings() is not None
            and model.can_generate()
            and not config.is_encoder_decoder,
            f"a {type(model).__name__} is not a causal language model; load it with "
            "AutoModelForCausalLM",
        )
        require(
            not model.get_input_embeddings().weight.is_meta,
            "this model's embedding is offloaded to disk; keep it in memory with device_map",
        )
        self.model, self.roots = model, [model]
        self._scale = getattr(config, "residual_multiplier", 1)  # Granite scales what blocks add.
        self._decoder, self._list = _find_blocks(model, config.num_hidden_layers)
        self.blocks = getattr(self._decoder, self._list)
        # A multimodal model reads the mask before its decoder does, and hands on another form.
        self._watched = dict.fromkeys([model.base_model, self._decoder])
        self._extra_outputs: int | None = None  # After the stream, if a block returns a tuple.
        width, heads = config.hidden_size, getattr(config, "num_attention_heads", 0)
        norms = [n for m in self.blocks[0].modules() if (n := type(m).__name__).endswith("Norm")]
        self._tokenizer = getattr(model, "tokenizer", None) if tokenizer is None else tokenizer
        sources = self._tokenizer, config, getattr(model, "generation_config", None)
        ids = [getattr(s, name, None) for name in ("pad_token_id", "eos_token_id") for s in sources]
        pads = [token for each in ids for token in (each if isinstance(each, list) else [each])]
        self.facts = Facts(
            name=model.name_or_path or type(model).__name__,
            layers=len(self.blocks),
            d_model=width,
            heads=heads,
            context=getattr(config, "max_position_embeddings", None) or 2**31,
            reads_text=True,
            ignores_mean=bool(norms)
            and all("LayerNorm" in name for name in norms)
            and getattr(config, "do_layer_norm_before", True),
            pads=tuple(token for token in pads if isinstance(token, int)),
        )

    def reader(self, fetch: bool = False) -> Reader:
        """With `model.tokenizer` if that has been set, or else the one stored with the model."""
        tokenizer, name = self._tokenizer, self.model.name_or_path
        if tokenizer is None and name:
            with suppress(OSError, ValueError):
                stored = AutoTokenizer.from_pretrained(
                    name, local_files_only=not fetch, trust_remote_code=False
                )
                # A folder without one gives a tokenizer of special tokens alone.
                tokenizer = stored if len(stored) > len(stored.all_special_ids) + 10 else None
        bos = tokenizer is not None and takes_bos(tokenizer)
        return Reader(tokenizer, self.facts.context, bos, len(self.embedding()))

    def embedding(self) -> Float[Tensor, "vocab width"]:
        return self.model.get_input_embeddings().weight

    def unembedding(self) -> nn.Module:
        return self.model.get_output_embeddings()

    @contextmanager
    def attached(self, hooks: Sequence[Hook]) -> Iterator[None]:
        with ExitStack() as stack:
            if getattr(self._decoder, "gradient_checkpointing", False):
                # A checkpointed block runs again in the backward pass, where no hook can follow it.
                layers = {name.split(".")[1] for name, _ in hooks if name.startswith("blocks.")}
                blocks = [block for n, block in enumerate(self.blocks) if str(n) in layers]
                for part in nn.ModuleList(blocks).modules():
                    stack.enter_context(overriding(part, "gradient_checkpointing", False))
            stack.enter_context(self._tapped(hooks))
            yield

    @contextmanager
    def watching(self, observe: Observer) -> Iterator[None]:
        @contextmanager
        def outermost(given: dict[str, Any]) -> Iterator[None]:
            if busy:
                yield
                return
            busy.append(True)
            try:
                with observe(_inputs(given)):
                    yield
            finally:
                busy.clear()

        busy: list[bool] = []
        with ExitStack() as stack:
            for module in self._watched:
                stack.enter_context(watching(module, outermost))
            yield

    def forward(
        self,
        tokens: Int[Tensor, "batch pos"],
        mask: Bool[Tensor, "batch seen"] | None = None,
        cache: Model = None,
    ) -> Float[Tensor, "batch pos vocab"]:
        options: dict[str, object] = {"use_cache": cache is not None}
        if cache is not None:
            options["past_key_values"] = cache
        if mask is not None:
            options["attention_mask"] = mask.long()
            if "position_ids" in inspect.signature(self.model.forward).parameters:
                options["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        with self.blocks[0].register_forward_hook(self._note_outputs, prepend=True):
            return self.model(tokens, **options).logits

    def head(self, final: Float[Tensor, "n read d_model"]) -> Float[Tensor, "n read vocab"]:
        """A pass with the blocks left out, so that any scale, cap or projection is the model's."""
        tokens = torch.zeros(final.shape[:2], dtype=torch.long, device=final.device)
        with self._skipping(self.facts.layers, final), unwatched():
            return self.model(tokens, use_cache=False).logits

    def generate(self, tokens: Int[Tensor, "batch pos"], count: int) -> Int[Tensor, "batch longer"]:
        pad = next(iter(self.facts.pads), None)
        options = {"attention_mask": torch.ones_like(tokens), "pad_token_id": pad}
        return self.model.generate(tokens, max_new_tokens=count, do_sample=False, **options)

    def mlps(self) -> list[nn.Module | None]:
        return [_part(block, _MLPS) for block in self.blocks]

    def prefill(
        self,
        tokens: Int[Tensor, "row pos"],
        mask: Bool[Tensor, "row pos"],
        depth: int,
        stream: Float[Tensor, "row pos d_model"],
    ) -> object:
        cache = DynamicCache(config=self.model.config)
        run = partial(self._forward_from, depth, stream, tokens, mask, cache)
        collect(self, run, [Site.after(self.facts.layers)])
        blank = stream[:, None, :, :1]  # Masks are made from the length of a skipped block's cache.
        for layer in range(depth):
            cache.update(blank, blank, layer)
        return cache

    def extend(
        self,
        cache: Model,
        rows: Int[Tensor, " n"],
        tokens: Int[Tensor, "n read"],
        mask: Bool[Tensor, "n seen"],
        depth: int,
        stream: Float[Tensor, "n read d_model"],
    ) -> None:
        self._forward_from(depth, stream, tokens, mask, _rows_of(cache, rows))

    def _forward_from(self, depth: int, stream: Tensor, *arguments: Any) -> None:
        entering = [] if depth else [changing(Site.after(0), lambda _: stream)]
        with self._skipping(depth, stream), self.attached(entering):
            self.forward(*arguments)

    def _skipping(self, depth: int, stream: Tensor) -> AbstractContextManager[None]:
        """The first `depth` blocks do nothing but hand on `stream`."""
        extra = self._extra_outputs
        output = stream if extra is None else (stream, *[None] * extra)
        skipped = [_Skipped(block, output) for block in self.blocks[:depth]]
        blocks = nn.ModuleList([*skipped, *self.blocks[depth:]])
        return overriding(self._decoder, self._list, blocks)

    def _note_outputs(self, module: nn.Module, args: object, output: object) -> None:
        self._extra_outputs = len(output) - 1 if isinstance(output, tuple | list) else None

    @contextmanager
    def _tapped(self, hooks: Sequence[Hook]) -> Iterator[None]:
        with ExitStack() as stack:
            for name, function in hooks:
                stack.enter_context(self._tap(name, function))
            yield

    def _tap(
        self, name: str, function: Callable[..., Tensor | None]
    ) -> AbstractContextManager[Any]:
        site = Site(f"{name}[0]" if name.endswith("hook_z") else name)
        module, point = self._module(site), SimpleNamespace(name=name)
        scale = self._scale if site.kind in ("attn_out", "mlp_out") else 1

        def hooked(x: Tensor) -> Tensor:
            require(x.ndim <= 3, f"a {type(self.model).__name__} has several streams, not one")
            shown = x.unflatten(0, rows[0]) if x.ndim == 2 else x  # OPT flattens its MLP's rows.
            shown = shown.unflatten(-1, (self.facts.heads, -1)) if site.kind == "z" else shown
            result = function(shown if scale == 1 else shown * scale, hook=point)
            if result is None:
                return x
            return (result if scale == 1 else result / scale).reshape(x.shape)

        def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if args:
                return (hooked(args[0]), *args[1:]), kwargs
            return args, kwargs | {"hidden_states": hooked(kwargs["hidden_states"])}

        def after(_: nn.Module, args: object, output: Any) -> Any:
            if isinstance(output, Tensor):
                return hooked(output)
            return type(output)([hooked(output[0]), *output[1:]])

        def note_rows(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            rows[:] = [(args[0] if args else kwargs["hidden_states"]).shape[:2]]

        rows: list[torch.Size] = []
        stack = ExitStack()
        if site.kind == "mlp_out":
            block = self.blocks[site.layer]
            stack.enter_context(block.register_forward_pre_hook(note_rows, with_kwargs=True))
        if site.kind in ("resid_pre", "z"):
            stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        else:
            stack.enter_context(module.register_forward_hook(after))
            # What `output_hidden_states` records must come after the edit.
            for key, other in list(module._forward_hooks.items()):
                if is_bookkeeping(other):
                    module._forward_hooks[key] = module._forward_hooks.pop(key)
        return stack

    def _module(self, site: Site) -> nn.Module:
        """The module whose output, or for `resid_pre` and a head its input, is the site."""
        last = self.facts.layers - 1
        require(site.layer <= last, f"the model has no site {site!r}; its blocks are 0 to {last}")
        block = self.blocks[site.layer]
        normed = ["post_attention_layernorm"] * hasattr(block, "post_feedforward_layernorm")
        found = {
            "embed": self.model.get_input_embeddings(),
            "resid_pre": block,
            "resid_post": block,
            "attn_out": _part(block, [*normed, *_PROJECTIONS, "linear_attn"]),
            "z": _part(block, _PROJECTIONS),
            "mlp_out": _part(block, _MLP_OUTPUTS),
        }.get(site.kind)
        if found is None:
            raise InputError(
                f"a {type(self.model).__name__} has no module for {site.hook}; use "
                "hook_resid_post, or for resid_mid load the model with load_model"
            )
        return found


class _Skipped(nn.Module):
    """Stands in for a block, whose attributes the model may still ask for."""

    def __init__(self, block: nn.Module, output: object) -> None:
        super().__init__()
        vars(self).update(block=block, output=output)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["block"], name)

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.output


def tokenizer_reader(tokenizer: Tokenizer) -> Reader:
    context = int(min(tokenizer.model_max_length, 2**31))
    return Reader(tokenizer, context, takes_bos(tokenizer), len(tokenizer))


def _find_blocks(model: Model, layers: int) -> tuple[nn.Module, str]:
    """The module that holds the list of blocks, and that list's name."""
    sizes = {
        (owner, name): sum(weight.numel() for weight in child.parameters())
        for owner in model.get_decoder().modules()
        for name, child in owner.named_children()
        if isinstance(child, nn.ModuleList) and len(child) == layers
    }
    require(sizes, f"a {type(model).__name__} has no list of {layers} blocks to hook")
    return max(sizes, key=sizes.__getitem__)


def _part(block: nn.Module, paths: Sequence[str]) -> nn.Module | None:
    for path in paths:
        with suppress(AttributeError):
            return block.get_submodule(path)
    return None


def _inputs(given: dict[str, Any]) -> Inputs:
    tokens, mask = given.get("input_ids"), given.get("attention_mask")
    cache = given.get("past_key_values")
    shape = tuple((given["inputs_embeds"] if tokens is None else tokens).shape[:2])
    past = 0 if cache is None else int(cache.get_seq_length())
    # A recurrent state has no length, and a mask of four axes does not say which are padding.
    readable = mask is None or getattr(mask, "shape", None) == (shape[0], past + shape[1])
    if not readable or given.get("cache_params") is not None:
        return Inputs(shape, tokens, None, None, cache, whole=True)
    return Inputs(shape, tokens, None if mask is None else mask.bool(), past, cache, whole=True)


def _rows_of(cache: Model, rows: Int[Tensor, " n"]) -> Model:
    chosen = copy.copy(cache)
    chosen.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in chosen.layers:
        layer.keys, layer.values = layer.keys[rows], layer.values[rows]
    return chosen
