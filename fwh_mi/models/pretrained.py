"""Loading a pretrained language model by any name that users type."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from transformer_lens import HookedTransformer
from transformer_lens import loading_from_pretrained as catalogue
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging as hub

from fwh_mi.errors import InputError, require, require_memory
from fwh_mi.models.devices import pick_device


def load_model(name: str | Path = "gpt2", device: str = "auto") -> Any:
    """A TransformerLens name, a Hugging Face id or a local folder, in float32 and in eval mode.

    Gives a HookedTransformer where that class knows the model, and a TransformerBridge otherwise.
    Only safetensors weights are read, and no code that comes with a model is run.
    """
    target = pick_device(device)
    with _loading(name):
        source, hooked = _resolve(name)
        config = _config(source)
        with torch.device("meta"):
            size = AutoModelForCausalLM.from_config(
                config, trust_remote_code=False
            ).num_parameters()
        require_memory(f"loading {name}", 10 * size, "choose a smaller model")
        weights = AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
        )
        if hooked:
            return HookedTransformer.from_pretrained(source, hf_model=weights, device=target).eval()
        return TransformerBridge.boot_transformers(
            source, hf_model=weights.to(target), device=target
        ).eval()


def count_layers(name: str | Path) -> int:
    """From the configuration alone, before any weights are fetched."""
    with _loading(name):
        return int(_config(_resolve(name)[0]).get_text_config().num_hidden_layers)


def _config(source: str) -> Any:
    return AutoConfig.from_pretrained(source, trust_remote_code=False)


def _resolve(name: str | Path) -> tuple[str, bool]:
    """The folder or Hugging Face id, and whether HookedTransformer can load it safely."""
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file():
        return str(folder), False
    is_path = isinstance(name, Path) or folder.is_absolute() or str(name).startswith(".")
    require(not is_path, f"cannot load the model {str(name)!r}: no config.json in such a folder")
    short = str(name).removeprefix("openai-community/").removeprefix("distilbert/")
    official = catalogue.make_model_alias_map().get(short.lower())
    if official is None:
        return str(name), False
    # For these HookedTransformer turns remote code on by itself.
    return official, not official.startswith(catalogue.NEED_REMOTE_CODE_MODELS)


@contextmanager
def _loading(name: str | Path) -> Iterator[None]:
    """Quiet, with the caller's random state kept, and any failure as one line."""
    disabled, bars = logging.root.manager.disable, hub.is_progress_bar_enabled()
    logging.disable(logging.WARNING)
    hub.disable_progress_bar()
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(), torch.random.fork_rng([]):
            warnings.filterwarnings("ignore", ".*HookedTransformer.* deprecated")
            yield
    except InputError:
        raise
    except Exception as error:  # The hub, its HTTP client and the loaders share no base class.
        cause = (str(error).strip() or repr(error)).splitlines()[0][:200]
        raise InputError(
            f"cannot load the model {str(name)!r}; check the name and the connection ({cause})"
        ) from error
    finally:
        logging.disable(disabled)
        if bars:
            hub.enable_progress_bar()
