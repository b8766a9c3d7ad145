"""Loading a pretrained language model by any name that users type."""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file, find_adapter_config_file
from transformers.utils import logging as hub
lazy from peft import PeftConfig, PeftModel
lazy from transformer_lens.model_bridge.sources import build_bridge_from_module
lazy from transformer_lens.supported_models import MODEL_ALIASES

from fwh_mi.backends.devices import pick_device
from fwh_mi.backends.inspection import fingerprint
from fwh_mi.backends.protocol import Model
from fwh_mi.backends.registry import backend_of
from fwh_mi.data.tokens import takes_bos
from fwh_mi.errors import InputError, require, require_memory
from fwh_mi.geometry.fingerprint import Fingerprint
from fwh_mi.geometry.site import Site

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
PEAK = 1.5  # Bytes while loading, for each byte of weights.
_PICKLED = ("NeelNanda/", "ArthurConmy/", "Baidicoot/")
_ADAPTER = "adapter_model.safetensors"
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"


def load_model(
    name: str | Path = "gpt2",
    device: str = "auto",
    *,
    dtype: str | torch.dtype = "float32",
    revision: str | None = None,
    processed: bool = False,
) -> Model:
    """A TransformerBridge in eval mode, from a TransformerLens name, a Hugging Face id or a folder.

    An adapter, such as a LoRA, is merged into the model that it names. `revision` is a branch, tag
    or commit on the hub. Only safetensors weights are read, no code that comes with a model is
    run, and nothing is installed.

    `device` is auto (a CUDA GPU if there is one), cpu, cuda or mps. With `processed`, the weights
    are folded and centred as HookedTransformer's were, which changes no score.

        >>> load_model("EleutherAI/pythia-70m", revision="step1000")
    """
    model = load_weights(name, device, dtype, revision)
    with _loading(name):
        label, tokenizer = model.name_or_path, model.tokenizer
        del model.tokenizer
        bos = takes_bos(tokenizer)  # Before the bridge gives the tokenizer a BOS of its own.
        own = _computes(model)
        model.set_attn_implementation("eager")  # No other shows its pattern to a hook.
        # Not `boot_transformers`, which runs pip to install torchvision for a multimodal model.
        bridge = build_bridge_from_module(
            model,
            type(model).__name__,
            hf_config=model.config,
            tokenizer=tokenizer,
            model_name=label,
        )
        bridge.cfg.default_prepend_bos = bos
        if processed:
            bridge.enable_compatibility_mode(disable_warnings=True)
        require(
            _computes(bridge.eval()).matches(own),
            f"TransformerLens's bridge does not compute what {name} does; load it with "
            "AutoModelForCausalLM, which every tool here takes too",
        )
        return bridge


def load_weights(
    name: str | Path, device: str, dtype: str | torch.dtype, revision: str | None
) -> Model:
    """What `load_model` wraps: a Hugging Face model, with its `tokenizer`."""
    target, kind = pick_device(device), DTYPES.get(str(dtype).removeprefix("torch."))
    if kind is None:
        raise InputError(f"dtype is {dtype}; give one of {', '.join(DTYPES)}")
    with _loading(name):
        source = _resolve(name, revision)
        model = _merged(source, revision, kind, target).eval()
        model.name_or_path = f"{source}@{revision}" if revision else source
        return model


def count_layers(name: str | Path, revision: str | None = None) -> int:
    """From the configuration alone, before any weights are fetched."""
    with _loading(name):
        source = _resolve(name, revision)
        if base := _base_of(source, revision):
            return count_layers(*base)
        return int(_config(source, revision).get_text_config().num_hidden_layers)


def _computes(model: Model) -> Fingerprint:
    return fingerprint(backend_of(model), Site.after(0))


def _merged(source: str, revision: str | None, dtype: torch.dtype, device: str) -> Model:
    """The model at `source` or, if that is an adapter, its base with the adapter merged in."""
    base = _base_of(source, revision)
    if base is None:
        model = _pretrained(source, revision, dtype, device)
        model.tokenizer = _tokenizer(source, revision)
        return model
    require(
        _has_file(source, revision, _ADAPTER),
        f"the adapter {source} has no safetensors weights, and pickled ones can run code",
    )
    model = _merged(_resolve(*base), base[1], dtype, device)
    if _has_file(source, revision, "tokenizer_config.json"):  # It may have added tokens.
        model.tokenizer = _tokenizer(source, revision)
    with safe_open(cached_file(source, _ADAPTER, revision=revision), "pt") as file:
        # An adapter holds the whole embedding if its training resized that.
        table = next(
            name for name, part in model.named_modules() if part is model.get_input_embeddings()
        )
        for key in (
            f"base_model.model.{table}.weight",
            f"base_model.model.{table}.base_layer.weight",
        ):
            if key in file.keys():  # noqa: SIM118
                model.resize_token_embeddings(
                    file.get_slice(key).get_shape()[0], mean_resizing=False
                )
    adapted = PeftModel.from_pretrained(model, source, revision=revision)
    require(
        not adapted.active_peft_config.is_prompt_learning,
        f"the adapter {source} adds tokens to the input, so it cannot be merged into the weights",
    )
    return adapted.merge_and_unload().requires_grad_()


def _pretrained(source: str, revision: str | None, dtype: torch.dtype, device: str) -> Model:
    _require_room(source, _config(source, revision), dtype, device)
    model, report = AutoModelForCausalLM.from_pretrained(
        source,
        dtype=dtype,
        revision=revision,
        device_map=device,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    missing = sorted(report["missing_keys"])
    require(
        not missing,
        f"{source} lacks {len(missing)} of a causal model's weights, such as "
        f"{min(missing, default='')}, which would be left random",
    )
    return model


def _base_of(source: str, revision: str | None) -> tuple[str, str | None] | None:
    """If `source` is an adapter, the name and revision of the model that it adapts."""
    if find_adapter_config_file(source, revision=revision) is None:
        return None
    config = PeftConfig.from_pretrained(source, revision=revision)
    require(config.base_model_name_or_path, f"the adapter {source} does not name its base model")
    return config.base_model_name_or_path, config.revision


def _has_file(source: str, revision: str | None, name: str) -> bool:
    options = {"revision": revision, "_raise_exceptions_for_missing_entries": False}
    return cached_file(source, name, **options) is not None


def _tokenizer(source: str, revision: str | None) -> Model:
    return AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)


def _config(source: str, revision: str | None) -> Model:
    return AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)


def _require_room(name: str, config: Model, dtype: torch.dtype, device: str) -> None:
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    remedy = "choose a smaller model"
    if dtype == torch.float32:
        remedy += ", or dtype bfloat16"
    free = torch.cuda.mem_get_info(device)[0] if device.startswith("cuda") else None
    needed = PEAK * skeleton.num_parameters() * dtype.itemsize
    require_memory(f"loading {name} on {device}", needed, remedy, free)


def _resolve(name: str | Path, revision: str | None) -> str:
    """The folder or Hugging Face id."""
    folder = Path(name).expanduser()
    if any((folder / file).is_file() for file in ("config.json", "adapter_config.json")):
        require(revision is None, f"{name} is a folder, which has no revisions")
        return str(folder)
    is_path = isinstance(name, Path) or folder.is_absolute() or str(name).startswith(".")
    require(not is_path, f"cannot load the model {str(name)!r}: no config.json in such a folder")
    official = next(
        (
            known
            for known, aliases in MODEL_ALIASES.items()
            if str(name).lower() in map(str.lower, [known, *aliases])
        ),
        str(name),
    )
    require(
        not official.startswith(_PICKLED),
        f"{name} is published only as a pickle, which can run code as it loads. If you trust it, "
        "load it with TransformerLens itself, and pass that model to Study",
    )
    return official


@contextmanager
def _loading(name: str | Path) -> Iterator[None]:
    """Quiet, with the caller's random state kept, and any failure as one line."""
    disabled, bars = logging.root.manager.disable, hub.is_progress_bar_enabled()
    logging.disable(logging.WARNING)
    hub.disable_progress_bar()
    # Otherwise transformers asks an outside service to convert a model that has only pickles.
    conversion, os.environ[_NO_CONVERSION] = os.environ.get(_NO_CONVERSION), "1"
    try:
        with (
            redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng([]),
            torch.inference_mode(False),  # Weights made in that mode pass no gradient.
        ):
            yield
    except InputError:
        raise
    except Exception as error:  # The hub, its HTTP client and the loaders share no base class.
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        if isinstance(error, OSError) and "model.safetensors" in cause:
            cause = "it has no safetensors weights, and pickled ones can run code as they load"
        elif isinstance(error, OSError):
            cause = f"check the name, the revision and the connection ({cause[:200]})"
        raise InputError(f"cannot load the model {str(name)!r}: {cause[:300]}") from error
    finally:
        del os.environ[_NO_CONVERSION]
        if conversion is not None:
            os.environ[_NO_CONVERSION] = conversion
        logging.disable(disabled)
        if bars:
            hub.enable_progress_bar()
