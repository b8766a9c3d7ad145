"""Rows of token ids: whether they start with BOS, and how much of their start they share."""

from collections.abc import Hashable, Sequence
from contextlib import suppress

from fwh_mi.data.design import Tokenizer

_NO_BOS = ("GPTNeoX", "Bloom")  # Trained without one; TransformerLens gives them none either.


def shared_start(rows: Sequence[Sequence[Hashable]]) -> int:
    """How many tokens all the rows have in common before they part."""
    columns = enumerate(zip(*rows, strict=False))
    return next((n for n, column in columns if len(set(column)) > 1), min(map(len, rows)))


def takes_bos(tokenizer: Tokenizer) -> bool:
    """It was if the tokenizer adds one, or if BOS is the token between documents, as in GPT-2."""
    bos = tokenizer.bos_token_id
    if bos is None or opens_turns(tokenizer):
        return False
    if tokenizer("")["input_ids"][:1] == [bos]:
        return True
    return bos == tokenizer.eos_token_id and not type(tokenizer).__name__.startswith(_NO_BOS)


def opens_turns(tokenizer: Tokenizer) -> bool:
    """Whether what the tokenizer calls BOS is only the chat template's mark for each turn."""
    exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    with suppress(Exception):  # There may be no template, and one may raise anything.
        chat = tokenizer.apply_chat_template(exchange, tokenize=False)
        bos = tokenizer.bos_token
        return bos != tokenizer.eos_token and chat.count(bos) > 1
    return False
