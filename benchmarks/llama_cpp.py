"""Does llama.cpp add an exported vector at the layer that we mean? Needs `llama-debug` on PATH."""

import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import fwh_mi as fwh
from benchmarks.timing import Rows
from fwh_mi.hooks import applied, steer

LAYERS, WIDTH, HEADS, TEXT = 5, 64, 4, "steer"
WORDS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]


@torch.no_grad()
def layers() -> Rows:
    """The relative error of llama.cpp's logits, against ours with the vector at each layer."""
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": HEADS}
    config = LlamaConfig(
        vocab_size=len(WORDS), num_hidden_layers=LAYERS, initializer_range=0.1, **sizes
    )
    model, vector = LlamaForCausalLM(config).eval(), torch.randn(WIDTH)
    tokens = torch.tensor([[1, *(3 + byte for byte in TEXT.encode())]])
    lines = [fwh.Subspace(vector, f"blocks.{n}.hook_resid_post") for n in range(LAYERS)]
    ours = []
    for line in lines:
        with applied(model, steer(line, 0.5, positions=range(tokens.shape[1]))):
            ours.append(model(tokens).logits[0, -1].numpy())
    yield ["exported at", *(f"ours at {n}" for n in range(LAYERS))]
    with tempfile.TemporaryDirectory() as folder:
        _write(model, Path(folder, "model.gguf"))
        for layer in range(1, LAYERS):
            fwh.export(lines[layer], Path(folder, "vector.gguf"), by=0.5)
            flags = f"-m model.gguf --control-vector vector.gguf -p {TEXT} --save-logits"
            subprocess.run(
                ["llama-debug", *flags.split()], cwd=folder, check=True, capture_output=True
            )
            theirs = np.fromfile(Path(folder, "data", "llamacpp-model.bin"), np.float32)
            errors = [np.linalg.norm(theirs - each) / np.linalg.norm(each) for each in ours]
            assert np.argmin(errors) == layer
            yield [str(layer), *(f"{error:.0e}" for error in errors)]


def _write(model: LlamaForCausalLM, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(64)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(2 * WIDTH)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(model.config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(WORDS)
    writer.add_token_types([2, 3, 3, *[6] * 256])  # Unknown, control and byte.
    writer.add_add_space_prefix(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
    for name, weight in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and not halves.
            weight = weight.view(HEADS, 2, -1, WIDTH).transpose(1, 2).reshape(WIDTH, WIDTH)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
