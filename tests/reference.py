"""Each definition in docs/method.md, once more and as plainly as it can be written.

One text at a time, with torch's own hooks. Nothing is batched, cached or taken from the package.
"""

from dataclasses import dataclass

import torch


@dataclass(eq=False)
class Text:
    tokens: list[int]
    read: list[list[int]]  # Each reading is the mean over these positions.
    edited: list[list[int]]  # The positions that each reading's edit changes.
    scored: list[int]  # Where predictions are scored.
    value: dict[str, torch.Tensor]  # By factor, [reading, value].
    answers: dict[str, list[list[int]]]  # By factor, the tokens of the answer for each value.
    truth: dict[str, torch.Tensor]  # In a world, by factor, the exact next sub-token's chances.


class Network:
    """A GPT-2, from its weights alone: a dict with Hugging Face's names, in float64.

    Each site is an identity layer, on which an ordinary forward hook can be put.
    """

    def __init__(self, weights, heads, activation):
        self.w = {name: weight.detach().double() for name, weight in weights.items()}
        self.heads, self.activation, self.sites = heads, activation, {}
        self.layers = sum(name.endswith("ln_1.bias") for name in weights)

    def site(self, name):
        return self.sites.setdefault(name, torch.nn.Identity())

    def norm(self, name, x):
        weight, bias = self.w[f"{name}.weight"], self.w[f"{name}.bias"]
        return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias)

    def linear(self, name, x):
        return x @ self.w[f"{name}.weight"] + self.w[f"{name}.bias"]

    def head_outputs(self, n, x):
        q, k, v = self.linear(f"h.{n}.attn.c_attn", self.norm(f"h.{n}.ln_1", x)).chunk(3, -1)
        future = torch.ones(len(x), len(x)).triu(1).bool()
        for h, (q_h, k_h, v_h) in enumerate(
            zip(*(t.chunk(self.heads, -1) for t in (q, k, v)), strict=True)
        ):
            scores = (q_h @ k_h.T / q_h.shape[1] ** 0.5).masked_fill(future, -torch.inf)
            yield self.site(f"blocks.{n}.attn.hook_z[{h}]")(scores.softmax(-1) @ v_h)

    def __call__(self, tokens):
        x = self.w["wte.weight"][tokens] + self.w["wpe.weight"][: len(tokens)]
        for n in range(self.layers):
            x = self.site(f"blocks.{n}.hook_resid_pre")(x)
            attention = self.linear(f"h.{n}.attn.c_proj", torch.cat([*self.head_outputs(n, x)], -1))
            x = x + self.site(f"blocks.{n}.hook_attn_out")(attention)
            hidden = self.activation(self.linear(f"h.{n}.mlp.c_fc", self.norm(f"h.{n}.ln_2", x)))
            x = x + self.site(f"blocks.{n}.hook_mlp_out")(self.linear(f"h.{n}.mlp.c_proj", hidden))
            x = self.site(f"blocks.{n}.hook_resid_post")(x)
        return self.linear("head", self.norm("ln_f", x))


def kl(p, q):
    """KL(p || q) from log-probabilities, averaged over the positions scored."""
    return (p.exp() * (p - q)).sum(-1).mean()


def mean_difference(sets, x, values, nuisance):
    """Activations regressed on values, both centred within each set. `nuisance` is held fixed."""

    def centred(of):
        return torch.cat(
            [torch.stack([of[t] - sum(of[u] for u in s) / len(s) for t in s]) for s in sets]
        ).flatten(0, 1)

    y = centred(values)
    both = torch.cat([y, centred(nuisance)], 1)
    return (torch.linalg.pinv(both, rtol=1e-6) @ centred(x))[: y.shape[1]]


class Study:
    """`parts` says, in a world, which sub-token of each factor each token holds."""

    def __init__(self, network, site, parts=None):
        self.network, self.site, self.parts = network, site, parts or {}

    def activation(self, text, site=None):
        """[reading, width]"""
        seen = []
        with self.network.site(site or self.site).register_forward_hook(
            lambda *io: seen.append(io[2])
        ):
            self.network(text.tokens)
        return torch.stack([seen[0][positions].mean(0) for positions in text.read])

    def logs(self, text, tokens, step):
        """Log-probabilities, with each reading's `step` added where it is edited."""

        def add(module, args, x):
            added = torch.zeros_like(x)
            for positions, vector in zip(text.edited, step, strict=True):
                added[[p for p in positions if p < len(x)]] += vector
            return x + added

        if step is None:
            return self.network(tokens).log_softmax(-1)
        with self.network.site(self.site).register_forward_hook(add):
            return self.network(tokens).log_softmax(-1)

    def answer_logs(self, text, name, step=None):
        """The log-probability of each of the factor's answers, whole."""
        start, totals = text.tokens[: text.scored[-1] + 1], []
        for answer in text.answers[name]:
            logs = self.logs(text, start + answer, step)
            totals.append(sum(logs[len(start) - 1 + n, token] for n, token in enumerate(answer)))
        return torch.stack(totals)

    def prediction(self, text, name, step=None):
        """[position scored, outcome], as log-probabilities."""
        if name in text.answers:
            # Values that call for the same answer share its probability.
            copies = torch.tensor([text.answers[name].count(a) for a in text.answers[name]])
            return (self.answer_logs(text, name, step) - copies.log()).log_softmax(-1)[None]
        logs = self.logs(text, text.tokens, step)[text.scored]
        return (logs.exp() @ self.parts[name]).log().log_softmax(-1) if name in self.parts else logs

    def target(self, base, donor, name, usual=None):
        """What the donor calls for. `usual` is, without groups, the effect of a unit of value."""
        if name in donor.truth:
            return donor.truth[name].log()
        if usual is not None:
            change = donor.value[name] - base.value[name]
            return (self.prediction(base, name) + change @ usual).log_softmax(-1)
        return self.prediction(donor, name)

    def usual_effect(self, pairs, name):
        """The slope of the log-probabilities in the value, with the other factors held."""
        texts = list(dict.fromkeys(text for pair in pairs for text in pair))
        names = [name, *(other for other in texts[0].value if other != name)]
        values = torch.stack([torch.cat([t.value[n][0] for n in names]) for t in texts])
        logs = torch.cat([self.prediction(text, name) for text in texts])
        slope = torch.linalg.pinv(values - values.mean(0), rtol=1e-6) @ (logs - logs.mean(0))
        return slope[: texts[0].value[name].shape[1]]

    def patch(self, base, donor, basis):
        """The step that gives the base the donor's coordinates."""
        return (self.activation(donor) - self.activation(base)) @ basis @ basis.T

    def swap(self, pairs, name, basis, usual=None):
        """With another factor's pairs and name, this is isolation."""
        before = after = 0
        for base, donor in pairs:
            target = self.target(base, donor, name, usual)
            before += kl(target, self.prediction(base, name))
            after += kl(target, self.prediction(base, name, self.patch(base, donor, basis)))
        return 1 - after / before

    def collateral(self, pairs, name, other, basis, usual=None):
        before = moved = 0
        for base, donor in pairs:
            before += kl(self.target(base, donor, name, usual), self.prediction(base, name))
            patched = self.prediction(base, other, self.patch(base, donor, basis))
            moved += kl(self.prediction(base, other), patched)
        return moved / before

    def flips(self, pairs, other, basis):
        def preferred(text, step=None):
            return text.answers[other][self.answer_logs(text, other, step).argmax()]

        return sum(preferred(b) != preferred(b, self.patch(b, d, basis)) for b, d in pairs) / len(
            pairs
        )

    def steering_effect(self, pairs, name, slope, usual=None):
        """The move, projected on the way to the target in the Fisher metric."""
        advance = distance = 0
        for base, donor in pairs:
            clean, step = (
                self.prediction(base, name),
                (donor.value[name] - base.value[name]) @ slope,
            )
            target = self.target(base, donor, name, usual)
            if name in donor.truth:
                target = target.clamp(min=torch.tensor(0.001).log())
            way = target - clean
            way = way - (clean.exp() * way).sum(-1, keepdim=True)
            advance += (clean.exp() * way * (self.prediction(base, name, step) - clean)).sum()
            distance += (clean.exp() * way * way).sum()
        return advance / distance

    def response_shift(self, pairs, name, slope):
        """The steering effect between two responses to one prompt: the shift in their log-odds."""
        shifts = []
        for base, donor in pairs:
            change = donor.value[name] - base.value[name]
            a, b = self.answer_logs(base, name, change @ slope) - self.answer_logs(base, name)
            shifts.append((b - a) * change.item())
        return sum(shifts) / len(shifts)

    def ablation(self, texts, other, basis, mean):
        """The rise in loss on `other`, over that from always giving the average prediction."""
        cleans = [self.prediction(text, other) for text in texts]
        truths = [t.truth.get(other, clean.exp()) for t, clean in zip(texts, cleans, strict=True)]
        average, rise, most = torch.cat(truths).mean(0).log(), 0, 0
        for text, clean, truth in zip(texts, cleans, truths, strict=True):
            step = (mean - self.activation(text)) @ basis @ basis.T
            rise += (truth * (clean - self.prediction(text, other, step))).sum()
            most += (truth * (clean - average)).sum()
        return rise / most

    def log_odds(self, base, donor, name, prediction, usual=None):
        """Of the donor's answer against the base's, or else of all that it makes likelier."""
        if name in base.answers:
            return prediction[0, _level(donor, name)] - prediction[0, _level(base, name)]
        weights = self.target(base, donor, name, usual).exp() - self.prediction(base, name).exp()
        return (weights * prediction).sum(-1).mean()

    def readout(self, pairs, name, usual=None):
        """The gradient of the log-odds, regressed on the change in value: [value, width]."""
        gradients, changes = [], []
        for base, donor in pairs:
            step = torch.zeros_like(self.activation(base)).requires_grad_()
            odds = self.log_odds(base, donor, name, self.prediction(base, name, step), usual)
            gradients += torch.autograd.grad(odds, step)
            changes.append(donor.value[name] - base.value[name])
        return torch.linalg.pinv(torch.cat(changes), rtol=1e-3) @ torch.cat(gradients)

    def writers(self, pairs, basis, depth):
        """Each part's change inside the subspace, projected on the whole change."""

        def change(site):
            return torch.cat(
                [self.activation(d, site) - self.activation(b, site) for b, d in pairs]
            )

        parts = {"embedding": change("blocks.0.hook_resid_pre")}
        for n in range(depth):
            parts[f"MLP {n}"] = change(f"blocks.{n}.hook_mlp_out")
            for h, out in enumerate(
                self.network.w[f"h.{n}.attn.c_proj.weight"].chunk(self.network.heads)
            ):
                parts[f"head {n}.{h}"] = change(f"blocks.{n}.attn.hook_z[{h}]") @ out
        whole = change(self.site) @ basis
        return {k: (part @ basis * whole).sum() / whole.square().sum() for k, part in parts.items()}

    def whole_patch(self, pairs, name):
        """The trace's real patch: the whole vector's share of the log-odds called for."""
        brought = called_for = 0
        for base, donor in pairs:
            clean = self.prediction(base, name)
            patched = self.prediction(base, name, self.activation(donor) - self.activation(base))
            brought += self.log_odds(base, donor, name, patched - clean)
            called_for += self.log_odds(base, donor, name, self.target(base, donor, name) - clean)
        return brought / called_for

    def damage(self, texts, vector):
        """KL from the unsteered model per token, with the vector added after the first."""
        each = []
        for tokens in texts:
            text = Text(tokens, [], [list(range(1, len(tokens)))], [], {}, {}, {})
            clean, steered = (self.logs(text, tokens, step)[1:-1] for step in (None, [vector]))
            each += (clean.exp() * (clean - steered)).sum(-1)
        return sum(each) / len(each)


def _level(text, name):
    """Which of the factor's answers the text calls for."""
    value = text.value[name][0]
    return int(value.argmax() if len(value) > 1 else value)
