"""Which backend serves a model. Classes are told by name, so none need be imported."""

from fwh_mi.backends.bridge import Bridge
from fwh_mi.backends.hooked import Hooked
from fwh_mi.backends.hugging_face import HuggingFace, tokenizer_reader
from fwh_mi.backends.native import Native
from fwh_mi.backends.protocol import Backend, Model
from fwh_mi.data.design import Reader
from fwh_mi.errors import InputError, require


def backend_of(model: Model) -> Backend:
    for name in _ancestry(model):
        match name:
            case "OptimizedModule":  # From torch.compile.
                return backend_of(model._orig_mod)
            case "PeftModel":
                return HuggingFace(_adapted(model), getattr(model, "tokenizer", None))
            case "PreTrainedModel":
                return HuggingFace(model)
            case "TransformerBridge" if "PreTrainedModel" in _ancestry(model.original_model):
                return Bridge(model)
            case "TransformerBridge" | "HookedLSTM":
                return Native(model)
            case "HookedTransformer":
                return Hooked(model)
    raise InputError(
        "give a TransformerBridge, a HookedTransformer or a Hugging Face causal model, such as "
        f"run.model or load_model(name), not a {type(model).__name__}"
    )


def reader_of(source: Model) -> Reader:
    """From a model that reads text, or from a tokenizer alone."""
    if "PreTrainedTokenizerBase" in _ancestry(source):
        return tokenizer_reader(source)
    reader = backend_of(source).reader(fetch=True)
    require(reader.tokenizer is not None, "this model has no tokenizer; give one in its place")
    return reader


def _adapted(wrapper: Model) -> Model:
    """The model inside a PeftModel, in whose layers the adapters sit."""
    config = wrapper.active_peft_config
    require(
        not (config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None)),
        f"this {config.peft_type.value} adapter acts on the input and not only on the weights; "
        "use one that can be merged, such as plain LoRA",
    )
    return wrapper.get_base_model()


def _ancestry(value: object) -> list[str]:
    return [kind.__name__ for kind in type(value).__mro__]
