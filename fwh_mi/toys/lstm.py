"""The recurrent toy: a stack of LSTM layers between the transformer's embedding and head."""

from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.hook_points import HookPoint
from transformer_lens.HookedRootModule import HookedRootModule

from fwh_mi.toys.layers import CompositeEmbed, LayerNorm, Unembed


class Layer(nn.Module):
    """Its input and its hidden state take the stream's names, though nothing skips the layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hook_resid_pre, self.hook_resid_post = HookPoint(), HookPoint()
        self.lstm = nn.LSTM(width, width, batch_first=True)
        for weight in self.parameters():  # `new_network` draws the matrices from its own seed.
            nn.init.zeros_(weight)

    def forward(self, x: Float[Tensor, "batch pos width"]) -> Float[Tensor, "batch pos width"]:
        return self.hook_resid_post(self.lstm(self.hook_resid_pre(x))[0])


class HookedLSTM(HookedRootModule):
    tokenizer = None

    def __init__(self, embed: CompositeEmbed, cfg: TransformerBridgeConfig) -> None:
        super().__init__()
        self.cfg, self.embed, self.hook_embed = cfg, embed, HookPoint()
        self.blocks = nn.ModuleList(Layer(cfg.d_model) for _ in range(cfg.n_layers))
        self.ln_final, self.unembed = LayerNorm(cfg.d_model), Unembed(cfg.d_model, embed.outputs)
        self.setup()

    def final_state(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos d_model"]:
        """What the unembedding reads."""
        x = self.hook_embed(self.embed(tokens.to(self.embed.W_E.device)))
        for layer in self.blocks:
            x = layer(x)
        return self.ln_final(x)

    def matrices(self) -> list[list[Tensor]]:
        """The weights that Muon trains, in groups of one shape."""
        return [[weight for weight in self.blocks.parameters() if weight.ndim == 2]]

    def forward(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos out"]:
        return self.unembed(self.final_state(tokens))
