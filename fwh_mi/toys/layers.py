"""The layers that both kinds of toy have. Weights take HookedTransformer's names and shapes."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import embedding, layer_norm

from fwh_mi.errors import require
from fwh_mi.worlds.codes import Codebook


def zeros(*shape: int) -> nn.Parameter:
    """`new_network` draws the matrices later, from the run's own seed."""
    return nn.Parameter(torch.zeros(shape))


class CompositeEmbed(nn.Module):
    """Reads composite ids. With `factored`, a token's embedding is the sum of its sub-tokens'."""

    def __init__(self, codes: Codebook, factored: bool, width: int) -> None:
        super().__init__()
        self.codes, self.factored = codes, factored
        self.outputs = sum(codes.alphabets) if factored else codes.size
        self.W_E = zeros(self.outputs + 1, width)  # The last row is BOS.
        # As in `nn.Embedding`: if set, the gradient holds only the rows that were read.
        self.sparse = False

    @property
    def weight(self) -> Float[Tensor, "row d_model"]:
        """The name under which a TransformerBridge looks for the table."""
        return self.W_E

    def forward(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape d_model"]:
        bos = self.codes.bos
        require(0 <= tokens.min() <= tokens.max() <= bos, f"token ids must be from 0 to {bos}")
        if not self.factored:
            return embedding(tokens, self.W_E, sparse=self.sparse)
        rows = (self.codes.subtokens(tokens.cpu()) + self.codes.offsets).to(tokens.device)
        counts = self.W_E.new_zeros(*tokens.shape, len(self.W_E)).scatter_(-1, rows, 1)
        return torch.where((tokens == bos)[..., None], self.W_E[-1], counts @ self.W_E)


class LayerNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.w, self.b = nn.Parameter(torch.ones(width)), zeros(width)

    def forward(self, x: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape d_model"]:
        return layer_norm(x, self.w.shape, self.w, self.b)


class Unembed(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.W_U, self.b_U = zeros(width, outputs), zeros(outputs)

    def forward(self, x: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape out"]:
        return x @ self.W_U + self.b_U
