"""Directions in GPT-2, beside TransformerLens and two steering packages."""

from collections.abc import Callable
from contextlib import redirect_stderr
from io import StringIO
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

import fwh_mi as fwh
from benchmarks.backends import BATCHES, random_pairs
from benchmarks.timing import Job, Rows, apart, timed, versus

LAYER, SITE = 9, "blocks.9.hook_resid_post"
Reader = Callable[[list[str], int], Float[Tensor, "text d_model"]]


def directions() -> Rows:
    """Each peer reads every text once, sorted by length, at the batch size that suits it best."""
    for shared, pairs in ((True, "the built-in pairs"), (False, "pairs with no shared prefix")):
        ours = apart(our_directions, shared)
        for peer in READERS:
            theirs = apart(their_directions, shared, peer)
            np.testing.assert_allclose((ours.value * theirs.value).sum(1), 1, atol=1e-3)
            yield versus(f"GPT-2 directions, {pairs}", peer, ours, theirs)


def our_directions(shared: bool) -> Job:
    model, study = fwh.load_model("gpt2", "cpu"), fwh.Study

    def job() -> np.ndarray:
        writes = study(model, _design(model, shared), LAYER).encode()
        return np.stack([subspace.basis[:, 0] for subspace in writes.values()])

    return job


def their_directions(shared: bool, peer: str) -> Job:
    model = fwh.load_model("gpt2", "cpu")
    design, read = _design(model, shared), READERS[peer](model)
    order = design.positions[:, 0].argsort(stable=True)
    texts = list(np.array(texts_of(model, design), dtype=object)[order])
    torch.set_grad_enabled(False)
    sample = texts[len(texts) // 2 :][: 2 * max(BATCHES)]
    batch = min(BATCHES, key=lambda size: timed(lambda: read(sample, size)).seconds)

    def job() -> np.ndarray:
        x = read(texts, batch)[order.argsort()]
        steps = torch.stack(
            [x[design.sets(n, False)].diff(dim=1).mean((0, 1)) for n in design.factors]
        )
        return torch.nn.functional.normalize(steps - steps.mean(1, True)).numpy()

    return job


def _transformer_lens(model: Any) -> Reader:
    def read(texts: list[str], size: int) -> Tensor:
        found = []
        for start in range(0, len(texts), size):
            tokens = model.to_tokens(texts[start : start + size], prepend_bos=False)
            last = (tokens[:, 1:] != model.tokenizer.pad_token_id).sum(1)
            _, cache = model.run_with_cache(tokens, names_filter=SITE, stop_at_layer=LAYER + 1)
            found.append(cache[SITE][torch.arange(len(tokens)), last])
        return torch.cat(found)

    return read


def _steering_vectors(_: Any) -> Reader:
    from steering_vectors import extract_activations

    model, tokenizer = hugging_face()

    def read(texts: list[str], size: int) -> Tensor:
        pairs = list(zip(texts[::2], texts[1::2], strict=True))
        sides = extract_activations(model, tokenizer, pairs, [LAYER], batch_size=size)
        return torch.stack([torch.cat(side[LAYER]) for side in sides], 1).flatten(0, 1)

    return read


def _repeng(_: Any) -> Reader:
    np.float_ = np.float64  # repeng names this alias, which numpy 2 dropped.
    from repeng.extract import batched_get_hiddens

    model, tokenizer = hugging_face()

    def read(texts: list[str], size: int) -> Tensor:
        with redirect_stderr(StringIO()):
            return torch.tensor(batched_get_hiddens(model, tokenizer, texts, [LAYER], size)[LAYER])

    return read


READERS = {
    "careful TransformerLens": _transformer_lens,
    "steering-vectors": _steering_vectors,
    "repeng": _repeng,
}


def hugging_face() -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("gpt2", pad_token="<|endoftext|>")
    return AutoModelForCausalLM.from_pretrained("gpt2").eval(), tokenizer


def texts_of(model: Any, design: fwh.Design) -> list[str]:
    """With BOS spelt out, so that a peer reads the very same tokens."""
    rows = zip(design.tokens, design.positions[:, 0], strict=True)
    return [model.tokenizer.decode(tokens[: last + 1]) for tokens, last in rows]


def _design(model: Any, shared: bool) -> fwh.Design:
    return fwh.grammar(model) if shared else fwh.read_pairs(random_pairs(300, 12), model)
