"""Splitting a batch of a model's arguments into smaller ones that hold no padding.

Once a model has flattened, routed or pooled its tokens, nothing tells which rows were padding. So
padding is cut off beforehand, and sequences go through the model with those that are padded alike.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.interop.torch.internals import tree_leaves

# The arguments of a `forward`. Positional ones that it does not name are "*0", "*1" and so on.
Arguments = dict[str, Any]

UNPADDED = "give each sequence as a batch of its own, with no padding and no mask"

_IGNORED_LABEL = -100
_MASKED_BIAS = -1e3  # An additive mask that is this low leaves no attention.
_MAY_MARK_PADDING = re.compile(r"(.*_)?(masks?(_.*)?|lengths?|lens|pad|padding)|\*.*")
_NO_MARK_OF_PADDING = re.compile(r"(.*_)?(head|global_attention|special_tokens|loss)_mask")
_OF_A_TOWER = re.compile(r"(pixel|image|video|audio|(input_)?feature|aspect_ratio).*")
_PAIRWISE = re.compile(r"((src|tgt|memory|attn|attention|causal)_)?mask")


def without_padding(
    model: nn.Module, arguments: Arguments, has_towers: bool
) -> Iterator[Arguments]:
    """`has_towers` says that weights which see images or sound are calibrated too."""
    batch = _Batch(model, arguments)
    for name, value in arguments.items():
        is_ignored = batch.is_for_tower(name) and not has_towers
        is_known = is_ignored or batch.marks_padding(name) or batch.is_shared_mask(name)
        if not is_known and _may_mark_padding(name, value):
            raise _unclear(f"what {name} marks")
    masks = batch.real.values()
    if all(mask.all() for mask in masks):
        yield arguments
        return
    batch.check_masks()
    alike = defaultdict(list)
    for row, pattern in enumerate(torch.cat([*masks], 1)):
        alike[pattern.numpy().tobytes()].append(row)
    for rows in alike.values():
        if all(mask[rows[0]].any() for mask in masks):
            yield {name: batch.cut(name, rows) for name in arguments}
        elif any(mask[rows[0]].any() for mask in masks):
            raise ValueError("calibration has a sequence whose source or target is all padding")


def _unclear(what: str) -> ValueError:
    return ValueError(f"calibration must leave out padding, but cannot tell {what}; {UNPADDED}")


def _is_causal(name: str, mask: Tensor) -> bool:
    """Whether it is a causal mask. In `attention_mask` only an additive one is taken for that."""
    if not _PAIRWISE.fullmatch(name) or mask.ndim < 2 or mask.shape[-2] != mask.shape[-1]:
        return False
    if name == "attention_mask" and (mask.ndim > 2 or not (mask < 0).any()):
        return False
    above = torch.ones_like(mask, dtype=torch.bool).triu(1)
    return torch.equal(mask != 0, above) or torch.equal(mask == 0, above)


def _may_mark_padding(name: str, value: object) -> bool:
    if isinstance(value, Mapping) and any(_may_mark_padding(str(k), v) for k, v in value.items()):
        return True
    if not _MAY_MARK_PADDING.fullmatch(name) or _NO_MARK_OF_PADDING.fullmatch(name):
        return False
    if not isinstance(value, Tensor):
        leaves = tree_leaves(value)
        if all(isinstance(each, int) for each in leaves):
            return len(set(leaves)) > 1
        return any(_may_mark_padding(name, each) for each in leaves if isinstance(each, Tensor))
    values = value.unique().tolist()
    if name.startswith("*"):  # Only its values can suggest what it is.
        return name != "*0" and value.ndim > 1 and values == [0, 1]
    return len(values) > 1 and not _is_causal(name, value)


def _real_targets(arguments: Arguments, pad: int | None) -> dict[str, Tensor]:
    """A decoder's real tokens, from their ids: collators give padding at its end no mask."""
    labels, ids = arguments.get("labels"), arguments.get("decoder_input_ids")
    if isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point():
        ids = labels
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        return {}
    ids = ids.cpu()
    is_token = ids != (_IGNORED_LABEL if pad is None or (ids == _IGNORED_LABEL).any() else pad)
    is_token[:, 0] = True  # T5 starts with its padding token.
    return {"target": is_token.flip(1).cumsum(1).flip(1) > 0}


def _unmasked(name: str, mask: Tensor) -> Tensor:
    """Booleans `[sequences, tokens]` that are true where a mask marks no padding."""
    is_additive = mask.is_floating_point() and (mask < 0).any()
    if is_additive or (mask.is_floating_point() and mask.ndim > 2 and not mask.any()):
        allowed = mask > _MASKED_BIAS
    else:
        allowed = mask == 0 if name.endswith("key_padding_mask") else mask != 0
    if mask.ndim <= 2:
        return torch.atleast_2d(allowed)
    pairs = allowed.flatten(1, -3).any(1) if mask.ndim > 3 else allowed
    if pairs.shape[1] != pairs.shape[2] or pairs.shape[1] == 1 or name.startswith("encoder_"):
        return pairs.any(1)
    # Against NaN, a row of padding may be made to see everything, or else only itself.
    sees_all = pairs.all(2)
    has_narrow_row_after = (~sees_all).flip(1).cumsum(1).flip(1) > 0
    is_filled = sees_all & has_narrow_row_after & ~(pairs & ~sees_all[..., None]).any(1)
    real = pairs.diagonal(0, 1, 2) & ~is_filled
    is_alone = real & (pairs.sum(1) == 1) & (pairs.sum(2) == 1)
    if (is_alone.any(1) & (real.sum(1) > 1)).any():
        raise _unclear(f"whether a token that sees only itself in {name} is real")
    return real


class _Batch:
    """A model's arguments, and where their padding is."""

    def __init__(self, model: nn.Module, arguments: Arguments) -> None:
        self._model, self._arguments = model, arguments
        self._is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        self.real: dict[str, Tensor] = {}  # For each side that has a mask, its real tokens.
        for name in filter(self.marks_padding, arguments):
            mask = _unmasked(name, arguments[name].cpu())
            if not torch.equal(self.real.setdefault(self._side(name), mask), mask):
                raise _unclear(f"whether {name} or another mask is right")
        if self._is_seq2seq and "target" not in self.real:
            self.real |= _real_targets(arguments, getattr(model.config, "pad_token_id", None))
        self._count = max(map(len, self.real.values()), default=0)  # Of sequences.

    def _side(self, name: str) -> str:
        """Which sequence an argument runs along. A model with one has only the source."""
        if name.startswith(("decoder_", "tgt")) or (name == "labels" and self._is_seq2seq):
            return "target"
        has_encoder = self._is_seq2seq or "src" in self._arguments
        return "memory" if name.startswith(("memory", "encoder_")) and not has_encoder else "source"

    def is_for_tower(self, name: str) -> bool:
        return bool(_OF_A_TOWER.fullmatch(name)) and "input_ids" in self._arguments

    def marks_padding(self, name: str) -> bool:
        """Whether it is a mask whose meaning is a convention of transformers or of PyTorch."""
        is_known = re.fullmatch(r"((de|en)coder_)?attention_mask|(.*_)?key_padding_mask", name)
        if not is_known or not isinstance(mask := self._arguments[name], Tensor):
            return False
        return not (_is_causal(name, mask) or self.is_shared_mask(name))

    def is_shared_mask(self, name: str) -> bool:
        """Whether it is a square mask of pairs of positions, since no input has that shape."""
        shape: Any = getattr(self._arguments[name], "shape", ())
        if not _PAIRWISE.fullmatch(name) or len(shape) != 2 or shape[0] != shape[1]:
            return False
        inputs = tree_leaves([value for key, value in self._arguments.items() if "mask" not in key])
        return all(x.shape[:2] != shape for x in inputs if isinstance(x, Tensor))

    def check_masks(self) -> None:
        """Refuse masks that do not plainly belong to the inputs."""
        if any(len(mask) != self._count for mask in self.real.values()):
            raise _unclear("how many sequences the masks are for")
        for side, mask in self.real.items():
            own = (
                name for name in self._arguments if self._side(name) == side and "mask" not in name
            )
            inputs = [self._arguments[name] for name in own if self._token_axes(name)[1]]
            # Of queries and keys that are as long as each other, a mask may be for the keys alone.
            states = {x.data_ptr() for x in inputs if x.ndim > 2 and x.is_floating_point()}
            if not mask.all() and (not inputs or len(states) > 1):
                raise _unclear(f"which argument a mask of shape {tuple(mask.shape)} is for")

    def cut(self, name: str, rows: list[int]) -> object:
        """An argument's part for the real tokens of some sequences, which are padded alike."""
        value = self._arguments[name]
        if not isinstance(value, Tensor):
            has_tensors = any(isinstance(each, Tensor) for each in tree_leaves(value))
            if has_tensors or (isinstance(value, list) and self._count > 1):
                raise _unclear(f"which part of {name} is for which token")
            return value
        batch_axis, token_axes = self._token_axes(name)
        if batch_axis is not None:
            value = value.index_select(batch_axis, torch.tensor(rows, device=value.device))
        elif not token_axes and self._count > 1 and value.ndim and len(value) > 1:
            raise _unclear(f"which part of {name} is for which sequence")
        for axis, side in token_axes.items():
            if side in self.real and value.shape[axis] == self.real[side].shape[1]:
                places = self.real[side][rows[0]].nonzero().flatten()
                value = value.index_select(axis, places.to(value.device))
        return value

    def _token_axes(self, name: str) -> tuple[int | None, dict[int, str]]:
        """An argument's axis of sequences, and the side of each of its axes of tokens."""
        value, side, count = self._arguments[name], self._side(name), self._count
        if not isinstance(value, Tensor) or not value.ndim:
            return None, {}
        shape = tuple(value.shape)
        first = 0 if shape[0] == count else None
        is_mask = self.marks_padding(name)
        if (is_mask and value.ndim > 2) or (_PAIRWISE.fullmatch(name) and not is_mask):
            is_across = name.startswith(("memory", "encoder_"))
            queries = ("target" if name == "memory_mask" else "source") if is_across else side
            return first if value.ndim > 2 else None, {-2: queries, -1: side}
        if side not in self.real or self.is_for_tower(name):
            is_second = first is None or self._is_sequence_first(name, shape)
            return 1 if is_second and shape[1:2] == (count,) else first, {}
        length = self.real[side].shape[1]
        # Positions may be shared by the sequences, or have an axis for each kind before them.
        if name.endswith(("position_ids", "cache_position")) and shape[-1] == length:
            return -2 if shape[-2:-1] == (count,) else None, {-1: side}
        if shape[:2] == (length, count) and not is_mask and self._is_sequence_first(name, shape):
            return 1, {0: side}
        if shape[:2] in ((count, length), (1, length)):
            return first, {1: side}
        if first is None and shape[0] == length and is_mask | (count == 1):
            return None, {0: side}
        return first, {}

    def _is_sequence_first(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether it is `[tokens, sequences, ...]`, which is the default of PyTorch's attention."""
        if len(shape) < 2 or shape[0] != shape[1]:
            return shape[0] != self._count
        layers = (m for m in self._model.modules() if isinstance(m, nn.MultiheadAttention))
        if all(layer.batch_first for layer in layers) or "input_ids" in self._arguments:
            return False
        if not type(self._model).__module__.startswith("torch.nn."):
            raise _unclear(f"which axis of {name} runs along a sequence")
        return True
