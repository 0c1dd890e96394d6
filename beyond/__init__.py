"""Our additions to the papers, and the registry of all models."""

from torch import nn

import diffusion
import gated_affect
from beyond.mlp import MultiHypothesisMLP

# The names that --model takes; train.MODELS is this dictionary. Add a line here for a model that
# every command should know. docs/models.md states what a model must have.
MODELS: dict[str, type[nn.Module]] = {
    "gat": gated_affect.GatedAffectTransformer,
    "concat": gated_affect.ConcatTransformer,
    "pose": gated_affect.PoseTransformer,
    "gazemodiff": diffusion.GazeMoDiff,
    "humanmac": diffusion.HumanMAC,
    "mlp": MultiHypothesisMLP,
}
MODELS_WITHOUT_CUE = (gated_affect.PoseTransformer, diffusion.HumanMAC)
