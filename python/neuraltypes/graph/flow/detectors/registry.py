"""The table of which rules look at which operations."""

from collections.abc import Iterable

from neuraltypes.graph.flow.detectors import (
    attention_mask,
    broadcast,
    evaluation_randomness,
    loss_input,
    meaning,
    scrambled_axes,
    softmaxes,
    value_ranges,
)
from neuraltypes.graph.flow.detectors.alarms import Detector, Guard
from neuraltypes.graph.flow.tracking import families
from neuraltypes.graph.flow.tracking.families import named

_PAIRWISE = families.ARITHMETIC | families.COMPARISONS | families.CHOICES | families.PAIR_LOSSES
_ATTENTION = named("scaled_dot_product_attention")

PAIRINGS = (
    _PAIRWISE | families.CLASS_LOSSES | _ATTENTION | named("bmm baddbmm matmul gather take_along_dim getitem")
)
"""These line up the axes of two tensors, and their order is compared."""

DETECTORS: list[tuple[Iterable[str], Detector]] = [
    (families.SOFTMAXES, meaning.at_softmax),
    (
        families.CONVOLUTIONS
        | families.RECURRENT
        | families.ATTENTION
        | families.FEATURE_NORMS
        | families.CHANNEL_NORMS
        | {"linear", "ctc_loss"},
        meaning.at_layer,
    ),
    (families.SUMS | families.JOINS | families.PAIR_LOSSES, meaning.at_mixture),
    (loss_input.TAKES, loss_input.at_loss),
    (named("cross_entropy kl_div"), loss_input.at_target),
    (families.SOFTMAXES | families.SIGMOIDS | {"logsumexp"}, softmaxes.at_normalisation),
    (families.SOFTMAXES, softmaxes.at_scores_of_classes),
    (named("softmax"), softmaxes.at_scores_of_attention),
    (_PAIRWISE, broadcast.at_arithmetic),
    (families.RESHAPES, scrambled_axes.at_reshape),
    (PAIRINGS, scrambled_axes.at_pairing),
    (_ATTENTION, scrambled_axes.at_attention),
    (families.RECURRENT | {"multi_head_attention_forward"}, scrambled_axes.at_sequence_layer),
    (families.ATTENTION, attention_mask.at_attention),
    (named("add sub baddbmm mul"), attention_mask.at_arithmetic),
    (named("masked_fill where setitem tril"), attention_mask.at_filling),
    (named("masked_fill"), attention_mask.at_copying_fill),
    (named("binary_cross_entropy_with_logits"), value_ranges.at_binary_loss),
    (named("pack_padded_sequence"), value_ranges.at_packing),
    (named("ctc_loss"), value_ranges.at_ctc),
    (families.DROPOUTS | families.ATTENTION | families.RECURRENT, evaluation_randomness.at_dropout),
    (evaluation_randomness.DRAWS, evaluation_randomness.at_draw),
]
"""Each detector, with the names of the operations after which it runs."""

GUARDS: dict[str, Guard] = {
    **dict.fromkeys(value_ranges.INDEXING, value_ranges.before_indexing),
    "binary_cross_entropy": value_ranges.before_binary_loss,
}
