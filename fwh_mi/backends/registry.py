"""Which backend serves a model. Classes are told by name, so none need be imported."""

from collections.abc import Callable

from fwh_mi.backends.bridge import Bridge
from fwh_mi.backends.hooked import Hooked
from fwh_mi.backends.hugging_face import HuggingFace, tokenizer_reader
from fwh_mi.backends.protocol import Backend, Model
from fwh_mi.backends.recurrent import Recurrent
from fwh_mi.data.design import Reader
from fwh_mi.errors import InputError, require

BACKENDS: dict[str, Callable[[Model], Backend]] = {
    "HookedTransformer": Hooked,
    "TransformerBridge": Bridge,
    "PreTrainedModel": HuggingFace,
    "HookedLSTM": Recurrent,
}


def backend_of(model: Model) -> Backend:
    for name in _ancestry(model):
        if name in BACKENDS:
            return BACKENDS[name](model)
    raise InputError(
        "give a HookedTransformer, a TransformerBridge or a Hugging Face causal model, such as "
        f"run.model or load_model(name), not a {type(model).__name__}"
    )


def reader_of(source: Model) -> Reader:
    """From a model that reads text, or from a tokenizer alone."""
    if "PreTrainedTokenizerBase" in _ancestry(source):
        return tokenizer_reader(source)
    reader = backend_of(source).reader(fetch=True)
    require(reader.tokenizer is not None, "this model has no tokenizer; give one in its place")
    return reader


def _ancestry(value: object) -> list[str]:
    return [kind.__name__ for kind in type(value).__mro__]
