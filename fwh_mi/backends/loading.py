"""Loading a pretrained language model by any name that users type."""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from unittest import mock

import torch
from transformer_lens import HookedTransformer
from transformer_lens import loading_from_pretrained as catalogue
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging as hub

from fwh_mi.backends.devices import pick_device
from fwh_mi.backends.protocol import Model
from fwh_mi.errors import InputError, require, require_memory

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Peak bytes while loading, for each byte of weights. HookedTransformer processes several copies.
HOOKED_PEAK, BRIDGE_PEAK = 5.0, 1.5
_PICKLED = ("NeelNanda/", "ArthurConmy/", "Baidicoot/")


def load_model(
    name: str | Path = "gpt2",
    device: str = "auto",
    *,
    dtype: str | torch.dtype = "float32",
    revision: str | None = None,
    processed: bool = True,
) -> Model:
    """A TransformerLens name, a Hugging Face id or a local folder, in eval mode.

    Gives a HookedTransformer where that class knows the model, and a TransformerBridge otherwise. A
    `revision` (a branch, tag or commit on the hub) or a half-precision `dtype` always gives a
    bridge, which takes the weights as they are. Only safetensors weights are read, and no code that
    comes with a model is run.

    `device` is auto (a CUDA GPU if there is one), cpu, cuda or mps. Unless `processed`, a
    HookedTransformer's weights are not folded and centred, and lie transposed in memory: it loads
    and runs sooner, and studies the same.

        >>> load_model("EleutherAI/pythia-70m", revision="step1000")
    """
    target, kind = pick_device(device), DTYPES.get(str(dtype).removeprefix("torch."))
    if kind is None:
        raise InputError(f"dtype is {dtype}; give one of {', '.join(DTYPES)}")
    with _loading(name):
        source, hooked = _resolve(name, revision)
        # HookedTransformer takes its configuration from main, and folds weights in their dtype.
        hooked = hooked and revision is None and kind == torch.float32
        _require_room(name, _config(source, revision), kind, hooked, target)
        weights, report = AutoModelForCausalLM.from_pretrained(
            source,
            dtype=kind,
            revision=revision,
            device_map="cpu" if hooked else target,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        missing = sorted(report["missing_keys"])
        require(
            not missing,
            f"{name} lacks {len(missing)} of a causal model's weights, such as "
            f"{min(missing, default='')}, which would be left random",
        )
        if hooked:
            stock = HookedTransformer
            load = stock.from_pretrained if processed else stock.from_pretrained_no_processing
            model = load(source, hf_model=weights, device=target).eval()
            return model if processed else _laid_out(model)
        options = {"device": target, "dtype": kind, "revision": revision}
        bridge = TransformerBridge.boot_transformers(source, hf_model=weights, **options)
        bridge.cfg.model_name += f"@{revision}" if revision else ""
        return bridge.eval()


def count_layers(name: str | Path, revision: str | None = None) -> int:
    """From the configuration alone, before any weights are fetched."""
    with _loading(name):
        config = _config(_resolve(name, revision)[0], revision)
        return int(config.get_text_config().num_hidden_layers)


def _laid_out(model: Model) -> Model:
    """With each output's weights together in memory, which the quickest products need."""
    for name, weight in model.named_parameters():
        if name.endswith(("W_Q", "W_K", "W_V", "W_O", "W_in", "W_gate", "W_out", "W_U")):
            inputs = weight.data.flatten(0, 1) if name.endswith("W_O") else weight.data
            weight.data = inputs.mT.contiguous().mT.view(weight.shape)
    return model


def _require_room(
    name: str | Path, config: Model, dtype: torch.dtype, hooked: bool, device: str
) -> None:
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    size, job = skeleton.num_parameters() * dtype.itemsize, f"loading {name}"
    remedy = "choose a smaller model" + ", or dtype bfloat16" * (dtype == torch.float32)
    if device.startswith("cuda"):
        require_memory(
            f"{job} on {device}", BRIDGE_PEAK * size, remedy, torch.cuda.mem_get_info(device)[0]
        )
    if hooked or not device.startswith("cuda"):
        require_memory(job, (HOOKED_PEAK if hooked else BRIDGE_PEAK) * size, remedy)


def _config(source: str, revision: str | None) -> Model:
    return AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)


def _resolve(name: str | Path, revision: str | None) -> tuple[str, bool]:
    """The folder or Hugging Face id, and whether HookedTransformer can load it safely."""
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file():
        require(revision is None, f"{name} is a folder, which has no revisions")
        return str(folder), False
    is_path = isinstance(name, Path) or folder.is_absolute() or str(name).startswith(".")
    require(not is_path, f"cannot load the model {str(name)!r}: no config.json in such a folder")
    short = str(name).removeprefix("openai-community/").removeprefix("distilbert/")
    official = catalogue.make_model_alias_map().get(short.lower())
    if official is None:
        return str(name), False
    require(
        not official.startswith(_PICKLED),
        f"{name} is published only as a pickle, which can run code as it loads. If you trust it, "
        f"load it with HookedTransformer.from_pretrained({str(name)!r}) and pass that to Study",
    )
    # For these HookedTransformer turns remote code on by itself.
    return official, not official.startswith(catalogue.NEED_REMOTE_CODE_MODELS)


@contextmanager
def _loading(name: str | Path) -> Iterator[None]:
    """Quiet, with the caller's random state kept, and any failure as one line."""
    disabled, bars = logging.root.manager.disable, hub.is_progress_bar_enabled()
    logging.disable(logging.WARNING)
    hub.disable_progress_bar()
    # Otherwise transformers asks an outside service to convert a model that has only pickles.
    local = mock.patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1")
    try:
        with (
            redirect_stdout(io.StringIO()),
            warnings.catch_warnings(),
            torch.random.fork_rng([]),
            local,
        ):
            warnings.filterwarnings("ignore", ".*HookedTransformer.* deprecated")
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
        logging.disable(disabled)
        if bars:
            hub.enable_progress_bar()
