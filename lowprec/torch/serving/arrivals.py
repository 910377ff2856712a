"""Packing a model while a loader fills it, so that few of its weights are ever dense at once."""

from collections.abc import Mapping

from torch import Tensor, nn

from lowprec.checkpoints.activations import Activations
from lowprec.checkpoints.planning.request import Request
from lowprec.checkpoints.reasons import Reason
from lowprec.checkpoints.weight import Weight
from lowprec.formats import Format
from lowprec.torch.serving import choosing
from lowprec.torch.serving.choosing import OVERRIDDEN, Choice
from lowprec.torch.serving.kinds import Place, give_activations, weights_of
from lowprec.torch.serving.packer import Packer
from lowprec.torch.serving.weights import PackedWeight, ReadOnly

_DEQUANTIZED = Reason("dequantized")


class Arrivals:
    """Takes each weight that is or will be packed, for a model that is still on the meta device.

    `stored` has the checkpoint's quantized weights, by the paths that they go to.
    """

    def __init__(
        self, model: nn.Module, request: Request | None, stored: Mapping[str, Weight]
    ) -> None:
        self._model, self._places, self._stored = model, weights_of(model), stored
        nothing = Choice({}, {}, {}, set(), [], [], choosing.tables_of(model))
        self._choice = choice = choosing.choose(model, request) if request else nothing
        self._packer, self._arrived = Packer(choice), set[str]()
        self._tied = choosing.tied_weights(model)
        # The bytes of a value, for each weight that it takes.
        self.sizes = {path: w.nbytes / w.size for path, w in stored.items()} | {
            path: step.record.format.bits_per_value / 8 for path, step in choice.steps.items()
        }

    def take(self, path: str, tensor: Tensor) -> list[str]:
        """It returns the paths of the weights that are then final. A tied one is not, as yet."""
        module, _, name = path.rpartition(".")
        place, left = Place(self._model.get_submodule(module), name), self._choice.left
        if tensor.shape != place.weight.shape:
            raise ValueError(
                f"{path} is {tuple(tensor.shape)} in the checkpoint, but the config calls for "
                f"{tuple(place.weight.shape)}"
            )
        is_waiting, is_overridden = path in self._packer.waiting, left.get(path) == OVERRIDDEN
        can_be_packed = path in self._choice.tables or path not in self._tied
        if can_be_packed and _can_hold(place, tensor) and not is_overridden:
            place.pack(tensor)
            left.pop(path, None)
        else:
            values = tensor.dequantize().contiguous() if isinstance(tensor, ReadOnly) else tensor
            setattr(*place, nn.Parameter(values))
            place.weight._is_hf_initialized = True
            if path in self._stored and not (is_waiting or is_overridden):
                left[path] = _DEQUANTIZED
        self._arrived.add(path)
        if path in self._tied:
            return []
        if not is_waiting:
            return [path]
        if not self._arrived.issuperset(fellows := self._packer.fellows(path)):
            return []
        for each in fellows:
            self._packer.pack(each)
        return fellows

    def tie(self, missing: set[str]) -> set[str]:
        """Share packed tables with the tied places that are missing. It returns all holders."""
        places, packed = self._places, set[str]()
        for path, members in self._choice.tables.items():
            if places[path].is_packed:
                packed.add(path)
                for each in missing.intersection(members):
                    places[each].pack(places[path].weight)
                    missing.discard(each)
                    self._choice.left.pop(each, None)
                    packed.add(each)
        return packed

    def finish(self, activations: Format | str | None) -> list[str]:
        """Set the activations and `left_dense`, and return the warnings.

        First it packs what is tied, what the checkpoint lacked, and what waited for that.
        """
        self._packer.pack_the_rest()
        model, left = self._model, self._choice.left
        if activations is None:
            wanted = self._stored_activations()
        else:
            wanted = choosing.activations_for(model, self._choice, activations)
        warnings = [*self._choice.warnings, *give_activations(model, wanted)]
        vars(model)["left_dense"] = {path: why.text("") for path, why in left.items()}
        if dense := [path for path, why in left.items() if why == _DEQUANTIZED]:
            warnings.append(
                f"{len(dense)} quantized weights, such as {dense[0]}, are held dense: the model "
                "ties them to other kinds of layer, or rearranges them across their blocks"
            )
        return warnings

    def _stored_activations(self) -> dict[Place, Activations | None]:
        """Those of the weights that are still in their stored formats. A table has its head's."""
        kept = {
            place: stored
            for path, stored in self._stored.items()
            for each in self._choice.tables.get(path, [path])
            if stored.activations and (place := self._places.get(each))
            if place.is_packed and not place.is_table
            if place.weight.parts[0].format == stored.format
        }
        for (module, name), stored in kept.items():
            if stored.input_amax:
                module._input_amaxes = module._input_amaxes | {name: stored.input_amax}
        return {place: stored.activations for place, stored in kept.items()}


def _can_hold(place: Place, weight: Tensor) -> bool:
    """Whether it is packed, stands for a parameter, and has parts whose products lie in a row."""
    if not isinstance(weight, PackedWeight) or place.name not in place.module._parameters:
        return False
    if weight.order is not None:
        return isinstance(place.module, nn.Linear) and place.is_only_multiplied
    if isinstance(place.module, nn.Embedding) and not place.is_table:
        return False
    q, *others = weight.parts
    return q.ndim > 1 and q.axis > -3 and (not others or q.axis == place.summed_axis)
