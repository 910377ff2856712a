"""Opening what earlier releases stored.

Their pickles name modules that have since moved. Each old name leads here to today's class, or to
one that brings the stored members up to date and then becomes it.
"""

import copy
import sys
from types import ModuleType
from typing import Any

from lowprec.arrays.pair import QuantizedPair
from lowprec.arrays.placement import Header
from lowprec.arrays.quantized import QuantizedArray, unpickle
from lowprec.arrays.state import DelayedScaling, RandomState, is_unset
from lowprec.core.dtypes import float_name
from lowprec.formats.recipes import Recipe


class _Members:
    """Holds the members of an object whose class is gone."""


def _restore_state(state: Any, kind: type, members: dict[str, Any]) -> None:
    state.__class__ = kind
    if "_is_bound" in members:  # Later ones name the framework and device instead.
        members["_home"] = members.pop("_is_bound")
    state.__setstate__(members)


class _StoredRandomState(RandomState):
    def __setstate__(self, members: dict[str, Any]) -> None:
        _restore_state(self, RandomState, members)


class _StoredDelayedScaling(DelayedScaling):
    def __setstate__(self, members: dict[str, Any]) -> None:
        if old := members.pop("_update", None):
            members["_settings"] = old.most_recent, old.headroom, old.epsilon, old.power_of_two
        _restore_state(self, DelayedScaling, members)
        if "_mirror" not in members:  # Scales then started at 1, and not unset.
            self._restore(*self._read())


def migrate_layer_state(buffers: dict[str, Any]) -> None:
    """A training layer's state dict held 1, and not 0, for a delayed scale that no step had set."""
    for name, multiplier in buffers.items():
        if name.endswith("_multiplier"):
            history = buffers[name.replace("multiplier", "amaxes")]
            multiplier.masked_fill_(is_unset(multiplier, history), 0)


def migrate_module_to_save(original: Any, state: dict[str, Any], prefix: str) -> None:
    """PEFT's copy of a packed module held codes too. Today's is dense, and gets their values."""
    for stem, module in original.named_modules(prefix=prefix.removesuffix(".")):
        if any(f"{stem}.{name}_format" in state for name in vars(module).get("_packs", ())):
            fields = [name for name in module.state_names() if f"{stem}.{name}" in state]
            stored, own = copy.deepcopy(module), {n: state.pop(f"{stem}.{n}") for n in fields}
            missing = stored.load_state_dict(own, strict=False, assign=True).missing_keys
            for name, weight in stored.packed_weights().items():
                if stored._pack(name).buffers[0] not in missing:
                    state[f"{stem}.{name}"] = weight.dequantize().contiguous()


def migrate_adapted_experts(wrapper: Any, state: dict[str, Any], prefix: str) -> None:
    """PEFT passed over packed experts. It now wraps them, with an adapter that stays as it is."""
    experts = wrapper.get_base_layer()
    if any(f"{prefix}{name}_format" in state for name in vars(experts).get("_packs", ())):
        stored = [name for name in experts.state_dict() if prefix + name in state]
        state |= {f"{prefix}base_layer.{name}": state.pop(prefix + name) for name in stored}
        own = wrapper.state_dict(prefix=prefix).items()
        state |= {name: x for name, x in own if not name.startswith(f"{prefix}base_layer.")}


_STORED_NAMES: dict[str, dict[str, object]] = {
    "lowprec.quantized": {"QuantizedArray": QuantizedArray, "Header": Header, "unpickle": unpickle},
    "lowprec.pair": {"QuantizedPair": QuantizedPair},
    "lowprec.state": {"DelayedScaling": _StoredDelayedScaling, "RandomState": _StoredRandomState},
    "lowprec.operations": {"UpdateScale": _Members},
    "lowprec.recipes": {"Recipe": Recipe},
}

for _name, _members in _STORED_NAMES.items():
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name]).update(_members)

# What `torch.load` may rebuild under `weights_only`, by today's names and by the stored ones.
SAFE_TO_LOAD = [
    unpickle,
    float_name,
    QuantizedPair,
    (unpickle, "lowprec.quantized.unpickle"),
    (QuantizedPair, "lowprec.pair.QuantizedPair"),
]
