"""Random models and designs, each made twice: for the package, and for the plain reference."""

import random
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import pandas as pd
import reference
import torch
import transformers
from families import lora
from peft import get_peft_model
from planted import lens_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformer_lens.model_bridge.sources import build_bridge_from_module

import fwh_mi as fwh
from fwh_mi.toys.build import weights_of

WIDTH, HEADS, LAYERS, CONTEXT = 16, 2, 2, 32
CLASSES = ("plain", "bridge", "lens", "adapted")
PARTS = ("hook_resid_pre", "hook_resid_post", "hook_attn_out", "hook_mlp_out", "attn.hook_z[1]")
WORDS = ["<s>", "[user]", "[assistant]", "[end]"]
WORDS += [
    f"{kind}{n}"
    for kind, count in zip("nabfx", (12, 3, 2, 6, 6), strict=True)
    for n in range(count)
]
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }} [end] {% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


class Case(NamedTuple):
    model: object
    network: reference.Network
    site: str
    design: fwh.Design
    texts: list[reference.Text]  # For each of the design's rows.
    parts: dict


def recipe(seed):
    """The model's class and dtype, the site, the kind of design and, for a table, its options."""
    stream = random.Random(seed)
    kind = stream.choice(
        ["pairs", "pairs", "examples", "examples", "prompts", "responses", "world"]
    )
    return {
        "class": stream.choice(CLASSES),
        "dtype": stream.choice([torch.float32, torch.float32, torch.bfloat16]),
        # The first block's input cannot differ at a token that the texts share.
        "site": stream.choice([f"blocks.{n}.{part}" for n in range(LAYERS) for part in PARTS][1:]),
        "kind": kind,
    } | ({} if kind == "world" else _options(stream, kind))


def draw(seed):
    stream, options = random.Random(-seed), recipe(seed)
    kind, dtype, site = (options.pop(key) for key in ("class", "dtype", "site"))
    if options["kind"] == "world":
        return Case(*_model(kind, dtype, 13), site, *_world(stream))
    return Case(*_model(kind, dtype, len(WORDS)), site, *_table(stream, **options), {})


@cache
def _model(kind, dtype, vocabulary):
    torch.manual_seed(0)
    sizes = {"n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "n_positions": CONTEXT}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": False}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=vocabulary, **sizes, **ids)
    ).eval()
    for weight in model.parameters():
        weight.data = (weight + 0.3 * torch.randn_like(weight)).to(dtype).float()
    weights = {name: weight.clone() for name, weight in model.transformer.state_dict().items()}
    weights |= {"head.weight": model.lm_head.weight.T.clone(), "head.bias": torch.zeros(vocabulary)}
    if kind == "adapted":
        model = get_peft_model(model, lora(fan_in_fan_out=True)).eval().to(dtype)
        for name, layer in model.get_base_model().transformer.named_modules():
            if hasattr(layer, "lora_A"):
                a, b = (part["default"].weight.float() for part in (layer.lora_A, layer.lora_B))
                weights[f"{name}.weight"] += layer.scaling["default"] * (b @ a).T
    elif kind == "bridge":
        model = build_bridge_from_module(model, "GPT2LMHeadModel", hf_config=model.config)
    elif kind == "lens":
        model = _lens(weights, vocabulary)
    gelu = partial(torch.nn.functional.gelu, approximate="tanh")
    return model.to(dtype).eval(), reference.Network(weights, HEADS, gelu)


@torch.no_grad()
def _lens(weights, vocabulary):
    shape = {"n_layers": LAYERS, "d_model": WIDTH, "d_head": WIDTH // HEADS, "n_ctx": CONTEXT}
    model = lens_model(shape | {"d_vocab": vocabulary, "act_fn": "gelu_new"})
    values = {"embed.W_E": weights["wte.weight"], "pos_embed.W_pos": weights["wpe.weight"]}
    layers = {("ln_final.w", "ln_final.b"): "ln_f", ("unembed.W_U", "unembed.b_U"): "head"}
    for n in range(LAYERS):
        names = {"ln1.w ln1.b": "ln_1", "ln2.w ln2.b": "ln_2", "attn.W_O attn.b_O": "attn.c_proj"}
        names |= {"mlp.W_in mlp.b_in": "mlp.c_fc", "mlp.W_out mlp.b_out": "mlp.c_proj"}
        layers |= {
            tuple(f"blocks.{n}.{k}" for k in ours.split()): f"h.{n}.{hf}"
            for ours, hf in names.items()
        }
        matrices = (
            weights[f"h.{n}.attn.c_attn.weight"].view(WIDTH, 3, HEADS, -1).permute(1, 2, 0, 3)
        )
        biases = weights[f"h.{n}.attn.c_attn.bias"].chunk(3)
        for name, matrix, bias in zip("QKV", matrices, biases, strict=True):
            values |= {f"blocks.{n}.attn.W_{name}": matrix, f"blocks.{n}.attn.b_{name}": bias}
    for (matrix, bias), name in layers.items():
        values |= {matrix: weights[f"{name}.weight"], bias: weights[f"{name}.bias"]}
    for name, view in weights_of(model).items():
        view.copy_(values[name].reshape(view.shape))
    return model


@cache
def tokenizer(bos):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"bos_token": "<s>" if bos else None, "eos_token": "<s>"}
    return transformers.TokenizersBackend(tokenizer_object=words, chat_template=TEMPLATE, **special)


def ids(words):
    return [WORDS.index(word) for word in words]


def _world(stream):
    factors = [fwh.mess3(), fwh.bloch_walk()]
    world = fwh.World(factors) if stream.random() < 0.7 else fwh.Noisy(factors, 0.2)
    design, texts = world.vary_one(16, length=4, seed=stream.randrange(1000)), []
    for tokens in design.tokens:
        past = world.codes.subtokens(tokens[None, 1:])
        beliefs = world.beliefs(past)
        ahead = world.forecast(torch.cat([past, past[:, :1]], 1)).marginals
        values = {name: belief[0] for name, belief in zip(world.names, beliefs, strict=True)}
        truth = {name: chances[0, 1:] for name, chances in zip(world.names, ahead, strict=True)}
        each = [[1], [2], [3]]
        texts.append(reference.Text(tokens.tolist(), each, each, [1, 2, 3], values, {}, truth))
    held = world.codes.subtokens(torch.arange(world.vocab_size)).T
    parts = [torch.nn.functional.one_hot(each).double() for each in held]
    with_bos = [torch.cat([part, 0 * part[:1]]) for part in parts]
    return design, texts, dict(zip(world.names, with_bos, strict=True))


def _options(stream, kind):
    grouped = stream.random() < 0.6
    reads = ["last", "span", "mean"] + (["difference"] if grouped or kind != "examples" else [])
    read = stream.choice(reads)
    edit = stream.choice(
        ["last", "all"] if kind == "responses" else ["read", "read", "last", "span", "all"]
    )
    return {
        "grouped": grouped,
        "read": read,
        "edit": edit,
        "spans": "span" in (read, edit) or stream.random() < 0.5,
        "bos": stream.random() < 0.6,
        "levels": stream.choice([2, 3]) if kind == "examples" else 2,
        "longest": stream.choice([0, 1, 3, 3]) if kind != "responses" else 0,
        "unequal": stream.random() < 0.5,
        "ending": stream.choice(["none", "shared", "either"]),
    }


def _table(stream, kind, grouped, read, edit, spans, bos, levels, longest, unequal, ending):
    """Twelve names, each in every combination of factors A and B."""
    cells, sentences, answers = list(product(range(levels), range(2))), {}, {}
    for n, (a, b) in enumerate(cells):  # Their first tokens differ, so no two are the same.
        more = stream.choices([f"x{k}" for k in range(6)], k=stream.randint(0, max(0, longest - 1)))
        answers[a, b] = [f"x{n}", *more]
    if levels == 3 and stream.random() < 0.5:  # Two values that call for one answer.
        answers |= {(2, b): answers[0, b] for b in range(2)}
    for name in range(12):
        opening = [f"f{stream.randrange(6)}" for _ in range(stream.randint(1, 3))]
        for a, b in cells:
            last = {"none": [], "shared": ["f0", "f1"], "either": [f"f{stream.random() < 0.3:d}"]}
            middle = ["f5"] if unequal and a == 1 else []
            sentences[name, a, b] = [*opening, f"n{name}", f"b{b}", f"a{a}", *middle, *last[ending]]

    def span(key):
        return sentences[key][sentences[key].index(f"n{key[0]}") :][:3]

    def text(key, rivals, values, asked):
        """What the docs say that this row is."""
        before, after = ["<s>"] if bos else [], []
        if kind == "prompts":
            before, after = ["[user]"], ["[end]", "[assistant]"]
        elif kind == "responses":
            before = ["[user]", f"n{key[0]}", f"b{key[2]}", "f4", "[end]", "[assistant]"]
        words, *others = ([*before, *sentences[k], *after] for k in (key, *rivals))
        end = last = len(words) - 1
        start = len(before) + sentences[key].index(f"n{key[0]}")
        inside = [start, start + 1, start + 2]
        while read == "difference" and all(o[last - len(words)] == words[last] for o in others):
            last -= 1
        whole = range(len(before) if kind == "responses" else 1, end + 1)
        where = {"span": inside[-1:], "mean": inside if spans else list(whole)}.get(read, [last])
        if kind == "responses":  # The choice is made where the two responses part.
            end, both = start + 1, sorted([words, others[0]], key=lambda each: each[start + 2])
            asked = {"A": [each[end + 1 :] for each in both]}
        edited = {"read": where, "last": [end], "span": inside, "all": list(range(1, CONTEXT))}[
            edit
        ]
        spelt = {name: [ids(answer) for answer in options] for name, options in asked.items()}
        return reference.Text(ids(words), [where], [edited], [end], values, spelt, {})

    def value(level, count=2):
        return torch.eye(count).double()[level, count == 2 :][None]

    def cell(key, suffix=""):
        found = {f"span{suffix}": " ".join(span(key))} if spans else {}
        if longest:
            found[f"answer{suffix}"] = " " + " ".join(answers[key[1:]])
        return found | ({"group": f"g{key[0]}"} if grouped else {})

    rows, known, options = [], {}, {"read": read, "edit": edit}
    if kind == "examples":
        for key in sentences:
            name, a, b = key
            rows.append({"text": " ".join(sentences[key]), "A": f"v{a}", "B": f"w{b}"} | cell(key))
            asked = {
                "A": [answers[k, b] for k in range(levels)],
                "B": [answers[a, k] for k in (0, 1)],
            }
            rivals = [(name, *other) for other in cells if other != (a, b)]
            found = text(
                key, rivals, {"A": value(a, levels), "B": value(b)}, asked if longest else {}
            )
            known[None, *found.tokens] = found
        design = fwh.read_examples(pd.DataFrame(rows), tokenizer(bos), ["A", "B"], **options)
    else:
        axes = {"A": [(0, 0), (1, 0)], "B": [(1, 0), (1, 1)]}
        axes = {"A": axes["A"]} if kind == "responses" else axes
        asked = {axis: [answers[side] for side in sides] for axis, sides in axes.items()}
        for (axis, sides), name in product(axes.items(), range(12)):
            keys, row = [(name, *side) for side in sides], {"axis": axis}
            for level, (side, key) in enumerate(zip("ab", keys, strict=True)):
                said = " ".join(sentences[key])
                row[side] = [{"role": "user", "content": said}] if kind == "prompts" else said
                row |= cell(key, f"_{side}")
                found = text(key, [keys[1 - level]], {axis: value(level)}, asked if longest else {})
                known[axis, *found.tokens] = found
            rows.append(row | ({"prompt": f"n{name} b0 f4"} if kind == "responses" else {}))
        design = fwh.read_pairs(pd.DataFrame(rows), tokenizer(bos), **options)

    texts = []
    for row, tokens in enumerate(design.tokens.tolist()):
        axis = next(n for n, f in design.factors.items() if f.values[row].isfinite().all())
        length = max(n for n, token in enumerate(tokens) if token) + 1
        texts.append(known[None if kind == "examples" else axis, *tokens[:length]])
    return design, texts
