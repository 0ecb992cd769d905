"""NeMo's names, from NeMo in the peers' process and from neuraltypes elsewhere, so both run one source."""

import os
from typing import TYPE_CHECKING

if not TYPE_CHECKING and os.environ.get("BENCHMARK_LIBRARY") == "nemo":
    from nemo.core import NeuralModule, neural_types, typecheck
else:
    import neuraltypes as neural_types
    from neuraltypes import NeuralModule, typecheck

NeuralType = neural_types.NeuralType
EncodedRepresentation = neural_types.EncodedRepresentation
LabelsType = neural_types.LabelsType

__all__ = ["EncodedRepresentation", "LabelsType", "NeuralModule", "NeuralType", "neural_types", "typecheck"]
