"""`DraftModel`: a model, or a head on the target's hidden states, that guesses the target's next tokens."""

from dataclasses import dataclass

from octavo.config.settings import Quantization
from octavo.core.batch import Ints
from octavo.loader.weights import WeightSource
from octavo.models.program import Program


@dataclass(frozen=True, slots=True)
class DraftModel:
    """A head's row at position p takes token p, and as its features the target's "aux_hidden_states" of position p - 1.

    Its keys and values therefore depend on no later token, and can be kept in the target's cached blocks. Position 0
    has nothing before it, so its attention's `key_range` starts at 1.
    """

    method: str  # as in --speculative-config
    name: str
    program: Program
    weights: WeightSource
    context: int
    quantization: Quantization | None = None  # to apply while loading
    cpu_quantization: Quantization | None = None  # the same on a CPU, if the above is not given
    optional: bool = False  # nobody asked for it, so the model starts without it if it does not fit
    target_layers: tuple[int, ...] = ()  # whose inputs a head reads. With none, it reads the final norm's result
    # A head's later drafts take its own "hidden_states" output, from this column of the features on. The rest are 0.
    hidden_column: int = 0
    target_ids: Ints | None = None  # for a head with a smaller vocabulary: the target's id for each logit

    @property
    def is_head(self) -> bool:
        return "hidden_states" in self.program.outputs

    def quantization_on(self, device: str) -> Quantization | None:
        return self.quantization or (self.cpu_quantization if device == "cpu" else None)
